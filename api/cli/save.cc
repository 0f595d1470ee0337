// `embertier save`: makes a snapshot from SSD directories without opening their table, or from
// what is left of a damaged snapshot.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "api/cli/commands.h"
#include "api/cli/salvage.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/stored_shards.h"
#include "api/cli/terminal.h"
#include "base/log.h"
#include "base/status.h"
#include "embertier/table.h"
#include "engine/snapshot/writer.h"
#include "kernels/row_spec.h"
#include "tiers/scans.h"

namespace embertier::cli {
namespace {

namespace fs = std::filesystem;
using snapshot::Manifest;

// Writes a share for each shard, as the job's own save would have.
class Saver {
 public:
  Saver(Config config, bool skip_damaged, DamageList& damage)
      : config_(std::move(config)), spec_(config_), skip_damaged_(skip_damaged), damage_(damage) {}

  // Gives the commit of the first shard that has one.
  absl::StatusOr<CommitInfo> Run(const std::optional<std::string>& wanted, const fs::path& folder) {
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
    CommitInfo first = *std::ranges::find_if(commits, &CommitInfo::id);

    CatchInterrupts();
    const absl::Cleanup tidy = [&] { snapshot::PendingSave::Abandon(folder, run_id_); };
    size_t ahead = 0;
    for (size_t rank = 0; rank < shards_.size(); ++rank) {
      const StoredShard& shard = shards_[rank];
      RETURN_IF_ERROR(SaveShare(shard, shard.status.ok() ? commits[rank] : first, folder));
      if (shard.status.ok() && shard.commits.back() != commits[rank]) ++ahead;
    }
    if (ahead > 0 && !wanted) {
      LogWarning(absl::StrCat("shards with a later commit, which not all have: ", ahead));
    }
    if (foreign_ > 0) {
      LogWarning(
          absl::StrCat("keys that were stored by a shard that does not own them, and are "
                       "left out: ",
                       foreign_));
    }
    return first;
  }

 private:
  absl::StatusOr<std::vector<CommitInfo>> Choose(const std::optional<std::string>& wanted) const {
    auto commits = CommonCommit(shards_, wanted);
    if (!absl::IsFailedPrecondition(commits.status()) || damage_.empty()) return commits;
    return absl::DataLossError(absl::StrCat(
        damage_.text(), commits.status().message(),
        "\nname a damaged commit with --commit and --skip-damaged to save the other shards of it"));
  }

  // Whether all can be opened. One that cannot is an error, or else is struck from its shard.
  absl::StatusOr<bool> Examine(const std::vector<CommitInfo>& commits, bool only_these) {
    for (size_t rank = 0; rank < shards_.size(); ++rank) {
      StoredShard& shard = shards_[rank];
      if (!shard.status.ok()) continue;
      const auto stored =
          ReadStoredCommit(*config_.ssd, shard.spec, commits[rank].id, [](const Damage&) {});
      absl::Status status =
          Within(absl::StrCat("commit ", Describe(commits[rank]), " of ", shard.folder),
                 stored.ok() ? NotesOfWholeTable((*stored)->state()).status() : stored.status());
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

  absl::Status SaveShare(const StoredShard& shard, const CommitInfo& commit,
                         const fs::path& folder) {
    const uint64_t lost_before = damage_.lost_rows();
    std::unique_ptr<StoredCommit> stored;
    HomeState state;
    Notes notes;
    if (shard.status.ok()) {
      ASSIGN_OR_RETURN(stored,
                       ReadStoredCommit(*config_.ssd, shard.spec, commit.id, damage_.sink()));
      state = stored->state();
      ASSIGN_OR_RETURN(notes, NotesOfWholeTable(state));
    }
    const std::optional<uint64_t> seed = notes.origin ? notes.origin->seed : config_.seed;
    if (seed != config_.seed) {
      LogWarning(absl::StrCat(shard.folder, " was written as table \"",
                              Printable(notes.origin->name), "\" with seed ", *seed,
                              ", which the snapshot takes; the config has seed ", *config_.seed));
    }
    const Manifest manifest{.name = config_.name,
                            .schema = {config_.dim, config_.dtype, spec_.slots},
                            .optimizer = config_.optimizer,
                            .initializer = config_.initializer,
                            .seed = seed,
                            .step = commit.step,
                            .accumulations = notes.accumulations,
                            .shard_count = shard.spec.shard.count};
    ASSIGN_OR_RETURN(const auto writer, snapshot::Writer::Begin(folder, manifest,
                                                                {.rank = shard.spec.shard.rank,
                                                                 .run_id = run_id_,
                                                                 .expected_rows = state.rows}));
    if (stored) RETURN_IF_ERROR(CopyRows(shard, *stored, *writer));
    // Without its notes, a commit's count of accumulate calls is not known.
    if (damage_.lost_rows() > lost_before || state.notes.empty()) {
      RETURN_IF_ERROR(CheckMayLose());
      writer->MarkIncomplete();
    }
    return writer->Finish().status();
  }

  absl::Status CheckMayLose() const {
    if (skip_damaged_) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(
        damage_.text(), "nothing was saved; add --skip-damaged to leave out what cannot be read"));
  }

  absl::Status CopyRows(const StoredShard& shard, StoredCommit& stored, snapshot::Writer& writer) {
    const ShardConfig place = shard.spec.shard;
    const size_t row_bytes = spec_.layout.row_bytes();
    Progress progress(absl::StrCat("saving shard ", place.rank));
    uint64_t done = 0;
    ASSIGN_OR_RETURN(const auto scan, stored.Scan(row_bytes, {{0, stored.state().rows}}));
    return VisitRows(*scan, row_bytes, [&](ScannedRows some) {
      const std::span<Key> keys = some.keys;
      std::byte* const rows = some.rows;
      RETURN_IF_ERROR(CheckInterrupt());
      if (damage_.lost_rows() > 0) RETURN_IF_ERROR(CheckMayLose());
      progress.Update(done += keys.size(), stored.state().rows);
      const auto foreign = [&](Key key) { return ShardOf(key, place.count) != place.rank; };
      for (size_t first = 0; first < keys.size();) {
        const size_t end =
            std::ranges::find_if(keys.begin() + first, keys.end(), foreign) - keys.begin();
        RETURN_IF_ERROR(writer.Append(keys.subspan(first, end - first), rows + first * row_bytes));
        if (end < keys.size()) ++foreign_;
        first = end + 1;
      }
      return absl::OkStatus();
    });
  }

  const Config config_;
  const RowSpec spec_;
  const bool skip_damaged_;
  const std::string run_id_ = snapshot::Hex(snapshot::NewShareId({}, 0));
  DamageList& damage_;
  std::vector<StoredShard> shards_;
  uint64_t foreign_ = 0;
};

absl::StatusOr<CommitInfo> SaveTable(const Arguments& arguments, DamageList& damage) {
  if (arguments.Has("--keep-unchecked")) {
    return UsageError("--keep-unchecked is for a snapshot; a table knows which rows are damaged");
  }
  const std::string path = arguments.Text("CONFIG");
  ASSIGN_OR_RETURN(Config config, LoadConfig(path));
  if (!config.ssd) {
    return absl::FailedPreconditionError(absl::StrCat(
        path, " has no [ssd] tier, so it has no commits; open the table, and call its save"));
  }
  config.read_only = false;  // Which would leave the optimizer's state behind.
  return Saver(WithDefaults(std::move(config)), arguments.Has("--skip-damaged"), damage)
      .Run(arguments.Optional("--commit"), arguments.Text("SNAPSHOT"));
}

absl::Status SaveSnapshot(const Arguments& arguments, DamageList& damage) {
  if (arguments.Has("--commit")) return UsageError("--commit is for a config; a snapshot has none");
  const DamagedPart policy = arguments.Has("--keep-unchecked") ? DamagedPart::kKeep
                             : arguments.Has("--skip-damaged") ? DamagedPart::kLeaveOut
                                                               : DamagedPart::kRefuse;
  return snapshot::OrElsewhere(
      Salvage(arguments.Text("CONFIG"), arguments.Text("SNAPSHOT"), policy, damage).status());
}

absl::StatusOr<Report> Save(const Arguments& arguments) {
  const std::string folder = arguments.Text("SNAPSHOT");
  RETURN_IF_ERROR(CheckHoldsNoSnapshot(folder));
  DamageList damage;
  std::optional<CommitInfo> commit;
  if (NamesSnapshot(arguments.Text("CONFIG"))) {
    RETURN_IF_ERROR(SaveSnapshot(arguments, damage));
  } else {
    ASSIGN_OR_RETURN(commit, SaveTable(arguments, damage));
  }
  ASSIGN_OR_RETURN(const Manifest saved, snapshot::ReadManifest(folder));
  return Report{
      absl::StrCat(damage.text(), "saved ", HumanCount(saved.rows()), " rows",
                   commit ? " of commit " + Describe(*commit) : "", " to ", Printable(folder),
                   saved.incomplete ? ", which is marked incomplete" : "", "\n"),
      {{"rows", saved.rows()},
       {"step", saved.step},
       {"shard_count", saved.shard_count},
       {"tag", commit ? Json(commit->tag) : Json()},
       {"incomplete", saved.incomplete},
       {"damaged", damage.json()}}};
}

}  // namespace

Command SaveCommand() {
  return {"save",
          "Make a snapshot from the SSD directories of all shards, or rescue a damaged snapshot",
          {{"CONFIG", "The table's config file, or a snapshot's folder", Parameter::kRequired},
           {"SNAPSHOT", "The folder to write", Parameter::kRequired},
           CommitFlag(),
           {"--skip-damaged", "Leave out and list what cannot be read", Parameter::kSwitch},
           {"--keep-unchecked", "Of a snapshot, also keep the parts whose checksums are wrong",
            Parameter::kSwitch}},
          Save};
}

}  // namespace embertier::cli
