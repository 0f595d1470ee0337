// Kernels that find keys in the table, and remove them. A kernel is a struct of arguments whose
// call operator does one item. Tiles share nothing but atomics: a kernel that reads keys and
// digests is never the one that writes them.
#ifndef EMBERTIER_KERNELS_GPU_INDEX_KERNELS_H_
#define EMBERTIER_KERNELS_GPU_INDEX_KERNELS_H_

#include <cstdint>

#include "kernels/gpu/views.h"

namespace embertier::gpu {

// Position i uses the row at `place`. One position for each row does the counting.
EMBERTIER_DEVICE void Use(const TableView& table, const BatchView& batch, uint32_t i,
                          uint32_t place, Touch touch) {
  uint32_t& marks = table.EntryAt(place).marks;
  const uint32_t before = AtomicLoad(marks);
  batch.found[i] = (before & kAbsent) == 0 ? 1 : 0;
  if (touch == Touch::kNone) return;
  if (table.Pin(place)) {
    const uint32_t change = table.Touched(before, touch) - before;
    if (change != 0) AtomicAdd(marks, change);
    if (batch.creates && (before & kAbsent) != 0) batch.CountAbsent(i);
  } else if (batch.creates) {
    Raise(batch.counters->repeats);
  }
  table.CountOccurrence(place, touch);
}

// For each position: sets `places` and `found`, and lists the distinct misses.
struct Find {
  EMBERTIER_DEVICE uint32_t Slot(uint32_t i) const {
    const Key key = batch.keys[i];
    const TableId owner = batch.TableOf(i);
    if (i < hint_count && table.HasAt(hints[i], key, owner)) return hints[i];
    return table.SlotOf(key, owner);
  }

  // The first position to come stands for its key.
  EMBERTIER_DEVICE void Miss(uint32_t i) const {
    AtomicAdd(batch.counters->missing, 1);
    uint32_t seen = 0;
    batch.Enter(i, seen);
    batch.leaders[i] = seen == BatchView::kEmptyCell ? i : batch.Rank(seen);
    if (seen != BatchView::kEmptyCell) return;
    const uint32_t miss = AtomicAdd(batch.counters->listed, 1);
    misses.keys[miss] = batch.keys[i];
    if (misses.tables != nullptr) misses.tables[miss] = batch.TableOf(i);
    if (misses.leaders != nullptr) misses.leaders[miss] = i;
    misses.index[i] = miss;
  }

  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (batch.positions != nullptr) batch.positions[i] = i;
    if (batch.Skips(i)) {
      batch.places[i] = kSkipped;
      batch.found[i] = 1;
      return;
    }
    uint32_t slot = Slot(i);
    if (slot != kMissing) {
      const Entry& entry = table.entries[slot];
      if ((AtomicLoad(entry.marks) & kFilling) != 0) {
        AtomicAdd(batch.counters->missing, 1);
        Raise(batch.counters->filling);
      } else if (table.expiring && RowLayout::Meta(table.Row(slot)).step <= stale_until) {
        // Claim gives the key this slot again.
        if (touch != Touch::kNone) table.Pin(slot);
        slot = kMissing;
      }
    }
    batch.places[i] = slot;
    if (touch == Touch::kPrefetch) {
      if (slot == kMissing ||
          table.now - AtomicLoad(table.entries[slot].stamp) >= table.now - asked_at) {
        Raise(batch.counters->awaited);
      }
    } else if (slot != kMissing) {
      Use(table, batch, i, slot, touch);
    }
    if (slot != kMissing) return;
    batch.found[i] = 0;
    Miss(i);
  }

  TableView table;
  BatchView batch;
  MissView misses;
  Touch touch;
  int64_t stale_until;
  uint32_t asked_at;  // The tick, for a prefetch.
  // The places of the last lookup. An update of the same keys checks them, and needs no probe.
  const uint32_t* hints;
  uint32_t hint_count;
};

// For each position of a prefetch. One that its lookup has overtaken must hold no slots.
struct Reserve {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (batch.counters->awaited != 0 && batch.places[i] != kMissing)
      Use(table, batch, i, batch.places[i], Touch::kPrefetch);
  }

  TableView table;
  BatchView batch;
};

// For each position, after Install: gives the misses their places. Other calls have run since Find,
// so it looks at the hits again, if they were pinned.
struct Locate {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    uint32_t place = batch.places[i];
    if (place == kMissing) {
      batch.places[i] = place = misses.places[misses.index[batch.leaders[i]]];
      table.CountOccurrence(place, touch);
    } else if (place == kSkipped || touch == Touch::kNone) {
      return;
    }
    Use(table, batch, i, place, batch.creates ? Touch::kPin : Touch::kNone);
  }

  TableView table;
  BatchView batch;
  MissView misses;
  Touch touch;
};

// For each position: the first or the last of a key's is to write its row. A batch of distinct keys
// has nothing to do here.
struct ElectWriters {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    if (batch.Blocked() || batch.counters->repeats == 0 || batch.Skips(i)) return;
    uint32_t seen = 0;
    const uint32_t cell = batch.leaders[i] = batch.Enter(i, seen);
    if (seen != BatchView::kEmptyCell && batch.Rank(i) < seen)
      AtomicMin(batch.cells[cell], batch.Rank(i));
  }

  BatchView batch;
};

// For each position: empties the slot of a row that was last written at `last_step` or before, and
// lists its key.
struct Vacate {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t i) const {
    const uint32_t slot = batch.places[i];
    if (slot >= table.capacity || RowLayout::Meta(table.Row(slot)).step > last_step) return;
    uint32_t& marks = table.entries[slot].marks;
    if ((AtomicLoad(marks) & kAbsent) != 0 || AtomicExchange(marks, 0) == 0) return;
    table.digests[slot] = 0;
    erased[AtomicAdd(batch.counters->listed, 1)] = batch.keys[i];
  }

  TableView table;
  BatchView batch;
  Key* erased;
  int64_t last_step;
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

// For each slot: counts rows as `listed`, and `dirty`.
struct Census {
  EMBERTIER_DEVICE void operator()(Tile, uint32_t slot) const {
    const uint32_t marks = table.entries[slot].marks;
    if ((marks & (kTaken | kAbsent)) == kTaken) AtomicAdd(counters->listed, 1);
    if ((marks & kDirty) != 0) AtomicAdd(counters->dirty, 1);
  }

  TableView table;
  Counters* counters;
};

}  // namespace embertier::gpu

#endif  // EMBERTIER_KERNELS_GPU_INDEX_KERNELS_H_
