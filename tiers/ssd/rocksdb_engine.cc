// The RocksDB engine. Its working database, which has no write-ahead log, is thrown away at each
// open and linked afresh from a checkpoint; a commit is a checkpoint.
#include <rocksdb/listener.h>
#include <rocksdb/utilities/checkpoint.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <shared_mutex>
#include <thread>

#include "base/file.h"
#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"
#include "base/workers.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/pending_erases.h"
#include "tiers/ssd/reserve.h"
#include "tiers/ssd/rocksdb_checkpoint.h"
#include "tiers/ssd/rocksdb_database.h"
#include "tiers/ssd/rocksdb_limits.h"

namespace embertier::ssd {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kReserveBytes = uint64_t{4} << 20;  // Beside room for the notes.

class Listener final : public rocksdb::EventListener {
 public:
  explicit Listener(Job& compaction_stopper) : compaction_stopper_(compaction_stopper) {}

  void OnCompactionCompleted(rocksdb::DB*, const rocksdb::CompactionJobInfo& info) override {
    ++compactions;
    compaction_bytes += info.stats.total_output_bytes;
  }
  // The next write resumes instead: RocksDB's own recovery would refuse it for a while.
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason, rocksdb::Status,
                            bool* auto_recovery) override {
    *auto_recovery = false;
  }
  void OnBackgroundError(rocksdb::BackgroundErrorReason reason, rocksdb::Status* error) override {
    if (reason == rocksdb::BackgroundErrorReason::kCompaction && error->IsCorruption() &&
        Guarded([&] { return GetPast(FromRocksDb(*error, mender->folder())); }).ok()) {
      *error = rocksdb::Status::OK();  // RocksDB goes on taking writes, and compacts again.
      return;
    }
    stopped = true;
    CrashPoint("rocksdb.stopping");
  }

  std::shared_ptr<Mender> mender;  // Changes only while no database is open.
  std::atomic<uint64_t> compactions{0};
  std::atomic<uint64_t> compaction_bytes{0};
  std::atomic<bool> stopped{false};
  std::atomic<bool> cannot_compact{false};

 private:
  absl::Status GetPast(const absl::Status& damage) {
    if (const std::optional<Patch> patch = mender->Diagnose(damage)) {
      if (mender->Add(*patch)) {
        LogWarning(patch->file.native() + " has a flipped bit, which compaction is mending");
      }
    } else if (!cannot_compact.exchange(true)) {
      compaction_stopper_.Wake();
      LogWarning(absl::StrCat("compaction has stopped: ", damage.message()));
    }
    return absl::OkStatus();
  }

  Job& compaction_stopper_;
};

class NoRows final : public RowScan {
 public:
  absl::StatusOr<size_t> Next(std::span<Key>, std::byte*, TableId*) override { return 0; }
};

class RocksDbEngine final : public Engine {
 public:
  RocksDbEngine(std::unique_ptr<Directory> directory, const EngineOptions& options)
      : Engine(options), directory_(std::move(directory)) {
    listener_ = std::make_shared<Listener>(compaction_stopper_);
  }
  ~RocksDbEngine() override {
    const std::lock_guard lock(reopen_mutex_);
    database_.reset();
  }

  absl::Status Recover() {
    const std::lock_guard lock(reopen_mutex_);
    if (options_.read_only) return Load(directory_->newest_id());
    RETURN_IF_ERROR(reserve_.Cover([&] { return Load(directory_->newest_id()); }));
    ForgetUnlisted();
    return FillReserve();
  }

  absl::Status SetTables(std::span<const StoredTable> tables) override {
    RETURN_IF_ERROR(CheckOpen());
    return sizes_.Set(tables);
  }

  absl::Status Read(KeySpan keys, std::byte* rows, uint8_t* found) override {
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(sizes_.RowBytesOf(keys).status());
    if (IsEmpty()) {
      std::fill_n(found, keys.size(), 0);
      return absl::OkStatus();
    }
    if (!pending_.any()) return database_->Read(keys, rows, found);
    // Asked first, since RocksDB may take the erases during the read.
    const std::vector<uint8_t> hidden = pending_.Hidden(keys);
    absl::Status status = database_->Read(keys, rows, found);
    for (size_t i = 0; i < keys.size(); ++i) found[i] = hidden[i] != 0 ? 0 : found[i];
    const bool damaged = std::count(found, found + keys.size(), kDamagedRow) != 0;
    return absl::IsDataLoss(status) && !damaged ? absl::OkStatus() : status;
  }

  absl::Status Write(KeySpan keys, const std::byte* rows) override {
    RETURN_IF_ERROR(directory_->CheckWritable());
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(sizes_.WholeRowBytesOf(keys).status());
    return WithRoomAdvice(Apply(keys, rows));
  }

  absl::Status Erase(KeySpan keys) override {
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(sizes_.RowBytesOf(keys).status());
    // Each attempt to resume is a whole flush, so only the first erase makes one.
    if (!pending_.any()) {
      if (absl::Status status = Apply(keys, nullptr); !DiskIsFull(status)) return status;
    }
    const std::lock_guard lock(resume_mutex_);
    pending_.Add(keys);
    return absl::OkStatus();
  }

  absl::Status Clear() override {
    RETURN_IF_ERROR(directory_->CheckOwned());
    RETURN_IF_ERROR(CheckOpen());
    pending_.AddAll();
    // The rows are gone either way. The next write or commit meets the same error.
    PrepareToWrite().IgnoreError();
    return absl::OkStatus();
  }

  absl::Status ClearTables(std::span<const TableId> tables) override {
    RETURN_IF_ERROR(directory_->CheckWritable());
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(sizes_.CheckCollection());
    {
      const std::lock_guard lock(resume_mutex_);
      pending_.AddTables(tables);
    }
    PrepareToWrite().IgnoreError();  // As in Clear.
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

  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::vector<TableId> tables) override {
    RETURN_IF_ERROR(CheckOpen());
    ASSIGN_OR_RETURN(const size_t row_bytes, sizes_.RowBytesOf(std::span<const TableId>(tables)));
    const std::lock_guard lock(resume_mutex_);
    if (IsEmpty()) return std::make_unique<NoRows>();
    const std::vector<TableId> cleared = pending_.tables();
    std::erase_if(tables, [&](TableId id) { return std::ranges::binary_search(cleared, id); });
    return pending_.Filter(database_->ScanTables(std::move(tables)), row_bytes);
  }

  absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(KeyList keys) override {
    RETURN_IF_ERROR(CheckOpen());
    RETURN_IF_ERROR(sizes_.RowBytesOf(keys.span()).status());
    const std::lock_guard lock(resume_mutex_);
    if (IsEmpty()) return std::make_unique<NoRows>();
    if (!pending_.any()) return database_->ScanKeys(std::move(keys));
    const std::vector<uint8_t> hidden = pending_.Hidden(keys);
    KeyList shown;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (hidden[i] == 0) shown.push_back(keys.keys[i], keys.tables[i]);
    }
    return database_->ScanKeys(std::move(shown));
  }

  absl::StatusOr<HomeState> State() override {
    const std::shared_lock lock(reopen_mutex_);
    RETURN_IF_ERROR(CheckOpen());
    return directory_->StateOf(directory_->newest_id(), notes_);
  }

  absl::Status Sync() override {
    const absl::Status status = Flush();
    return DiskIsFull(status) ? absl::OkStatus() : status;  // The commit has the reserve.
  }

  absl::StatusOr<uint64_t> Commit(const HomeState& state, std::string_view tag) override {
    RETURN_IF_ERROR(directory_->CheckOwned());
    RETURN_IF_ERROR(reserve_.Cover([&] { return TryCommit(state, tag); }));
    ForgetUnlisted();
    FillReserve().IgnoreError();
    return directory_->newest_id();
  }

  std::vector<CommitInfo> Commits() override { return directory_->Commits(); }

  absl::Status Rollback(uint64_t commit_id) override {
    RETURN_IF_ERROR(directory_->CheckOwned());
    RETURN_IF_ERROR(directory_->CheckKept(commit_id));
    const std::lock_guard lock(reopen_mutex_);
    rollback_failed_ = true;
    pending_.Forget();
    sizes_.Forget();
    const auto go_back = [&] {
      RETURN_IF_ERROR(Load(commit_id));
      return directory_->DropCommitsAfter(commit_id);
    };
    RETURN_IF_ERROR(reserve_.Cover(go_back));
    rollback_failed_ = false;
    ForgetUnlisted();
    FillReserve().IgnoreError();
    return absl::OkStatus();
  }

  absl::Status Close() override { return absl::OkStatus(); }

  absl::Status Settle() override {
    if (options_.read_only) return absl::OkStatus();
    RETURN_IF_ERROR(FlushAll());
    while (!listener_->stopped && !listener_->cannot_compact &&
           (Property("rocksdb.compaction-pending") != 0 ||
            Property("rocksdb.num-running-compactions") != 0)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return PrepareToWrite();
  }

 private:
  // While a clear is pending, the database may be replaced at any moment.
  bool IsEmpty() const { return pending_.all() || !database_; }

  absl::Status CheckOpen() const {
    if (!rollback_failed_) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("a rollback of ", directory_->path().native(),
                     " failed; roll back to a commit, or open the table again"));
  }

  // RocksDB tells the listener of an error before it stops, so a Resume in between does nothing.
  absl::Status Watch(absl::Status status) {
    if (!status.ok()) listener_->stopped = true;
    return status;
  }
  absl::Status Watch(const rocksdb::Status& status) { return Watch(database_->Check(status)); }

  absl::Status PrepareToWrite() {
    RETURN_IF_ERROR(directory_->CheckWritable());
    RETURN_IF_ERROR(CheckOpen());
    if (!listener_->stopped && !pending_.any()) return absl::OkStatus();
    const std::lock_guard lock(resume_mutex_);
    if (pending_.all() && database_.use_count() <= 1) {
      // With no scan open, starting afresh needs no room for what RocksDB has yet to write.
      const std::lock_guard reopening(reopen_mutex_);
      RETURN_IF_ERROR(directory_->CheckOwned());
      RETURN_IF_ERROR(Load(0));
    } else {
      RETURN_IF_ERROR(Resume());
    }
    pending_.Forget();
    return absl::OkStatus();
  }

  absl::Status Resume() {
    RETURN_IF_ERROR(CheckRocksDbHasMemory());
    rocksdb::DB& db = database_->db();
    // After a full disk RocksDB writes its files anew; after other errors it refuses.
    if (listener_->stopped.exchange(false)) RETURN_IF_ERROR(Watch(db.Resume()));
    RETURN_IF_ERROR(Watch(database_->Write(pending_.keys(), nullptr)));
    std::vector<TableId> tables = pending_.tables();
    if (pending_.all()) {
      tables.resize(sizes_.collection() ? size_t{1} << 16 : 1);
      std::iota(tables.begin(), tables.end(), 0);
    }
    return Watch(database_->Erase(KeyRanges(tables)));
  }

  absl::Status Apply(KeySpan keys, const std::byte* rows) {
    RETURN_IF_ERROR(PrepareToWrite());
    return Watch(database_->Write(keys, rows));
  }

  absl::Status Flush() {
    RETURN_IF_ERROR(PrepareToWrite());
    RETURN_IF_ERROR(CheckRocksDbHasMemory());
    return Watch(database_->db().Flush({}));
  }

  // No write is in flight. Once a Resume has failed, a flush may return before it is done, even
  // after a later Resume; a checkpoint would then lack the newest rows.
  absl::Status FlushAll() {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      RETURN_IF_ERROR(Flush());
      if (Property("rocksdb.num-immutable-mem-table") == 0) return absl::OkStatus();
    }
  }

  uint64_t Property(const char* name) const {
    uint64_t value = 0;
    return database_ && database_->db().GetIntProperty(name, &value) ? value : 0;
  }

  // Writes would soon wait for ever for a compaction that cannot succeed.
  void StopCompaction() {
    const std::shared_lock lock(reopen_mutex_);
    if (!database_ || !listener_->cannot_compact) return;
    database_->db().SetOptions({{"disable_auto_compactions", "true"}}).PermitUncheckedError();
  }

  // Needs `reopen_mutex_`.
  absl::Status Load(uint64_t id) {
    database_.reset();
    const fs::path commit = directory_->CommitPath(id);
    if (options_.read_only && id == 0) return absl::OkStatus();
    if (id != 0) {
      ASSIGN_OR_RETURN(notes_, CheckCheckpoint(*directory_, id));
    }
    const fs::path folder = options_.read_only ? commit : directory_->path() / "work";
    if (!options_.read_only) {
      RETURN_IF_ERROR(RemoveFolder(folder));
      RETURN_IF_ERROR(id == 0 ? MakeDirectories(folder) : CloneCheckpoint(commit, folder));
      CrashPoint("rocksdb.cloned");
    }
    listener_->mender = std::make_shared<Mender>(folder, sizes_.collection());
    listener_->stopped = listener_->cannot_compact = false;
    ASSIGN_OR_RETURN(database_, Database::Open({listener_->mender, options_, &sizes_,
                                                /*create=*/id == 0, listener_}));
    return absl::OkStatus();
  }

  absl::Status FillReserve() { return reserve_.Fill(kReserveBytes + 2 * notes_.size()); }

  absl::Status TryCommit(const HomeState& state, std::string_view tag) {
    RETURN_IF_ERROR(FlushAll());
    const uint64_t id = directory_->NewCommitId();
    absl::Status status = WriteCheckpoint(id, state.notes);
    if (status.ok()) {
      std::string notes = state.notes;
      const std::lock_guard lock(reopen_mutex_);
      status = directory_->AddCommit({{id, state.step, std::string(tag)}, state.rows});
      if (status.ok()) notes_ = std::move(notes);
      if (status.ok() || directory_->MayHaveAdded(id)) return status;
    }
    RemoveFolder(directory_->CommitPath(id)).IgnoreError();
    return status;
  }

  absl::Status WriteCheckpoint(uint64_t id, std::string_view notes) {
    const fs::path folder = directory_->CommitPath(id);
    RETURN_IF_ERROR(RemoveFolder(folder));
    RETURN_IF_ERROR(RemoveFolder(folder.native() + ".tmp"));
    std::vector<rocksdb::LiveFileMetaData> tables;
    database_->db().GetLiveFilesMetaData(&tables);
    rocksdb::Checkpoint* made = nullptr;
    RETURN_IF_ERROR(database_->Check(rocksdb::Checkpoint::Create(&database_->db(), &made)));
    const std::unique_ptr<rocksdb::Checkpoint> checkpoint(made);
    RETURN_IF_ERROR(database_->Check(checkpoint->CreateCheckpoint(folder)));
    CrashPoint("rocksdb.checkpointed");
    // A checkpoint links whatever has a table's name.
    for (const rocksdb::LiveFileMetaData& table : tables) {
      std::error_code gone;  // Compacted meanwhile.
      const uint64_t size = fs::file_size(folder / table.relative_filename, gone);
      if (gone || size == table.size) continue;
      return Damaged(fs::path(table.directory) / table.relative_filename,
                     absl::StrCat("it has ", size, " bytes, not ", table.size));
    }
    RETURN_IF_ERROR(SealCheckpoint(*directory_, id, notes));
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
  TableSizes sizes_{directory_->manifest(), options_.row_bytes};
  Reserve reserve_{directory_->path()};
  PendingErases pending_;
  // The two mutexes are locked in this order.
  std::mutex resume_mutex_;
  std::shared_mutex reopen_mutex_;  // Lets Describe and State run beside a commit or a rollback.
  std::atomic<bool> rollback_failed_{false};
  std::string notes_;
  std::shared_ptr<Database> database_;  // Null for a reader of a directory without commits.
  std::shared_ptr<Listener> listener_;
  Job compaction_stopper_{[this] { StopCompaction(); }};  // Last, so that it stops first.
};

}  // namespace

absl::Status CheckRocksDb(const Directory& directory, const EngineOptions& options) {
  const uint64_t id = directory.newest_id();
  if (id == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CheckCheckpoint(directory, id).status());
  const TableSizes sizes(directory.manifest(), options.row_bytes);
  return Database::Open({std::make_shared<Mender>(directory.CommitPath(id), sizes.collection()),
                         {.read_only = true},
                         &sizes})
      .status();
}

absl::StatusOr<std::unique_ptr<Engine>> OpenRocksDb(std::unique_ptr<Directory> directory,
                                                    const EngineOptions& options) {
  auto engine = std::make_unique<RocksDbEngine>(std::move(directory), options);
  RETURN_IF_ERROR(engine->Recover());
  return engine;
}

}  // namespace embertier::ssd
