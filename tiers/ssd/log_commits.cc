// The log engine's commits, and its ways back to one.
#include <algorithm>
#include <set>

#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_engine.h"

namespace embertier::ssd {
namespace {

constexpr size_t kLongestChain = 64;

std::vector<uint32_t> SegmentsOf(const LoadedCommit& commit) {
  std::vector<uint32_t> segments;
  segments.reserve(commit.segments.size());
  for (const auto& entry : commit.segments) segments.push_back(entry.first);
  return segments;
}

absl::StatusOr<File> OpenData(const Directory& directory, const EngineOptions& options) {
  const std::filesystem::path path = directory.path() / "data";
  absl::StatusOr<File> data = File::Open(
      path, options.read_only ? File::Mode::kRead : File::Mode::kUpdate, options.direct_io);
  if (!absl::IsNotFound(data.status())) return data;
  if (directory.newest_id() != 0) return Missing(path);
  if (options.read_only) return data;
  return File::Open(path, File::Mode::kCreate, options.direct_io);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> OpenLog(std::unique_ptr<Directory> directory,
                                                const EngineOptions& options) {
  ASSIGN_OR_RETURN(const Geometry geometry, Geometry::Of(*directory));
  ASSIGN_OR_RETURN(File data, OpenData(*directory, options));
  auto log = std::make_unique<LogEngine>(std::move(directory), options, geometry, std::move(data));
  RETURN_IF_ERROR(log->Recover());
  return log;
}

absl::Status LogEngine::Recover() {
  const Exclusive exclusive(*this);
  const uint64_t newest_id = directory_->newest_id();
  ASSIGN_OR_RETURN(LoadedCommit newest, LoadCommit(*directory_, geometry_, data_, newest_id));
  if (options_.read_only) return Install(std::move(newest));

  ASSIGN_OR_RETURN(const uint64_t size, data_.Size());
  segments_.Extend(std::min<uint64_t>(DivideRoundingUp(size, geometry_.segment_bytes),
                                      geometry_.max_segments()));
  const auto keep = [&](uint64_t id, const LoadedCommit& commit) {
    kept_[id] = {commit.chain, SegmentsOf(commit)};
    segments_.Pin(kept_[id].segments);
  };
  for (const CommitInfo& info : directory_->Commits()) {
    LoadedCommit older;
    if (info.id != newest_id) {
      ASSIGN_OR_RETURN(older, LoadCommit(*directory_, geometry_, data_, info.id));
    }
    keep(info.id, info.id == newest_id ? newest : older);
  }
  ASSIGN_OR_RETURN(const std::vector<uint64_t> on_disk, directory_->CommitsOnDisk());
  for (const uint64_t id : on_disk) {
    if (kept_.contains(id) || !directory_->Needs(id)) continue;
    const absl::StatusOr<LoadedCommit> held = LoadCommit(*directory_, geometry_, data_, id);
    // A reader that came too late for a commit holds what is left of it for a moment.
    if (absl::IsDataLoss(held.status())) continue;
    RETURN_IF_ERROR(held.status());
    keep(id, *held);
  }
  RETURN_IF_ERROR(Install(std::move(newest)));
  ForgetUnlisted();
  return absl::OkStatus();
}

void LogEngine::Stick(const absl::Status& cause, bool stops_reads) {
  const std::lock_guard lock(mutex_);
  fault_ = {cause.code(),
            absl::StrCat(cause.message(), "; roll back to a commit, or open the table again"),
            stops_reads};
}

// Needs `mutex_` too.
void LogEngine::DropRows() {
  for (Head* head : {&write_head_, &compaction_head_}) {
    if (head->segment) segments_.Seal(*head->segment);
    head->segment.reset();
    head->keys.clear();
  }
  index_.Clear();
  segments_.Reset({});
}

// Two indexes at once would break the memory budget, so an error leaves this one incomplete.
absl::Status LogEngine::Install(LoadedCommit commit) {
  const std::lock_guard lock(mutex_);
  DropRows();
  uint64_t rows = 0;
  for (const auto& [segment, state] : commit.segments) {
    for (const uint64_t word : state.live) rows += std::popcount(word);
  }
  RETURN_IF_ERROR(index_.Reserve(rows));
  SegmentReader lists(data_, geometry_);
  std::vector<Key> keys;
  std::vector<Location> places;
  for (const auto& [segment, state] : commit.segments) {
    RETURN_IF_ERROR(lists.Start(segment, state));
    keys.clear();
    places.clear();
    for (uint32_t record = 0; record < state.records; ++record) {
      if (!state.IsLive(record)) continue;
      keys.push_back(lists.keys()[record]);
      places.push_back(geometry_.At(segment, record));
    }
    RETURN_IF_ERROR(index_.Exchange(keys, places.data()));
  }
  if (index_.size() != rows) {
    return Damaged(directory_->CommitPath(commit.chain.ids.front()), "it has a key twice");
  }
  segments_.Reset(std::move(commit.segments));
  segments_.MarkCommitted();
  notes_ = std::move(commit.notes);
  return absl::OkStatus();
}

absl::StatusOr<HomeState> LogEngine::State() {
  const std::lock_guard writing(write_mutex_);
  const std::shared_lock lock(mutex_);
  RETURN_IF_ERROR(CheckReadable());
  return directory_->NewestState(notes_);
}

absl::Status LogEngine::SyncData() {
  RETURN_IF_ERROR(Seal(write_head_));
  RETURN_IF_ERROR(Seal(compaction_head_));
  absl::Status status = data_.Sync();
  // The kernel may have dropped the pages that it could not write, and would not say so again.
  if (!status.ok()) Stick(status, /*stops_reads=*/false);
  return status;
}

absl::Status LogEngine::WriteCommitFile(uint64_t id, std::string_view notes, Kept& kept) {
  std::string bytes;
  {
    const std::shared_lock lock(mutex_);
    kept.segments = segments_.InUse();
    // A whole list is written once the changes add up to its size, so it at most doubles the cost.
    const uint64_t whole_bytes = kept.segments.size() * (32 + geometry_.records / 8) + notes.size();
    if (const uint64_t parent = directory_->newest_id(); parent != 0) {
      bytes = EncodeCommit(id, parent, notes, segments_.Entries(/*all=*/false));
      kept.chain = kept_[parent].chain;
      kept.chain.delta_bytes += bytes.size();
    }
    if (bytes.empty() || kept.chain.delta_bytes >= whole_bytes ||
        kept.chain.ids.size() >= kLongestChain) {
      bytes = EncodeCommit(id, 0, notes, segments_.Entries(/*all=*/true));
      kept.chain = {};
    }
  }
  kept.chain.ids.insert(kept.chain.ids.begin(), id);
  ASSIGN_OR_RETURN(const File file, File::Open(directory_->CommitPath(id), File::Mode::kCreate));
  RETURN_IF_ERROR(file.WriteAt(0, std::as_bytes(std::span(bytes))));
  RETURN_IF_ERROR(file.Sync());
  return SyncDirectory(directory_->path());
}

absl::StatusOr<uint64_t> LogEngine::Commit(const HomeState& state, std::string_view tag) {
  const Exclusive exclusive(*this);
  RETURN_IF_ERROR(directory_->CheckOwned());
  {
    const std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
  }
  RETURN_IF_ERROR(SyncData());
  CrashPoint("log.synced");
  const uint64_t id = directory_->NewCommitId();
  Kept kept;
  if (absl::Status status = WriteCommitFile(id, state.notes, kept); !status.ok()) {
    RemoveFile(directory_->CommitPath(id)).IgnoreError();
    return status;
  }
  {
    const std::lock_guard lock(mutex_);
    segments_.Pin(kept.segments);
  }
  kept_[id] = std::move(kept);
  RETURN_IF_ERROR(directory_->AddCommit({{id, state.step, std::string(tag)}, state.rows}));
  notes_ = state.notes;
  {
    const std::lock_guard lock(mutex_);
    segments_.MarkCommitted();
  }
  ForgetUnlisted();
  return id;
}

absl::Status LogEngine::Rollback(uint64_t commit_id) {
  const Exclusive exclusive(*this);
  RETURN_IF_ERROR(directory_->CheckOwned());
  RETURN_IF_ERROR(directory_->CheckKept(commit_id));
  ASSIGN_OR_RETURN(LoadedCommit commit, LoadCommit(*directory_, geometry_, data_, commit_id));
  // The later commits go only once this one has proved sound.
  absl::Status status = Install(std::move(commit));
  if (status.ok()) status = directory_->DropCommitsAfter(commit_id);
  if (!status.ok()) {
    Stick(status, /*stops_reads=*/true);
    return status;
  }
  {
    const std::lock_guard lock(mutex_);
    fault_ = {};
  }
  ForgetUnlisted();
  return absl::OkStatus();
}

// Called when the manifest on the disk is known to be the one in memory. What fails here costs only
// space, until the next time.
void LogEngine::ForgetUnlisted() {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(kept_, [&](const auto& entry) {
      if (directory_->Needs(entry.first)) return false;
      segments_.Unpin(entry.second.segments);
      return true;
    });
  }
  std::set<uint64_t> needed;
  for (const auto& [id, kept] : kept_) needed.insert(kept.chain.ids.begin(), kept.chain.ids.end());
  for (const uint64_t id : directory_->CommitsOnDisk().value_or(std::vector<uint64_t>())) {
    if (!needed.contains(id)) RemoveFile(directory_->CommitPath(id)).IgnoreError();
  }
  CrashPoint("log.forgotten");
  TidyAfterChange();
  std::unique_lock lock(mutex_);
  const std::optional<uint32_t> end = segments_.TrimEnd();
  lock.unlock();
  if (end) data_.Truncate(geometry_.Offset(*end)).IgnoreError();
}

}  // namespace embertier::ssd
