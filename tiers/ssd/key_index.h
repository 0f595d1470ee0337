// The log's index: where each key's record is, in 12 bytes a slot.
#ifndef EMBERTIER_TIERS_SSD_KEY_INDEX_H_
#define EMBERTIER_TIERS_SSD_KEY_INDEX_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/pages.h"
#include "kernels/hash.h"
#include "kernels/keys.h"

namespace embertier::ssd {

// A record's place in the data file; see Geometry.
using Location = uint64_t;
inline constexpr int kLocationBits = 36;
inline constexpr Location kNowhere = ~Location{0};

// Linear probing, with 16 parts for each table that has had a key. They resize one at a time, so
// that growing needs little more memory than staying. The hash is a bijection whose top 4 bits pick
// the part: a slot keeps the other 60 in place of the key. Keys of one call are distinct, and their
// tables come in any order. The caller locks.
//
// Each index salts the hash. Keys often come in the order of another hash table, and if that were
// this one's order too, they would pile up at one end while it grows.
class KeyIndex {
 public:
  static constexpr uint64_t kMaxBytesPerKey = 24;
  static constexpr uint64_t kBytesPerTable = 2048;
  static constexpr uint64_t kFixedBytes = uint64_t{2} << 20;

  // The slots that all indexes of the process have looked at, for tests of growth.
  static uint64_t TotalProbes();

  KeyIndex();

  uint64_t size() const { return size_; }
  uint64_t size(TableId table) const;
  uint64_t bytes() const;

  // Once their tables have been reserved, keys of different lanes may be exchanged at the same
  // time. `lanes` is a power of two, up to kMostLanes.
  static constexpr size_t kMostLanes = 16;
  size_t LaneOf(Key key, size_t lanes) const {
    return (Hash(key) >> (64 - kPartBits)) & (lanes - 1);
  }

  void Find(KeySpan keys, Location* locations) const;
  // Moves each key to `locations`, which then has where it was. An error changes nothing.
  absl::Status Exchange(KeySpan keys, Location* locations);
  // `locations` gets where the keys were.
  void Erase(KeySpan keys, Location* locations);
  // In the order of the hash, which is the worst one in which to add or erase them.
  void ForEach(TableId table, absl::FunctionRef<void(Key, Location)> visit) const;
  void Clear(TableId table);
  void Clear();
  absl::Status Reserve(TableId table, uint64_t keys);

 private:
  static constexpr int kPartBits = 4;
  static constexpr size_t kParts = size_t{1} << kPartBits;

  // The tag is the hash shifted left by 4. All zeros is an empty slot.
  struct __attribute__((packed, aligned(4))) Slot {
    static Slot Of(uint64_t tag, Location location) {
      return {tag | (location + 1) >> 32, static_cast<uint32_t>(location + 1)};
    }
    bool empty() const { return (high | low) == 0; }
    uint64_t tag() const { return high & ~uint64_t{kParts - 1}; }
    Location location() const { return ((high & (kParts - 1)) << 32 | low) - 1; }

    uint64_t high;  // The tag, over the top 4 bits of location + 1.
    uint32_t low;
  };

  struct Part {
    size_t Start(uint64_t tag) const;
    // The slot with `tag`, or the empty one where it would go.
    size_t Probe(uint64_t tag, uint64_t& probes) const;
    void Vacate(size_t index, uint64_t& probes);
    absl::Status Resize(uint64_t least_slots);

    Slot* slots = nullptr;  // In `small` or `large`.
    size_t capacity = 0;
    size_t size = 0;
    size_t coming = 0;  // 0, except in MakeRoom.
    std::unique_ptr<Slot[]> small;
    Pages large;
  };
  using Parts = std::array<Part, kParts>;

  uint64_t Hash(Key key) const { return Mix64(static_cast<uint64_t>(key) ^ salt_); }
  Parts* PartsOf(TableId table) const {
    return table < tables_.size() ? tables_[table].get() : nullptr;
  }
  Parts& MakePartsOf(TableId table);
  absl::Status MakeRoom(KeySpan keys);
  // Calls visit(i, part, tag, probes) for each key, with later keys' slots on their way to the
  // cache. The part is null if its table has none.
  template <typename Visit>
  void ProbeEach(KeySpan keys, Visit visit) const;

  uint64_t salt_;
  std::atomic<uint64_t> size_ = 0;
  std::vector<std::unique_ptr<Parts>> tables_;  // By id.
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_KEY_INDEX_H_
