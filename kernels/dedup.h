#ifndef EMBERTIER_KERNELS_DEDUP_H_
#define EMBERTIER_KERNELS_DEDUP_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/keys.h"

namespace embertier {

// The distinct keys of a batch, in the order of their first occurrence. Reuse one, for its memory.
class Dedup {
 public:
  static constexpr uint32_t kSkipped = UINT32_MAX;

  // A stretch of the batch with the keys of one table, and their distinct ones.
  struct Stretch {
    TableId table;
    uint32_t end;
    uint32_t distinct_end;
  };

  // `skip` is empty, or marks the positions to leave out. Only keys of one stretch are compared.
  void Run(KeySpan batch, std::span<const uint8_t> skip = {});

  KeySpan keys() const { return {{keys_.data(), size_}, plain_ ? nullptr : tables_.data()}; }
  std::span<const Stretch> stretches() const { return stretches_; }
  // For each distinct key.
  std::span<const uint32_t> first() const { return {first_.data(), size_}; }
  std::span<const uint32_t> counts() const { return {counts_.data(), size_}; }
  // For each position of the batch: its index in keys(), or kSkipped.
  std::span<const uint32_t> inverse() const { return inverse_; }

 private:
  void AddStretch(std::span<const Key> batch, uint32_t begin, std::span<const uint8_t> skip);

  std::vector<Key> keys_;
  std::vector<uint32_t> first_;
  std::vector<uint32_t> counts_;
  std::vector<uint32_t> inverse_;
  std::vector<uint32_t> cells_;
  std::vector<TableId> tables_;
  std::vector<Stretch> stretches_;
  bool plain_ = true;
  size_t size_ = 0;
};

}  // namespace embertier

#endif  // EMBERTIER_KERNELS_DEDUP_H_
