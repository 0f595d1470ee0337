#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/paths.h"
#include "base/status.h"
#include "engine/checkpoint/deltas.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/snapshot/collection.h"
#include "engine/whole_table.h"
#include "tiers/scans.h"

namespace embertier {
namespace {

using snapshot::Owns;
using snapshot::Writers;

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

// A save's view of its tables at one instant, and their way into the writers.
class Saver {
 public:
  Saver(Core& core, const SnapshotPlace& place)
      : core_(core), place_(place), since_(core.tables().size()) {}

  // Under kFreeze.
  absl::Status Begin(const SaveOptions& options, bool flushed) {
    std::vector<TableState*> scanned;
    std::map<size_t, KeyList> listed;  // By size class.
    for (TableState* table : place_.tables) {
      std::optional<std::vector<Key>> written = AddTarget(*table, options);
      if (!written) {
        scanned.push_back(table);
      } else if (!written->empty()) {
        listed[table->size_class].append(*written, table->number);
      }
    }
    for (const TableGroup& group : BySizeClass(scanned)) {
      ASSIGN_OR_RETURN(scans_.emplace_back(nullptr, group.row_bytes).first,
                       ScanAll(core_, group, flushed));
    }
    for (auto& [size_class, keys] : listed) {
      const size_t row_bytes = core_.tables()[keys.tables[0]]->spec.layout.row_bytes();
      ASSIGN_OR_RETURN(scans_.emplace_back(nullptr, row_bytes).first,
                       ScanOnly(core_, std::move(keys)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::map<TableId, snapshot::Identity>> Write() {
    ASSIGN_OR_RETURN(Writers writers, Writers::Begin(std::move(targets_), place_.folder_each));
    const ShardConfig& shard = core_.config.shard;
    uint64_t foreign = 0;
    const auto copy = [&](ScannedRows rows) {
      RETURN_IF_ERROR(CheckInterrupt(core_.config));
      rows.Keep([&](size_t i) {
        if (RowLayout::Meta(rows.row(i)).epoch < since_[rows.tables[i]]) return false;
        foreign += Owns(shard, rows.keys[i]) ? 0 : 1;
        return Owns(shard, rows.keys[i]);
      });
      return writers.Append(rows.span(), rows.rows, rows.row_bytes);
    };
    for (auto& [scan, row_bytes] : scans_) {
      RETURN_IF_ERROR(VisitRows(*scan, row_bytes, copy));
      scan.reset();
    }
    if (foreign > 0) {
      LogWarning(absl::StrCat("shard ", shard.rank, " of ", shard.count, " did not save ", foreign,
                              " keys that belong to other shards; route keys by shard_of, or set "
                              "[shard] by = \"caller\""));
    }
    RETURN_IF_ERROR(CheckInterrupt(core_.config));
    return writers.Finish();
  }

 private:
  // Gives the keys to save, unless it takes a scan to find them.
  std::optional<std::vector<Key>> AddTarget(const TableState& table, const SaveOptions& options) {
    const Config& config = table.config;
    const bool delta = SavesDelta(table, options);
    Writers::Target& target = targets_.emplace_back(Writers::Target{
        .table = table.number,
        .folder = place_.FolderOf(table),
        .manifest = {.name = config.name,
                     .schema = {config.dim, config.dtype, table.spec.slots, delta},
                     .optimizer = config.optimizer,
                     .initializer = config.initializer,
                     .seed = config.seed,
                     .step = (table.counts_for != nullptr ? *table.counts_for : table).step.load(),
                     .accumulations = table.accumulations.load(),
                     .shard_count = config.shard.count,
                     .shard_by = config.shard.by},
        .options = {.rank = config.shard.rank,
                    .run_id = std::string(options.run_id),
                    .expected_rows = table.count.rows()}});
    target.manifest.has_waiting = table.waiting != nullptr;
    if (!delta) return std::nullopt;
    target.manifest.parent = table.changes.lineage().parent;
    ChangeLog::Changes changes = table.changes.changes();
    std::erase_if(changes.erased, [&](Key key) { return !Owns(config.shard, key); });
    target.options.erased = std::move(changes.erased);
    target.options.expected_rows.reset();
    if (changes.written) target.options.expected_rows = changes.written->size();
    since_[table.number] = changes.written ? 0 : changes.since;
    return std::move(changes.written);
  }

  Core& core_;
  const SnapshotPlace& place_;
  std::vector<uint32_t> since_;  // By table: rows of earlier epochs are left out.
  std::vector<Writers::Target> targets_;
  std::vector<std::pair<std::unique_ptr<RowScan>, size_t>> scans_;  // With their row_bytes.
};

absl::Status CheckFolder(const SnapshotPlace& place) {
  if (place.folder.empty()) return absl::InvalidArgumentError("the snapshot's path is empty");
  RETURN_IF_ERROR(CheckNotUrl(place.folder));
  std::error_code ignored;
  if (!place.folder_each || !exists(place.folder / snapshot::kManifestFile, ignored))
    return absl::OkStatus();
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
  core.FlushAhead(/*sync=*/false).IgnoreError();
  Gate::Pass pass = core.gate.Enter(Gate::Mode::kFreeze);
  RETURN_IF_ERROR(core.RefreshNotes());
  ASSIGN_OR_RETURN(const bool flushed, core.TryFlush());
  std::vector<int64_t> steps;
  for (const TableState* table : place.tables) {
    RETURN_IF_ERROR(table->Named(CheckSavable(*table, SavesDelta(*table, options), flushed)));
    steps.push_back(table->step);
  }
  Saver saver(core, place);
  RETURN_IF_ERROR(saver.Begin(options, flushed));
  const absl::Cleanup abandon = [&place] {
    for (TableState* table : place.tables) table->changes.AbandonSave();
  };
  for (TableState* table : place.tables) table->changes.BeginSave(KeyLimit(core, *table));
  const bool frozen = !core.versioned() || !flushed;
  if (!frozen) {
    pass.Release();
    maintenance.unlock();
  }

  ASSIGN_OR_RETURN(auto identities, saver.Write());
  if (!frozen) maintenance.lock();
  for (size_t i = 0; i < steps.size(); ++i) {
    TableState& table = *place.tables[i];
    table.changes.FinishSave(std::move(identities.at(table.number)));
    table.last_save.Set(steps[i]);
  }
  // The home has yet to learn of the next delta's parent.
  core.uncommitted = !core.config.read_only;
  if (frozen) TellHome(core);
  return absl::OkStatus();
}

}  // namespace embertier
