// The hash table and a batch, as kernels see them. All pointers are to device memory.
//
// A key may live in either of two buckets of 32 slots. A bucket's one-byte digests fill one memory
// sector, and digest 0 marks an empty slot, so no key is reserved. The tables of a size class share
// one hash table; their numbers lie in an array of its own, which a plain table does without.
#ifndef EMBERTIER_KERNELS_GPU_VIEWS_H_
#define EMBERTIER_KERNELS_GPU_VIEWS_H_

#include <cstddef>
#include <cstdint>

#include "embertier/config.h"
#include "kernels/gpu/tile.h"
#include "kernels/hash.h"
#include "kernels/keys.h"
#include "kernels/row_layout.h"

namespace embertier::gpu {

inline constexpr uint32_t kBucketSlots = 32;

// A place is a slot or, from `capacity` up, a row of the call's scratch. These two are neither.
inline constexpr uint32_t kMissing = 0xffffffffU;
inline constexpr uint32_t kSkipped = 0xfffffffeU;
inline constexpr uint32_t kMaxRows = 0x7fffff00U;  // Of a table, and of a batch.

// The low byte of Entry::marks.
inline constexpr uint32_t kTaken = 1;    // The slot has a row.
inline constexpr uint32_t kAbsent = 2;   // No tier has the key. The row is its initial row.
inline constexpr uint32_t kDirty = 4;    // Changed since it was last copied out.
inline constexpr uint32_t kFilling = 8;  // A call is reading the key's row from below.
inline constexpr uint32_t kRead = 16;    // Looked up, so that the next write is the same use.
// These bits count the prefetches that still wait for their use.
inline constexpr uint32_t kOneReservation = 32;
inline constexpr uint32_t kReservations = 7 * kOneReservation;
// The rest is the heat: uses, or under the "score" policy the score's top bits.
inline constexpr uint32_t kHeatShift = 8;
inline constexpr uint32_t kOneUse = 1U << kHeatShift;

struct alignas(16) Entry {
  Key key;
  uint32_t stamp;  // The tick of the last touch. The current tick pins the slot. May wrap.
  uint32_t marks;
};

// What a call means to the eviction policy.
enum class Touch : uint32_t { kNone, kPin, kPrefetch, kLookup, kWrite };

struct Probe {
  EMBERTIER_DEVICE uint32_t bucket(uint32_t choice) const { return choice == 0 ? first : second; }

  uint32_t first;
  uint32_t second;
  uint32_t digest;
};

struct TableView {
  // Ticks after which a prefetch that nobody used stops holding its slot.
  static constexpr uint32_t kReserveTicks = 256;
  static constexpr uint32_t kAdaptiveMaxHeat = 7;
  // The adaptive coldness of a row that was used once, one tick ago.
  static constexpr uint64_t kNewcomerColdness = 64;

  EMBERTIER_DEVICE std::byte* Row(uint32_t place) const {
    return place < capacity ? rows + size_t{place} * row_bytes
                            : scratch_rows + size_t{place - capacity} * row_bytes;
  }
  EMBERTIER_DEVICE Entry& EntryAt(uint32_t place) const {
    return place < capacity ? entries[place] : scratch_entries[place - capacity];
  }

  EMBERTIER_DEVICE TableId OwnerAt(uint32_t place) const {
    if (place >= capacity) return scratch_owners != nullptr ? scratch_owners[place - capacity] : 0;
    return owners != nullptr ? owners[place] : 0;
  }
  EMBERTIER_DEVICE bool Holds(uint32_t slot, Key key, TableId owner) const {
    return entries[slot].key == key && (owners == nullptr || owners[slot] == owner);
  }

  // For any number as `slot`.
  EMBERTIER_DEVICE bool HasAt(uint32_t slot, Key key, TableId owner) const {
    return slot < capacity && (AtomicLoad(entries[slot].marks) & kTaken) != 0 &&
           Holds(slot, key, owner);
  }

  EMBERTIER_DEVICE Probe ProbeOf(Key key, TableId owner) const {
    const uint64_t hash = IndexHash(key, owner);
    const uint32_t first = ScaleTo(static_cast<uint32_t>(hash >> 32), buckets);
    const uint32_t second = first + 1 + ScaleTo(static_cast<uint32_t>(hash), buckets - 1);
    return {first, second >= buckets ? second - buckets : second,
            1 + ScaleTo(static_cast<uint32_t>((hash * kGoldenRatio) >> 32), 255)};
  }

  // Bit i is set if slot i of the bucket has the digest.
  EMBERTIER_DEVICE uint32_t Match(uint32_t bucket, uint32_t digest) const {
    const auto* words = reinterpret_cast<const uint32_t*>(digests + size_t{bucket} * kBucketSlots);
    uint32_t matches = 0;
    for (int half = 0; half < 2; ++half) {
      const Pack<uint32_t, 4> pack = LoadPack<4>(words + half * 4);
      for (int i = 0; i < 4; ++i) {
        const uint32_t x = pack.at[i] ^ (digest * 0x01010101U);
        const uint32_t zeros = ~(((x & 0x7f7f7f7fU) + 0x7f7f7f7fU) | x | 0x7f7f7f7fU);
        matches |= (((zeros >> 7) * 0x10204080U) >> 28) << (half * 16 + i * 4);
      }
    }
    return matches;
  }

  EMBERTIER_DEVICE uint32_t SlotOf(Key key, TableId owner) const {
    if (capacity == 0) return kMissing;
    const Probe probe = ProbeOf(key, owner);
    for (uint32_t choice = 0; choice < 2; ++choice) {
      const uint32_t bucket = probe.bucket(choice);
      for (uint32_t bits = Match(bucket, probe.digest); bits != 0; bits &= bits - 1) {
        const uint32_t slot = bucket * kBucketSlots + LowestBit(bits);
        if (Holds(slot, key, owner)) return slot;
      }
    }
    return kMissing;
  }

  // Pins a place for this tick. True for just one of the tiles that try.
  EMBERTIER_DEVICE bool Pin(uint32_t place) const {
    uint32_t& stamp = EntryAt(place).stamp;
    return AtomicLoad(stamp) != now && AtomicExchange(stamp, now) != now;
  }

  // Of two rows the colder leaves first. 0 is a row that must stay.
  EMBERTIER_DEVICE uint64_t Coldness(uint32_t stamp, uint32_t marks) const {
    const uint64_t age = now - stamp;
    const uint32_t heat = marks >> kHeatShift;
    if ((marks & kReservations) != 0 && age < kReserveTicks) return 0;
    if (policy == EvictionPolicy::kLru) return age + 1;
    if (policy != EvictionPolicy::kAdaptive) return uint64_t{0x1000000U - heat} << 32 | age;
    // A row that was used again ages 16 to 64 times slower, so a scan replaces only its own rows.
    const uint32_t speed = heat < 2 ? kNewcomerColdness : heat < 4 ? 4 : heat < 7 ? 2 : 1;
    return age * speed + 1;
  }

  // The marks after a call's first touch of a row. "lfu" counts apart, in CountOccurrence.
  EMBERTIER_DEVICE uint32_t Touched(uint32_t marks, Touch touch) const {
    const uint32_t reservations = marks & kReservations;
    if (touch == Touch::kPrefetch && reservations != kReservations) return marks + kOneReservation;
    if (touch < Touch::kLookup) return marks;
    if (touch == Touch::kLookup || (marks & kRead) == 0) {
      if (reservations != 0) marks -= kOneReservation;
      if (policy == EvictionPolicy::kAdaptive && marks >> kHeatShift < kAdaptiveMaxHeat)
        marks += kOneUse;
    }
    return (marks & ~kRead) | (touch == Touch::kLookup ? kRead : 0);
  }

  EMBERTIER_DEVICE void CountOccurrence(uint32_t place, Touch touch) const {
    if (policy != EvictionPolicy::kLfu || touch < Touch::kLookup) return;
    uint32_t& marks = EntryAt(place).marks;
    // Half of the range is left for the tiles that pass this test together.
    if (AtomicLoad(marks) < 0x80000000U) AtomicAdd(marks, kOneUse);
  }

  // Scores are not negative, so their bits sort as they do.
  EMBERTIER_DEVICE uint32_t WithScore(uint32_t marks, float score) const {
    if (policy != EvictionPolicy::kScore) return marks;
    return (marks & (kOneUse - 1)) | (BitCast<uint32_t>(score) << 1 & ~(kOneUse - 1));
  }

  // For one lane of the one tile that writes the row.
  EMBERTIER_DEVICE void MarkWritten(uint32_t place, int64_t step) const {
    RowLayout::Meta(Row(place)).step = step;
    uint32_t& marks = EntryAt(place).marks;
    marks = (marks & ~kAbsent) | kDirty;
  }

  uint8_t* digests;  // [buckets, kBucketSlots]
  Entry* entries;    // [capacity]
  TableId* owners;   // [capacity], or null if there is only table 0.
  std::byte* rows;   // [capacity, row_bytes]
  Entry* scratch_entries;
  const TableId* scratch_owners;
  std::byte* scratch_rows;
  uint32_t row_bytes;
  uint32_t capacity;  // May be 0.
  uint32_t buckets;
  uint32_t now;
  EvictionPolicy policy;
  // Rows expire. They never go down, so RowMeta::step is free to hold when they came up.
  bool expiring;
};

// What the host reads back after a group of kernels.
struct Counters {
  uint32_t missing;  // Positions whose row is not here.
  uint32_t filling;  // Whether another call is reading some of those.
  uint32_t listed;   // Items appended to a list: the distinct others, after Find.
  uint32_t absent;   // Distinct keys that the call would create.
  uint32_t repeats;  // Whether a write has a key twice.
  uint32_t awaited;  // Whether a prefetch has a key that nobody has used since it was asked for.
  uint32_t spans;
  uint32_t unplaced;  // Missed keys that got no slot.
  uint32_t evicted;
  uint32_t filled;  // Empty slots that were taken. Counted only with MissView::left.
  uint32_t dirty;
  uint32_t nonfinite;    // Rows updated with a NaN or an infinity.
  uint32_t bad_offsets;  // Last, because it outlives the others.
};

// Most tiles find it raised, which costs far less than an atomic write.
EMBERTIER_DEVICE void Raise(uint32_t& flag) {
  if (AtomicLoad(flag) == 0) AtomicExchange(flag, 1);
}

// One table's part of the Counters.
struct Tally {
  uint32_t absent;
  uint32_t nonfinite;
};

struct BatchView {
  static constexpr uint32_t kEmptyCell = 0xffffffffU;

  // A call's own kernels are queued before the host has seen the counters. They do nothing if the
  // batch needs the host's help, which saves a batch of hits a second wait.
  EMBERTIER_DEVICE bool Blocked() const {
    return gated &&
           (counters->missing | counters->bad_offsets | (has_room ? 0 : counters->absent)) != 0;
  }
  EMBERTIER_DEVICE bool Skips(uint32_t i) const { return skip != nullptr && skip[i] != 0; }
  EMBERTIER_DEVICE TableId TableOf(uint32_t i) const {
    return tables != nullptr ? tables[i] : table;
  }
  EMBERTIER_DEVICE void CountAbsent(uint32_t i) const {
    AtomicAdd(counters->absent, 1);
    if (tallies != nullptr) AtomicAdd(tallies[tables[i]].absent, 1);
  }
  EMBERTIER_DEVICE void CountNonfinite(uint32_t i) const {
    AtomicAdd(counters->nonfinite, 1);
    if (tallies != nullptr) AtomicAdd(tallies[tables[i]].nonfinite, 1);
  }

  // A position as a cell holds it, where the lowest wins. Its own inverse.
  EMBERTIER_DEVICE uint32_t Rank(uint32_t i) const { return last_wins ? size - 1 - i : i; }
  // Puts position i's key in `cells`, and gives its cell. `seen` is what that held before.
  EMBERTIER_DEVICE uint32_t Enter(uint32_t i, uint32_t& seen) const {
    const Key key = keys[i];
    const TableId owner = TableOf(i);
    for (auto cell = static_cast<uint32_t>(IndexHash(key, owner) >> 16);; ++cell) {
      cell &= cell_mask;
      seen = AtomicLoad(cells[cell]);
      if (seen == kEmptyCell) seen = AtomicCas(cells[cell], kEmptyCell, Rank(i));
      if (seen == kEmptyCell || (keys[Rank(seen)] == key && TableOf(Rank(seen)) == owner))
        return cell;
    }
  }
  // After ElectWriters: whether position i writes its key's row.
  EMBERTIER_DEVICE bool Writes(uint32_t i) const {
    return !Blocked() && !Skips(i) && (counters->repeats == 0 || cells[leaders[i]] == Rank(i));
  }

  const Key* keys;
  const TableId* tables;  // Null if all keys are of `table`.
  const uint8_t* skip;    // May be null.
  uint32_t* cells;        // An open-addressed set of keys.
  uint32_t* leaders;      // A missing position's first twin; after ElectWriters, its cell.
  uint32_t* places;
  uint32_t* positions;  // May be null. Find fills it with 0, 1, 2...
  uint8_t* found;
  Counters* counters;
  Tally* tallies;  // By table. Null with one feature.
  uint32_t size;
  uint32_t cell_mask;
  TableId table;
  bool last_wins;
  bool creates;   // The call stores the keys that are absent.
  bool has_room;  // For all of them, however many.
  bool gated;
};

// The distinct keys of a batch that the table does not know. Miss m has scratch row m.
struct MissView {
  EMBERTIER_DEVICE TableId TableOf(uint32_t miss) const {
    return tables != nullptr ? tables[miss] : 0;
  }

  Key* keys;
  TableId* tables;         // Null if there is only table 0.
  uint32_t* leaders;       // Their positions. Null with one feature.
  uint32_t* index;         // [batch]: a leader's miss.
  const uint8_t* present;  // Whether the tiers below have the key. Null if they have none.
  uint32_t* places;
  uint32_t* exits;  // Where the dirty row that makes way goes in a RowList, or kMissing.
  // May be null. The IndexHash of the key that has no slot because of the miss, or 0 if none.
  uint64_t* left;
};

// Whole rows on their way down.
struct RowList {
  std::byte* rows;
  Key* keys;
  TableId* tables;  // Null if there is only table 0.
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_VIEWS_H_
