// The RocksDB engine. Its working database, which has no write-ahead log, is thrown away at each
// open and linked afresh from a checkpoint; a commit is a checkpoint.
#include <rocksdb/db.h>
#include <rocksdb/listener.h>
#include <rocksdb/utilities/checkpoint.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <shared_mutex>
#include <thread>

#include "base/file.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/rocksdb_checkpoint.h"
#include "tiers/ssd/rocksdb_options.h"

namespace embertier::ssd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kPieceBytes = size_t{4} << 20;  // Of one write batch or one MultiGet.

// Keys are stored big-endian, so that RocksDB's order is that of unsigned numbers.
uint64_t Stored(Key key) { return __builtin_bswap64(static_cast<uint64_t>(key)); }
rocksdb::Slice SliceOf(const uint64_t& stored) {
  return {reinterpret_cast<const char*>(&stored), sizeof(stored)};
}

absl::Status Convert(const rocksdb::Status& status, const fs::path& folder) {
  if (status.ok()) return absl::OkStatus();
  return {status.IsNoSpace()      ? absl::StatusCode::kResourceExhausted
          : status.IsCorruption() ? absl::StatusCode::kDataLoss
                                  : absl::StatusCode::kUnavailable,
          absl::StrCat("RocksDB in ", folder.native(), ": ", status.ToString())};
}

rocksdb::Status OpenDatabase(const rocksdb::Options& options, const std::string& path,
                             bool read_only, std::unique_ptr<rocksdb::DB>& database) {
#if ROCKSDB_MAJOR >= 10
  std::unique_ptr<rocksdb::DB> opened;
#else
  rocksdb::DB* opened = nullptr;
#endif
  rocksdb::Status status = read_only ? rocksdb::DB::OpenForReadOnly(options, path, &opened)
                                     : rocksdb::DB::Open(options, path, &opened);
  database = std::unique_ptr<rocksdb::DB>(std::move(opened));  // NOLINT(performance-move-const-arg)
  return status;
}

class Listener final : public rocksdb::EventListener {
 public:
  void OnCompactionCompleted(rocksdb::DB*, const rocksdb::CompactionJobInfo& info) override {
    ++compactions;
    compaction_bytes += info.stats.total_output_bytes;
  }
  // The next write resumes instead: RocksDB's own recovery would refuse it for a while.
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason, rocksdb::Status,
                            bool* auto_recovery) override {
    *auto_recovery = false;
  }
  void OnBackgroundError(rocksdb::BackgroundErrorReason, rocksdb::Status*) override {
    stopped = true;
    CrashPoint("rocksdb.stopping");
  }

  std::atomic<uint64_t> compactions{0};
  std::atomic<uint64_t> compaction_bytes{0};
  std::atomic<bool> stopped{false};
};

class RocksDbEngine final : public Engine {
 public:
  RocksDbEngine(std::unique_ptr<Directory> directory, const EngineOptions& options)
      : directory_(std::move(directory)),
        options_(options),
        stored_bytes_(directory_->manifest().row_bytes),
        piece_rows_(std::max<size_t>(1, kPieceBytes / std::max<size_t>(stored_bytes_, 1024))) {
    unlogged_.disableWAL = true;
  }

  absl::Status Recover() {
    RETURN_IF_ERROR(Load(directory_->newest_id()));
    if (!options_.read_only) ForgetUnlisted();
    return absl::OkStatus();
  }

  absl::Status Read(std::span<const Key> keys, std::byte* rows, uint8_t* found) override {
    return ReadAt(nullptr, keys, rows, found);
  }

  absl::Status Write(std::span<const Key> keys, const std::byte* rows) override {
    return Apply(keys, rows);
  }

  absl::Status Erase(std::span<const Key> keys) override { return Apply(keys, nullptr); }

  absl::Status Clear() override {
    RETURN_IF_ERROR(PrepareToWrite());
    RETURN_IF_ERROR(CheckWrite(database_->DeleteRange(unlogged_, database_->DefaultColumnFamily(),
                                                      "", std::string(9, '\xff'))));
    // The rows are gone either way; this frees their space, and keeps reads fast.
    database_->CompactRange({}, nullptr, nullptr).PermitUncheckedError();
    return absl::OkStatus();
  }

  void Describe(TierStats& stats) override {
    stats.detail = options_.direct_io ? "rocksdb, direct" : "rocksdb, buffered";
    stats.capacity_rows = options_.capacity_rows;
    stats.compactions = listener_->compactions;
    stats.compaction_bytes = listener_->compaction_bytes;
    const std::shared_lock lock(reopen_mutex_);
    stats.rows = Property("rocksdb.estimate-num-keys");
    stats.bytes = Property("rocksdb.total-sst-files-size");
  }

  uint64_t capacity_rows() const override { return options_.capacity_rows; }

  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::optional<std::vector<Key>> only) override {
    RETURN_IF_ERROR(CheckOpen());
    if (only || !database_) {
      return std::make_unique<KeyScan>(*this, std::move(only).value_or(std::vector<Key>()));
    }
    return std::make_unique<FullScan>(*this);
  }

  absl::StatusOr<HomeState> State() override {
    RETURN_IF_ERROR(CheckOpen());
    const std::shared_lock lock(reopen_mutex_);
    return directory_->NewestState(notes_);
  }

  absl::StatusOr<uint64_t> Commit(const HomeState& state, std::string_view tag) override {
    RETURN_IF_ERROR(directory_->CheckOwned());
    RETURN_IF_ERROR(PrepareToWrite());
    RETURN_IF_ERROR(CheckWrite(database_->Flush({})));
    const uint64_t id = directory_->NewCommitId();
    if (absl::Status status = WriteCheckpoint(id, state.notes); !status.ok()) {
      RemoveFolder(directory_->CommitPath(id)).IgnoreError();
      return status;
    }
    {
      const std::lock_guard lock(reopen_mutex_);
      RETURN_IF_ERROR(directory_->AddCommit({{id, state.step, std::string(tag)}, state.rows}));
      notes_ = state.notes;
    }
    ForgetUnlisted();
    return id;
  }

  std::vector<CommitInfo> Commits() override { return directory_->Commits(); }

  absl::Status Rollback(uint64_t commit_id) override {
    RETURN_IF_ERROR(directory_->CheckOwned());
    RETURN_IF_ERROR(directory_->CheckKept(commit_id));
    const std::lock_guard lock(reopen_mutex_);
    absl::Status status = Load(commit_id);
    if (status.ok()) status = directory_->DropCommitsAfter(commit_id);
    rollback_failed_ = !status.ok();
    if (status.ok()) ForgetUnlisted();
    return status;
  }

  absl::Status Close() override { return absl::OkStatus(); }

  absl::Status Settle() override {
    if (options_.read_only) return absl::OkStatus();
    RETURN_IF_ERROR(PrepareToWrite());
    RETURN_IF_ERROR(CheckWrite(database_->Flush({})));
    while (!listener_->stopped && (Property("rocksdb.compaction-pending") != 0 ||
                                   Property("rocksdb.num-running-compactions") != 0)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return PrepareToWrite();
  }

 private:
  class FullScan final : public RowScan {
   public:
    explicit FullScan(const RocksDbEngine& engine) : engine_(engine) {
      rocksdb::ReadOptions options;
      options.fill_cache = false;
      iterator_.reset(engine.database_->NewIterator(options));
      iterator_->SeekToFirst();
    }

    absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
      size_t count = 0;
      for (; count < keys.size() && iterator_->Valid(); iterator_->Next(), ++count) {
        if (iterator_->key().size() != sizeof(Key)) return engine_.NotARow();
        keys[count] = static_cast<Key>(__builtin_bswap64(Load64(iterator_->key().data())));
        RETURN_IF_ERROR(engine_.CopyRow(iterator_->value(), rows, count));
      }
      RETURN_IF_ERROR(engine_.Check(iterator_->status()));
      return count;
    }

   private:
    const RocksDbEngine& engine_;
    std::unique_ptr<rocksdb::Iterator> iterator_;
  };

  class KeyScan final : public RowScan {
   public:
    KeyScan(const RocksDbEngine& engine, std::vector<Key> keys)
        : engine_(engine),
          keys_(std::move(keys)),
          snapshot_(engine.options_.read_only ? nullptr : engine.database_->GetSnapshot()) {
      std::ranges::sort(keys_, std::less<uint64_t>());
    }
    ~KeyScan() override {
      if (snapshot_ != nullptr) engine_.database_->ReleaseSnapshot(snapshot_);
    }

    absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
      const size_t row_bytes = engine_.options_.row_bytes;
      size_t count = 0;
      while (count == 0 && next_ < keys_.size() && !keys.empty()) {
        const auto asked =
            std::span(keys_).subspan(next_, std::min(keys.size(), keys_.size() - next_));
        std::vector<uint8_t> found(asked.size());
        RETURN_IF_ERROR(engine_.ReadAt(snapshot_, asked, rows, found.data()));
        for (size_t i = 0; i < asked.size(); ++i) {
          if (found[i] == 0) continue;
          std::memmove(rows + count * row_bytes, rows + i * row_bytes, row_bytes);
          keys[count++] = asked[i];
        }
        next_ += asked.size();
      }
      return count;
    }

   private:
    const RocksDbEngine& engine_;
    std::vector<Key> keys_;
    const rocksdb::Snapshot* snapshot_;
    size_t next_ = 0;
  };

  absl::Status Check(const rocksdb::Status& status) const { return Convert(status, opened_); }
  absl::Status NotARow() const { return Damaged(opened_, "it has an entry that is not a row"); }

  absl::Status CheckOpen() const {
    if (!rollback_failed_) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("a rollback of ", directory_->path().native(),
                     " failed; roll back to a commit, or open the table again"));
  }

  // RocksDB tells the listener of an error before it stops, so a Resume in between does nothing.
  absl::Status CheckWrite(const rocksdb::Status& status) {
    if (!status.ok()) listener_->stopped = true;
    return Check(status);
  }

  absl::Status PrepareToWrite() {
    RETURN_IF_ERROR(directory_->CheckWritable());
    RETURN_IF_ERROR(CheckOpen());
    if (!listener_->stopped) return absl::OkStatus();
    // After a full disk RocksDB writes its files anew; after other errors it refuses.
    const std::lock_guard lock(resume_mutex_);
    if (!listener_->stopped.exchange(false)) return absl::OkStatus();
    return CheckWrite(database_->Resume());
  }

  uint64_t Property(const char* name) const {
    uint64_t value = 0;
    return database_ && database_->GetIntProperty(name, &value) ? value : 0;
  }

  absl::Status CopyRow(const rocksdb::Slice& value, std::byte* rows, size_t i) const {
    if (value.size() != stored_bytes_) return NotARow();
    std::memcpy(rows + i * options_.row_bytes, value.data(), options_.row_bytes);
    return absl::OkStatus();
  }

  // The stored keys in RocksDB's order, which makes both reads and writes faster, with each one's
  // index.
  static std::vector<std::pair<uint64_t, size_t>> Sorted(std::span<const Key> keys) {
    std::vector<std::pair<uint64_t, size_t>> sorted(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) sorted[i] = {keys[i], i};
    std::ranges::sort(sorted);
    for (auto& entry : sorted) entry.first = Stored(static_cast<Key>(entry.first));
    return sorted;
  }

  absl::Status ReadAt(const rocksdb::Snapshot* snapshot, std::span<const Key> keys, std::byte* rows,
                      uint8_t* found) const {
    RETURN_IF_ERROR(CheckOpen());
    std::fill_n(found, keys.size(), 0);
    if (!database_) return absl::OkStatus();
    rocksdb::ReadOptions options;
    options.snapshot = snapshot;
    const auto sorted = Sorted(keys);
    const size_t piece = std::min({keys.size(), piece_rows_, size_t{256}});
    std::vector<rocksdb::Slice> names(piece);
    std::vector<rocksdb::PinnableSlice> values(piece);
    std::vector<rocksdb::Status> statuses(piece);
    for (size_t first = 0; first < keys.size(); first += piece) {
      const size_t count = std::min(piece, keys.size() - first);
      for (size_t j = 0; j < count; ++j) names[j] = SliceOf(sorted[first + j].first);
      database_->MultiGet(options, database_->DefaultColumnFamily(), count, names.data(),
                          values.data(), statuses.data(), /*sorted_input=*/true);
      for (size_t j = 0; j < count; ++j) {
        if (statuses[j].IsNotFound()) continue;
        RETURN_IF_ERROR(Check(statuses[j]));
        const size_t i = sorted[first + j].second;
        RETURN_IF_ERROR(CopyRow(values[j], rows, i));
        found[i] = 1;
        values[j].Reset();
      }
    }
    return absl::OkStatus();
  }

  // Erases if `rows` is null.
  absl::Status Apply(std::span<const Key> keys, const std::byte* rows) {
    RETURN_IF_ERROR(PrepareToWrite());
    const auto sorted = Sorted(keys);
    rocksdb::WriteBatch batch;
    for (size_t j = 0; j < sorted.size(); ++j) {
      const rocksdb::Slice name = SliceOf(sorted[j].first);
      const size_t start = sorted[j].second * stored_bytes_;
      RETURN_IF_ERROR(Check(
          rows == nullptr
              ? batch.Delete(name)
              : batch.Put(name, {reinterpret_cast<const char*>(rows) + start, stored_bytes_})));
      if (batch.Count() < piece_rows_ && j + 1 < sorted.size()) continue;
      RETURN_IF_ERROR(CheckWrite(database_->Write(unlogged_, &batch)));
      batch.Clear();
    }
    return absl::OkStatus();
  }

  absl::Status Load(uint64_t id) {
    database_.reset();
    const fs::path commit = directory_->CommitPath(id);
    if (options_.read_only && id == 0) return absl::OkStatus();
    if (id != 0) {
      ASSIGN_OR_RETURN(notes_, CheckCheckpoint(commit));
    }
    opened_ = options_.read_only ? commit : directory_->path() / "work";
    if (!options_.read_only) {
      RETURN_IF_ERROR(RemoveFolder(opened_));
      RETURN_IF_ERROR(id == 0 ? MakeDirectories(opened_) : CloneCheckpoint(commit, opened_));
      CrashPoint("rocksdb.cloned");
    }
    rocksdb::Options options = RocksDbOptions(options_);
    options.create_if_missing = id == 0;
    options.listeners.push_back(listener_);
    listener_->stopped = false;
    return Convert(OpenDatabase(options, opened_, options_.read_only, database_),
                   id == 0 ? opened_ : commit);
  }

  absl::Status WriteCheckpoint(uint64_t id, std::string_view notes) {
    const fs::path folder = directory_->CommitPath(id);
    RETURN_IF_ERROR(RemoveFolder(folder));
    RETURN_IF_ERROR(RemoveFolder(folder.native() + ".tmp"));
    rocksdb::Checkpoint* made = nullptr;
    RETURN_IF_ERROR(Check(rocksdb::Checkpoint::Create(database_.get(), &made)));
    const std::unique_ptr<rocksdb::Checkpoint> checkpoint(made);
    RETURN_IF_ERROR(Check(checkpoint->CreateCheckpoint(folder)));
    CrashPoint("rocksdb.checkpointed");
    RETURN_IF_ERROR(SealCheckpoint(folder, notes));
    return SyncDirectory(directory_->path());
  }

  // Called when the manifest on the disk is known to be the one in memory. What fails here costs
  // only space, until the next time.
  void ForgetUnlisted() {
    for (const uint64_t id : directory_->CommitsOnDisk().value_or(std::vector<uint64_t>())) {
      if (!directory_->Needs(id)) RemoveFolder(directory_->CommitPath(id)).IgnoreError();
    }
  }

  const std::unique_ptr<Directory> directory_;
  const EngineOptions options_;
  const size_t stored_bytes_;
  const size_t piece_rows_;
  const std::shared_ptr<Listener> listener_ = std::make_shared<Listener>();
  rocksdb::WriteOptions unlogged_;
  std::mutex resume_mutex_;
  std::shared_mutex reopen_mutex_;  // Lets Describe and State run beside a commit or a rollback.
  std::atomic<bool> rollback_failed_{false};
  std::string notes_;
  fs::path opened_;
  std::unique_ptr<rocksdb::DB> database_;  // Null for a reader of a directory without commits.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> OpenRocksDb(std::unique_ptr<Directory> directory,
                                                    const EngineOptions& options) {
  auto engine = std::make_unique<RocksDbEngine>(std::move(directory), options);
  RETURN_IF_ERROR(engine->Recover());
  return engine;
}

}  // namespace embertier::ssd
