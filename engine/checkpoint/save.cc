#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/file.h"
#include "base/paths.h"
#include "base/status.h"
#include "engine/checkpoint/deltas.h"
#include "engine/checkpoint/saver.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/snapshot/collection.h"

namespace embertier {
namespace {

absl::Status CheckSavable(const TableState& table, bool delta, bool flushed) {
  const ChangeLog::Lineage lineage = table.changes.lineage();
  if (!lineage.half_loaded.empty()) return HalfLoaded(lineage);
  if (!delta) return absl::OkStatus();
  if (FollowsHome(table.config))
    return Refuse("only the table that writes to Redis can save a delta");
  if (lineage.parent.empty()) {
    return Refuse("a delta needs an earlier save or load to build on; save a full snapshot first");
  }
  if (lineage.gap != Gap::kNone) return Refuse(Explain(lineage.gap), "; save a full snapshot");
  if (flushed) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "a delta needs the last tier to take the latest rows, and it is full or failing; save a full "
      "snapshot");
}

// Waiting keys go into a delta whole if they cannot have one of their own. All shards must agree on
// that, so there it takes a cause that they share.
bool SavesDelta(const TableState& table, const SaveOptions& options) {
  if (!options.delta || table.counts_for == nullptr) return options.delta;
  const ChangeLog::Lineage lineage = table.changes.lineage();
  if (lineage.parent.empty() || lineage.gap == Gap::kCleared) return false;
  return lineage.gap == Gap::kNone || table.config.shard.count > 1;
}

absl::Status CheckFolder(const SnapshotPlace& place) {
  if (place.folder.empty()) return absl::InvalidArgumentError("the snapshot's path is empty");
  RETURN_IF_ERROR(CheckNotUrl(place.folder));
  if (!place.folder_each) return absl::OkStatus();
  const auto names = ListDirectory(place.folder).value_or(std::vector<std::string>());
  if (std::ranges::count(names, snapshot::kManifestFile) == 0) return absl::OkStatus();
  return Refuse(place.folder.native(),
                " holds the snapshot of one table; give the collection a folder of its own");
}

}  // namespace

std::filesystem::path SnapshotPlace::FolderOf(const TableState& table) const {
  if (table.counts_for != nullptr) return FolderOf(*table.counts_for) / snapshot::kWaitingFolder;
  return folder_each ? folder / snapshot::TableFolder(table.config.name) : folder;
}

absl::Status SaveSnapshot(Core& core, const SnapshotPlace& named, const SaveOptions& options,
                          std::unique_lock<std::mutex>& maintenance) {
  const std::vector<TableState*> all = WithWaiting(named.tables);
  const SnapshotPlace place{all, named.folder, named.folder_each};
  RETURN_IF_ERROR(core.Check(place.tables, Wholeness::kWhole));
  RETURN_IF_ERROR(CheckFolder(place));
  if (!core.config.read_only) core.uncommitted = true;
  ASSIGN_OR_RETURN(Saver saver, Saver::Freeze(core));
  const uint64_t save = place.folder_each ? snapshot::NewShareId({}, 0) : 0;
  std::vector<int64_t> steps;
  std::vector<Saver::Order> orders;
  for (TableState* table : place.tables) {
    const bool delta = SavesDelta(*table, options);
    RETURN_IF_ERROR(table->Named(CheckSavable(*table, delta, saver.flushed())));
    steps.push_back(table->step);
    orders.push_back({.table = table, .folder = place.FolderOf(*table), .save = save});
    if (!delta) continue;
    orders.back().changes = table->changes.changes();
    orders.back().parent = table->changes.lineage().parent;
  }
  RETURN_IF_ERROR(saver.Begin(std::move(orders), options.run_id));
  const absl::Cleanup abandon = [&place] {
    for (TableState* table : place.tables) table->changes.AbandonSave();
  };
  for (TableState* table : place.tables) table->changes.BeginSave(KeyLimit(core, *table));
  ASSIGN_OR_RETURN(auto identities, saver.Write(maintenance));
  for (size_t i = 0; i < steps.size(); ++i) {
    TableState& table = *place.tables[i];
    table.changes.FinishSave(std::move(identities.at(table.number)));
    table.last_save.Set(steps[i]);
  }
  // The home has yet to learn of the next delta's parent.
  core.uncommitted = !core.config.read_only;
  if (core.home() == nullptr || core.versioned()) return absl::OkStatus();
  const Gate::Pass pass = core.gate.Enter(Gate::Mode::kFreeze);
  TellHome(core);
  return absl::OkStatus();
}

}  // namespace embertier
