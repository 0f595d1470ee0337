#include "tiers/ssd/rocksdb_database.h"

#include <rocksdb/table_properties.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/rocksdb_files.h"
#include "tiers/ssd/rocksdb_limits.h"
#include "tiers/ssd/rocksdb_options.h"

namespace embertier::ssd {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;  // Of one write batch or one MultiGet.

// Keys are stored big-endian, so that RocksDB's order is that of unsigned numbers.
uint64_t Stored(Key key) { return __builtin_bswap64(static_cast<uint64_t>(key)); }
rocksdb::Slice SliceOf(const uint64_t& stored) {
  return {reinterpret_cast<const char*>(&stored), sizeof(stored)};
}

Key KeyOf(const rocksdb::Slice& name) {
  return static_cast<Key>(__builtin_bswap64(Load64(name.data())));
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

// The stored keys in RocksDB's order, which makes both reads and writes faster, with each one's
// index.
std::vector<std::pair<uint64_t, size_t>> Sorted(std::span<const Key> keys) {
  std::vector<std::pair<uint64_t, size_t>> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sorted[i] = {keys[i], i};
  std::ranges::sort(sorted);
  for (auto& entry : sorted) entry.first = Stored(static_cast<Key>(entry.first));
  return sorted;
}

}  // namespace

absl::Status FromRocksDb(const rocksdb::Status& status, const std::filesystem::path& folder) {
  if (status.ok()) return absl::OkStatus();
  const std::string message = absl::StrCat("RocksDB in ", folder.native(), ": ", status.ToString());
  if (status.IsCorruption()) return LossOf(message);
  return status.IsNoSpace() ? absl::ResourceExhaustedError(message)
                            : absl::UnavailableError(message);
}

class Database::RangeScan final : public RowScan {
 public:
  RangeScan(const Database& database, KeyRange range, std::set<uint64_t> without)
      : database_(database.shared_from_this()),
        last_(range.last),
        without_(std::move(without)),
        sequence_(database.db_->GetLatestSequenceNumber()),
        iterator_(NewIterator()) {
    iterator_->Seek(SliceOf(Stored(static_cast<Key>(range.first))));
  }

  // Reads again, as of the same instant. A snapshot would do, but its release sets off compactions.
  void RestartAt(uint64_t key) {
    std::unique_ptr<rocksdb::Iterator> fresh = NewIterator();
    if (database_->db_->GetLatestSequenceNumber() == sequence_) iterator_ = std::move(fresh);
    iterator_->Seek(std::string(9, '\xff'));  // Drops the blocks that it holds.
    iterator_->Seek(SliceOf(Stored(static_cast<Key>(key))));
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    size_t count = 0;
    for (; count < keys.size() && iterator_->Valid(); iterator_->Next(), ++count) {
      const bool is_key = iterator_->key().size() == sizeof(Key);
      RETURN_IF_ERROR(database_->CopyRow(is_key ? iterator_->value() : "", rows, count));
      keys[count] = KeyOf(iterator_->key());
      if (static_cast<uint64_t>(keys[count]) > last_) break;
    }
    if (count == 0) RETURN_IF_ERROR(database_->Check(iterator_->status()));
    return count;
  }

 private:
  std::unique_ptr<rocksdb::Iterator> NewIterator() const {
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    if (!without_.empty()) {
      options.table_filter = [this](const rocksdb::TableProperties& table) {
        return !without_.contains(table.orig_file_number);
      };
    }
    return std::unique_ptr<rocksdb::Iterator>(database_->db_->NewIterator(options));
  }

  const std::shared_ptr<const Database> database_;
  const uint64_t last_;
  const std::set<uint64_t> without_;
  const rocksdb::SequenceNumber sequence_;
  std::unique_ptr<rocksdb::Iterator> iterator_;
};

class Database::FullScan final : public RowScan {
 public:
  explicit FullScan(const Database& database) : database_(database), scan_(database, {}, {}) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    while (rest_) {
      // An error or an exception may have dropped rows.
      if (std::exchange(interrupted_, true)) scan_.RestartAt(rest_->first);
      const absl::StatusOr<size_t> count = scan_.Next(keys, rows, tables);
      if (!count.ok()) {
        RETURN_IF_ERROR(GetPast(count.status()));
        continue;
      }
      interrupted_ = false;
      if (*count != 0) rest_ = rest_->After(keys[*count - 1]);
      return *count;
    }
    return 0;
  }

 private:
  absl::Status GetPast(const absl::Status& error) {
    const std::optional<Patch> patch = database_.setup_.mender->Diagnose(error);
    if (!patch || passed_.contains({patch->file, patch->offset})) return error;
    std::vector<std::byte> rows(patch->keys.size() * database_.setup_.options.row_bytes);
    std::vector<uint8_t> found(patch->keys.size());
    RETURN_IF_ERROR(database_.Read(patch->keys, rows.data(), found.data()));
    database_.setup_.mender->Add(*patch);
    passed_.emplace(patch->file, patch->offset);
    return absl::OkStatus();
  }

  const Database& database_;
  RangeScan scan_;
  std::optional<KeyRange> rest_ = KeyRange();
  bool interrupted_ = false;
  std::set<std::pair<std::string, uint64_t>> passed_;
};

class Database::KeyScan final : public RowScan {
 public:
  KeyScan(const Database& database, std::vector<Key> keys)
      : database_(database.shared_from_this()),
        keys_(std::move(keys)),
        snapshot_(database.setup_.options.read_only ? nullptr : database.db_->GetSnapshot()) {
    std::ranges::sort(keys_, std::less<uint64_t>());
  }
  ~KeyScan() override {
    if (snapshot_ != nullptr) database_->db_->ReleaseSnapshot(snapshot_);
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    const size_t row_bytes = database_->setup_.options.row_bytes;
    size_t count = 0;
    while (count == 0 && next_ < keys_.size() && !keys.empty()) {
      const auto asked =
          std::span(keys_).subspan(next_, std::min(keys.size(), keys_.size() - next_));
      std::vector<uint8_t> found(asked.size());
      RETURN_IF_ERROR(database_->Read(asked, rows, found.data(), snapshot_));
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
  const std::shared_ptr<const Database> database_;
  std::vector<Key> keys_;
  const rocksdb::Snapshot* const snapshot_;
  size_t next_ = 0;
};

Database::Database(Setup setup) : setup_(std::move(setup)), env_(HookedEnv(*setup_.mender)) {}

absl::StatusOr<std::shared_ptr<Database>> Database::Open(Setup setup) {
  RETURN_IF_ERROR(CheckRocksDbCanStart(setup.options.read_only));
  rocksdb::Options options = RocksDbOptions(setup.options);
  options.create_if_missing = setup.create;
  if (setup.listener) options.listeners.push_back(setup.listener);
  std::shared_ptr<Database> database(new Database(std::move(setup)));
  options.env = database->env_.get();
  RETURN_IF_ERROR(database->Check(OpenDatabase(options, database->setup_.mender->folder(),
                                               database->setup_.options.read_only, database->db_)));
  return database;
}

size_t Database::PieceRows() const {
  return std::max<size_t>(1, kPieceBytes / std::max<size_t>(setup_.stored_bytes, 1024));
}

absl::Status Database::CopyRow(const rocksdb::Slice& value, std::byte* rows, size_t i) const {
  if (value.size() != setup_.stored_bytes) {
    return Damaged(setup_.mender->folder(), "it has an entry that is not a row");
  }
  std::memcpy(rows + i * setup_.options.row_bytes, value.data(), setup_.options.row_bytes);
  return absl::OkStatus();
}

// A key that has no row in the damaged block must not pass for a damaged row, which would count as
// existing. So for such a key a flipped bit is mended at once.
rocksdb::Status Database::ReadAlone(const rocksdb::ReadOptions& options, const rocksdb::Slice& name,
                                    rocksdb::PinnableSlice& value, Diagnoses& seen) const {
  for (;;) {
    value.Reset();
    rocksdb::Status status = db_->Get(options, db_->DefaultColumnFamily(), name, &value);
    if (!status.IsCorruption()) return status;
    const auto [entry, first] = seen.try_emplace(status.ToString());
    if (first) entry->second = setup_.mender->Diagnose(Check(status));
    std::optional<Patch>& patch = entry->second;
    if (!patch || std::ranges::count(patch->keys, KeyOf(name)) != 0) return status;
    setup_.mender->Add(*patch);
    patch.reset();
  }
}

absl::Status Database::Read(std::span<const Key> keys, std::byte* rows, uint8_t* found,
                            const rocksdb::Snapshot* snapshot) const {
  std::fill_n(found, keys.size(), 0);
  rocksdb::ReadOptions options;
  options.snapshot = snapshot;
  const auto sorted = Sorted(keys);
  const size_t piece = std::min({keys.size(), PieceRows(), size_t{256}});
  std::vector<rocksdb::Slice> names(piece);
  std::vector<rocksdb::PinnableSlice> values(piece);
  std::vector<rocksdb::Status> statuses(piece);
  Diagnoses seen;
  std::vector<size_t> damaged;
  absl::Status damage;
  for (size_t first = 0; first < keys.size(); first += piece) {
    const size_t count = std::min(piece, keys.size() - first);
    for (size_t j = 0; j < count; ++j) names[j] = SliceOf(sorted[first + j].first);
    db_->MultiGet(options, db_->DefaultColumnFamily(), count, names.data(), values.data(),
                  statuses.data(), /*sorted_input=*/true);
    for (size_t j = 0; j < count; values[j++].Reset()) {
      // In a batch, one key's error may be given to others.
      if (statuses[j].IsCorruption()) statuses[j] = ReadAlone(options, names[j], values[j], seen);
      if (statuses[j].IsNotFound()) continue;
      const size_t i = sorted[first + j].second;
      absl::Status status = statuses[j].ok() ? CopyRow(values[j], rows, i) : Check(statuses[j]);
      found[i] = 1;
      if (status.ok()) continue;
      if (!absl::IsDataLoss(status)) return status;
      damage.Update(status);
      damaged.push_back(i);
    }
  }
  for (const size_t i : damaged) found[i] = kDamagedRow;
  return damage;
}

absl::Status Database::Write(std::span<const Key> keys, const std::byte* rows) const {
  rocksdb::WriteOptions unlogged;
  unlogged.disableWAL = true;
  const size_t row_bytes = setup_.stored_bytes;
  const size_t piece = PieceRows();
  const auto sorted = Sorted(keys);
  rocksdb::WriteBatch batch;
  for (size_t j = 0; j < sorted.size(); ++j) {
    const rocksdb::Slice name = SliceOf(sorted[j].first);
    const size_t start = sorted[j].second * row_bytes;
    RETURN_IF_ERROR(
        Check(rows == nullptr
                  ? batch.Delete(name)
                  : batch.Put(name, {reinterpret_cast<const char*>(rows) + start, row_bytes})));
    if (batch.Count() < piece && j + 1 < sorted.size()) continue;
    RETURN_IF_ERROR(CheckRocksDbHasMemory());
    RETURN_IF_ERROR(Check(db_->Write(unlogged, &batch)));
    batch.Clear();
  }
  return absl::OkStatus();
}

std::unique_ptr<RowScan> Database::ScanAll() const { return std::make_unique<FullScan>(*this); }

std::unique_ptr<RowScan> Database::ScanKeys(std::vector<Key> keys) const {
  return std::make_unique<KeyScan>(*this, std::move(keys));
}

std::unique_ptr<RowScan> Database::ScanRange(KeyRange range, std::set<uint64_t> without) const {
  return std::make_unique<RangeScan>(*this, range, std::move(without));
}

}  // namespace embertier::ssd
