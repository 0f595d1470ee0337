// Cuts a batch into slices of about equal work, between bags, and joins the keys of its parts.
#ifndef EMBERTIER_ENGINE_HOST_SLICES_H_
#define EMBERTIER_ENGINE_HOST_SLICES_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "base/recycled.h"
#include "engine/pipeline.h"

namespace embertier {

struct Slice {
  // Its even share of `size` things.
  std::pair<size_t, size_t> Of(size_t size) const {
    return {size * number / count, size * (number + 1) / count};
  }

  size_t number = 0;
  size_t count = 1;
};

// Some of a part's keys, as a part of their own.
struct Piece : Part {
  size_t bags = 0;    // If the batch is pooled.
  size_t joined = 0;  // The place of its first key, when those of all parts lie side by side.
};

class Slices {
 public:
  explicit Slices(const Batch& batch);

  size_t keys() const { return starts_.back(); }
  // Calls `each` for the pieces of a slice, in order, and gives the joined places that they cover.
  std::pair<size_t, size_t> ForPieces(Slice slice,
                                      absl::FunctionRef<void(const Piece&)> each) const;

 private:
  // A part, and a bag or in a batch without bags a key of it.
  using Place = std::pair<size_t, size_t>;

  Place PlaceOf(size_t joined) const;
  size_t KeysBefore(const Part& part, size_t row) const;

  const Batch& batch_;
  absl::InlinedVector<size_t, 2> starts_;  // Of each part, joined.
};

// Takes up to `keys` keys from the front of a piece of a pooled batch. A bag that this cuts is in
// both.
Piece TakeKeys(const Batch& batch, Piece& rest, size_t keys);

// The keys and skips of some parts, side by side, and their tables. They are copied only if they do
// not lie so already.
class Joined {
 public:
  // Nothing is there until each piece has been Put.
  template <typename Parts>
  void Plan(std::span<const Key> keys, std::span<const uint8_t> skip, const Parts& parts) {
    size_t count = 0;
    apart_ = false;
    for (const Part& part : parts) {
      apart_ |= part.first_key != parts[0].first_key + count;
      count += part.keys;
    }
    all_keys_ = keys.data();
    all_skips_ = skip.empty() ? nullptr : skip.data();
    keys_ = {{apart_ ? AtLeast(copy_.keys, count) : all_keys_ + parts[0].first_key, count},
             parts.back().table->number == 0 ? nullptr : AtLeast(copy_.tables, count)};
    skip_ = skip.empty() ? nullptr
            : apart_     ? AtLeast(skip_copy_, count)
                         : all_skips_ + parts[0].first_key;
  }
  void Put(const Piece& piece) {
    if (keys_.tables != nullptr)
      std::fill_n(copy_.tables.data() + piece.joined, piece.keys, piece.table->number);
    if (!apart_) return;
    std::copy_n(all_keys_ + piece.first_key, piece.keys, copy_.keys.data() + piece.joined);
    if (skip_ != nullptr)
      std::copy_n(all_skips_ + piece.first_key, piece.keys, skip_copy_.data() + piece.joined);
  }
  // Both steps, for the keys of one table.
  KeySpan Whole(TableState& table, std::span<const Key> keys) {
    const std::array all = {Piece{{.table = &table, .keys = keys.size()}}};
    Plan(keys, {}, all);
    Put(all[0]);
    return keys_;
  }

  KeySpan keys() const { return keys_; }
  const uint8_t* skip() const { return skip_; }  // Null if there is none.

 private:
  const Key* all_keys_ = nullptr;
  const uint8_t* all_skips_ = nullptr;
  bool apart_ = false;
  KeySpan keys_;
  const uint8_t* skip_ = nullptr;
  KeyList copy_;
  std::vector<uint8_t> skip_copy_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_SLICES_H_
