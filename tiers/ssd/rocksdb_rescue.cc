// Reads a commit of the RocksDB engine past any damage.
#include <rocksdb/sst_file_reader.h>

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/rocksdb_checkpoint.h"
#include "tiers/ssd/rocksdb_database.h"
#include "tiers/ssd/rocksdb_files.h"
#include "tiers/ssd/rocksdb_limits.h"
#include "tiers/ssd/rocksdb_options.h"

namespace embertier::ssd {
namespace {

namespace fs = std::filesystem;

bool MendBlock(const Directory& directory, Mender& mender, const absl::Status& error) {
  const std::optional<Patch> patch = mender.Diagnose(error);
  if (!patch || !mender.Add(*patch)) return false;
  const auto report = [&](const std::string& where, std::optional<TableId> table) {
    directory.Report({.file = patch->file,
                      .what = absl::StrCat("one bit is flipped at byte ", patch->offset, where,
                                           "; no row is lost"),
                      .table = table});
  };
  if (patch->keys.empty()) report("", std::nullopt);
  patch->keys.span().ForRuns([&](TableId table, std::span<const Key> keys, size_t) {
    report(", in the block of keys " + absl::StrJoin(keys, ", "), table);
  });
  return true;
}

// Mends what it can of a table file, before the database needs it to open.
absl::Status MendTable(const Directory& directory, Mender& mender, const fs::path& path) {
  ASSIGN_OR_RETURN(const std::vector<Patch> patches, CheckTableEnd(path));
  for (const Patch& patch : patches) mender.Add(patch);
  if (!patches.empty()) directory.ReportMended(path);
  const std::unique_ptr<rocksdb::Env> env = HookedEnv(mender);
  rocksdb::Options options = RocksDbOptions({});
  options.env = env.get();
  absl::Status status;
  do {
    rocksdb::SstFileReader table(options);
    const rocksdb::Status opened = table.Open(path);
    status = FromRocksDb(opened.ok() ? table.VerifyChecksum() : opened, mender.folder());
  } while (MendBlock(directory, mender, status));
  // The scan counts the rows that this costs.
  if (!status.ok()) directory.Report({.file = path, .what = CauseOf(status)});
  return absl::OkStatus();
}

// A block that cannot be mended makes a gap in the keys. There, the other files offer keys, and a
// read of each tells whether the block may have had a newer row. The block's own keys are lost with
// it, and only the commit's count says how many they were.
class RescueScan final : public RowScan {
 public:
  RescueScan(const Directory& directory, std::shared_ptr<Mender> mender,
             std::shared_ptr<Database> database, size_t row_bytes, KeyRanges ranges,
             std::span<const CountedTable> tables)
      : directory_(directory),
        mender_(std::move(mender)),
        database_(std::move(database)),
        row_bytes_(row_bytes),
        rest_(std::move(ranges)) {
    for (const auto& [id, rows] : tables) losses_[id].unseen = static_cast<int64_t>(rows);
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    RETURN_IF_ERROR(status_);
    std::vector<TableId> unwanted(tables == nullptr ? keys.size() : 0);
    if (tables == nullptr) tables = unwanted.data();
    absl::StatusOr<size_t> count = 0;
    while (count.ok() && *count == 0 && !rest_.empty() && !keys.empty()) {
      count = Step(keys, rows, tables);
    }
    RETURN_IF_ERROR(status_ = count.status());
    KeySpan(keys.first(*count), tables).ForRuns([&](TableId table, auto run, size_t) {
      losses_[table].unseen -= std::ssize(run);
    });
    if (*count == 0 && rest_.empty()) ReportLoss();
    return count;
  }

 private:
  struct Loss {
    int64_t unseen = 0;
    std::vector<Key> keys;
  };

  absl::StatusOr<size_t> Step(std::span<Key> keys, std::byte* rows, TableId* tables) {
    const KeyRange range = {rest_.front().first, gap_end_.value_or(rest_.front().last)};
    if (!scan_) scan_ = database_->ScanRange(range, without_);
    const absl::StatusOr<size_t> count = scan_->Next(keys, rows, tables);
    if (!count.ok()) {
      scan_.reset();
      RETURN_IF_ERROR(GetPast(count.status()));
      return 0;
    }
    const bool in_gap = gap_end_.has_value();
    const FullKey reached =
        *count == 0 ? range.last : FullKeyOf(keys[*count - 1], tables[*count - 1]);
    rest_.DropThrough(reached);
    if (reached == range.last) {
      scan_.reset();
      gap_end_.reset();
      without_.clear();
    }
    return in_gap ? KeepCurrent(keys.first(*count), rows, tables) : count;
  }

  absl::Status GetPast(const absl::Status& error) {
    if (MendBlock(directory_, *mender_, error)) return absl::OkStatus();
    const std::optional<fs::path> file = TableNamedBy(error, mender_->folder());
    uint64_t number = 0;
    if (!file || !absl::SimpleAtoi(file->stem().native(), &number) ||
        !without_.insert(number).second) {
      return error;
    }
    damaged_file_ = *file;
    if (!gap_end_) gap_end_ = EndOfGap(rest_.front());
    return absl::OkStatus();
  }

  // The last key, from the start of `range` on, at which a scan cannot start.
  FullKey EndOfGap(KeyRange range) const {
    std::vector<std::byte> row(row_bytes_);
    const auto readable = [&](FullKey from) {
      Key key = 0;
      return database_->ScanRange({from, range.last})->Next({&key, 1}, row.data()).ok();
    };
    FullKey bad = range.first;
    FullKey step = 1;
    // Small steps come first, so as not to land in a later gap.
    for (bool growing = true; step != 0;) {
      const bool passed = step > range.last - bad || readable(bad + step);
      if (!passed) bad += step;
      growing = growing && !passed;
      step = growing ? step << 1 : step >> 1;
    }
    return bad;
  }

  absl::StatusOr<size_t> KeepCurrent(std::span<Key> keys, std::byte* rows, TableId* tables) {
    size_t kept = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      uint8_t found = 0;
      absl::Status status =
          database_->Read({keys.subspan(i, 1), &tables[i]}, rows + kept * row_bytes_, &found);
      if (absl::IsResourceExhausted(status)) return status;
      if (!status.ok()) {
        losses_[tables[i]].keys.push_back(keys[i]);
      } else if (found != 0) {
        tables[kept] = tables[i];
        keys[kept++] = keys[i];
      }
    }
    return kept;
  }

  void ReportLoss() {
    if (damaged_file_.empty()) return;
    const Damage block = {.file = std::exchange(damaged_file_, {}),
                          .what = "a block cannot be read"};
    std::erase_if(losses_, [](const auto& entry) { return entry.second.unseen == 0; });
    if (losses_.empty()) directory_.Report(block);
    for (auto& [table, loss] : losses_) {
      // The block may have erased some of the named keys.
      const uint64_t unnamed = std::max<int64_t>(loss.unseen - std::ssize(loss.keys), 0);
      directory_.Report({block.file, block.what, std::move(loss.keys), unnamed, table});
    }
  }

  const Directory& directory_;
  const std::shared_ptr<Mender> mender_;
  const std::shared_ptr<Database> database_;
  const size_t row_bytes_;
  KeyRanges rest_;
  std::optional<FullKey> gap_end_;  // Set while `rest_` starts in a gap,
  std::set<uint64_t> without_;      // which these files made.
  std::unique_ptr<RowScan> scan_;
  std::string damaged_file_;
  std::map<TableId, Loss> losses_;
  absl::Status status_;
};

class RocksDbCommit final : public StoredCommit {
 public:
  explicit RocksDbCommit(std::unique_ptr<Directory> directory) : directory_(std::move(directory)) {}

  absl::Status Open(uint64_t id);

  absl::StatusOr<std::unique_ptr<RowScan>> Scan(size_t row_bytes,
                                                std::vector<CountedTable> tables) override {
    std::vector<TableId> ids;
    std::vector<StoredTable> stored;
    for (const CountedTable& table : tables) {
      ids.push_back(table.id);
      stored.push_back({table.id, row_bytes, row_bytes});
    }
    sizes_ = TableSizes(directory_->manifest(), row_bytes);
    if (sizes_.collection()) RETURN_IF_ERROR(sizes_.Set(stored));
    return std::make_unique<RescueScan>(*directory_, mender_, database_, row_bytes, KeyRanges(ids),
                                        tables);
  }

 private:
  const std::unique_ptr<Directory> directory_;
  TableSizes sizes_{directory_->manifest(), 0};  // For the scan that is open.
  std::shared_ptr<Mender> mender_;
  std::shared_ptr<Database> database_;
};

absl::Status RocksDbCommit::Open(uint64_t id) {
  const fs::path folder = directory_->CommitPath(id);
  mender_ = std::make_shared<Mender>(folder, sizes_.collection());
  absl::StatusOr<std::string> notes = CheckCheckpoint(*directory_, id, mender_.get());
  const std::string list = folder / kNotesName;
  // A collection's rows are of no use without its notes.
  const bool unlisted = !sizes_.collection() && absl::IsDataLoss(notes.status()) &&
                        absl::StartsWith(notes.status().message(), list);
  if (!unlisted) RETURN_IF_ERROR(notes.status());
  RETURN_IF_ERROR(CheckRocksDbCanStart(/*read_only=*/true));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(folder));
  for (const std::string& name : names) {
    if (IsTable(name)) RETURN_IF_ERROR(MendTable(*directory_, *mender_, folder / name));
  }
  ASSIGN_OR_RETURN(database_, Database::Open({mender_, {.read_only = true}, &sizes_}));
  if (unlisted) {
    // A manifest that was cut short has older rows, and lacks the files that came after them.
    std::vector<rocksdb::LiveFileMetaData> tables;
    database_->db().GetLiveFilesMetaData(&tables);
    if (std::ssize(tables) != std::ranges::count_if(names, IsTable)) return notes.status();
    directory_->Report({.file = list, .what = "the table's notes are lost, but no row"});
  }
  state_ = directory_->StateOf(id, std::move(notes).value_or(""));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<StoredCommit>> RescueRocksDb(std::unique_ptr<Directory> directory,
                                                            uint64_t id) {
  auto commit = std::make_unique<RocksDbCommit>(std::move(directory));
  RETURN_IF_ERROR(commit->Open(id));
  return commit;
}

}  // namespace embertier::ssd
