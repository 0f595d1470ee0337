#include "engine/checkpoint/loader.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "base/guarded.h"
#include "base/status.h"
#include "base/text.h"
#include "engine/checkpoint/deltas.h"
#include "engine/whole_table.h"
#include "tiers/scans.h"

namespace embertier {

using snapshot::Manifest;

Loader::Loader(Core& core, const SnapshotPlace& place, const LoadOptions& options,
               VersionStamp version)
    : core_(core),
      place_(place),
      with_state_(options.state),
      version_(version),
      served_(version.number != 0 || core.config.read_only),
      all_(WithWaiting(place.tables)) {}

absl::Status Loader::Add(TableState& table, std::vector<Layer> layers) {
  snapshot::WarnIfIncomplete(layers.back().folder, layers.back().manifest);
  loads_.emplace_back(core_, table, std::move(layers), with_state_, served_);
  return table.waiting != nullptr ? AddWaiting(loads_.back()) : absl::OkStatus();
}

absl::Status Loader::AddWaiting(const TableLoad& load) {
  TableState& waiting = *load.table().waiting;
  if (!with_state_ || !load.manifest().has_waiting) {
    uncounted_.push_back(&waiting);
    return absl::OkStatus();
  }
  const std::filesystem::path folder = place_.FolderOf(waiting);
  absl::StatusOr<Manifest> manifest = snapshot::ReadManifest(folder);
  if (manifest.ok() && manifest->step != load.manifest().step)
    manifest = Refuse(folder.native(), " is of another save, as after one that was interrupted");
  if (!manifest.ok()) {
    return absl::Status(
        manifest.status().code(),
        absl::StrCat(manifest.status().message(),
                     "; a config without [admission] loads all but the counts of waiting keys"));
  }
  loads_.emplace_back(core_, waiting, std::vector<Layer>{{folder, *std::move(manifest)}},
                      with_state_, served_);
  return absl::OkStatus();
}

absl::Status Loader::Load() {
  const bool delta = loads_[0].is_delta();
  std::vector<bool> loaded(core_.tables().size());
  for (TableLoad& load : loads_) {
    if (load.is_delta() != delta && (!delta || load.table().counts_for == nullptr)) {
      return Refuse(place_.folder.native(),
                    " has both full snapshots and deltas; load each table from its own folder");
    }
    RETURN_IF_ERROR(load.CheckFit());
    loaded[load.table().number] = true;
  }
  for (TableState* table : place_.tables) {
    if (!loaded[table->number]) lacking_.push_back(table);
  }
  lacking_ = WithWaiting(lacking_);
  if (!core_.config.read_only) core_.uncommitted = true;
  return delta ? LoadDelta() : LoadFull();
}

// `rows_after` gives each table's size. A full load empties the tables that the folder lacks.
absl::Status Loader::CheckRoom(bool full, const RowsAfter& rows_after) const {
  const RowCount& any = all_[0]->count;
  uint64_t used = any.room() != nullptr ? any.room()->used.load() : 0;
  uint64_t rows = 0;
  for (const TableLoad& load : loads_) {
    ASSIGN_OR_RETURN(const uint64_t after, rows_after(load));
    rows += load.table().counts_for == nullptr ? after : 0;
    used += (after - load.table().count.rows()) * load.table().count.cost();
  }
  for (const TableState* table : lacking_)
    used -= full ? table->count.rows() * table->count.cost() : 0;
  for (const TableState* table : uncounted_) used -= table->count.rows() * table->count.cost();
  if (any.room() == nullptr || used <= any.room()->limit) return absl::OkStatus();
  return Within(absl::StrCat(place_.folder.native(), " would leave the ",
                             place_.folder_each ? "collection" : "table", " with ", rows, " rows"),
                any.Full());
}

// Erases all rows of `emptied`, and those that a full snapshot lacks. Needs a flush.
absl::Status Loader::EraseAllOthers(Tables emptied) {
  std::vector<TableState*> scanned(emptied.begin(), emptied.end());
  std::vector<const TableLoad*> load_of(core_.tables().size());
  for (const TableLoad& load : loads_) {
    if (load.is_delta()) continue;
    scanned.push_back(&load.table());
    load_of[load.table().number] = &load;
  }
  for (TableState* table : scanned) table->exports.EndAll("cleared or loaded");
  core_.expiry.Cancel(scanned);
  std::erase_if(scanned, [](const TableState* table) { return table->count.rows() == 0; });
  std::ranges::sort(scanned, {}, &TableState::number);
  for (const TableGroup& group : BySizeClass(scanned)) {
    ASSIGN_OR_RETURN(const std::unique_ptr<RowScan> scan, ScanAll(core_, group, /*flushed=*/true));
    const auto erase_others = [&](ScannedRows rows) {
      std::map<TableId, std::vector<Key>> gone;
      for (size_t i = 0; i < rows.size(); ++i) {
        const TableLoad* const load = load_of[rows.tables[i]];
        if (load == nullptr || !load->Has(rows.keys[i]))
          gone[rows.tables[i]].push_back(rows.keys[i]);
      }
      for (const auto& [table, keys] : gone)
        RETURN_IF_ERROR(EraseGently(core_, *core_.tables()[table], keys));
      return CheckInterrupt(core_.config);
    };
    RETURN_IF_ERROR(VisitRows(*scan, group.row_bytes, erase_others));
  }
  return absl::OkStatus();
}

// Needs kFreeze and a flush, or for kRefill kExclusive.
absl::Status Loader::Apply(Method method) {
  const Unfinished meanwhile = method == Method::kRefill  ? Unfinished::kFullLoad
                               : method == Method::kDelta ? Unfinished::kDeltaLoad
                               : served_                  ? Unfinished::kServedOverwrite
                                                          : Unfinished::kOverwrite;
  std::vector<TableState*> emptied = uncounted_;
  if (method != Method::kDelta) emptied.insert(emptied.end(), lacking_.begin(), lacking_.end());
  for (TableLoad& load : loads_) load.Begin(meanwhile);
  for (TableState* table : emptied) table->unfinished = meanwhile;
  // Redis learns of the load before any row changes, in case this process dies in it.
  RETURN_IF_ERROR(core_.PublishState());
  core_.uncommitted = !core_.config.read_only;
  // Erasures come first, since they may make the room for the rest.
  RETURN_IF_ERROR(method == Method::kRefill ? core_.ClearTiers(all_) : EraseAllOthers(emptied));
  for (TableLoad& load : loads_) RETURN_IF_ERROR(load.EraseRows());
  for (TableLoad& load : loads_) RETURN_IF_ERROR(load.WriteRows());
  RETURN_IF_ERROR(core_.Flush());
  for (TableLoad& load : loads_) load.Finish();
  for (TableState* table : emptied) {
    table->step = 0;
    table->accumulations = 0;
    table->changes.NoteCleared();
    table->unfinished = Unfinished::kNothing;
  }
  for (TableState* table : place_.tables) table->versions.SetLoaded(version_);
  TellHome(core_);
  return absl::OkStatus();
}

// Whether clearing the tables undoes a load, before anybody has seen it. Then one pass over the
// files both checks and loads them.
bool Loader::CanUndo() const {
  return std::ranges::all_of(loads_, &TableLoad::has_one_layer) &&
         (core_.home() == nullptr || core_.versioned()) &&
         std::ranges::all_of(all_, [](const TableState* table) {
           const ChangeLog::Lineage lineage = table->changes.lineage();
           return table->count.rows() == 0 && lineage.parent.empty() &&
                  lineage.half_loaded.empty() && table->unfinished == Unfinished::kNothing;
         });
}

// Whether anybody may be reading rows that are worth keeping until the new ones are there.
bool Loader::CanOverwrite() const {
  const auto has_rows = [](const TableState* table) { return table->count.rows() != 0; };
  const auto lost_rows = [](const TableState* table) {
    return table->unfinished == Unfinished::kFullLoad || table->unfinished == Unfinished::kClear;
  };
  return (served_ || (core_.home() != nullptr && !core_.versioned())) &&
         std::ranges::any_of(all_, has_rows) && std::ranges::none_of(all_, lost_rows);
}

absl::Status Loader::LoadFull() {
  for (const TableLoad& load : loads_) RETURN_IF_ERROR(load.CheckParts());
  const bool first = version_.number == 0 || place_.tables[0]->versions.loaded().number == 0;
  const bool drops_rows = std::ranges::any_of(
      lacking_, [](const TableState* table) { return table->count.rows() != 0; });
  RETURN_IF_ERROR(ReplaceRows());
  // A replica has heard the rest with its first version.
  if (!first && !drops_rows) return absl::OkStatus();
  for (const TableLoad& load : loads_) load.WarnOfDifferences();
  std::vector<std::string> names;
  names.reserve(lacking_.size());
  for (const TableState* table : lacking_) {
    if (table->counts_for == nullptr) names.push_back(table->config.name);
  }
  if (!names.empty())
    LogInfo(absl::StrCat(place_.folder.native(), " lacks ", SomeNames(names),
                         ", so the collection starts empty there"));
  return absl::OkStatus();
}

absl::Status Loader::ReplaceRows() {
  if (CanUndo()) {
    const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kExclusive);
    if (CanUndo()) return FillEmptyTables();
  }
  const bool overwrite = CanOverwrite();
  for (TableLoad& load : loads_) RETURN_IF_ERROR(load.Survey(overwrite || !load.has_one_layer()));
  RETURN_IF_ERROR(CheckRoom(/*full=*/true, &TableLoad::rows));
  if (overwrite) {
    const Gate::Pass pass =
        core_.gate.Enter(served_ ? Gate::Mode::kFreeze : Gate::Mode::kExclusive);
    RETURN_IF_ERROR(core_.Flush());
    RETURN_IF_ERROR(core_.PublishState());
    absl::Status status = Apply(Method::kOverwrite);
    // Only a clear gets past rows that are damaged in the home.
    if (!absl::IsDataLoss(status) || absl::StrContains(status.message(), snapshot::kWayOut))
      return status;
    LogWarning(absl::StrCat(core_.title(), " is cleared before it is loaded: ", status.message()));
    for (TableLoad& load : loads_) RETURN_IF_ERROR(load.Survey(!load.has_one_layer()));
  }
  const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kExclusive);
  // A home that is away or full fails the load before it begins.
  RETURN_IF_ERROR(core_.versioned() ? core_.Flush() : core_.PublishState());
  return Apply(Method::kRefill);
}

absl::Status Loader::FillEmptyTables() {
  if (core_.config.shard.count == 1) {
    RETURN_IF_ERROR(
        CheckRoom(/*full=*/true, [](const TableLoad& load) { return load.manifest().rows(); }));
  }
  std::vector<StoredChanges> before;
  before.reserve(all_.size());
  for (const TableState* table : all_) before.push_back(table->changes.Store());
  absl::Status status = Guarded([this] { return Apply(Method::kRefill); });
  if (status.ok() || !ClearTables(core_, all_).ok()) return status;
  for (size_t i = 0; i < before.size(); ++i) all_[i]->changes.Restore(std::move(before[i]));
  return status;
}

absl::Status Loader::LoadDelta() {
  const Gate::Pass pass = core_.gate.Enter(Gate::Mode::kFreeze);
  RETURN_IF_ERROR(core_.Flush());
  std::vector<TableLoad> needed;
  bool next = false;
  for (TableLoad& load : loads_) {
    // Waiting keys that come whole go with their table, which is just before them.
    if (load.is_delta()) {
      ASSIGN_OR_RETURN(next, load.DeltaIsNext());
    }
    if (next) needed.push_back(std::move(load));
  }
  loads_.swap(needed);
  if (loads_.empty() && version_.number == 0) return absl::OkStatus();
  for (TableLoad& load : loads_) RETURN_IF_ERROR(load.Survey(/*keep_keys=*/true));
  // Only a home that is close to its capacity pays for the exact count.
  const auto at_most = [](const TableLoad& load) {
    return load.table().count.rows() + load.rows();
  };
  if (!CheckRoom(/*full=*/false, at_most).ok())
    RETURN_IF_ERROR(CheckRoom(/*full=*/false, &TableLoad::CountRowsAfter));
  return Apply(Method::kDelta);
}

}  // namespace embertier
