// Reads a commit of the log without an index, past any damage.
#include <algorithm>
#include <cstring>

#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/engine.h"
#include "tiers/ssd/log_data.h"
#include "tiers/ssd/log_format.h"

namespace embertier::ssd {
namespace {

// A bad sector is an I/O error.
bool IsDamage(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsUnavailable(status);
}

using Segments = std::map<uint32_t, SegmentState>;

class RescueScan final : public RowScan {
 public:
  RescueScan(const Directory& directory, const File& data, Segments segments, size_t row_bytes,
             std::vector<TableId> tables)
      : directory_(directory),
        data_(data),
        segments_(std::move(segments)),
        row_bytes_(row_bytes),
        tables_(std::move(tables)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    RETURN_IF_ERROR(status_);
    size_t count = 0;
    while (count < keys.size() && !segments_.empty()) {
      const absl::StatusOr<const std::byte*> record = NextIntact();
      RETURN_IF_ERROR(status_ = record.status());
      if (*record == nullptr) {
        FinishSegment();
        continue;
      }
      const TableId table = reader_.keys().table(reader_.record());
      if (list_ == List::kInDoubt && !Wants(table)) continue;
      std::memcpy(rows + count * row_bytes_, *record, row_bytes_);
      if (tables != nullptr) tables[count] = table;
      keys[count++] = reader_.keys()[reader_.record()];
    }
    return count;
  }

 private:
  using List = SegmentReader::List;

  bool Wants(TableId table) const { return std::ranges::binary_search(tables_, table); }

  // Null at the end of the first segment.
  absl::StatusOr<const std::byte*> NextIntact() {
    auto& [segment, state] = *segments_.begin();
    const Geometry& geometry = state.geometry;
    if (!list_) {
      const absl::StatusOr<List> list = reader_.StartMending(segment, state);
      if (IsDamage(list.status())) {
        lost_[std::nullopt] = {.what = CauseOf(list.status()), .unnamed_rows = state.CountLive()};
        return nullptr;
      }
      ASSIGN_OR_RETURN(list_, list);
      // A record in doubt may be of any table.
      if (list_ != List::kInDoubt) reader_.KeepOnly(tables_, state);
      if (list_ != List::kSound) {
        directory_.Report(
            {.file = data_.path(),
             .what = absl::StrCat("the key list at byte ", geometry.Offset(segment, state.records),
                                  " fails its checksum; the records give the keys")});
      }
    }
    for (;;) {
      absl::StatusOr<const std::byte*> record = reader_.Next();
      if (IsDamage(record.status())) record = reader_.NextAlone();
      if (record.ok() ? *record == nullptr : !IsDamage(record.status())) return record;
      const uint32_t number = reader_.record();
      const Key key = reader_.keys()[number];
      if (record.ok() && RecordIsIntact(geometry, *record, Stamp(state.serial, number, key))) {
        return record;
      }
      const bool named = list_ != List::kInDoubt;
      Damage& lost = lost_[named ? std::optional(reader_.keys().table(number)) : std::nullopt];
      if (lost.what.empty()) {
        lost.what = absl::StrCat("the record at byte ", geometry.Offset(segment, number),
                                 record.ok() ? " fails its checksum" : " cannot be read");
      }
      if (named) {
        lost.keys.push_back(key);
      } else {
        ++lost.unnamed_rows;
      }
    }
  }

  void FinishSegment() {
    for (auto& [table, lost] : std::exchange(lost_, {})) {
      lost.file = data_.path();
      lost.table = table;
      directory_.Report(lost);
    }
    list_.reset();
    segments_.erase(segments_.begin());
  }

  const Directory& directory_;
  const File& data_;
  Segments segments_;  // Those still to read.
  const size_t row_bytes_;
  const std::vector<TableId> tables_;
  SegmentReader reader_{data_};
  std::optional<List> list_;                       // Of the first segment, once it is started.
  std::map<std::optional<TableId>, Damage> lost_;  // In that segment.
  absl::Status status_;
};

class LogCommit final : public StoredCommit {
 public:
  LogCommit(std::unique_ptr<Directory> directory, File data, uint64_t id, LoadedCommit commit)
      : directory_(std::move(directory)), data_(std::move(data)) {
    state_ = directory_->StateOf(id, std::move(commit.notes));
    for (auto& entry : commit.segments) {
      by_size_[entry.second.geometry.row_bytes].insert(std::move(entry));
    }
  }

  absl::StatusOr<std::unique_ptr<RowScan>> Scan(size_t row_bytes,
                                                std::vector<CountedTable> tables) override {
    const Manifest& manifest = directory_->manifest();
    std::vector<TableId> ids(tables.size());
    std::ranges::transform(tables, ids.begin(), &CountedTable::id);
    return std::make_unique<RescueScan>(
        *directory_, data_, by_size_[manifest.collection ? row_bytes : manifest.row_bytes],
        row_bytes, std::move(ids));
  }

 private:
  const std::unique_ptr<Directory> directory_;
  const File data_;
  std::map<uint64_t, Segments> by_size_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<StoredCommit>> RescueLog(std::unique_ptr<Directory> directory,
                                                        uint64_t id) {
  ASSIGN_OR_RETURN(const Geometry geometry, Geometry::Of(*directory));
  ASSIGN_OR_RETURN(File data, OpenData(*directory, {.read_only = true}));
  ASSIGN_OR_RETURN(LoadedCommit commit, LoadCommit(*directory, geometry, data, id));
  return std::make_unique<LogCommit>(std::move(directory), std::move(data), id, std::move(commit));
}

}  // namespace embertier::ssd
