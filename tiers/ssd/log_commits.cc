// The log engine's commits, and its ways back to one.
#include <algorithm>
#include <bit>
#include <set>

#include "base/parallel.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_data.h"
#include "tiers/ssd/log_engine.h"

namespace embertier::ssd {
namespace {

constexpr size_t kLongestChain = 64;
constexpr uint64_t kLargestReservedSegment = uint64_t{16} << 20;

constexpr size_t kKeysAtOnce = size_t{1} << 17;

// The keys of one segment's live records, by lane of the index.
struct LiveKeys {
  struct Lane {
    KeyList keys;
    std::vector<Location> places;
  };

  absl::Status Read(const File& data, const KeyIndex& index, size_t lane_count) {
    if (!reader) reader.emplace(data);
    RETURN_IF_ERROR(reader->Start(segment, *state));
    const KeySpan listed = reader->keys();
    lanes.assign(lane_count, {});
    for (Lane& lane : lanes) {
      lane.keys.reserve(state->records / lane_count * 9 / 8);
      lane.places.reserve(state->records / lane_count * 9 / 8);
    }
    tables.clear();
    std::vector<bool> seen(size_t{1} << 16);
    for (uint32_t record = 0; record < state->records; ++record) {
      if (!state->IsLive(record)) continue;
      const TableId table = listed.table(record);
      if (!seen[table]) tables.push_back(table);
      seen[table] = true;
      Lane& lane = lanes[index.LaneOf(listed[record], lane_count)];
      lane.keys.push_back(listed[record], table);
      lane.places.push_back(state->geometry.At(segment, record));
    }
    return absl::OkStatus();
  }

  uint32_t segment = 0;
  const SegmentState* state = nullptr;
  std::optional<SegmentReader> reader;
  std::vector<Lane> lanes;
  std::vector<TableId> tables;  // Each once.
};

std::vector<uint32_t> SegmentsOf(const LoadedCommit& commit) {
  std::vector<uint32_t> segments;
  segments.reserve(commit.segments.size());
  for (const auto& entry : commit.segments) segments.push_back(entry.first);
  return segments;
}

}  // namespace

absl::Status CheckLog(const Directory& directory, const EngineOptions& options) {
  ASSIGN_OR_RETURN(const Geometry geometry, Geometry::Of(directory));
  if (!options.read_only && !geometry.For(options.row_bytes)) {
    return RowsDoNotFit(directory, options.row_bytes);
  }
  absl::StatusOr<File> data = OpenData(directory, {.read_only = true});
  if (!options.read_only && absl::IsNotFound(data.status())) return absl::OkStatus();
  if (!options.read_only && data.ok())
    data = File::Open(directory.path() / kDataName, File::Mode::kUpdate);
  RETURN_IF_ERROR(data.status());
  LoadedCommit commit;
  for (const CommitInfo& info : directory.Commits()) {
    if (options.read_only && info.id != directory.newest_id()) continue;
    ASSIGN_OR_RETURN(commit, LoadCommit(directory, geometry, *data, info.id));
  }
  SegmentReader lists(*data);
  for (const auto& [segment, state] : commit.segments) RETURN_IF_ERROR(lists.Start(segment, state));
  return absl::OkStatus();
}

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
  data_bytes_ = size;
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
  return reserve_.Fill(ReserveBytes());
}

void LogEngine::Stick(const absl::Status& cause, bool stops_reads) {
  const std::lock_guard lock(mutex_);
  fault_.code = cause.code();
  fault_.stops_reads = stops_reads;
  fault_.message =
      absl::StrCat(cause.message(), "; roll back to a commit, or open the table again");
}

// Needs `mutex_` too.
void LogEngine::DropRows() {
  for (auto& [row_bytes, shelf] : shelves_) {
    Abandon(shelf.writing);
    Abandon(shelf.compacting);
  }
  index_.Clear();
  segments_.Reset({});
}

// Two indexes at once would break the memory budget, so an error leaves this one incomplete.
absl::Status LogEngine::Install(LoadedCommit commit) {
  const std::lock_guard lock(mutex_);
  DropRows();
  sizes_.Forget();
  uint64_t rows = 0;
  for (const auto& [segment, state] : commit.segments) rows += state.CountLive();
  if (geometry_.has_tables()) {
    shelf_of_.clear();
  } else {
    RETURN_IF_ERROR(index_.Reserve(0, rows));
  }
  const auto damaged = [&](std::string_view what) {
    return Damaged(directory_->CommitPath(commit.chain.ids.front()), what);
  };
  // Some segments at a time: the threads read a list each, and then fill a lane of the index each.
  const size_t lanes = std::min(std::bit_ceil<size_t>(options_.threads), KeyIndex::kMostLanes);
  std::vector<LiveKeys> lists(lanes * 4);
  for (auto next = commit.segments.begin(); next != commit.segments.end();) {
    size_t count = 0;
    for (size_t keys = 0;
         next != commit.segments.end() && count < lists.size() && keys < kKeysAtOnce; ++next) {
      lists[count].segment = next->first;
      keys += (lists[count++].state = &next->second)->records;
    }
    RETURN_IF_ERROR(Parallel(options_.threads, count,
                             [&](size_t i) { return lists[i].Read(data_, index_, lanes); }));
    for (const LiveKeys& list : std::span(lists).first(count)) {
      Shelf* const shelf = &MakeShelf(list.state->geometry);
      for (const TableId table : list.tables) {
        if (table >= shelf_of_.size()) shelf_of_.resize(table + 1);
        if (shelf_of_[table] == nullptr) shelf_of_[table] = shelf;
        if (shelf_of_[table] != shelf) return damaged("it has a table with rows of two sizes");
        RETURN_IF_ERROR(index_.Reserve(table, 0));
      }
    }
    const auto fill = [&](size_t lane) {
      for (LiveKeys& list : std::span(lists).first(count))
        RETURN_IF_ERROR(index_.Exchange(list.lanes[lane].keys, list.lanes[lane].places.data()));
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(Parallel(options_.threads, lanes, fill));
  }
  if (index_.size() != rows) return damaged("it has a key twice");
  segments_.Reset(std::move(commit.segments));
  segments_.MarkCommitted();
  notes_ = std::move(commit.notes);
  return absl::OkStatus();
}

absl::StatusOr<HomeState> LogEngine::State() {
  const std::lock_guard writing(write_mutex_);
  const std::shared_lock lock(mutex_);
  RETURN_IF_ERROR(CheckReadable());
  return directory_->StateOf(directory_->newest_id(), notes_);
}

absl::Status LogEngine::CheckOwned() const {
  RETURN_IF_ERROR(directory_->CheckOwned());
  return CheckDataIsOwn(data_);
}

// Enough for a segment of compacted rows, the key lists of all heads, and a few commits in a row.
uint64_t LogEngine::ReserveBytes() const {
  const std::shared_lock lock(mutex_);
  const uint64_t segments = segments_.backed_bytes() / geometry_.segment_bytes;
  const uint64_t commit_bytes = segments * segments_.MeanEntryBytes() + notes_.size();
  uint64_t list_bytes = 0;
  for (const auto& [row_bytes, shelf] : shelves_) {
    list_bytes += 2 * (shelf.geometry.ListBytes(shelf.geometry.records) + kBlockBytes);
  }
  return std::min(geometry_.segment_bytes, kLargestReservedSegment) + list_bytes +
         4 * RoundUp<uint64_t>(commit_bytes + 2 * kBlockBytes, 4 * kBlockBytes);
}

// Rows that were erased here and there give no space back until compaction has somewhere to move
// their neighbours. Only a full disk leaves it this far behind.
absl::Status LogEngine::CompactIntoReserve() {
  const bool can_spare = geometry_.segment_bytes <= kLargestReservedSegment &&
                         2 * reserve_.bytes() >= ReserveBytes() + geometry_.segment_bytes;
  if (!can_spare || !Needs(Need::kUrgent)) return absl::OkStatus();
  reserve_.ShrinkTo(reserve_.bytes() - geometry_.segment_bytes);
  absl::Status status;
  while (status.ok() && Needs(Need::kUrgent)) status = CompactOne();
  return DiskIsFull(status) ? absl::OkStatus() : status;
}

absl::Status LogEngine::Sync() {
  const std::lock_guard syncing(sync_mutex_);
  {
    const std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
  }
  absl::Status status = data_.Sync();
  // The kernel may have dropped the pages that it could not write, and would not say so again.
  if (!status.ok()) Stick(status, /*stops_reads=*/false);
  return WithRoomAdvice(status);
}

// Whether nobody has removed or cut a file that the next commit would rest on.
bool LogEngine::IsWhole(const Chain& chain) const {
  uint64_t bytes = 0;
  for (const uint64_t id : chain.ids) {
    std::error_code error;
    bytes += std::filesystem::file_size(directory_->CommitPath(id), error);
    if (error) return false;
  }
  return bytes == chain.bytes;
}

absl::Status LogEngine::WriteCommitFile(uint64_t id, std::string_view notes, Kept& kept) {
  const uint64_t parent = directory_->newest_id();
  const bool has_parent = parent != 0 && IsWhole(kept_[parent].chain);
  std::string bytes;
  {
    const std::shared_lock lock(mutex_);
    kept.segments = segments_.InUse();
    // A whole list is written once the changes add up to its size, so it at most doubles the cost.
    const uint64_t whole_bytes = kept.segments.size() * segments_.MeanEntryBytes() + notes.size();
    if (has_parent) {
      bytes = EncodeCommit(id, parent, notes, segments_.Entries(/*all=*/false), geometry_);
      kept.chain = kept_[parent].chain;
      kept.chain.delta_bytes += bytes.size();
    }
    if (bytes.empty() || kept.chain.delta_bytes >= whole_bytes ||
        kept.chain.ids.size() >= kLongestChain) {
      bytes = EncodeCommit(id, 0, notes, segments_.Entries(/*all=*/true), geometry_);
      kept.chain = {};
    }
  }
  kept.chain.ids.insert(kept.chain.ids.begin(), id);
  kept.chain.bytes += bytes.size();
  ASSIGN_OR_RETURN(const File file, File::Open(directory_->CommitPath(id), File::Mode::kCreate));
  RETURN_IF_ERROR(file.WriteAt(0, std::as_bytes(std::span(bytes))));
  RETURN_IF_ERROR(file.Sync());
  return SyncDirectory(directory_->path());
}

absl::Status LogEngine::TryCommit(const HomeState& state, std::string_view tag) {
  {
    const std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
  }
  RETURN_IF_ERROR(CheckDataSize(data_, data_bytes_));
  for (auto& [row_bytes, shelf] : shelves_) {
    RETURN_IF_ERROR(Seal(shelf.writing));
    RETURN_IF_ERROR(Seal(shelf.compacting));
  }
  RETURN_IF_ERROR(Sync());
  CrashPoint("log.synced");
  std::string notes = state.notes;
  const uint64_t id = directory_->NewCommitId();
  Kept made;
  if (absl::Status status = WriteCommitFile(id, notes, made); !status.ok()) {
    RemoveFile(directory_->CommitPath(id)).IgnoreError();
    return status;
  }
  const Kept& kept = kept_[id] = std::move(made);
  std::unique_lock lock(mutex_);
  segments_.Pin(kept.segments);
  lock.unlock();
  absl::Status status = directory_->AddCommit({{id, state.step, std::string(tag)}, state.rows});
  if (status.ok()) {
    notes_ = std::move(notes);
    lock.lock();
    segments_.MarkCommitted();
  } else if (!directory_->MayHaveAdded(id)) {
    RemoveFile(directory_->CommitPath(id)).IgnoreError();
    lock.lock();
    segments_.Unpin(kept.segments);
    kept_.erase(id);
  }
  return status;
}

absl::StatusOr<uint64_t> LogEngine::Commit(const HomeState& state, std::string_view tag) {
  const Exclusive exclusive(*this);
  RETURN_IF_ERROR(CheckOwned());
  RETURN_IF_ERROR(reserve_.Fill(ReserveBytes()));
  RETURN_IF_ERROR(CompactIntoReserve());
  RETURN_IF_ERROR(reserve_.Cover([&] { return TryCommit(state, tag); }));
  ForgetUnlisted();
  // The reserve comes before spare segments.
  if (const uint64_t wanted = ReserveBytes(); reserve_.bytes() < wanted) {
    ReleaseExcess(DivideRoundingUp(wanted - reserve_.bytes(), geometry_.segment_bytes));
    reserve_.Fill(wanted).IgnoreError();
  }
  return directory_->newest_id();
}

absl::Status LogEngine::Rollback(uint64_t commit_id) {
  const Exclusive exclusive(*this);
  RETURN_IF_ERROR(CheckOwned());
  RETURN_IF_ERROR(directory_->CheckKept(commit_id));
  ASSIGN_OR_RETURN(LoadedCommit commit, LoadCommit(*directory_, geometry_, data_, commit_id));
  ASSIGN_OR_RETURN(const uint64_t size, data_.Size());
  // Reads stop first, since even an exception must not leave half an index to answer them.
  Stick(absl::UnavailableError(
            absl::StrCat("a rollback of ", directory_->path().native(), " failed")),
        /*stops_reads=*/true);
  // The later commits go only once this one has proved sound.
  absl::Status status = Install(std::move(commit));
  if (status.ok()) status = reserve_.Cover([&] { return directory_->DropCommitsAfter(commit_id); });
  if (!status.ok()) {
    Stick(status, /*stops_reads=*/true);
    return status;
  }
  {
    const std::lock_guard lock(mutex_);
    fault_ = {};
  }
  data_bytes_ = size;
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
  if (end && geometry_.Offset(*end) < data_bytes_) {
    data_bytes_ = geometry_.Offset(*end);
    data_.Truncate(data_bytes_).IgnoreError();
  }
}

}  // namespace embertier::ssd
