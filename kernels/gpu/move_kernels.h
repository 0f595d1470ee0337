// Kernels that move whole rows in and out of the table. A miss takes its slot first, with Claim and
// TakeSlots, so the row that makes way goes down while the new one comes up for Install.
#ifndef EMBERTIER_KERNELS_GPU_MOVE_KERNELS_H_
#define EMBERTIER_KERNELS_GPU_MOVE_KERNELS_H_

#include <cstdint>

#include "kernels/gpu/features.h"
#include "kernels/gpu/store_int8.h"
#include "kernels/gpu/views.h"
#include "kernels/half.h"
#include "kernels/initializer.h"

namespace embertier::gpu {

EMBERTIER_DEVICE void CopyRow(Tile tile, std::byte* to, const std::byte* from, uint32_t bytes) {
  tile.ForEach(bytes / 16, [&](uint32_t i) {
    StorePack(reinterpret_cast<uint32_t*>(to) + i * 4,
              LoadPack<4>(reinterpret_cast<const uint32_t*>(from) + i * 4));
  });
}

EMBERTIER_DEVICE void CopyToList(Tile tile, const TableView& table, uint32_t place,
                                 const RowList& list, uint32_t item) {
  CopyRow(tile, list.rows + size_t{item} * table.row_bytes, table.Row(place), table.row_bytes);
  tile.Once([&] {
    list.keys[item] = table.EntryAt(place).key;
    if (list.tables != nullptr) list.tables[item] = table.OwnerAt(place);
  });
}

// Which rows may make way for a miss.
struct Victims {
  uint32_t keep_marks;  // Not those with any of these,
  uint32_t keep_ticks;  // nor those touched in this tick and so many before it.
};

// For each miss: pins an empty slot, or else the coldest that can go. Counts `unplaced` and
// `dirty`.
struct Claim {
  // The first bucket is preferred until it is three quarters full, so most hits probe once. The
  // last quarters of the two fill evenly, so few keys find both full.
  EMBERTIER_DEVICE uint32_t EmptySlot(const Probe& probe) const {
    constexpr uint32_t kPreferred = kBucketSlots / 4 * 3;
    uint32_t first = table.Match(probe.first, 0);
    uint32_t second = table.Match(probe.second, 0);
    while ((first | second) != 0) {
      const bool use_first = first != 0 && (second == 0 || LowestBit(first) < kPreferred ||
                                            LowestBit(first) <= LowestBit(second));
      const uint32_t slot = use_first ? probe.first * kBucketSlots + LowestBit(first)
                                      : probe.second * kBucketSlots + LowestBit(second);
      if (slot < table.capacity && table.Pin(slot)) return slot;
      if (use_first) {
        first &= first - 1;
      } else {
        second &= second - 1;
      }
    }
    return kMissing;
  }

  // A lost race pins one more slot, so this ends.
  EMBERTIER_DEVICE uint32_t Victim(const Probe& probe) const {
    const bool must_earn = table.policy == EvictionPolicy::kAdaptive && touch != Touch::kPrefetch;
    for (;;) {
      uint32_t victim = kMissing;
      uint64_t coldest = must_earn ? TableView::kNewcomerColdness : 0;
      for (uint32_t i = 0; i < 2 * kBucketSlots; ++i) {
        const uint32_t slot = probe.bucket(i / kBucketSlots) * kBucketSlots + i % kBucketSlots;
        if (slot >= table.capacity) continue;
        const uint32_t marks = table.entries[slot].marks;
        const uint32_t stamp = AtomicLoad(table.entries[slot].stamp);
        if (table.now - stamp <= victims.keep_ticks) continue;
        if ((marks & (victims.keep_marks | kFilling)) != 0) continue;
        const uint64_t coldness = table.Coldness(stamp, marks);
        if (coldness <= coldest) continue;
        coldest = coldness;
        victim = slot;
      }
      if (victim == kMissing || table.Pin(victim)) return victim;
    }
  }

  EMBERTIER_DEVICE void operator()(Tile, uint32_t miss) const {
    uint32_t place = kMissing;
    uint32_t exit = kMissing;
    if (touch != Touch::kNone && table.capacity != 0) {
      const Key key = misses.keys[miss];
      const TableId owner = misses.TableOf(miss);
      const Probe probe = table.ProbeOf(key, owner);
      if (table.expiring) place = table.SlotOf(key, owner);  // Find pinned the stale row.
      if (place == kMissing) place = EmptySlot(probe);
      if (place == kMissing) place = Victim(probe);
    }
    if (place == kMissing) {
      place = table.capacity + miss;
      AtomicAdd(counters->unplaced, 1);
    } else if ((table.entries[place].marks & kDirty) != 0) {
      exit = AtomicAdd(counters->dirty, 1);
    }
    misses.places[miss] = place;
    misses.exits[miss] = exit;
  }

  TableView table;
  MissView misses;
  Counters* counters;
  Touch touch;  // With kNone, every row stays in scratch.
  Victims victims;
};

// For each miss: copies a dirty victim out, and gives its slot to the key. Counts `evicted`.
struct TakeSlots {
  // The result is for MissView::left.
  EMBERTIER_DEVICE uint64_t Take(uint32_t slot, Key key, TableId owner) const {
    Entry& entry = table.entries[slot];
    uint64_t left = 0;
    uint32_t marks = 0;
    if ((entry.marks & kTaken) == 0) {
      if (misses.left != nullptr) AtomicAdd(counters->filled, 1);
    } else if (table.Holds(slot, key, owner)) {
      marks = entry.marks;  // The stale row stays until Install, for calls that pinned it.
    } else {
      if ((entry.marks & kAbsent) == 0) AtomicAdd(counters->evicted, 1);
      if (misses.left != nullptr) left = IndexHash(entry.key, table.OwnerAt(slot));
    }
    table.digests[slot] = static_cast<uint8_t>(table.ProbeOf(key, owner).digest);
    if (table.owners != nullptr) table.owners[slot] = owner;
    entry.key = key;
    entry.marks = table.Touched(marks, touch) | kFilling;
    return left;
  }

  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t miss) const {
    const uint32_t place = misses.places[miss];
    if (leaving.rows != nullptr && misses.exits[miss] != kMissing)
      CopyToList(tile, table, place, leaving, misses.exits[miss]);
    tile.Once([&] {
      const Key key = misses.keys[miss];
      const TableId owner = misses.TableOf(miss);
      const uint64_t left =
          place < table.capacity ? Take(place, key, owner) : IndexHash(key, owner);
      if (misses.left != nullptr) misses.left[miss] = left;
    });
  }

  TableView table;
  MissView misses;
  RowList leaving;  // Without rows, victims are dropped.
  Counters* counters;
  Touch touch;
};

// For each miss: puts the row from below, or the initial row, in its place.
template <typename Features>
struct Install {
  EMBERTIER_DEVICE static uint32_t InitialHalf(const Feature& own, uint64_t seed, uint32_t column) {
    if (column >= own.layout.dim) return 0;
    return NarrowNearest(own.layout.dtype, InitialWeight(own.initializer, seed, column));
  }

  // The 32-bit words that follow RowMeta, padding included.
  EMBERTIER_DEVICE static uint32_t InitialWord(const Feature& own, uint64_t seed, uint32_t word) {
    const RowLayout& layout = own.layout;
    const auto weight_words = static_cast<uint32_t>((layout.state_offset() - sizeof(RowMeta)) / 4);
    if (word >= weight_words) {
      word -= weight_words;
      return word < layout.state_dim ? BitCast<uint32_t>(own.initial_state[word]) : 0;
    }
    if (layout.dtype == DType::kFloat32) {
      return BitCast<uint32_t>(InitialWeight(own.initializer, seed, word));
    }
    return InitialHalf(own, seed, 2 * word) | InitialHalf(own, seed, 2 * word + 1) << 16;
  }

  EMBERTIER_DEVICE void Start(Tile tile, const Feature& own, Key key, std::byte* weights) const {
    const uint64_t seed = RowSeed(own.initializer, key);
    const auto weight_bytes = static_cast<uint32_t>(own.layout.weight_bytes());
    const auto bytes = static_cast<uint32_t>(table.row_bytes - sizeof(RowMeta));
    if (own.layout.dtype == DType::kInt8) {
      tile.ForEach(bytes - weight_bytes,
                   [&](uint32_t i) { weights[weight_bytes + i] = std::byte{0}; });
      if (weights_follow) return;
      return tile.Once([&] {
        StoreInt8(own.layout.dim, weights,
                  [&](uint32_t c) { return InitialWeight(own.initializer, seed, c); });
      });
    }
    const uint32_t first = weights_follow ? weight_bytes / 4 : 0;
    auto* words = reinterpret_cast<uint32_t*>(weights) + first;
    tile.ForEach(bytes / 4 - first,
                 [&](uint32_t word) { words[word] = InitialWord(own, seed, first + word); });
  }

  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t miss) const {
    const Key key = misses.keys[miss];
    const uint32_t place = misses.places[miss];
    const bool present = misses.present != nullptr && misses.present[miss] != 0;
    std::byte* row = table.Row(place);
    const std::byte* staged = table.Row(table.capacity + miss);
    if (!present) {
      Start(tile, features.OfMiss(misses, miss), key, RowLayout::Weights(row));
    } else if (place < table.capacity) {
      CopyRow(tile, RowLayout::Weights(row), RowLayout::Weights(staged),
              table.row_bytes - sizeof(RowMeta));
    }
    tile.Once([&] {
      RowMeta meta = present ? RowLayout::Meta(staged) : RowMeta{};
      if (table.expiring) meta.step = read_at;
      RowLayout::Meta(row) = meta;
      table.scratch_entries[miss] = {key, table.now, 0};
      uint32_t& marks = table.EntryAt(place).marks;
      marks = table.WithScore((marks & ~(kFilling | kAbsent)) | kTaken | (present ? 0 : kAbsent),
                              meta.score);
    });
  }

  TableView table;
  MissView misses;
  Features features;
  int64_t read_at;
  bool weights_follow;  // An upsert is sure to write them, so a new row need not draw its own.
};

// For each miss whose row could not be read: gives its slot up.
struct Abandon {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t miss) const {
    const uint32_t slot = misses.places[miss];
    if (slot >= table.capacity) return;
    uint32_t& marks = table.entries[slot].marks;
    marks = (marks & kTaken) != 0 ? marks & ~kFilling : 0;
    if (marks == 0) table.digests[slot] = 0;
  }

  TableView table;
  MissView misses;
};

// For each place from `first`: lists it if its row is dirty, and counts those.
struct ListDirty {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if ((table.EntryAt(first + i).marks & kDirty) != 0)
      places[AtomicAdd(counters->dirty, 1)] = first + i;
  }

  TableView table;
  Counters* counters;
  uint32_t* places;
  uint32_t first;
};

// For each place that ListDirty may have listed: copies the row out, which leaves it clean.
struct CopyOut {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t item) const {
    if (item >= counters->dirty) return;
    CopyToList(tile, table, places[item], leaving, item);
    tile.Once([&] { table.EntryAt(places[item]).marks &= ~kDirty; });
  }

  TableView table;
  const Counters* counters;
  const uint32_t* places;
  RowList leaving;
};

// For each position that Find found: copies its whole row, and changes nothing.
struct CopyFound {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t i) const {
    if (batch.found[i] == 0) return;
    CopyRow(tile, rows + size_t{i} * table.row_bytes, table.Row(batch.places[i]), table.row_bytes);
  }

  TableView table;
  BatchView batch;
  std::byte* rows;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_MOVE_KERNELS_H_
