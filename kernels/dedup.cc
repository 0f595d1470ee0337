#include "kernels/dedup.h"

#include <algorithm>
#include <bit>

#include "kernels/hash.h"

namespace embertier {

void Dedup::Run(KeySpan batch, std::span<const uint8_t> skip) {
  const size_t n = batch.size();
  keys_.resize(n + 1);
  first_.resize(n + 1);
  counts_.assign(n + 1, 0);
  inverse_.resize(n);
  size_ = 0;
  plain_ = batch.tables == nullptr;
  tables_.clear();
  stretches_.clear();
  batch.ForRuns([&](TableId table, std::span<const Key> keys, size_t begin) {
    AddStretch(keys, begin, skip);
    if (!plain_) tables_.resize(size_, table);
    stretches_.push_back(
        {table, static_cast<uint32_t>(begin + keys.size()), static_cast<uint32_t>(size_)});
  });
}

void Dedup::AddStretch(std::span<const Key> batch, uint32_t begin, std::span<const uint8_t> skip) {
  const size_t n = batch.size();
  // Sparse while it fits the cache, because each collision is a mispredicted branch.
  const size_t cells = std::bit_ceil(std::max(2 * n + 1, std::min<size_t>(8 * n, 1 << 17)));
  cells_.assign(cells, 0);
  uint32_t* const table = cells_.data();  // An index in `keys` + 1, or 0.
  Key* const keys = keys_.data();
  uint32_t size = size_;
  for (uint32_t i = begin; i < begin + n; ++i) {
    if (!skip.empty() && skip[i] != 0) {
      inverse_[i] = kSkipped;
      continue;
    }
    // Entered as new before it is known to be, so that new and repeated keys take the same branch.
    const Key key = batch[i - begin];
    keys[size] = key;
    first_[size] = i;
    uint32_t index = 0;
    size_t cell = IndexHash(key);
    for (;; ++cell) {
      cell &= cells - 1;
      index = std::min(table[cell] - 1, size);
      if (keys[index] == key) break;
    }
    table[cell] = index + 1;
    size += index == size ? 1 : 0;
    ++counts_[index];
    inverse_[i] = index;
  }
  size_ = size;
}

}  // namespace embertier
