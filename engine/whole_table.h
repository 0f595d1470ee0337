// What looks at or changes a table's rows without going through its pipeline batch by batch.
#ifndef EMBERTIER_ENGINE_WHOLE_TABLE_H_
#define EMBERTIER_ENGINE_WHOLE_TABLE_H_

#include <memory>
#include <span>
#include <vector>

#include "engine/core.h"

namespace embertier {

// Cancelled if Config::interrupted says so.
absl::Status CheckInterrupt(const Config& config);

// These two need a pass, and a TryFlush, which gave `flushed`. Under kFreeze a scan shows one
// instant, and if `flushed` and versioned() it still does once the pass is released. Give Next rows
// aligned to 16 bytes.
absl::StatusOr<std::unique_ptr<RowScan>> ScanAll(Core& core, const TableGroup& tables,
                                                 bool flushed);
// Those of the distinct `keys` that exist, after a flush. There are some.
absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(Core& core, KeyList keys);

// Needs `maintenance`, and no pass. Other calls go on, unless the home takes no rows.
absl::StatusOr<uint64_t> EraseOldRows(Core& core, TableState& table, int64_t oldest_kept);

// Needs kExclusive.
absl::Status ClearTables(Core& core, Tables tables);

enum class Erasing { kAll, kDamaged };

// Needs kExclusive. Erases `keys`, or only the damaged among them, straight in the home. That is
// the slow way, for when the caches cannot do it: an ordinary erase reads the row, which may be
// damaged, and needs a slot for its tombstone, of which a full disk leaves none.
absl::Status EraseInHome(Core& core, TableState& table, std::span<const Key> keys, Erasing which);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_WHOLE_TABLE_H_
