#include "engine/whole_table.h"

#include <algorithm>
#include <functional>

#include "base/pages.h"
#include "base/status.h"
#include "engine/unflushed_scan.h"
#include "kernels/dedup.h"
#include "tiers/scans.h"

namespace embertier {
namespace {

// Needs kExclusive. It works on a full disk.
absl::Status EraseOldInHome(Core& core, TableState& table, int64_t oldest_kept) {
  ASSIGN_OR_RETURN(const std::unique_ptr<RowScan> scan,
                   ScanAll(core, table.group(), /*flushed=*/false));
  return VisitRows(*scan, table.spec.layout.row_bytes(), [&](ScannedRows some) {
    RETURN_IF_ERROR(CheckInterrupt(table.config));
    some.Keep([&](size_t i) { return RowLayout::Meta(some.row(i)).step < oldest_kept; });
    table.keys_expired += some.size();
    return EraseInHome(core, table, some.keys, Erasing::kAll);
  });
}

}  // namespace

absl::Status CheckInterrupt(const Config& config) {
  if (config.interrupted && config.interrupted()) return absl::CancelledError("interrupted");
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<RowScan>> ScanAll(Core& core, const TableGroup& tables,
                                                 bool flushed) {
  if (core.home() == nullptr) return core.host_cache(tables.size_class).Scan(tables.numbers);
  if (flushed) return core.stores()->Scan(tables.numbers);
  return ScanUnflushed(core.tiers(tables.size_class), *core.stores(), tables);
}

absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(Core& core, KeyList keys) {
  if (core.home() != nullptr) return core.stores()->ScanOnly(std::move(keys));
  const TableState& any = *core.tables()[keys.tables[0]];
  return ScanListed(std::move(keys), any.spec.layout.row_bytes(),
                    std::bind_front(&CacheStack::Peek, &core.tiers(any.size_class)));
}

absl::StatusOr<uint64_t> EraseOldRows(Core& core, TableState& table, int64_t oldest_kept) {
  const std::vector<TableState*> both = WithWaiting(core.tables().subspan(table.number, 1));
  absl::Status status = core.expiry.Finish(both, /*interruptible=*/true);
  const uint64_t before = table.keys_expired;
  if (status.ok()) {
    {
      const std::lock_guard turn(table.admitting);
      core.expiry.Start(table, oldest_kept);
    }
    status = core.expiry.Finish(both, /*interruptible=*/true);
    if (status.ok()) return table.keys_expired - before;
    core.expiry.Cancel(both);
  }
  if (absl::IsCancelled(status)) return status;
  const Gate::Pass pass = core.gate.Enter(Gate::Mode::kExclusive);
  ASSIGN_OR_RETURN(const bool flushed, core.TryFlush());
  if (flushed) return status;
  for (TableState* each : both) RETURN_IF_ERROR(EraseOldInHome(core, *each, oldest_kept));
  return table.keys_expired - before;
}

absl::Status ClearTables(Core& core, Tables tables) {
  // A Redis that is away shows it here, before anything has changed. A full one can still clear.
  if (const absl::Status reached = core.PublishState(); !absl::IsResourceExhausted(reached)) {
    RETURN_IF_ERROR(reached);
  }
  for (TableState* table : tables) table->unfinished = Unfinished::kClear;
  RETURN_IF_ERROR(core.ClearTiers(tables));
  for (TableState* table : tables) {
    table->changes.NoteCleared();
    table->unfinished = Unfinished::kNothing;
  }
  return absl::OkStatus();
}

absl::Status EraseInHome(Core& core, TableState& table, std::span<const Key> keys, Erasing which) {
  const size_t row_bytes = table.spec.layout.row_bytes();
  const size_t piece = std::max<size_t>((size_t{1} << 20) / row_bytes, 1);
  ASSIGN_OR_RETURN(const Pages rows, Pages::Map(piece * row_bytes));
  CacheStack& tiers = core.tiers(table.size_class);
  const std::vector<TableId> numbers(piece, table.number);
  Dedup distinct;
  uint64_t damaged = 0;
  for (size_t first = 0; first < keys.size(); first += piece) {
    distinct.Run(keys.subspan(first, std::min(piece, keys.size() - first)));
    std::vector<uint8_t> found(distinct.keys().size());
    RETURN_IF_ERROR(tiers.Peek({distinct.keys().keys, numbers.data()}, rows.data(), found.data()));
    std::vector<Key> erased;
    uint64_t present = 0;
    for (size_t i = 0; i < found.size(); ++i) {
      // An absent key too: its tombstone may be stuck in a cache, with its row still in the home.
      if (which == Erasing::kDamaged && found[i] != kDamagedRow) continue;
      erased.push_back(distinct.keys()[i]);
      present += found[i] != 0 ? 1 : 0;
      damaged += found[i] == kDamagedRow ? 1 : 0;
    }
    if (erased.empty()) continue;
    core.uncommitted = true;
    RETURN_IF_ERROR(tiers.EraseThrough({erased, numbers.data()}));
    table.count.Remove(std::min(present, table.count.rows()));
  }
  if (damaged > 0) table.Warn("gave up ", damaged, " damaged rows, with their optimizer state");
  return absl::OkStatus();
}

}  // namespace embertier
