#include "tiers/ssd/directory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/names.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

namespace fs = std::filesystem;

constexpr char kLockName[] = "LOCK";
constexpr char kCommitPrefix[] = "commit-";
constexpr char kUnpublishedName[] = "MANIFEST.tmp";

Damage Mended(const fs::path& file) {
  return {.file = file, .what = "one bit is flipped; no row is lost"};
}

// Mends it if there is someone to `report` that to.
absl::StatusOr<Manifest> ReadManifest(const fs::path& folder, const DamageSink& report = {}) {
  const fs::path path = folder / kManifestName;
  ASSIGN_OR_RETURN(std::string bytes, ReadWholeFile(path, kMaxManifestBytes));
  if (report && MendSealed(bytes)) report(Mended(path));
  return DecodeManifest(std::move(bytes), path);
}

absl::StatusOr<std::vector<std::string>> ListIfThere(const fs::path& folder) {
  auto names = ListDirectory(folder);
  if (absl::IsNotFound(names.status())) return std::vector<std::string>();
  return names;
}

// The counts in the names of the shards' folders.
absl::StatusOr<std::set<int>> ShardCounts(const fs::path& root) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfThere(root));
  std::set<int> counts;
  for (const std::string& name : names) {
    const size_t of = name.find("-of-");
    int count = 0;
    if (name.starts_with("shard-") && of != std::string::npos &&
        absl::SimpleAtoi(name.substr(of + 4), &count)) {
      counts.insert(count);
    }
  }
  return counts;
}

absl::Status CheckShardCount(const fs::path& root, int count) {
  ASSIGN_OR_RETURN(const std::set<int> counts, ShardCounts(root));
  for (const int found : counts) {
    if (found == count) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        root.native(), " was written by ", found, found == 1 ? " shard" : " shards",
        " and cannot be opened as ", count,
        "; save a snapshot with `embertier save CONFIG SNAPSHOT`, and load it into a new "
        "directory, to come back with another number of workers"));
  }
  return absl::OkStatus();
}

// `last_id` is the lock file's, from before the manifest was read.
absl::Status CheckCurrent(const fs::path& folder, const Manifest& manifest, uint64_t last_id) {
  if (last_id < manifest.next_id) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      (folder / kManifestName).native(), " is older than its directory, which reached commit ",
      last_id, "; put the newer one back, or remove ", kLockName, " to give up the later commits"));
}

absl::Status CheckMatch(const fs::path& folder, const Manifest& manifest, const SsdConfig& config,
                        const StoreSpec& spec) {
  const auto refuse = [&](const auto&... parts) {
    return absl::FailedPreconditionError(absl::StrCat(folder.native(), parts...));
  };
  if (manifest.shard != spec.shard) {
    return refuse(" holds shard ", manifest.shard.rank, " of ", manifest.shard.count,
                  ", not shard ", spec.shard.rank, " of ", spec.shard.count,
                  "; to change the shards, go through a snapshot");
  }
  if (config.engine && *config.engine != manifest.engine) {
    return refuse(" was written by the engine \"", NameOf(manifest.engine), "\", not \"",
                  NameOf(*config.engine), "\"; leave [ssd] engine out, or go through a snapshot");
  }
  if (manifest.collection != spec.collection) {
    const auto kind = [](bool collection, const std::string& layout) {
      return collection ? kCollectionLayout : absl::StrCat("one table (", layout, ")");
    };
    return refuse(" holds ", kind(manifest.collection, manifest.layout),
                  ", but the config is that of ", kind(spec.collection, spec.layout),
                  "; a table with [admission] is stored as a collection; use another [ssd] path. "
                  "To move rows over, save a snapshot with the old "
                  "config, and load it");
  }
  if (manifest.collection) return absl::OkStatus();  // Its notes have the tables' layouts.
  const bool fits =
      spec.read_only
          ? manifest.weights_layout == spec.weights_layout && manifest.row_bytes >= spec.row_bytes
          : manifest.layout == spec.layout && manifest.row_bytes == spec.row_bytes;
  if (fits) return absl::OkStatus();
  return refuse(" holds rows of ", manifest.layout, ", but the table has ", spec.layout,
                "; restore the old settings, or use another [ssd] path");
}

absl::StatusOr<std::optional<Manifest>> Examine(const SsdConfig& config, const StoreSpec& spec,
                                                const DamageSink& report = {}) {
  RETURN_IF_ERROR(CheckShardCount(config.path, spec.shard.count));
  const fs::path folder = Directory::PathFor(config, spec.shard);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfThere(folder));
  absl::StatusOr<Manifest> manifest = ReadManifest(folder, report);
  if (manifest.ok()) {
    RETURN_IF_ERROR(CheckMatch(folder, *manifest, config, spec));
    return std::optional(*std::move(manifest));
  }
  if (!absl::IsNotFound(manifest.status())) return manifest.status();
  for (const std::string& name : names) {
    if (name == kLockName || name == kUnpublishedName) continue;
    return absl::DataLossError(absl::StrCat(folder.native(), " is damaged: it has ", name,
                                            " but no ", kManifestName,
                                            "; put that back and run `embertier verify CONFIG`, or "
                                            "load a snapshot into a new directory"));
  }
  if (!spec.read_only) return std::optional<Manifest>();
  return absl::NotFoundError(absl::StrCat(
      folder.native(), " holds no table; a read-only table needs one that a writer has made"));
}

absl::Status CheckMayWrite(const fs::path& folder) {
  fs::path nearest = folder;
  while (faccessat(AT_FDCWD, nearest.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    if (errno != ENOENT || nearest == ".") return FileError(errno, "write in", folder);
    nearest = nearest.has_parent_path() ? nearest.parent_path() : ".";
  }
  return absl::OkStatus();
}

bool Lists(const Manifest& manifest, uint64_t id) {
  return std::ranges::any_of(manifest.commits,
                             [&](const CommitRecord& commit) { return commit.info.id == id; });
}

}  // namespace

fs::path Directory::PathFor(const SsdConfig& config, ShardConfig shard) {
  return config.path / absl::StrCat("shard-", shard.rank, "-of-", shard.count);
}

SsdEngine Directory::EngineOf(const SsdConfig& config) {
  for (const std::string& name : ListDirectory(config.path).value_or(std::vector<std::string>())) {
    if (!name.starts_with("shard-")) continue;
    if (const auto found = ReadManifest(config.path / name); found.ok()) return found->engine;
  }
  return SsdEngine::kLog;
}

absl::StatusOr<int> Directory::ShardCount(const SsdConfig& config) {
  ASSIGN_OR_RETURN(const std::set<int> counts, ShardCounts(config.path));
  if (counts.size() == 1 && *counts.begin() > 0) return *counts.begin();
  if (counts.size() <= 1) return absl::NotFoundError(config.path.native() + " holds no table");
  return absl::FailedPreconditionError(absl::StrCat(config.path.native(), " has shards both of ",
                                                    *counts.begin(), " and of ", *counts.rbegin(),
                                                    "; move those of one count elsewhere"));
}

absl::StatusOr<std::optional<Manifest>> Directory::Inspect(const SsdConfig& config,
                                                           const StoreSpec& spec) {
  ASSIGN_OR_RETURN(std::optional<Manifest> manifest, Examine(config, spec));
  if (spec.read_only) return manifest;
  const fs::path folder = PathFor(config, spec.shard);
  RETURN_IF_ERROR(CheckMayWrite(folder));
  ASSIGN_OR_RETURN(const auto locks, LockFile::Open(folder / kLockName, /*writer=*/false));
  RETURN_IF_ERROR(locks->CheckNoWriter());
  if (manifest) RETURN_IF_ERROR(CheckCurrent(folder, *manifest, locks->LastCommit()));
  return manifest;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::Open(const SsdConfig& config,
                                                           const StoreSpec& spec,
                                                           uint64_t segment_bytes) {
  std::unique_ptr<Directory> directory(new Directory);
  // The program may change its working directory later.
  std::error_code error;
  const fs::path& folder = directory->path_ = fs::absolute(PathFor(config, spec.shard), error);
  if (error) return FileError(error.value(), "find", config.path);
  directory->read_only_ = spec.read_only;
  directory->keep_commits_ = std::max(config.keep_commits, 1);

  RETURN_IF_ERROR(CheckShardCount(config.path, spec.shard.count));
  if (!spec.read_only) RETURN_IF_ERROR(MakeDirectories(folder));
  ASSIGN_OR_RETURN(directory->locks_, LockFile::Open(folder / kLockName, !spec.read_only));
  if (!spec.read_only) RETURN_IF_ERROR(directory->locks_->LockForWriting());
  ASSIGN_OR_RETURN(std::optional<Manifest> manifest, Examine(config, spec));
  if (!spec.read_only) {
    if (manifest) RETURN_IF_ERROR(CheckCurrent(folder, *manifest, directory->locks_->LastCommit()));
    // What a crash left may by now be a link to another directory's manifest.
    RETURN_IF_ERROR(RemoveFile(folder / kUnpublishedName));
  }
  if (manifest) {
    directory->manifest_ = *std::move(manifest);
    // A killed writer may have renamed its manifest without a sync, and this one is about to reuse
    // the space of commits that only the older manifest lists.
    RETURN_IF_ERROR(spec.read_only ? directory->HoldNewest() : SyncDirectory(folder));
    return directory;
  }
  const SsdEngine engine = config.engine.value_or(SsdEngine::kLog);
  directory->manifest_ = {.collection = spec.collection,
                          .engine = engine,
                          .shard = spec.shard,
                          .layout = spec.layout,
                          .weights_layout = spec.weights_layout,
                          .row_bytes = spec.collection ? 0 : spec.row_bytes,
                          .segment_bytes = engine == SsdEngine::kLog ? segment_bytes : 0};
  RETURN_IF_ERROR(SyncDirectory(folder.parent_path()));
  RETURN_IF_ERROR(directory->Publish({}));
  return directory;
}

absl::StatusOr<std::unique_ptr<Directory>> Directory::OpenToRescue(
    const SsdConfig& config, const StoreSpec& spec, std::optional<uint64_t> commit_id,
    DamageSink report) {
  std::unique_ptr<Directory> directory(new Directory);
  const fs::path& folder = directory->path_ = PathFor(config, spec.shard);
  directory->read_only_ = true;
  directory->report_ = report ? std::move(report) : [](const Damage&) {};
  ASSIGN_OR_RETURN(directory->locks_, LockFile::Open(folder / kLockName, /*writer=*/false));
  if (commit_id) RETURN_IF_ERROR(directory->locks_->Hold(*commit_id));
  const uint64_t last_id = directory->locks_->LastCommit();
  ASSIGN_OR_RETURN(std::optional<Manifest> manifest, Examine(config, spec, directory->report_));
  if (!manifest) return absl::NotFoundError(folder.native() + " holds no table");
  if (const absl::Status stale = CheckCurrent(folder, *manifest, last_id); !stale.ok()) {
    directory->Report({.file = folder / kManifestName, .what = std::string(stale.message())});
  }
  directory->manifest_ = *std::move(manifest);
  if (commit_id) RETURN_IF_ERROR(directory->CheckKept(*commit_id));
  return directory;
}

void Directory::ReportMended(const fs::path& file) const { Report(Mended(file)); }

absl::StatusOr<std::string> Directory::ReadSealed(const fs::path& file) const {
  ASSIGN_OR_RETURN(std::string bytes, ReadCommitFile(file));
  if (rescuing() && MendSealed(bytes)) ReportMended(file);
  return bytes;
}

std::vector<CommitInfo> Directory::Commits() const {
  const std::lock_guard lock(commits_mutex_);
  std::vector<CommitInfo> commits;
  commits.reserve(manifest_.commits.size());
  for (const CommitRecord& commit : manifest_.commits) commits.push_back(commit.info);
  return commits;
}

uint64_t Directory::newest_id() const {
  return manifest_.commits.empty() ? 0 : manifest_.commits.back().info.id;
}

HomeState Directory::StateOf(uint64_t id, std::string notes) const {
  const auto commit = std::ranges::find(manifest_.commits, id,
                                        [](const CommitRecord& kept) { return kept.info.id; });
  if (commit == manifest_.commits.end()) return {};
  HomeState state = {.step = commit->info.step, .rows = commit->rows, .notes = std::move(notes)};
  if (struct stat info = {}; stat(CommitPath(id).c_str(), &info) == 0) {
    state.time = std::chrono::system_clock::from_time_t(info.st_mtim.tv_sec) +
                 std::chrono::microseconds(info.st_mtim.tv_nsec / 1000);
  }
  return state;
}

absl::Status Directory::CheckWritable() const {
  if (!read_only_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(path_.native(), " is open read-only"));
}

absl::Status Directory::CheckOwned() const {
  RETURN_IF_ERROR(CheckWritable());
  if (!locks_->Replaced()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      path_.native(), " or its ", kLockName,
      " was replaced while this table was open; save a snapshot, and close without a commit"));
}

bool Directory::Keeps(uint64_t id) const { return Lists(manifest_, id); }

absl::Status Directory::CheckKept(uint64_t id) const {
  if (Keeps(id)) return absl::OkStatus();
  std::string kept;
  for (const CommitRecord& commit : manifest_.commits) {
    absl::StrAppend(&kept, kept.empty() ? "" : ", ", commit.info.id);
  }
  return absl::NotFoundError(absl::StrCat(path_.native(), " has no commit ", id, "; it keeps ",
                                          kept.empty() ? "none" : kept));
}

// The writer looks for holds after it drops a commit, so one that is still listed once it is held
// is safe.
absl::Status Directory::HoldNewest() {
  constexpr int kAttempts = 1000;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const uint64_t id = newest_id();
    if (id == 0) return absl::OkStatus();
    RETURN_IF_ERROR(locks_->Hold(id));
    ASSIGN_OR_RETURN(Manifest now, ReadManifest(path_));
    if (Lists(now, id)) return absl::OkStatus();
    locks_->ReleaseAll();
    manifest_.commits = std::move(now.commits);
  }
  return absl::UnavailableError(absl::StrCat(
      path_.native(), " drops its commits faster than they can be opened; raise keep_commits"));
}

fs::path Directory::CommitPath(uint64_t id) const {
  return path_ / absl::StrCat(kCommitPrefix, id);
}

absl::StatusOr<std::vector<uint64_t>> Directory::CommitsOnDisk() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(path_));
  std::vector<uint64_t> ids;
  for (absl::string_view name : names) {
    uint64_t id = 0;
    if (absl::ConsumePrefix(&name, kCommitPrefix) && absl::SimpleAtoi(name, &id)) ids.push_back(id);
  }
  return ids;
}

absl::Status Directory::AddCommit(CommitRecord commit) {
  std::vector<CommitRecord> commits = manifest_.commits;
  commits.push_back(std::move(commit));
  commits.erase(commits.begin(), commits.end() - std::min(commits.size(), keep_commits_));
  return Publish(std::move(commits));
}

absl::Status Directory::DropCommitsAfter(uint64_t id) {
  std::vector<CommitRecord> commits = manifest_.commits;
  std::erase_if(commits, [&](const CommitRecord& commit) { return commit.info.id > id; });
  return Publish(std::move(commits));
}

bool Directory::MayHaveAdded(uint64_t id) const {
  const absl::StatusOr<Manifest> stored = ReadManifest(path_);
  return !stored.ok() || Lists(*stored, id);
}

absl::Status Directory::Publish(std::vector<CommitRecord> commits) {
  Manifest next = manifest_;
  next.commits = std::move(commits);
  const std::string bytes = EncodeManifest(next);
  if (bytes.size() > kMaxManifestBytes) {
    return absl::InvalidArgumentError("the tags of the kept commits exceed 1 GiB");
  }
  CrashPoint("ssd.manifest.before");
  RETURN_IF_ERROR(WriteFileAtomically(path_ / kManifestName, bytes));
  CrashPoint("ssd.manifest.after");
  locks_->NoteCommit(next.next_id - 1);
  const std::lock_guard lock(commits_mutex_);
  manifest_.commits = std::move(next.commits);
  return absl::OkStatus();
}

}  // namespace embertier::ssd
