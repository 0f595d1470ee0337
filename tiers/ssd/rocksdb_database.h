// One open RocksDB database of rows: a writer's working one, or a commit's.
#ifndef EMBERTIER_TIERS_SSD_ROCKSDB_DATABASE_H_
#define EMBERTIER_TIERS_SSD_ROCKSDB_DATABASE_H_

#include <rocksdb/db.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "tiers/ssd/engine.h"
#include "tiers/ssd/rocksdb_keys.h"
#include "tiers/ssd/rocksdb_mender.h"
#include "tiers/ssd/table_sizes.h"

namespace embertier::ssd {

absl::Status FromRocksDb(const rocksdb::Status& status, const std::filesystem::path& folder);

// A scan shows the instant at which it was made, and keeps the database open. Calls name only
// tables that `sizes` knows, with one size of row.
class Database : public std::enable_shared_from_this<Database> {
 public:
  struct Setup {
    std::shared_ptr<Mender> mender;  // It knows the folder.
    EngineOptions options;
    const TableSizes* sizes = nullptr;
    bool create = false;
    std::shared_ptr<rocksdb::EventListener> listener;
  };

  static absl::StatusOr<std::shared_ptr<Database>> Open(Setup setup);

  rocksdb::DB& db() const { return *db_; }
  absl::Status Check(const rocksdb::Status& status) const {
    return FromRocksDb(status, setup_.mender->folder());
  }

  // As Store::Read.
  absl::Status Read(KeySpan keys, std::byte* rows, uint8_t* found,
                    const rocksdb::Snapshot* snapshot = nullptr) const;
  // Erases if `rows` is null.
  absl::Status Write(KeySpan keys, const std::byte* rows) const;
  absl::Status Erase(KeyRanges ranges) const;

  // Gets past a flipped bit once no key depends on its block any more.
  std::unique_ptr<RowScan> ScanTables(std::vector<TableId> tables) const;
  std::unique_ptr<RowScan> ScanKeys(KeyList keys) const;
  // Yields every row before a damaged block, and then fails. Rows that the table files numbered
  // `without` replaced or erased come back.
  std::unique_ptr<RowScan> ScanRange(KeyRange range, std::set<uint64_t> without = {}) const;

 private:
  class RangeScan;
  class TableScan;
  class KeyScan;
  using Diagnoses = std::map<std::string, std::optional<Patch>>;  // By RocksDB's error.

  explicit Database(Setup setup);
  rocksdb::Status ReadAlone(const rocksdb::ReadOptions& options, const rocksdb::Slice& name,
                            rocksdb::PinnableSlice& value, Diagnoses& seen) const;
  size_t key_bytes() const { return StoredKeyBytes(setup_.sizes->collection()); }
  StoredKey Stored(FullKey key) const { return {key, key_bytes()}; }
  absl::Status CopyRow(const rocksdb::Slice& value, TableId table, std::byte* rows, size_t i) const;

  const Setup setup_;
  const std::unique_ptr<rocksdb::Env> env_;
  std::unique_ptr<rocksdb::DB> db_;
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ROCKSDB_DATABASE_H_
