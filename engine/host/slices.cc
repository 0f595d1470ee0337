#include "engine/host/slices.h"

#include <algorithm>

namespace embertier {

Slices::Slices(const Batch& batch) : batch_(batch), starts_{0} {
  starts_.reserve(batch.parts.size() + 1);
  for (const Part& part : batch.parts) starts_.push_back(starts_.back() + part.keys);
}

// The first row that starts at or after that key.
Slices::Place Slices::PlaceOf(size_t joined) const {
  const size_t number = std::ranges::lower_bound(starts_, joined) - starts_.begin();
  if (starts_[number] == joined) return {number, 0};
  const Part& part = batch_.parts[number - 1];
  const size_t keys = joined - starts_[number - 1];
  if (!batch_.pooled()) return {number - 1, keys};
  const auto offsets = batch_.bags.offsets.subspan(part.first_bag, batch_.samples);
  const auto key = static_cast<int64_t>(part.first_key + keys);
  return {number - 1, std::ranges::lower_bound(offsets, key) - offsets.begin()};
}

size_t Slices::KeysBefore(const Part& part, size_t row) const {
  return batch_.pooled() ? batch_.bags.offsets[part.first_bag + row] - part.first_key : row;
}

std::pair<size_t, size_t> Slices::ForPieces(Slice slice,
                                            absl::FunctionRef<void(const Piece&)> each) const {
  const size_t parts = batch_.parts.size();
  const auto [from, to] = slice.Of(keys());
  const Place begin = PlaceOf(from);
  // Empty bags may follow the last key.
  const Place end = slice.number + 1 == slice.count ? Place{parts, 0} : PlaceOf(to);
  for (size_t number = begin.first; number < parts && number <= end.first; ++number) {
    const Part& part = batch_.parts[number];
    const size_t first = number == begin.first ? begin.second : 0;
    const size_t last = number == end.first ? end.second
                        : batch_.pooled()   ? batch_.samples
                                            : part.keys;
    if (first == last) continue;
    const size_t skipped = KeysBefore(part, first);
    each({{part.table, part.first_key + skipped, KeysBefore(part, last) - skipped,
           part.first_bag + first, part.first_float + first * batch_.stride(part), part.params},
          last - first,
          starts_[number] + skipped});
  }
  const auto joined = [&](Place place) {
    const auto [number, row] = place;
    return starts_[number] + (number == parts ? 0 : KeysBefore(batch_.parts[number], row));
  };
  return {joined(begin), joined(end)};
}

Piece TakeKeys(const Batch& batch, Piece& rest, size_t keys) {
  Piece taken = rest;
  size_t whole_bags = rest.bags;
  if (keys < rest.keys) {
    const auto ends = batch.bags.offsets.subspan(rest.first_bag + 1, rest.bags);
    whole_bags =
        std::ranges::upper_bound(ends, static_cast<int64_t>(rest.first_key + keys)) - ends.begin();
    taken.keys = keys;
    taken.bags = whole_bags + 1;
  }
  rest.first_key += taken.keys;
  rest.keys -= taken.keys;
  rest.first_bag += whole_bags;
  rest.bags -= whole_bags;
  rest.first_float += whole_bags * batch.pooled_dim;
  return taken;
}

}  // namespace embertier
