// Reads a commit of the log without an index, past any damage.
#include <bit>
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

class RescueScan final : public RowScan {
 public:
  RescueScan(std::unique_ptr<Directory> directory, const Geometry& geometry, File data,
             std::map<uint32_t, SegmentState> segments, size_t row_bytes)
      : directory_(std::move(directory)),
        geometry_(geometry),
        data_(std::move(data)),
        segments_(std::move(segments)),
        row_bytes_(row_bytes) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    if (tables != nullptr) std::fill_n(tables, keys.size(), 0);
    RETURN_IF_ERROR(status_);
    size_t count = 0;
    while (count < keys.size() && !segments_.empty()) {
      const absl::StatusOr<const std::byte*> record = NextIntact();
      RETURN_IF_ERROR(status_ = record.status());
      if (*record == nullptr) {
        FinishSegment();
        continue;
      }
      std::memcpy(rows + count * row_bytes_, *record, row_bytes_);
      keys[count++] = reader_.keys()[reader_.record()];
    }
    return count;
  }

 private:
  using List = SegmentReader::List;

  // Null at the end of the first segment.
  absl::StatusOr<const std::byte*> NextIntact() {
    const auto& [segment, state] = *segments_.begin();
    if (!list_) {
      const absl::StatusOr<List> list = reader_.StartMending(segment, state);
      if (IsDamage(list.status())) {
        lost_.what = CauseOf(list.status());
        for (const uint64_t word : state.live) lost_.unnamed_rows += std::popcount(word);
        return nullptr;
      }
      ASSIGN_OR_RETURN(list_, list);
      if (list_ != List::kSound) {
        directory_->Report(
            {.file = data_.path(),
             .what = absl::StrCat("the key list at byte ", geometry_.Offset(segment, state.records),
                                  " fails its checksum; the records give the keys")});
      }
    }
    for (;;) {
      absl::StatusOr<const std::byte*> record = reader_.Next();
      if (IsDamage(record.status())) record = reader_.NextAlone();
      if (record.ok() ? *record == nullptr : !IsDamage(record.status())) return record;
      const uint32_t number = reader_.record();
      const Key key = reader_.keys()[number];
      if (record.ok() && RecordIsIntact(geometry_, *record, Stamp(state.serial, number, key))) {
        return record;
      }
      if (lost_.what.empty()) {
        lost_.what = absl::StrCat("the record at byte ", geometry_.Offset(segment, number),
                                  record.ok() ? " fails its checksum" : " cannot be read");
      }
      if (list_ == List::kInDoubt) {
        ++lost_.unnamed_rows;
      } else {
        lost_.keys.push_back(key);
      }
    }
  }

  void FinishSegment() {
    lost_.file = data_.path();
    if (!lost_.what.empty()) directory_->Report(std::exchange(lost_, {}));
    list_.reset();
    segments_.erase(segments_.begin());
  }

  const std::unique_ptr<Directory> directory_;
  const Geometry geometry_;
  const File data_;
  std::map<uint32_t, SegmentState> segments_;  // Those still to read.
  const size_t row_bytes_;
  SegmentReader reader_{data_, geometry_};
  std::optional<List> list_;  // Of the first segment, once it is started.
  Damage lost_;               // In that segment.
  absl::Status status_;
};

}  // namespace

absl::StatusOr<StoredCommit> RescueLog(std::unique_ptr<Directory> directory, uint64_t id,
                                       size_t row_bytes) {
  ASSIGN_OR_RETURN(const Geometry geometry, Geometry::Of(*directory));
  ASSIGN_OR_RETURN(File data, OpenData(*directory, {.read_only = true}));
  ASSIGN_OR_RETURN(LoadedCommit commit, LoadCommit(*directory, geometry, data, id));
  HomeState state = directory->StateOf(id, std::move(commit.notes));
  return StoredCommit{std::move(state),
                      std::make_unique<RescueScan>(std::move(directory), geometry, std::move(data),
                                                   std::move(commit.segments), row_bytes)};
}

}  // namespace embertier::ssd
