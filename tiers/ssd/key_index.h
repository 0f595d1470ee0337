// The log's index: where each key's record is, in 12 bytes a slot.
#ifndef EMBERTIER_TIERS_SSD_KEY_INDEX_H_
#define EMBERTIER_TIERS_SSD_KEY_INDEX_H_

#include <array>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "base/pages.h"
#include "embertier/types.h"

namespace embertier::ssd {

// A record's place in the data file; see Geometry.
using Location = uint64_t;
inline constexpr int kLocationBits = 36;
inline constexpr Location kNowhere = ~Location{0};

// Linear probing in 16 parts that resize one at a time, so that growing needs little more memory
// than staying. The hash is a bijection whose top 4 bits pick the part: a slot keeps the other 60
// in place of the key. Keys of one call are distinct. The caller locks.
//
// Each index salts the hash. Keys often come in the order of another hash table, and if that were
// this one's order too, they would pile up at one end while it grows.
class KeyIndex {
 public:
  static constexpr uint64_t kMaxBytesPerKey = 24;
  static constexpr uint64_t kFixedBytes = uint64_t{2} << 20;

  // The slots that all indexes of the process have looked at, for tests of growth.
  static uint64_t TotalProbes();

  KeyIndex();

  uint64_t size() const;
  uint64_t bytes() const;

  void Find(std::span<const Key> keys, Location* locations) const;
  // Moves each key to `locations`, which then has where it was. An error changes nothing.
  absl::Status Exchange(std::span<const Key> keys, Location* locations);
  // `locations` gets where the keys were.
  void Erase(std::span<const Key> keys, Location* locations);
  void Clear() { parts_ = {}; }
  absl::Status Reserve(uint64_t keys);

 private:
  static constexpr int kPartBits = 4;
  static constexpr size_t kParts = size_t{1} << kPartBits;

  struct Slot;
  struct Part {
    Slot* slots() const { return reinterpret_cast<Slot*>(memory.data()); }
    size_t Start(uint64_t tag) const;
    // The slot with `tag`, or the empty one where it would go.
    size_t Probe(uint64_t tag, uint64_t& probes) const;
    void Vacate(size_t index, uint64_t& probes);
    absl::Status Resize(uint64_t least_slots);

    Pages memory;
    size_t capacity = 0;
    size_t size = 0;
  };

  uint64_t Hash(Key key) const;
  // Calls visit(i, part, tag, probes) for each key, with later keys' slots on their way to the
  // cache.
  template <typename Visit>
  void ProbeEach(std::span<const Key> keys, Visit visit) const;

  uint64_t salt_;
  std::array<Part, kParts> parts_;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_KEY_INDEX_H_
