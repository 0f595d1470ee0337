// The log engine's scans. Each notes where the rows are, and pins their segments, when it opens.
#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/guarded.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_engine.h"

namespace embertier::ssd {
namespace {

// Tables with less than this share of the rows of their size are read record by record.
constexpr uint64_t kSweepOneIn = 16;
constexpr uint64_t kReadAheadBytes = uint64_t{32} << 20;

}  // namespace

struct LogEngine::Place {
  Key key;
  uint64_t location : kLocationBits;
  uint64_t table : 16;
};

class LogEngine::Pins {
 public:
  Pins(LogEngine& log, std::vector<uint32_t> segments) : log_(log), segments_(std::move(segments)) {
    const std::lock_guard lock(log_.mutex_);
    log_.segments_.Pin(segments_);
  }
  ~Pins() { ReleaseFirst(segments_.size()); }
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  const std::vector<uint32_t>& segments() const { return segments_; }

  void ReleaseFirst(size_t count) {
    const std::lock_guard lock(log_.mutex_);
    log_.segments_.Unpin(std::span(segments_).first(count).subspan(released_));
    released_ = count;
  }

 private:
  LogEngine& log_;
  const std::vector<uint32_t> segments_;
  size_t released_ = 0;
};

// Reads the segments of some sizes, from the front of the file to its back.
class LogEngine::Sweep final : public RowScan {
 public:
  // `tables` have `rows` rows, which are stored in `sizes`.
  Sweep(LogEngine& log, std::vector<TableId> tables, uint64_t rows, const std::set<uint64_t>& sizes,
        size_t row_bytes)
      : log_(log),
        tables_(std::move(tables)),
        row_bytes_(row_bytes),
        pins_(log, SegmentsOf(log, sizes)),
        reader_(log.data_),
        rows_left_(rows) {
    const std::shared_lock lock(log.mutex_);
    for (const uint32_t segment : pins_.segments()) states_.push_back(log.segments_.state(segment));
    uint64_t all_rows = 0;
    for (const uint64_t size : sizes) {
      all_rows += log.segments_.LiveRecords(size);
      const Shelf& shelf = log.shelves_.at(size);
      for (const Head* head : {&shelf.writing, &shelf.compacting}) {
        if (head->segment) unsealed_keys_[*head->segment] = head->keys;
      }
    }
    has_others_ = all_rows != rows;
  }

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    // Rows were dropped with the error, so going on would skip them.
    RETURN_IF_ERROR(status_);
    absl::StatusOr<size_t> count = Guarded([&] { return Fill(keys, rows, tables); });
    status_ = count.status();
    return count;
  }

 private:
  static std::vector<uint32_t> SegmentsOf(LogEngine& log, const std::set<uint64_t>& sizes) {
    const std::shared_lock lock(log.mutex_);
    std::vector<uint32_t> segments = log.segments_.InUse();
    std::erase_if(segments, [&](uint32_t segment) {
      return !sizes.contains(log.segments_.state(segment).geometry.row_bytes);
    });
    return segments;
  }

  // The file is marked for random reads, so the kernel would fetch one piece at a time.
  void ReadAhead() {
    if (log_.options_.direct_io) return;
    const uint64_t bytes = states_[current_].geometry.segment_bytes;
    const size_t end = std::min(states_.size(), current_ + 2 + kReadAheadBytes / bytes);
    for (; asked_ < end; ++asked_) {
      posix_fadvise(log_.data_.fd(), states_[asked_].geometry.Offset(pins_.segments()[asked_], 0),
                    bytes, POSIX_FADV_WILLNEED);
    }
  }

  absl::StatusOr<size_t> Fill(std::span<Key> keys, std::byte* rows, TableId* tables) {
    size_t count = 0;
    while (count < keys.size() && current_ < states_.size()) {
      const uint32_t segment = pins_.segments()[current_];
      SegmentState& state = states_[current_];
      if (!std::exchange(started_, true)) {
        ReadAhead();
        const auto unsealed = unsealed_keys_.extract(segment);
        RETURN_IF_ERROR(
            reader_
                .StartMending(segment, state, unsealed ? std::move(unsealed.mapped()) : KeyList())
                .status());
        if (has_others_) reader_.KeepOnly(tables_, state);
      }
      ASSIGN_OR_RETURN(const std::byte* record, reader_.Next());
      if (record == nullptr) {
        started_ = false;
        pins_.ReleaseFirst(++current_);
        continue;
      }
      const uint32_t number = reader_.record();
      const Key key = reader_.keys()[number];
      const TableId table = reader_.keys().table(number);
      if (!RecordIsIntact(state.geometry, record, Stamp(state.serial, number, key))) {
        return DamagedRecord(log_.data_, state.geometry, state.geometry.Offset(segment, number),
                             key, table);
      }
      std::memcpy(rows + count * row_bytes_, record, row_bytes_);
      if (tables != nullptr) tables[count] = table;
      keys[count++] = key;
    }
    rows_left_ -= count;
    if (current_ < states_.size() || rows_left_ == 0) return count;
    // A record that is damaged together with its list may have passed for another table's.
    return Damaged(log_.data_.path(), "a key list and some of its records fail their checksums");
  }

  LogEngine& log_;
  const std::vector<TableId> tables_;
  const size_t row_bytes_;
  Pins pins_;
  std::vector<SegmentState> states_;  // Beside pins_.segments().
  std::map<uint32_t, KeyList> unsealed_keys_;
  SegmentReader reader_;
  uint64_t rows_left_;
  bool has_others_ = false;  // Whether the segments have rows of other tables too.
  size_t current_ = 0;
  size_t asked_ = 0;  // Segments that the kernel was told to read.
  bool started_ = false;
  absl::Status status_;
};

// Reads listed records.
class LogEngine::KeyScan final : public RowScan {
 public:
  KeyScan(LogEngine& log, std::vector<Place> places, size_t row_bytes)
      : log_(log),
        places_(std::move(places)),
        row_bytes_(row_bytes),
        pins_(log, SegmentsOf(log, places_)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows, TableId* tables) override {
    const auto some =
        std::span(places_).subspan(next_, std::min(keys.size(), places_.size() - next_));
    std::vector<RecordReader::Range> ranges;
    std::vector<uint64_t> stamps;
    for (const std::shared_lock lock(log_.mutex_); const Place& place : some) {
      const Geometry& geometry = log_.GeometryOf(place.table);
      keys[ranges.size()] = place.key;
      if (tables != nullptr) tables[ranges.size()] = place.table;
      ranges.push_back(RangeOf(geometry, place.location));
      stamps.push_back(log_.StampOf(geometry, place.location, place.key));
    }
    absl::Status damage;
    RETURN_IF_ERROR(log_.reader_.Read(ranges, [&](size_t i, const std::byte* record) {
      const Geometry& geometry = log_.GeometryOf(some[i].table);
      if (record != nullptr && RecordIsIntact(geometry, record, stamps[i])) {
        std::memcpy(rows + i * row_bytes_, record, row_bytes_);
      } else {
        damage = DamagedRecord(log_.data_, geometry, ranges[i].start, keys[i], some[i].table);
      }
    }));
    RETURN_IF_ERROR(damage);
    next_ += some.size();
    return some.size();
  }

 private:
  static std::vector<uint32_t> SegmentsOf(const LogEngine& log, std::span<const Place> places) {
    std::vector<bool> seen;
    std::vector<uint32_t> segments;
    for (const Place& place : places) {
      const uint32_t segment = log.GeometryOf(place.table).SegmentOf(place.location);
      if (segment >= seen.size()) seen.resize(segment + 1);
      if (!seen[segment]) segments.push_back(segment);
      seen[segment] = true;
    }
    return segments;
  }

  LogEngine& log_;
  const std::vector<Place> places_;
  const size_t row_bytes_;
  const Pins pins_;
  size_t next_ = 0;
};

absl::Status LogEngine::PrepareToScan() {
  if (!options_.read_only) TidyAfterChange();
  const std::shared_lock lock(mutex_);
  return CheckReadable();
}

absl::StatusOr<std::unique_ptr<RowScan>> LogEngine::Scan(std::vector<TableId> tables) {
  const Exclusive exclusive(*this);
  RETURN_IF_ERROR(PrepareToScan());
  ASSIGN_OR_RETURN(const size_t row_bytes, sizes_.RowBytesOf(std::span<const TableId>(tables)));
  std::shared_lock lock(mutex_);
  std::set<uint64_t> sizes;
  uint64_t rows = 0;
  uint64_t all_rows = 0;
  for (const TableId table : tables) {
    if (index_.size(table) == 0) continue;
    rows += index_.size(table);
    const uint64_t size = GeometryOf(table).row_bytes;
    if (sizes.insert(size).second) all_rows += segments_.LiveRecords(size);
  }
  if (rows * kSweepOneIn > all_rows) {
    lock.unlock();
    return std::make_unique<Sweep>(*this, std::move(tables), rows, sizes, row_bytes);
  }
  std::vector<Place> places;
  places.reserve(rows);
  for (const TableId table : tables) {
    index_.ForEach(table, [&](Key key, Location at) { places.push_back({key, at, table}); });
  }
  lock.unlock();
  std::ranges::sort(places, {}, [](const Place& place) -> Location { return place.location; });
  return std::make_unique<KeyScan>(*this, std::move(places), row_bytes);
}

absl::StatusOr<std::unique_ptr<RowScan>> LogEngine::ScanOnly(KeyList keys) {
  constexpr size_t kPiece = 4096;
  const Exclusive exclusive(*this);
  RETURN_IF_ERROR(PrepareToScan());
  ASSIGN_OR_RETURN(const size_t row_bytes, sizes_.RowBytesOf(keys.span()));
  std::vector<Place> places;
  places.reserve(keys.size());
  std::vector<Location> locations(std::min(kPiece, keys.size()));
  for (size_t first = 0; first < keys.size(); first += kPiece) {
    const KeySpan some = keys.span().subspan(first, std::min(kPiece, keys.size() - first));
    const std::shared_lock lock(mutex_);
    index_.Find(some, locations.data());
    for (size_t i = 0; i < some.size(); ++i) {
      if (locations[i] != kNowhere) places.push_back({some[i], locations[i], some.table(i)});
    }
  }
  return std::make_unique<KeyScan>(*this, std::move(places), row_bytes);
}

}  // namespace embertier::ssd
