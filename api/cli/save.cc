// `embertier save`: makes a snapshot from SSD directories without opening their tables, or from
// what is left of a damaged snapshot.
#include <algorithm>
#include <map>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "api/cli/commands.h"
#include "api/cli/salvage.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/stored_shards.h"
#include "api/cli/stored_tables.h"
#include "api/cli/terminal.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "embertier/table.h"
#include "engine/config/tables.h"
#include "engine/probe.h"
#include "engine/snapshot/collection.h"
#include "kernels/row_spec.h"
#include "tiers/scans.h"

namespace embertier::cli {
namespace {

namespace fs = std::filesystem;
using snapshot::Manifest;
using snapshot::Writers;

struct Saved {
  std::optional<CommitInfo> commit;  // Of the first shard that has one.
  std::vector<std::string> left_out;
};

// Writes a share for each shard, as the job's own save would have.
class Saver {
 public:
  Saver(Config config, fs::path folder, bool skip_damaged, DamageList& damage)
      : config_(std::move(config)),
        folder_(std::move(folder)),
        skip_damaged_(skip_damaged),
        damage_(damage) {
    for (Config& table : ConfigsOfStoredTables(config_)) {
      const std::string name = StoredName(config_, table);
      tables_[name] = std::move(table);
    }
  }

  absl::StatusOr<Saved> Run(const std::optional<std::string>& wanted) {
    ASSIGN_OR_RETURN(shards_, ListShards(config_, damage_));
    for (const StoredShard& shard : shards_) {
      if (shard.status.ok()) continue;
      if (!skip_damaged_) {
        return WithAdvice(shard.status,
                          "bring the directories of all shards under one [ssd] path, or "
                          "add --skip-damaged to leave this one out");
      }
      damage_.Add(shard.folder, WithAdvice(shard.status, "the shard is left out"));
    }
    std::vector<CommitInfo> commits;
    for (bool readable = false; !readable;) {
      ASSIGN_OR_RETURN(commits, Choose(wanted));
      ASSIGN_OR_RETURN(readable, Examine(commits, wanted.has_value()));
    }
    if (steps_.empty()) {
      return absl::FailedPreconditionError(
          absl::StrCat(config_.ssd->path.native(), " has none of the config's tables, but ",
                       SomeNames(std::vector(others_.begin(), others_.end()))));
    }

    CatchInterrupts();
    absl::Cleanup take_back = [&] {
      for (const auto& [name, table] : tables_) {
        snapshot::PendingSave::Abandon(FolderOf(folder_, name), run_id_);
        TakeBack(folder_, name);
      }
    };
    size_t ahead = 0;
    for (size_t rank = 0; rank < shards_.size(); ++rank) {
      const StoredShard& shard = shards_[rank];
      RETURN_IF_ERROR(SaveShare(shard, commits[rank].id));
      if (shard.status.ok() && shard.commits.back() != commits[rank]) ++ahead;
    }
    std::move(take_back).Cancel();
    if (ahead > 0 && !wanted) {
      LogWarning(absl::StrCat("shards with a later commit, which not all have: ", ahead));
    }
    if (foreign_ > 0) {
      LogWarning(
          absl::StrCat("keys that were stored by a shard that does not own them, and are "
                       "left out: ",
                       foreign_));
    }
    Saved saved{*std::ranges::find_if(commits, &CommitInfo::id), {others_.begin(), others_.end()}};
    if (!saved.left_out.empty()) {
      LogWarning(absl::StrCat("stored tables that the config lacks, and that are left out: ",
                              SomeNames(saved.left_out)));
    }
    return saved;
  }

 private:
  absl::StatusOr<std::vector<CommitInfo>> Choose(const std::optional<std::string>& wanted) const {
    auto commits = CommonCommit(shards_, wanted);
    if (!absl::IsFailedPrecondition(commits.status()) || damage_.empty()) return commits;
    return absl::DataLossError(absl::StrCat(
        damage_.text(), commits.status().message(),
        "\nname a damaged commit with --commit and --skip-damaged to save the other shards of it"));
  }

  // Whether the config's tables are whole in a shard's commit, and stored as the config has them.
  absl::Status Survey(const StoredShard& shard, uint64_t commit_id) {
    ASSIGN_OR_RETURN(const auto stored,
                     CommitReader::Open(*config_.ssd, shard, commit_id,
                                        [](const Damage&, const std::string&) {}));
    for (const Catalog::Entry& table : stored->tables()) {
      const auto own = tables_.find(table.name);
      if (own == tables_.end()) {
        if (!table.name.ends_with(kWaitingSuffix)) others_.insert(table.name);
        continue;
      }
      const StoreSpec spec = PlainSpecOf(own->second);
      if (table.layout != spec.layout || table.row_bytes != spec.row_bytes) {
        return absl::FailedPreconditionError(absl::StrCat(
            "table ", Quoted(table.name), " is stored with rows of ", table.layout,
            ", but the config has ", spec.layout,
            "; restore the old settings, or take the table out of the config to save the others"));
      }
      RETURN_IF_ERROR(NotesOfWholeTable(table).status());
      steps_.try_emplace(table.name, table.state.step);
      steps_.try_emplace(table.name + std::string(kWaitingSuffix), table.state.step);
    }
    return absl::OkStatus();
  }

  // Whether all can be opened. One that cannot is an error, or else is struck from its shard.
  absl::StatusOr<bool> Examine(const std::vector<CommitInfo>& commits, bool only_these) {
    steps_.clear();
    others_.clear();
    for (size_t rank = 0; rank < shards_.size(); ++rank) {
      StoredShard& shard = shards_[rank];
      if (!shard.status.ok()) continue;
      absl::Status status =
          Within(absl::StrCat("commit ", Describe(commits[rank]), " of ", shard.folder),
                 Survey(shard, commits[rank].id));
      if (status.ok()) continue;
      if (!IsDamage(status)) return status;
      if (!skip_damaged_) {
        return WithAdvice(status, "add --skip-damaged to take the newest commit that can be read");
      }
      std::erase(shard.commits, commits[rank]);
      if (only_these || shard.commits.empty()) shard.status = status;
      damage_.Add(shard.folder,
                  shard.status.ok() ? status : WithAdvice(status, "the shard is left out"));
      return false;
    }
    return true;
  }

  // `stored` has only a name if the shard lacks the table, or is left out.
  absl::StatusOr<Writers::Target> TargetOf(const StoredShard& shard, const Catalog::Entry& stored) {
    const Config& config = tables_.at(stored.name);
    ASSIGN_OR_RETURN(const Notes notes, NotesOfWholeTable(stored));
    const std::optional<uint64_t> seed = notes.origin ? notes.origin->seed : config.seed;
    if (seed != config.seed) {
      LogWarning(absl::StrCat(shard.folder, " was written as table ", Quoted(notes.origin->name),
                              " with seed ", *seed,
                              ", which the snapshot takes; the config has seed ", *config.seed));
    }
    Writers::Target target{
        .table = stored.id,
        .folder = FolderOf(folder_, stored.name),
        .manifest = {.name = config.name,
                     .schema = {config.dim, config.dtype, SlotsOf(config.optimizer, config.dim)},
                     .optimizer = config.optimizer,
                     .initializer = config.initializer,
                     .seed = seed,
                     .step = stored.state.step,
                     .accumulations = notes.accumulations,
                     .shard_count = shard.spec.shard.count,
                     .shard_by = config_.shard.by},
        .options = {
            .rank = shard.spec.shard.rank, .run_id = run_id_, .expected_rows = stored.state.rows}};
    target.manifest.has_waiting = tables_.contains(stored.name + std::string(kWaitingSuffix));
    return target;
  }

  // The tables of `stored`, and an empty one for each other of the config.
  absl::StatusOr<Writers> BeginShare(const StoredShard& shard,
                                     const std::vector<Catalog::Entry>& stored) {
    std::vector<Writers::Target> targets;
    std::set<std::string> begun;
    for (const Catalog::Entry& table : stored) {
      ASSIGN_OR_RETURN(targets.emplace_back(), TargetOf(shard, table));
      begun.insert(table.name);
    }
    for (const auto& [name, table] : tables_) {
      if (begun.contains(name)) continue;
      const Catalog::Entry empty{.name = name,
                                 .id = static_cast<TableId>(kLastingIds + targets.size()),
                                 .state = {.step = steps_[name]}};
      ASSIGN_OR_RETURN(targets.emplace_back(), TargetOf(shard, empty));
      targets.back().manifest.incomplete = !shard.status.ok();
    }
    return Writers::Begin(std::move(targets), /*together=*/!config_.tables.empty());
  }

  absl::Status SaveShare(const StoredShard& shard, uint64_t commit_id) {
    if (!shard.status.ok()) {
      ASSIGN_OR_RETURN(Writers writers, BeginShare(shard, {}));
      return writers.Finish().status();
    }
    const uint64_t lost_before = damage_.lost_rows();
    ASSIGN_OR_RETURN(const auto commit,
                     CommitReader::Open(*config_.ssd, shard, commit_id, damage_.sink()));
    std::vector<Catalog::Entry> stored = commit->tables();
    std::erase_if(stored, [&](const auto& table) { return !tables_.contains(table.name); });
    ASSIGN_OR_RETURN(Writers writers, BeginShare(shard, stored));
    const ShardConfig place{shard.spec.shard.rank, shard.spec.shard.count, config_.shard.by};
    const auto copy = [&](ScannedRows some) {
      RETURN_IF_ERROR(CheckInterrupt());
      if (damage_.lost_rows() > 0) RETURN_IF_ERROR(CheckMayLose());
      const size_t read = some.size();
      some.Keep([&](size_t i) { return snapshot::Owns(place, some.keys[i]); });
      foreign_ += read - some.size();
      return writers.Append(some.span(), some.rows, some.row_bytes);
    };
    ASSIGN_OR_RETURN(const RowCounts intact,
                     commit->Visit(absl::StrCat("saving shard ", place.rank), stored, copy));
    const bool lost = damage_.lost_rows() > lost_before;
    if (lost) RETURN_IF_ERROR(CheckMayLose());
    for (const Catalog::Entry& table : stored) {
      // Without its notes, a commit's count of accumulate calls is not known.
      if ((lost && intact.at(table.id) != table.state.rows) || table.state.notes.empty()) {
        RETURN_IF_ERROR(CheckMayLose());
        writers.of(table.id).MarkIncomplete();
      }
    }
    return writers.Finish().status();
  }

  absl::Status CheckMayLose() const {
    if (skip_damaged_) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(
        damage_.text(), "nothing was saved; add --skip-damaged to leave out what cannot be read"));
  }

  const Config config_;
  const fs::path folder_;
  const bool skip_damaged_;
  const std::string run_id_ = snapshot::Hex(snapshot::NewShareId({}, 0));
  DamageList& damage_;
  std::map<std::string, Config> tables_;  // By name; a plain table has none.
  std::vector<StoredShard> shards_;
  std::map<std::string, int64_t> steps_;  // Of those that are stored, in the first shard with each.
  std::set<std::string> others_;          // The stored tables that the config lacks.
  uint64_t foreign_ = 0;
};

absl::StatusOr<Saved> SaveHome(const Arguments& arguments, DamageList& damage) {
  if (arguments.Has("--keep-unchecked")) {
    return UsageError("--keep-unchecked is for a snapshot; a table knows which rows are damaged");
  }
  const std::string path = arguments.Text("CONFIG");
  ASSIGN_OR_RETURN(Config config, LoadConfig(path));
  if (!config.ssd) {
    return absl::FailedPreconditionError(
        absl::StrCat(path, " has no [ssd] tier, so it has no commits; open the ",
                     config.tables.empty() ? "table" : "collection", ", and call its save"));
  }
  config.read_only = false;  // Which would leave the optimizer's state behind.
  return Saver(WithDefaults(std::move(config)), arguments.Text("SNAPSHOT"),
               arguments.Has("--skip-damaged"), damage)
      .Run(arguments.Optional("--commit"));
}

absl::StatusOr<Saved> SaveSnapshot(const Arguments& arguments, DamageList& damage) {
  if (arguments.Has("--commit")) return UsageError("--commit is for a config; a snapshot has none");
  const DamagedPart policy = arguments.Has("--keep-unchecked") ? DamagedPart::kKeep
                             : arguments.Has("--skip-damaged") ? DamagedPart::kLeaveOut
                                                               : DamagedPart::kRefuse;
  auto left_out = Salvage(arguments.Text("CONFIG"), arguments.Text("SNAPSHOT"), policy, damage);
  RETURN_IF_ERROR(snapshot::OrElsewhere(left_out.status()));
  return Saved{.left_out = *std::move(left_out)};
}

absl::StatusOr<Report> Summarize(const std::string& folder, const Saved& saved,
                                 const DamageList& damage) {
  Manifest whole;
  uint64_t rows = 0;
  Json tables = Json::array();
  for (const std::string& name : TablesIn(folder)) {
    const absl::StatusOr<Manifest> table = snapshot::ReadManifest(FolderOf(folder, name));
    // The folder may have the remains of another table, whose save never ended.
    if (!name.empty() && absl::IsNotFound(table.status())) continue;
    RETURN_IF_ERROR(InTable(name, table.status()));
    rows += table->rows();
    whole.step = std::max(whole.step, table->step);
    whole.shard_count = table->shard_count;
    whole.incomplete |= table->incomplete;
    if (name.empty()) continue;
    tables.push_back({{"name", name},
                      {"rows", table->rows()},
                      {"step", table->step},
                      {"incomplete", table->incomplete}});
  }
  Report report{
      absl::StrCat(damage.text(), "saved ", HumanCount(rows), " rows",
                   tables.empty() ? "" : " in " + Counted(tables.size(), "table"),
                   saved.commit ? " of commit " + Describe(*saved.commit) : "", " to ",
                   Printable(folder), whole.incomplete ? ", which is marked incomplete" : "", "\n"),
      {{"rows", rows},
       {"step", whole.step},
       {"shard_count", whole.shard_count},
       {"tag", saved.commit ? Json(saved.commit->tag) : Json()},
       {"incomplete", whole.incomplete},
       {"damaged", damage.json()}}};
  if (tables.empty()) return report;
  report.json["tables"] = std::move(tables);
  report.json["left_out"] = saved.left_out;
  return report;
}

absl::StatusOr<Report> Save(const Arguments& arguments) {
  const std::string folder = arguments.Text("SNAPSHOT");
  RETURN_IF_ERROR(CheckHoldsNoSnapshot(folder));
  DamageList damage;
  const auto save = NamesSnapshot(arguments.Text("CONFIG")) ? SaveSnapshot : SaveHome;
  ASSIGN_OR_RETURN(const Saved saved, save(arguments, damage));
  return Summarize(folder, saved, damage);
}

}  // namespace

Command SaveCommand() {
  return {"save",
          "Make a snapshot from the SSD directories of all shards, or rescue a damaged snapshot",
          {{"CONFIG", "The config of a collection or a table, or a snapshot's folder",
            Parameter::kRequired},
           {"SNAPSHOT", "The folder to write", Parameter::kRequired},
           CommitFlag(),
           {"--skip-damaged", "Leave out and list what cannot be read", Parameter::kSwitch},
           {"--keep-unchecked", "Of a snapshot, also keep the parts whose checksums are wrong",
            Parameter::kSwitch}},
          Save};
}

}  // namespace embertier::cli
