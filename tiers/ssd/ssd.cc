#include "tiers/ssd/ssd.h"

#include <unistd.h>

#include <algorithm>

#include "base/file.h"
#include "base/log.h"
#include "base/names.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/key_index.h"
#include "tiers/ssd/log_format.h"
#include "tiers/ssd/reserve.h"

namespace embertier {
namespace ssd {
namespace {

// Half of a capacity is for rows that were replaced and wait for compaction.
uint64_t CapacityRows(const SsdConfig& config, size_t row_bytes, bool collection) {
  if (config.capacity == 0) return config.rows;
  return std::max<uint64_t>(1, config.capacity / (2 * (row_bytes + RecordOverhead(collection))));
}

absl::StatusOr<bool> DirectIoWorks(const Directory& directory) {
  absl::Status status =
      File::Open(directory.path() / "MANIFEST", File::Mode::kRead, /*direct=*/true).status();
  if (status.ok()) return true;
  if (!absl::IsUnimplemented(status)) return status;
  static OneWarning warning;
  warning.Say(absl::StrCat("the file system of ", directory.path().native(),
                           " has no direct I/O; using the page cache"));
  return false;
}

absl::Status CheckEngineFiles(const SsdConfig& config, const StoreSpec& spec) {
  StoreSpec reading = spec;
  reading.read_only = true;
  ASSIGN_OR_RETURN(const auto directory, Directory::Open(config, reading, 0));
  const auto check = directory->manifest().engine == SsdEngine::kLog ? CheckLog : CheckRocksDb;
  return check(*directory, {.row_bytes = spec.row_bytes, .read_only = spec.read_only});
}

// The usual advice would be the command that has just failed.
absl::Status PastRescue(const absl::Status& status, const char* advice) {
  if (!absl::IsDataLoss(status) || CauseOf(status) == status.message()) return status;
  return absl::DataLossError(absl::StrCat(CauseOf(status), "; ", advice));
}

}  // namespace

void OneWarning::Say(std::string_view message) {
  if (said_by_.exchange(getpid()) != getpid()) LogWarning(message);
}

absl::StatusOr<std::unique_ptr<Engine>> OpenEngine(const SsdConfig& config, const StoreSpec& spec,
                                                   const Tuning& tuning) {
  const uint64_t segment_bytes =
      tuning.segment_bytes != 0 ? tuning.segment_bytes : DefaultSegmentBytes(spec.row_bytes);
  ASSIGN_OR_RETURN(auto directory, Directory::Open(config, spec, segment_bytes));
  const size_t widest = spec.collection ? spec.row_bytes : directory->manifest().row_bytes;
  EngineOptions options = {.row_bytes = spec.row_bytes,
                           .read_only = spec.read_only,
                           .capacity_rows = CapacityRows(config, widest, spec.collection),
                           .row_overhead = RecordOverhead(spec.collection),
                           .tuning = tuning,
                           .threads = spec.threads};
  if (config.direct_io) {
    ASSIGN_OR_RETURN(options.direct_io, DirectIoWorks(*directory));
  }
  const auto open = directory->manifest().engine == SsdEngine::kLog ? OpenLog : OpenRocksDb;
  return open(std::move(directory), options);
}

}  // namespace ssd

absl::StatusOr<std::unique_ptr<Home>> OpenSsd(const SsdConfig& config, const StoreSpec& spec) {
  absl::StatusOr<std::unique_ptr<ssd::Engine>> engine = ssd::OpenEngine(config, spec);
  if (!engine.ok()) return ssd::WithRoomAdvice(engine.status());
  return *std::move(engine);
}

Footprint::Tier SsdFootprint(const SsdConfig& config, size_t row_bytes,
                             std::span<const size_t> tables) {
  Footprint::Tier tier = {.name = "ssd",
                          .rows = ssd::CapacityRows(config, row_bytes, !tables.empty())};
  const SsdEngine engine = config.engine ? *config.engine : ssd::Directory::EngineOf(config);
  if (engine == SsdEngine::kRocksDb) {
    tier.host_bytes = ssd::RocksDbFixedBytes();
  } else {
    tier.host_bytes = ssd::LogFixedBytes(row_bytes, tables);
    // Beside the index, each segment has a few hundred bytes of bookkeeping.
    tier.host_bytes_per_key = ssd::KeyIndex::kMaxBytesPerKey + row_bytes / 2048;
  }
  return tier;
}

absl::StatusOr<std::string> ProbeSsd(const SsdConfig& config, const StoreSpec& spec) {
  ASSIGN_OR_RETURN(const auto manifest, ssd::Directory::Inspect(config, spec));
  const std::string path = ssd::Directory::PathFor(config, spec.shard);
  if (!manifest) {
    return absl::StrCat(NameOf(config.engine.value_or(SsdEngine::kLog)), " engine; ", path,
                        " will be made");
  }
  RETURN_IF_ERROR(ssd::CheckEngineFiles(config, spec));
  const std::string start = absl::StrCat(NameOf(manifest->engine), " engine; ", path, " has ");
  if (manifest->commits.empty()) return start + "no commit";
  const ssd::CommitRecord& newest = manifest->commits.back();
  return absl::StrCat(start, newest.rows, " rows at step ", newest.info.step, " (commit ",
                      newest.info.id, ")");
}

absl::StatusOr<int> StoredShardCount(const SsdConfig& config) {
  return ssd::Directory::ShardCount(config);
}

absl::StatusOr<std::vector<CommitInfo>> StoredCommits(const SsdConfig& config,
                                                      const StoreSpec& spec,
                                                      const DamageSink& report) {
  const auto directory = ssd::Directory::OpenToRescue(config, spec, std::nullopt, report);
  if (directory.ok()) return (*directory)->Commits();
  return ssd::PastRescue(directory.status(),
                         "put a sound one back, or load a snapshot into a new directory");
}

absl::StatusOr<std::unique_ptr<StoredCommit>> ReadStoredCommit(const SsdConfig& config,
                                                               const StoreSpec& spec,
                                                               uint64_t commit_id,
                                                               DamageSink report) {
  ASSIGN_OR_RETURN(auto directory,
                   ssd::Directory::OpenToRescue(config, spec, commit_id, std::move(report)));
  const bool log = directory->manifest().engine == SsdEngine::kLog;
  absl::StatusOr<std::unique_ptr<StoredCommit>> commit =
      (log ? ssd::RescueLog : ssd::RescueRocksDb)(std::move(directory), commit_id);
  if (commit.ok()) return commit;
  return ssd::PastRescue(commit.status(),
                         "another commit may be sound: name it with `embertier save CONFIG "
                         "SNAPSHOT --commit TAG`");
}

}  // namespace embertier
