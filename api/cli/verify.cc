// `embertier verify`: reads every row of a snapshot or of a table, and names what is damaged.
#include "api/cli/commands.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/stored_shards.h"
#include "api/cli/terminal.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/probe.h"
#include "tiers/redis/redis.h"
#include "tiers/scans.h"

namespace embertier::cli {
namespace {

struct Findings {
  uint64_t rows = 0;
  uint64_t bytes = 0;
  DamageList damage;
  std::string way_out;
};

absl::Status VerifySnapshot(const std::string& folder, Findings& found) {
  ASSIGN_OR_RETURN(const snapshot::Manifest manifest, snapshot::ReadManifest(folder));
  snapshot::WarnIfIncomplete(folder, manifest);
  found.rows = manifest.rows();
  found.bytes = snapshot::PartBytes(manifest);
  found.way_out = snapshot::kWayOut;
  Progress progress("verifying");
  uint64_t rows_read = 0;
  snapshot::Block block;
  const auto verify = [&](const snapshot::Part& part) -> absl::Status {
    ASSIGN_OR_RETURN(const auto reader, snapshot::PartReader::Open(folder, manifest.schema, part));
    while (!reader->done()) {
      RETURN_IF_ERROR(reader->Next(block));
      progress.Update(rows_read += block.rows, found.rows);
    }
    return absl::OkStatus();
  };
  for (const snapshot::Share& share : manifest.shares) {
    for (const snapshot::Part& part : share.parts) {
      if (const absl::Status status = verify(part); !status.ok()) {
        found.damage.Add(part.file, status, part.rows);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status ReadAll(RowScan& scan, const StoreSpec& spec, const HomeState& state,
                     Findings& found) {
  Progress progress(absl::StrCat("verifying shard ", spec.shard.rank));
  found.rows += state.rows;
  found.bytes += state.rows * spec.row_bytes;
  uint64_t done = 0;
  RETURN_IF_ERROR(VisitRows(scan, spec.row_bytes, [&](ScannedRows some) {
    progress.Update(done += some.size(), state.rows);
    return absl::OkStatus();
  }));
  return NotesOfWholeTable(state).status();
}

// Reads the rows of one commit. Without `wanted` it also opens the older ones, as a table would.
absl::Status VerifyShard(const SsdConfig& ssd, const StoredShard& shard,
                         const std::optional<std::string>& wanted, Findings& found) {
  if (shard.commits.empty() && !wanted) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<CommitInfo> chosen, CommonCommit({shard}, wanted));
  const DamageSink files_only = [&](const Damage& damage) {
    if (damage.keys.empty() && damage.unnamed_rows == 0) found.damage.Add(damage);
  };
  for (const CommitInfo& commit : wanted ? chosen : shard.commits) {
    const bool rows_too = commit == chosen[0];
    const auto stored =
        ReadStoredCommit(ssd, shard.spec, commit.id, rows_too ? found.damage.sink() : files_only);
    absl::Status status = stored.status();
    if (status.ok() && rows_too) {
      const HomeState& state = (*stored)->state();
      ASSIGN_OR_RETURN(const auto scan, (*stored)->Scan(shard.spec.row_bytes, {{0, state.rows}}));
      status = ReadAll(*scan, shard.spec, state, found);
    }
    if (status.ok()) continue;
    if (!IsDamage(status)) return status;
    found.damage.Add(shard.folder, Within("commit " + Describe(commit), status));
  }
  return absl::OkStatus();
}

absl::Status VerifySsd(const Config& config, const std::optional<std::string>& wanted,
                       Findings& found) {
  found.way_out = "`embertier save CONFIG SNAPSHOT --skip-damaged` saves what is intact";
  ASSIGN_OR_RETURN(const std::vector<StoredShard> shards, ListShards(config, found.damage));
  size_t elsewhere = 0;
  for (const StoredShard& shard : shards) {
    // A worker's own disk need not have the other workers' directories.
    const ShardConfig place = shard.spec.shard;
    if (absl::IsNotFound(shard.status) && place.count == config.shard.count &&
        place != config.shard) {
      ++elsewhere;
    } else if (!shard.status.ok()) {
      found.damage.Add(shard.folder, shard.status);
    } else {
      RETURN_IF_ERROR(VerifyShard(*config.ssd, shard, wanted, found));
    }
  }
  if (elsewhere > 0) {
    LogWarning(absl::StrCat(elsewhere, " of ", shards.size(), " shards are not under ",
                            config.ssd->path.native(), ", and were not read"));
  }
  return absl::OkStatus();
}

absl::Status VerifyRedis(Config config, Findings& found) {
  found.way_out = "`embertier load CONFIG SNAPSHOT` fills the table again";
  config.read_only = true;
  const StoreSpec spec = StoreSpecOf(config);
  absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<Home> home, OpenRedisHome(*config.redis, spec));
    ASSIGN_OR_RETURN(const HomeState state, home->State());
    ASSIGN_OR_RETURN(const std::unique_ptr<RowScan> scan, home->Scan());
    LogWarning("rows in Redis have no checksums, so this shows only that all can be read");
    return ReadAll(*scan, spec, state, found);
  }();
  if (!absl::IsDataLoss(status)) return status;
  found.damage.Add(WithoutPassword(config.redis->url), status);
  return absl::OkStatus();
}

absl::Status VerifyTable(const std::string& path, const std::optional<std::string>& wanted,
                         Findings& found) {
  ASSIGN_OR_RETURN(const Config config, LoadConfig(path));
  if (config.ssd) return VerifySsd(config, wanted, found);
  if (wanted) return UsageError("--commit needs an [ssd] tier");
  if (config.redis) return VerifyRedis(config, found);
  return absl::FailedPreconditionError(
      absl::StrCat(path, " has no [redis] or [ssd] tier, so nothing is stored; verify a snapshot"));
}

absl::StatusOr<Report> Verify(const Arguments& arguments) {
  const std::string path = arguments.Text("SNAPSHOT");
  const std::optional<std::string> wanted = arguments.Optional("--commit");
  const bool is_snapshot = NamesSnapshot(path);
  if (is_snapshot && wanted) return UsageError("--commit is for a config; a snapshot has none");
  Findings found;
  RETURN_IF_ERROR(is_snapshot ? VerifySnapshot(path, found) : VerifyTable(path, wanted, found));
  const bool intact = found.damage.empty();
  return Report{intact ? absl::StrCat(is_snapshot ? "" : "the table of ", Printable(path),
                                      " is intact: ", HumanCount(found.rows), " rows, ",
                                      HumanBytes(found.bytes), "\n")
                       : absl::StrCat(found.damage.text(), found.way_out, "\n"),
                {{"intact", intact},
                 {"rows", found.rows},
                 {"bytes", found.bytes},
                 {"damaged", found.damage.json()}},
                !intact};
}

}  // namespace

Command VerifyCommand() {
  return {
      "verify",
      "Check every checksum of a snapshot or of a stored table; exits with 1 on damage",
      {{"SNAPSHOT", "A snapshot's folder, or instead a table's CONFIG file", Parameter::kRequired},
       CommitFlag()},
      Verify};
}

}  // namespace embertier::cli
