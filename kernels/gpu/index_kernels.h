// Kernels that find keys and move rows in and out of the table. A kernel is a struct of arguments
// whose call operator does one item. Tiles share nothing but atomics: a kernel that reads keys and
// digests is never the one that writes them.
#ifndef EMBERTIER_KERNELS_GPU_INDEX_KERNELS_H_
#define EMBERTIER_KERNELS_GPU_INDEX_KERNELS_H_

#include <cstdint>

#include "kernels/gpu/features.h"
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

// An open-addressed set that keeps, for each key, the best rank of a position that has it.
struct DedupSet {
  static constexpr uint32_t kEmpty = 0xffffffffU;

  // Its own inverse.
  EMBERTIER_DEVICE uint32_t Rank(uint32_t i) const { return last_wins ? batch.size - 1 - i : i; }
  EMBERTIER_DEVICE bool Takes(uint32_t i) const {
    return only_missing ? batch.places[i] == kMissing : !batch.Skips(i);
  }

  BatchView batch;
  uint32_t* cells;
  uint32_t mask;
  bool last_wins;
  bool only_missing;
};

// For each position: leaves its cell in `leaders`.
struct DedupInsert {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (!set.Takes(i)) return;
    const Key key = set.batch.keys[i];
    const TableId owner = set.batch.TableOf(i);
    const uint32_t rank = set.Rank(i);
    uint32_t cell = static_cast<uint32_t>(IndexHash(key, owner) >> 16) & set.mask;
    for (;; cell = (cell + 1) & set.mask) {
      uint32_t seen = AtomicLoad(set.cells[cell]);
      if (seen == DedupSet::kEmpty) seen = AtomicCas(set.cells[cell], DedupSet::kEmpty, rank);
      if (seen == DedupSet::kEmpty) break;
      const uint32_t other = set.Rank(seen);
      if (set.batch.keys[other] != key || set.batch.TableOf(other) != owner) continue;
      if (rank < seen) AtomicMin(set.cells[cell], rank);
      break;
    }
    set.batch.leaders[i] = cell;
  }

  DedupSet set;
};

// For each position.
struct DedupResolve {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    uint32_t& leader = set.batch.leaders[i];
    leader = set.Takes(i) ? set.Rank(set.cells[leader]) : set.batch.size;
    if (positions != nullptr) positions[i] = i;
  }

  DedupSet set;
  uint32_t* positions;  // May be null.
};

// For each position: sets `places` and `found`, and counts `missing` and `absent`.
struct Find {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (batch.Skips(i)) {
      batch.places[i] = kSkipped;
      batch.found[i] = 1;
      return;
    }
    uint32_t slot = table.SlotOf(batch.keys[i], batch.TableOf(i));
    bool found = false;
    if (slot != kMissing) {
      uint32_t& marks = table.entries[slot].marks;
      const uint32_t before = AtomicLoad(marks);
      if (touch != Touch::kNone && table.Pin(slot)) {
        const uint32_t change = table.Touched(before, touch) - before;
        if (change != 0) AtomicAdd(marks, change);
      }
      table.CountOccurrence(slot, touch);
      found = (before & kAbsent) == 0;
      if (table.expiring && RowLayout::Meta(table.Row(slot)).step <= stale_until) slot = kMissing;
    }
    batch.places[i] = slot;
    batch.found[i] = found ? 1 : 0;
    if (slot == kMissing) {
      AtomicAdd(batch.counters->missing, 1);
    } else if (!found && batch.creates && batch.leaders[i] == i) {
      batch.CountAbsent(i);
    }
  }

  TableView table;
  BatchView batch;
  Touch touch;
  int64_t stale_until;
};

// For each position: counts `listed`.
struct ListMisses {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (batch.places[i] != kMissing || batch.leaders[i] != i) return;
    const uint32_t miss = AtomicAdd(batch.counters->listed, 1);
    misses.keys[miss] = batch.keys[i];
    if (misses.tables != nullptr) misses.tables[miss] = batch.TableOf(i);
    if (misses.leaders != nullptr) misses.leaders[miss] = i;
    misses.index[i] = miss;
  }

  BatchView batch;
  MissView misses;
};

// For each miss: pins an empty slot, or else the coldest that can go. Counts `unplaced`.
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
        if (stamp == table.now || (marks & keep_marks) != 0) continue;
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
      misses.unplaced[AtomicAdd(counters->unplaced, 1)] = place;
    }
    misses.places[miss] = place;
  }

  TableView table;
  MissView misses;
  Counters* counters;
  Touch touch;          // With kNone, every row stays in scratch.
  uint32_t keep_marks;  // A slot with any of these is not reused.
};

// For each miss: puts the row from below, or the initial row, in its place. Counts `evicted`.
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

  // Gives the slot to a key. The result is for MissView::left.
  EMBERTIER_DEVICE uint64_t TakeSlot(uint32_t slot, Key key, TableId owner) const {
    const Entry& entry = table.entries[slot];
    uint64_t left = 0;
    if (table.digests[slot] == 0) {
      if (misses.left != nullptr) AtomicAdd(counters->filled, 1);
    } else if (!table.Holds(slot, key, owner)) {
      if ((entry.marks & kAbsent) == 0) AtomicAdd(counters->evicted, 1);
      if (misses.left != nullptr) left = IndexHash(entry.key, table.OwnerAt(slot));
    }
    table.digests[slot] = static_cast<uint8_t>(table.ProbeOf(key, owner).digest);
    if (table.owners != nullptr) table.owners[slot] = owner;
    return left;
  }

  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t miss) const {
    const Key key = misses.keys[miss];
    const uint32_t place = misses.places[miss];
    const bool present = misses.present[miss] != 0;
    std::byte* row = table.Row(place);
    const std::byte* staged = table.Row(table.capacity + miss);
    if (!present) {
      const Feature& own = features.OfMiss(misses, miss);
      const uint64_t seed = RowSeed(own.initializer, key);
      auto* words = reinterpret_cast<uint32_t*>(RowLayout::Weights(row));
      tile.ForEach((table.row_bytes - sizeof(RowMeta)) / 4,
                   [&](uint32_t word) { words[word] = InitialWord(own, seed, word); });
    } else if (place < table.capacity) {
      CopyRow(tile, RowLayout::Weights(row), RowLayout::Weights(staged),
              table.row_bytes - sizeof(RowMeta));
    }
    tile.Once([&] {
      RowMeta meta = present ? RowLayout::Meta(staged) : RowMeta{};
      if (table.expiring) meta.step = read_at;
      RowLayout::Meta(row) = meta;
      const TableId owner = misses.TableOf(miss);
      const uint64_t left =
          place < table.capacity ? TakeSlot(place, key, owner) : IndexHash(key, owner);
      if (misses.left != nullptr) misses.left[miss] = left;
      Entry& entry = table.EntryAt(place);
      entry.key = key;
      entry.marks = table.WithScore(table.Touched(present ? 0 : kAbsent, touch), meta.score);
    });
  }

  TableView table;
  MissView misses;
  Counters* counters;
  Features features;
  Touch touch;
  int64_t read_at;
};

// For each position: finishes what Find left missing.
struct Locate {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (batch.places[i] != kMissing) return;
    const uint32_t miss = misses.index[batch.leaders[i]];
    batch.places[i] = misses.places[miss];
    batch.found[i] = misses.present[miss] != 0 ? 1 : 0;
    table.CountOccurrence(misses.places[miss], touch);
    if (batch.found[i] == 0 && batch.creates && batch.leaders[i] == i) {
      batch.CountAbsent(i);
    }
  }

  TableView table;
  BatchView batch;
  MissView misses;
  Touch touch;
};

// For each position: empties the slot of a key that exists, and lists the key.
struct Vacate {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    const uint32_t slot = batch.places[i];
    if (batch.leaders[i] != i || slot >= table.capacity) return;
    if ((table.entries[slot].marks & kAbsent) != 0) return;
    table.digests[slot] = 0;
    table.entries[slot].marks = 0;
    erased[AtomicAdd(batch.counters->listed, 1)] = batch.keys[i];
  }

  TableView table;
  BatchView batch;
  Key* erased;
};

// For each slot: empties it if its table is one of `doomed`, which is sorted.
struct VacateTables {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t slot) const {
    if (table.digests[slot] == 0) return;
    const TableId owner = table.OwnerAt(slot);
    uint32_t begin = 0;
    for (uint32_t end = count; begin < end;) {
      const uint32_t middle = (begin + end) / 2;
      if (doomed[middle] < owner) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    if (begin == count || doomed[begin] != owner) return;
    table.digests[slot] = 0;
    table.entries[slot].marks = 0;
  }

  TableView table;
  const TableId* doomed;
  uint32_t count;
};

// For each slot from `first`: lists it if it should go down. `listed` may pass `limit`.
struct ListDirty {
  // Whether the slot is in the quarter of its bucket that newcomers take first.
  EMBERTIER_DEVICE bool Cold(uint32_t slot) const {
    const uint32_t begin = slot - slot % kBucketSlots;
    const uint32_t width =
        table.capacity - begin < kBucketSlots ? table.capacity - begin : kBucketSlots;
    const uint64_t own = table.Coldness(table.entries[slot].stamp, table.entries[slot].marks);
    uint32_t ahead = 0;
    for (uint32_t other = begin; other < begin + width; ++other) {
      const uint64_t coldness =
          table.Coldness(table.entries[other].stamp, table.entries[other].marks);
      if (table.digests[other] == 0 || coldness > own || (coldness == own && other < slot)) ++ahead;
    }
    return ahead * 4 < width;
  }

  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    const uint32_t slot = first + i;
    // One write-down runs at a time, so kWriting here was left by one that could not finish.
    if ((table.entries[slot].marks & (kDirty | kWriting)) == 0) return;
    if (only_cold && !Cold(slot)) return;
    const uint32_t item = AtomicAdd(counters->listed, 1);
    if (item < limit) slots[item] = slot;
  }

  TableView table;
  Counters* counters;
  uint32_t* slots;
  uint32_t first;
  uint32_t limit;
  bool only_cold;
};

// For each listed place: copies the row out, and marks it as on its way down.
struct CopyOut {
  EMBERTIER_DEVICE void operator()(Tile tile, uint32_t item) const {
    CopyRow(tile, rows + size_t{item} * table.row_bytes, table.Row(places[item]), table.row_bytes);
    tile.Once([&] {
      Entry& entry = table.EntryAt(places[item]);
      keys[item] = entry.key;
      if (tables != nullptr) tables[item] = table.OwnerAt(places[item]);
      if (dirty != nullptr) dirty[item] = (entry.marks & kDirty) != 0 ? 1 : 0;
      entry.marks = (entry.marks & ~kDirty) | kWriting;
    });
  }

  TableView table;
  const uint32_t* places;
  Key* keys;
  TableId* tables;  // May be null.
  std::byte* rows;
  uint8_t* dirty;  // May be null.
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

// For each listed slot, after the write below. A row that changed meanwhile is dirty again already.
struct Settle {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t item) const {
    uint32_t& marks = table.entries[slots[item]].marks;
    marks = (marks & ~kWriting) | (written ? 0 : kDirty);
  }

  TableView table;
  const uint32_t* slots;
  bool written;
};

// For each slot: counts rows as `listed`, and `dirty`.
struct Census {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t slot) const {
    const uint32_t marks = table.entries[slot].marks;
    if (table.digests[slot] != 0 && (marks & kAbsent) == 0) AtomicAdd(counters->listed, 1);
    if ((marks & (kDirty | kWriting)) != 0) AtomicAdd(counters->dirty, 1);
  }

  TableView table;
  Counters* counters;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_INDEX_KERNELS_H_
