// The log engine's reads and writes.
#include "tiers/ssd/log_engine.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <set>

#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_data.h"

namespace embertier::ssd {

LogEngine::LogEngine(std::unique_ptr<Directory> directory, const EngineOptions& options,
                     const Geometry& geometry, File data)
    : Engine(options),
      directory_(std::move(directory)),
      geometry_(geometry),
      data_(std::move(data)),
      reader_(data_, options.direct_io, options.tuning.io_uring),
      sizes_(directory_->manifest(), options.row_bytes),
      victim_reader_(data_),
      segments_(geometry_) {
  if (!geometry_.has_tables()) shelf_of_.push_back(&MakeShelf(geometry_));
}

uint64_t LogFixedBytes(size_t row_bytes, std::span<const size_t> tables) {
  // Two images, and at most as much again for two heads' keys, a compaction and a scan.
  const Geometry file = {DefaultSegmentBytes(row_bytes), sizeof(TableId)};
  uint64_t bytes = 4 * file.segment_bytes + RecordReader::MaxIdleBytes(row_bytes) +
                   KeyIndex::kFixedBytes + tables.size() * KeyIndex::kBytesPerTable;
  for (const size_t size : std::set(tables.begin(), tables.end())) {
    const uint64_t records = size == row_bytes ? 0 : file.For(size).value_or(file).records;
    bytes += 2 * (file.ListBytes(records) + kBlockBytes);
  }
  return bytes;
}

absl::Status RowsDoNotFit(const Directory& directory, size_t row_bytes) {
  return absl::FailedPreconditionError(
      absl::StrCat(directory.path().native(), " was made for narrower rows: one of ", row_bytes,
                   " bytes does not fit in its segments of ", directory.manifest().segment_bytes,
                   "; save a snapshot without that table, and load it into a new directory"));
}

LogEngine::Shelf& LogEngine::MakeShelf(const Geometry& geometry) {
  return shelves_.try_emplace(geometry.row_bytes, *this, geometry).first->second;
}

absl::Status LogEngine::SetTables(std::span<const StoredTable> tables) {
  const Exclusive exclusive(*this);
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckReadable());
  std::vector<Shelf*> shelf_of = shelf_of_;
  for (const StoredTable& table : tables) {
    if (table.id >= shelf_of.size()) shelf_of.resize(table.id + 1);
    if (index_.size(table.id) != 0) {
      const uint64_t stored_bytes = GeometryOf(table.id).row_bytes;
      if (stored_bytes == table.stored_bytes) continue;
      return absl::FailedPreconditionError(
          absl::StrCat(directory_->path().native(), " has rows of ", stored_bytes,
                       " bytes in table number ", table.id, ", not of ", table.stored_bytes));
    }
    if (options_.read_only) continue;
    const std::optional<Geometry> geometry = geometry_.For(table.stored_bytes);
    if (!geometry) return RowsDoNotFit(*directory_, table.stored_bytes);
    shelf_of[table.id] = &MakeShelf(*geometry);
  }
  RETURN_IF_ERROR(sizes_.Set(tables));
  shelf_of_ = std::move(shelf_of);
  return absl::OkStatus();
}

absl::Status LogEngine::CheckReadable() const {
  return fault_.stops_reads ? absl::Status(fault_.code, fault_.message) : absl::OkStatus();
}

absl::Status LogEngine::CheckWritable() const {
  RETURN_IF_ERROR(directory_->CheckWritable());
  return {fault_.code, fault_.message};
}

uint64_t LogEngine::StampOf(const Geometry& geometry, Location location, Key key) const {
  return Stamp(segments_.state(geometry.SegmentOf(location)).serial, geometry.RecordOf(location),
               key);
}

absl::Status LogEngine::Read(KeySpan keys, std::byte* rows, uint8_t* found) {
  std::vector<size_t> wanted(keys.size());  // Indices of `keys`.
  std::iota(wanted.begin(), wanted.end(), 0);
  std::vector<uint64_t> stamps(keys.size());     // By index of `keys`.
  std::vector<Location> locations(keys.size());  // Beside `wanted`.
  std::vector<RecordReader::Range> ranges;
  ranges.reserve(keys.size());
  std::vector<size_t> failed;
  KeyList failed_keys;
  std::vector<size_t> damaged;
  absl::Status damage;
  for (bool again = false; !wanted.empty(); again = true) {
    ranges.clear();
    std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckReadable());
    ASSIGN_OR_RETURN(const size_t row_bytes, sizes_.RowBytesOf(keys));
    index_.Find(again ? failed_keys.span() : keys, locations.data());
    for (size_t j = 0; j < wanted.size(); ++j) {
      const size_t i = wanted[j];
      found[i] = locations[j] != kNowhere ? 1 : 0;
      if (locations[j] == kNowhere) continue;
      const Geometry& geometry = GeometryOf(keys.table(i));
      const RecordReader::Range range = RangeOf(geometry, locations[j]);
      const uint64_t stamp = StampOf(geometry, locations[j], keys[i]);
      if (again && stamp == stamps[i]) {
        if (damage.ok()) {
          damage = DamagedRecord(data_, geometry, range.start, keys[i], keys.table(i));
        }
        damaged.push_back(i);
        continue;
      }
      stamps[i] = stamp;
      wanted[ranges.size()] = i;
      ranges.push_back(range);
    }
    lock.unlock();
    failed.clear();
    failed_keys.clear();
    RETURN_IF_ERROR(reader_.Read(ranges, [&](size_t j, const std::byte* record) {
      const size_t i = wanted[j];
      if (record != nullptr && RecordIsIntact(GeometryOf(keys.table(i)), record, stamps[i])) {
        std::memcpy(rows + i * row_bytes, record, row_bytes);
      } else {
        failed.push_back(i);
        failed_keys.push_back(keys[i], keys.table(i));
      }
    }));
    wanted.swap(failed);
  }
  for (const size_t i : damaged) found[i] = kDamagedRow;
  return damage;
}

// Leaves the head with a segment that is not full.
absl::Status LogEngine::MakeRoom(Head& head) {
  if (head.keys.size() == head.geometry.records) RETURN_IF_ERROR(Seal(head));
  if (head.segment) return absl::OkStatus();
  if (&head.image == &write_image_) RETURN_IF_ERROR(CompactWhile(Need::kUrgent));
  if (head.image.size() == 0) {
    ASSIGN_OR_RETURN(head.image, Pages::Map(geometry_.segment_bytes));
  }
  const std::lock_guard lock(mutex_);
  head.segment = segments_.Allocate(head.geometry);
  if (!head.segment) {
    return absl::ResourceExhaustedError(absl::StrCat(
        data_.path().native(), " has reached the log engine's largest size; use more shards"));
  }
  head.serial = segments_.state(*head.segment).serial;
  return absl::OkStatus();
}

// Gives the place of the head's next record. The image starts with what the segment's last block
// already holds, so that small writes use the same few cache lines over and over.
std::byte* LogEngine::StartImage(Head& head) {
  return std::ranges::copy(head.tail, head.image.data()).out;
}

// Writes `bytes` from where StartImage said. Whole blocks suit direct I/O, and spare buffered I/O
// from reading a reused block only to replace it. A block written again keeps its earlier bytes,
// and no commit has it yet.
absl::Status LogEngine::WriteImage(Head& head, size_t bytes) {
  const size_t lead = head.tail.size();
  const size_t length = RoundUp(lead + bytes, kBlockBytes);
  std::memset(head.image.data() + lead + bytes, 0, length - lead - bytes);
  const uint64_t offset = head.geometry.Offset(head.segment.value_or(0), head.keys.size()) - lead;
  // Writing past a cut would hide it.
  uint64_t size = data_bytes_.load();
  RETURN_IF_ERROR(CheckDataSize(data_, size));
  RETURN_IF_ERROR(data_.WriteAt(offset, {head.image.data(), length}));
  while (size < offset + length && !data_bytes_.compare_exchange_weak(size, offset + length)) {
  }
  return absl::OkStatus();
}

absl::Status LogEngine::Seal(Head& head) {
  if (!head.segment) return absl::OkStatus();
  if (!head.keys.empty()) {
    RETURN_IF_ERROR(
        WriteImage(head, EncodeKeyList(head.geometry, head.keys, head.serial, StartImage(head))));
  }
  CrashPoint("log.sealed");
  const std::lock_guard lock(mutex_);
  Abandon(head);
  return absl::OkStatus();
}

// Needs `mutex_` too.
void LogEngine::Abandon(Head& head) {
  if (head.segment) segments_.Seal(*head.segment);
  head.segment.reset();
  head.keys.clear();
  head.tail.clear();
}

// Writes the records of `keys`, which are in the image, and points the index at them. For copies,
// `from` has the originals' places. An error leaves the head as it was.
absl::Status LogEngine::Append(Head& head, KeySpan keys, std::span<const Location> from) {
  const Geometry& geometry = head.geometry;
  const size_t bytes = keys.size() * geometry.record_bytes;
  const size_t records = head.keys.size() + keys.size();
  // Nothing may fail once the index has changed.
  head.keys.reserve(std::min<size_t>(std::bit_ceil(records), geometry.records));
  head.tail.reserve(kBlockBytes);
  RETURN_IF_ERROR(WriteImage(head, bytes));
  CrashPoint("log.appended");
  const uint32_t segment = head.segment.value_or(0);
  const Location first = geometry.At(segment, head.keys.size());
  std::vector<Location> places(keys.size());
  std::iota(places.begin(), places.end(), first);
  KeyList current;
  current.reserve(from.size());
  {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < from.size(); ++i) {
      const SegmentState& victim = segments_.state(geometry.SegmentOf(from[i]));
      if (victim.live.empty() || !victim.IsLive(geometry.RecordOf(from[i]))) continue;
      places[current.size()] = first + i;
      current.push_back(keys[i], keys.table(i));
    }
    if (!from.empty()) places.resize(current.size());
    std::vector<Location> old = places;
    RETURN_IF_ERROR(index_.Exchange(from.empty() ? keys : current.span(), old.data()));
    segments_.Appended(segment, records);
    for (const Location place : places) segments_.Revive(geometry, place);
    for (const Location place : old) {
      if (place != kNowhere) segments_.Kill(geometry, place);
    }
    if (!from.empty()) compaction_bytes_ += bytes;
  }
  const std::byte* end = head.image.data() + head.tail.size() + bytes;
  head.keys.append(keys);
  head.tail.assign(end - records * geometry.record_bytes % kBlockBytes, end);
  return absl::OkStatus();
}

absl::Status LogEngine::Write(KeySpan keys, const std::byte* rows) {
  const std::lock_guard writing(write_mutex_);
  {
    const std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
  }
  RETURN_IF_ERROR(sizes_.WholeRowBytesOf(keys).status());
  if (!keys.empty()) {
    RETURN_IF_ERROR(WithRoomAdvice(AppendRows(shelf_of_[keys.table(0)]->writing, keys, rows)));
  }
  TidyAfterChange();
  return absl::OkStatus();
}

absl::Status LogEngine::AppendRows(Head& head, KeySpan keys, const std::byte* rows) {
  // A buffered piece should still be in the processor's cache when the kernel copies it.
  constexpr uint64_t kBufferedPieceBytes = uint64_t{512} << 10;
  const Geometry geometry = head.geometry;
  const size_t piece = options_.direct_io
                           ? geometry.records
                           : DivideRoundingUp(kBufferedPieceBytes, geometry.record_bytes);
  const size_t row_bytes = geometry.row_bytes;
  const size_t checked = geometry.checked_bytes();
  while (!keys.empty()) {
    RETURN_IF_ERROR(MakeRoom(head));
    const size_t count = std::min({keys.size(), piece, geometry.records - head.keys.size()});
    std::byte* record = StartImage(head);
    for (size_t i = 0; i < count; ++i, rows += row_bytes, record += geometry.record_bytes) {
      std::memcpy(record, rows, row_bytes);
      const TableId table = keys.table(i);
      if (geometry.has_tables()) std::memcpy(record + row_bytes, &table, sizeof(table));
      // Bytes that were only just stored are slower to read.
      const uint64_t checksum = Checksum(geometry.has_tables() ? record : rows, checked);
      Store64(record + checked, checksum ^ Stamp(head.serial, head.keys.size() + i, keys[i]));
    }
    RETURN_IF_ERROR(Append(head, keys.first(count)));
    keys = keys.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status LogEngine::Erase(KeySpan keys) {
  std::vector<Location> old(keys.size());
  const std::lock_guard writing(write_mutex_);
  {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
    RETURN_IF_ERROR(sizes_.RowBytesOf(keys).status());
    index_.Erase(keys, old.data());
    for (size_t i = 0; i < keys.size(); ++i) {
      if (old[i] != kNowhere) segments_.Kill(GeometryOf(keys.table(i)), old[i]);
    }
  }
  TidyAfterErasing();
  return absl::OkStatus();
}

absl::Status LogEngine::ClearTables(std::span<const TableId> tables) {
  const std::lock_guard writing(write_mutex_);
  {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
    RETURN_IF_ERROR(sizes_.CheckCollection());
    for (const TableId table : tables) {
      index_.ForEach(table, [&](Key, Location place) { segments_.Kill(GeometryOf(table), place); });
      index_.Clear(table);
    }
  }
  TidyAfterErasing();
  return absl::OkStatus();
}

absl::Status LogEngine::Clear() {
  const Exclusive exclusive(*this);
  {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
    DropRows();
  }
  TidyAfterChange();
  return absl::OkStatus();
}

void LogEngine::Describe(TierStats& stats) {
  stats.detail = absl::StrCat("log, ", reader_.uses_io_uring() ? "io_uring" : "pread", ", ",
                              options_.direct_io ? "direct" : "buffered");
  stats.capacity_rows = options_.capacity_rows;
  const std::shared_lock lock(mutex_);
  stats.rows = index_.size();
  stats.bytes = segments_.backed_bytes();
  stats.compactions = compactions_;
  stats.compaction_bytes = compaction_bytes_;
}

}  // namespace embertier::ssd
