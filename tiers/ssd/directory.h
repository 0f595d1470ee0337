// One shard's directory: its lock, and the manifest that says what it is and which commits it has.
#ifndef EMBERTIER_TIERS_SSD_DIRECTORY_H_
#define EMBERTIER_TIERS_SSD_DIRECTORY_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiers/ssd/lock_file.h"
#include "tiers/ssd/manifest.h"
#include "tiers/ssd/ssd.h"

namespace embertier::ssd {

// Calls that change it come from one thread at a time; Commits is safe beside them.
class Directory {
 public:
  // A writer makes the directory if need be, with segments of `segment_bytes`. A reader holds the
  // newest commit.
  static absl::StatusOr<std::unique_ptr<Directory>> Open(const SsdConfig& config,
                                                         const StoreSpec& spec,
                                                         uint64_t segment_bytes);
  // A reader that mends what it can, and tells `report`. It holds `commit_id`, if given.
  static absl::StatusOr<std::unique_ptr<Directory>> OpenToRescue(const SsdConfig& config,
                                                                 const StoreSpec& spec,
                                                                 std::optional<uint64_t> commit_id,
                                                                 DamageSink report);
  // The checks of Open, without a change. Nothing if Open would make the directory.
  static absl::StatusOr<std::optional<Manifest>> Inspect(const SsdConfig& config,
                                                         const StoreSpec& spec);
  static std::filesystem::path PathFor(const SsdConfig& config, ShardConfig shard);
  // The engine of the shards that are there; the default one if none can be read.
  static SsdEngine EngineOf(const SsdConfig& config);
  static absl::StatusOr<int> ShardCount(const SsdConfig& config);

  const std::filesystem::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }
  std::vector<CommitInfo> Commits() const;
  uint64_t newest_id() const;  // 0 if there is no commit.
  HomeState StateOf(uint64_t id, std::string notes) const;
  absl::Status CheckWritable() const;
  // Comes before a commit or a rollback, which find their files by name.
  absl::Status CheckOwned() const;
  absl::Status CheckKept(uint64_t id) const;
  bool Keeps(uint64_t id) const;
  // Whether a commit's rows must stay: it is kept, or a reader still has it open.
  bool Needs(uint64_t id) const { return Keeps(id) || locks_->HeldByReader(id); }

  bool rescuing() const { return report_ != nullptr; }
  void Report(const Damage& damage) const { report_(damage); }  // Only when rescuing.
  void ReportMended(const std::filesystem::path& file) const;
  // A commit's file that an Encoder sealed; mended when rescuing.
  absl::StatusOr<std::string> ReadSealed(const std::filesystem::path& file) const;

  // Where an engine keeps a commit. An id is never given twice, even if its commit fails.
  uint64_t NewCommitId() { return manifest_.next_id++; }
  std::filesystem::path CommitPath(uint64_t id) const;
  absl::StatusOr<std::vector<uint64_t>> CommitsOnDisk() const;

  // After an error from these two, the disk may have the list as it was or as it was to be: the
  // engine keeps all that either needs until one of them succeeds.
  absl::Status AddCommit(CommitRecord commit);  // Drops the oldest ones beyond keep_commits.
  absl::Status DropCommitsAfter(uint64_t id);
  // False if the AddCommit of `id` that just failed is known to have changed nothing.
  bool MayHaveAdded(uint64_t id) const;

 private:
  Directory() = default;
  absl::Status HoldNewest();
  absl::Status Publish(std::vector<CommitRecord> commits);

  std::filesystem::path path_;
  bool read_only_ = false;
  size_t keep_commits_ = 1;
  DamageSink report_;
  std::unique_ptr<LockFile> locks_;
  mutable std::mutex commits_mutex_;
  Manifest manifest_;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_DIRECTORY_H_
