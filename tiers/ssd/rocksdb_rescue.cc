// Reads a commit of the RocksDB engine past any damage.
#include <rocksdb/sst_file_reader.h>

#include <algorithm>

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
  std::string what = absl::StrCat("one bit is flipped at byte ", patch->offset);
  if (!patch->keys.empty()) {
    absl::StrAppend(&what, ", in the block of keys ", absl::StrJoin(patch->keys, ", "));
  }
  directory.Report({.file = patch->file, .what = what + "; no row is lost"});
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
  RescueScan(std::unique_ptr<Directory> directory, std::shared_ptr<Mender> mender,
             std::shared_ptr<Database> database, size_t row_bytes, uint64_t rows)
      : directory_(std::move(directory)),
        mender_(std::move(mender)),
        database_(std::move(database)),
        row_bytes_(row_bytes),
        unseen_(static_cast<int64_t>(rows)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    RETURN_IF_ERROR(status_);
    absl::StatusOr<size_t> count = 0;
    while (count.ok() && *count == 0 && rest_ && !keys.empty()) count = Step(keys, rows);
    RETURN_IF_ERROR(status_ = count.status());
    unseen_ -= static_cast<int64_t>(*count);
    if (*count == 0 && !rest_) ReportLoss();
    return count;
  }

 private:
  absl::StatusOr<size_t> Step(std::span<Key> keys, std::byte* rows) {
    const KeyRange range = {rest_->first, gap_end_.value_or(rest_->last)};
    if (!scan_) scan_ = database_->ScanRange(range, without_);
    const absl::StatusOr<size_t> count = scan_->Next(keys, rows);
    if (!count.ok()) {
      scan_.reset();
      RETURN_IF_ERROR(GetPast(count.status()));
      return 0;
    }
    const bool in_gap = gap_end_.has_value();
    const uint64_t reached = *count == 0 ? range.last : static_cast<uint64_t>(keys[*count - 1]);
    rest_ = rest_->After(static_cast<Key>(reached));
    if (reached == range.last) {
      scan_.reset();
      gap_end_.reset();
      without_.clear();
    }
    return in_gap ? KeepCurrent(keys.first(*count), rows) : count;
  }

  absl::Status GetPast(const absl::Status& error) {
    if (MendBlock(*directory_, *mender_, error)) return absl::OkStatus();
    const std::optional<fs::path> file = TableNamedBy(error, mender_->folder());
    uint64_t number = 0;
    if (!file || !absl::SimpleAtoi(file->stem().native(), &number) ||
        !without_.insert(number).second) {
      return error;
    }
    lost_.file = *file;
    if (!gap_end_) gap_end_ = EndOfGap(rest_->first);
    return absl::OkStatus();
  }

  // The last key, from `first` on, at which a scan cannot start.
  uint64_t EndOfGap(uint64_t first) const {
    std::vector<std::byte> row(row_bytes_);
    const auto readable = [&](uint64_t from) {
      Key key = 0;
      return database_->ScanRange({from})->Next({&key, 1}, row.data()).ok();
    };
    uint64_t bad = first;
    uint64_t step = 1;
    // Small steps come first, so as not to land in a later gap.
    for (bool growing = true; step != 0;) {
      const bool passed = step > KeyRange().last - bad || readable(bad + step);
      if (!passed) bad += step;
      growing = growing && !passed && step << 1 != 0;
      step = growing ? step << 1 : step >> 1;
    }
    return bad;
  }

  absl::StatusOr<size_t> KeepCurrent(std::span<Key> keys, std::byte* rows) {
    size_t kept = 0;
    for (const Key key : keys) {
      uint8_t found = 0;
      absl::Status status = database_->Read({&key, 1}, rows + kept * row_bytes_, &found);
      if (absl::IsResourceExhausted(status)) return status;
      if (!status.ok()) {
        lost_.keys.push_back(key);
      } else if (found != 0) {
        keys[kept++] = key;
      }
    }
    return kept;
  }

  void ReportLoss() {
    if (lost_.file.empty()) return;
    lost_.what = "a block cannot be read";
    // The block may have erased some of the named keys.
    const int64_t unnamed = unseen_ - static_cast<int64_t>(lost_.keys.size());
    lost_.unnamed_rows = std::max<int64_t>(unnamed, 0);
    if (unseen_ == 0) lost_.keys.clear();
    directory_->Report(std::exchange(lost_, {}));
  }

  const std::unique_ptr<Directory> directory_;
  const std::shared_ptr<Mender> mender_;
  const std::shared_ptr<Database> database_;
  const size_t row_bytes_;
  int64_t unseen_;
  std::optional<KeyRange> rest_ = KeyRange();
  std::optional<uint64_t> gap_end_;  // Set while `rest_` starts in a gap,
  std::set<uint64_t> without_;       // which these files made.
  std::unique_ptr<RowScan> scan_;
  Damage lost_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<StoredCommit> RescueRocksDb(std::unique_ptr<Directory> directory, uint64_t id,
                                           size_t row_bytes) {
  const fs::path folder = directory->CommitPath(id);
  const size_t stored_bytes = directory->manifest().row_bytes;
  auto mender = std::make_shared<Mender>(folder, stored_bytes);
  absl::StatusOr<std::string> notes = CheckCheckpoint(*directory, id, mender.get());
  const std::string list = folder / kNotesName;
  const bool unlisted =
      absl::IsDataLoss(notes.status()) && absl::StartsWith(notes.status().message(), list);
  if (!unlisted) RETURN_IF_ERROR(notes.status());
  RETURN_IF_ERROR(CheckRocksDbCanStart(/*read_only=*/true));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(folder));
  for (const std::string& name : names) {
    if (IsTable(name)) RETURN_IF_ERROR(MendTable(*directory, *mender, folder / name));
  }
  ASSIGN_OR_RETURN(
      auto database,
      Database::Open({mender, {.row_bytes = row_bytes, .read_only = true}, stored_bytes}));
  if (unlisted) {
    // A manifest that was cut short has older rows, and lacks the files that came after them.
    std::vector<rocksdb::LiveFileMetaData> tables;
    database->db().GetLiveFilesMetaData(&tables);
    if (std::ssize(tables) != std::ranges::count_if(names, IsTable)) return notes.status();
    directory->Report({.file = list, .what = "the table's notes are lost, but no row"});
  }
  HomeState state = directory->StateOf(id, std::move(notes).value_or(""));
  auto rows = std::make_unique<RescueScan>(std::move(directory), std::move(mender),
                                           std::move(database), row_bytes, state.rows);
  return StoredCommit{std::move(state), std::move(rows)};
}

}  // namespace embertier::ssd
