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

size_t PieceRows(size_t stored_bytes) {
  return std::max<size_t>(1, kPieceBytes / std::max<size_t>(stored_bytes, 1024));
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

absl::Status NoRow(const Mender& mender) {
  return Damaged(mender.folder(), "it has an entry that is not a row");
}

bool Has(KeySpan keys, FullKey key) {
  for (size_t i = 0; i < keys.size(); ++i) {
    if (FullKeyOf(keys[i], keys.table(i)) == key) return true;
  }
  return false;
}

struct Indexed {
  FullKey full() const { return FullKeyOf(key, table); }

  Key key;
  uint64_t table : 16;
  uint64_t index : 48;
};

// In RocksDB's order, which makes both reads and writes faster.
std::vector<Indexed> Sorted(KeySpan keys) {
  std::vector<Indexed> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sorted[i] = {keys[i], keys.table(i), i};
  std::ranges::sort(sorted, [](const Indexed& a, const Indexed& b) { return a.full() < b.full(); });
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
        without_(std::move(without)),
        sequence_(database.db_->GetLatestSequenceNumber()),
        iterator_(NewIterator()) {
    MoveTo(range);
  }

  void MoveTo(KeyRange range) {
    start_ = range.first;
    last_ = range.last;
  }

  // Reads again, as of the same instant. A snapshot would do, but its release sets off compactions.
  void Restart(KeyRange range) {
    std::unique_ptr<rocksdb::Iterator> fresh = NewIterator();
    if (database_->db_->GetLatestSequenceNumber() == sequence_) iterator_ = std::move(fresh);
    iterator_->Seek(std::string(database_->key_bytes() + 1, '\xff'));  // Drops its blocks.
    MoveTo(range);
  }

  FullKey reached() const { return reached_; }  // The last key that Next gave.

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (start_) iterator_->Seek(database_->Stored(*start_).bytes());
    start_.reset();
    size_t count = 0;
    for (; count < keys.size() && iterator_->Valid(); iterator_->Next(), ++count) {
      if (iterator_->key().size() != database_->key_bytes())
        return NoRow(*database_->setup_.mender);
      const FullKey key = StoredKey::Parse(iterator_->key().ToStringView());
      if (key > last_) break;
      RETURN_IF_ERROR(database_->CopyRow(iterator_->value(), TableOf(key), rows, count));
      keys[count] = KeyOf(key);
      if (tables != nullptr) tables[count] = TableOf(key);
      reached_ = key;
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
  const std::set<uint64_t> without_;
  const rocksdb::SequenceNumber sequence_;
  std::unique_ptr<rocksdb::Iterator> iterator_;
  std::optional<FullKey> start_;  // Until it has been sought.
  FullKey last_ = 0;
  FullKey reached_ = 0;
};

class Database::TableScan final : public RowScan {
 public:
  TableScan(const Database& database, std::vector<TableId> tables)
      : database_(database),
        tables_(std::move(tables)),
        rest_(tables_),
        scan_(database, rest_.empty() ? KeyRange() : rest_.front(), {}) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    while (!rest_.empty() && !keys.empty()) {
      // An error or an exception may have dropped rows.
      if (std::exchange(interrupted_, true)) scan_.Restart(rest_.front());
      const absl::StatusOr<size_t> count = scan_.Next(keys, rows, tables);
      if (!count.ok()) {
        RETURN_IF_ERROR(GetPast(count.status()));
        continue;
      }
      interrupted_ = false;
      const FullKey last = rest_.front().last;
      const FullKey reached = *count != 0 ? scan_.reached() : last;
      rest_.DropThrough(reached);
      if (reached == last && !rest_.empty()) scan_.MoveTo(rest_.front());
      if (*count != 0) return *count;
    }
    return 0;
  }

 private:
  absl::Status GetPast(const absl::Status& error) {
    const std::optional<Patch> patch = database_.setup_.mender->Diagnose(error);
    if (!patch || passed_.contains({patch->file, patch->offset})) return error;
    KeyList own;
    patch->keys.span().ForRuns([&](TableId table, std::span<const Key> run, size_t) {
      if (std::ranges::binary_search(tables_, table)) own.append(run, table);
    });
    std::vector<std::byte> rows(own.size() * database_.setup_.sizes->row_bytes(tables_.front()));
    std::vector<uint8_t> found(own.size());
    RETURN_IF_ERROR(database_.Read(own, rows.data(), found.data()));
    database_.setup_.mender->Add(*patch);
    passed_.emplace(patch->file, patch->offset);
    return absl::OkStatus();
  }

  const Database& database_;
  const std::vector<TableId> tables_;
  KeyRanges rest_;
  RangeScan scan_;
  bool interrupted_ = false;
  std::set<std::pair<std::string, uint64_t>> passed_;
};

class Database::KeyScan final : public RowScan {
 public:
  KeyScan(const Database& database, KeyList keys)
      : database_(database.shared_from_this()), keys_(std::move(keys)) {
    const std::vector<Indexed> sorted = Sorted(keys_);
    keys_.clear();
    for (const Indexed& entry : sorted) keys_.push_back(entry.key, entry.table);
    if (!database.setup_.options.read_only) snapshot_ = database.db_->GetSnapshot();
  }
  ~KeyScan() override {
    if (snapshot_ != nullptr) database_->db_->ReleaseSnapshot(snapshot_);
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    size_t count = 0;
    while (count == 0 && next_ < keys_.size() && !keys.empty()) {
      const KeySpan asked =
          keys_.span().subspan(next_, std::min(keys.size(), keys_.size() - next_));
      const size_t row_bytes = database_->setup_.sizes->row_bytes(asked.table(0));
      std::vector<uint8_t> found(asked.size());
      RETURN_IF_ERROR(database_->Read(asked, rows, found.data(), snapshot_));
      for (size_t i = 0; i < asked.size(); ++i) {
        if (found[i] == 0) continue;
        std::memmove(rows + count * row_bytes, rows + i * row_bytes, row_bytes);
        if (tables != nullptr) tables[count] = asked.table(i);
        keys[count++] = asked[i];
      }
      next_ += asked.size();
    }
    return count;
  }

 private:
  const std::shared_ptr<const Database> database_;
  KeyList keys_;
  const rocksdb::Snapshot* snapshot_ = nullptr;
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

absl::Status Database::CopyRow(const rocksdb::Slice& value, TableId table, std::byte* rows,
                               size_t i) const {
  if (value.size() != setup_.sizes->stored_bytes(table)) return NoRow(*setup_.mender);
  const size_t row_bytes = setup_.sizes->row_bytes(table);
  std::memcpy(rows + i * row_bytes, value.data(), row_bytes);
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
    if (!patch || Has(patch->keys, StoredKey::Parse(name.ToStringView()))) return status;
    setup_.mender->Add(*patch);
    patch.reset();
  }
}

absl::Status Database::Read(KeySpan keys, std::byte* rows, uint8_t* found,
                            const rocksdb::Snapshot* snapshot) const {
  std::fill_n(found, keys.size(), 0);
  rocksdb::ReadOptions options;
  options.snapshot = snapshot;
  const auto sorted = Sorted(keys);
  size_t widest = 0;
  for (const Indexed& entry : sorted) {
    widest = std::max(widest, setup_.sizes->stored_bytes(entry.table));
  }
  const size_t piece = std::min({keys.size(), PieceRows(widest), size_t{256}});
  std::vector<StoredKey> stored(piece);
  std::vector<rocksdb::Slice> names(piece);
  std::vector<rocksdb::PinnableSlice> values(piece);
  std::vector<rocksdb::Status> statuses(piece);
  Diagnoses seen;
  std::vector<size_t> damaged;
  absl::Status damage;
  for (size_t first = 0; first < keys.size(); first += piece) {
    const size_t count = std::min(piece, keys.size() - first);
    for (size_t j = 0; j < count; ++j) {
      stored[j] = Stored(sorted[first + j].full());
      names[j] = stored[j].bytes();
    }
    db_->MultiGet(options, db_->DefaultColumnFamily(), count, names.data(), values.data(),
                  statuses.data(), /*sorted_input=*/true);
    for (size_t j = 0; j < count; values[j++].Reset()) {
      // In a batch, one key's error may be given to others.
      if (statuses[j].IsCorruption()) statuses[j] = ReadAlone(options, names[j], values[j], seen);
      if (statuses[j].IsNotFound()) continue;
      const size_t i = sorted[first + j].index;
      absl::Status status =
          statuses[j].ok() ? CopyRow(values[j], keys.table(i), rows, i) : Check(statuses[j]);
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

absl::Status Database::Write(KeySpan keys, const std::byte* rows) const {
  if (keys.empty()) return absl::OkStatus();
  rocksdb::WriteOptions unlogged;
  unlogged.disableWAL = true;
  const size_t row_bytes = rows != nullptr ? setup_.sizes->stored_bytes(keys.table(0)) : 0;
  const size_t piece = PieceRows(row_bytes);
  const auto sorted = Sorted(keys);
  rocksdb::WriteBatch batch;
  for (size_t j = 0; j < sorted.size(); ++j) {
    const StoredKey stored = Stored(sorted[j].full());
    const rocksdb::Slice name = stored.bytes();
    const size_t start = sorted[j].index * row_bytes;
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

absl::Status Database::Erase(KeyRanges ranges) const {
  if (ranges.empty()) return absl::OkStatus();
  const StoredKey begin = Stored(ranges.front().first);
  StoredKey end;
  rocksdb::WriteBatch batch;
  uint64_t erased_bytes = 0;
  for (; !ranges.empty(); ranges.DropThrough(ranges.front().last)) {
    const StoredKey first = Stored(ranges.front().first);
    end = Stored(ranges.front().last);
    const rocksdb::Range range(first.bytes(), end.successor());
    RETURN_IF_ERROR(Check(batch.DeleteRange(range.start, range.limit)));
    uint64_t bytes = 0;
    db_->GetApproximateSizes(&range, 1, &bytes).PermitUncheckedError();
    erased_bytes += bytes;
  }
  rocksdb::WriteOptions unlogged;
  unlogged.disableWAL = true;
  RETURN_IF_ERROR(Check(db_->Write(unlogged, &batch)));
  // The rows are gone either way. This frees their space and keeps reads fast, but may rewrite all
  // the others.
  uint64_t all_bytes = 0;
  db_->GetIntProperty("rocksdb.live-sst-files-size", &all_bytes);
  if (erased_bytes != 0 && erased_bytes >= all_bytes / 4) {
    const rocksdb::Range all(begin.bytes(), end.successor());
    db_->CompactRange({}, &all.start, &all.limit).PermitUncheckedError();
  }
  return absl::OkStatus();
}

std::unique_ptr<RowScan> Database::ScanTables(std::vector<TableId> tables) const {
  return std::make_unique<TableScan>(*this, std::move(tables));
}

std::unique_ptr<RowScan> Database::ScanKeys(KeyList keys) const {
  return std::make_unique<KeyScan>(*this, std::move(keys));
}

std::unique_ptr<RowScan> Database::ScanRange(KeyRange range, std::set<uint64_t> without) const {
  return std::make_unique<RangeScan>(*this, range, std::move(without));
}

}  // namespace embertier::ssd
