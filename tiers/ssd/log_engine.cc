// The log engine's reads, writes and compaction.
#include "tiers/ssd/log_engine.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_data.h"

namespace embertier::ssd {

LogEngine::LogEngine(std::unique_ptr<Directory> directory, const EngineOptions& options,
                     const Geometry& geometry, File data)
    : directory_(std::move(directory)),
      options_(options),
      geometry_(geometry),
      data_(std::move(data)),
      reader_(data_, geometry_.record_bytes, options.direct_io, options.tuning.io_uring),
      victim_reader_(data_, geometry_),
      segments_(geometry_) {}

uint64_t LogFixedBytes(size_t row_bytes) {
  // Two heads, and at most as much again for their keys, a compaction and a scan.
  return 4 * DefaultSegmentBytes(row_bytes) + RecordReader::MaxIdleBytes(row_bytes) +
         KeyIndex::kFixedBytes;
}

absl::Status LogEngine::CheckReadable() const {
  return fault_.stops_reads ? absl::Status(fault_.code, fault_.message) : absl::OkStatus();
}

absl::Status LogEngine::CheckWritable() const {
  RETURN_IF_ERROR(directory_->CheckWritable());
  return {fault_.code, fault_.message};
}

uint64_t LogEngine::OffsetOf(Location location) const {
  return geometry_.Offset(geometry_.SegmentOf(location), geometry_.RecordOf(location));
}

uint64_t LogEngine::StampOf(Location location, Key key) const {
  return Stamp(segments_.state(geometry_.SegmentOf(location)).serial, geometry_.RecordOf(location),
               key);
}

absl::Status LogEngine::Read(KeySpan given, std::byte* rows, uint8_t* found) {
  const std::span<const Key> keys = given.keys;
  std::vector<size_t> wanted(keys.size());  // Indices of `keys`.
  std::iota(wanted.begin(), wanted.end(), 0);
  std::vector<uint64_t> stamps(keys.size());  // By index of `keys`.
  std::vector<uint64_t> offsets;              // Beside `wanted`; locations at first.
  std::vector<size_t> failed;
  std::vector<Key> failed_keys;
  std::vector<size_t> damaged;
  absl::Status damage;
  for (bool again = false; !wanted.empty(); again = true) {
    offsets.resize(wanted.size());
    size_t count = 0;
    {
      const std::shared_lock lock(mutex_);
      RETURN_IF_ERROR(CheckReadable());
      index_.Find(again ? std::span<const Key>(failed_keys) : keys, offsets.data());
      for (size_t j = 0; j < wanted.size(); ++j) {
        const size_t i = wanted[j];
        const Location location = offsets[j];
        found[i] = location != kNowhere ? 1 : 0;
        if (location == kNowhere) continue;
        const uint64_t stamp = StampOf(location, keys[i]);
        if (again && stamp == stamps[i]) {
          if (damage.ok()) damage = DamagedRecord(data_, OffsetOf(location), keys[i]);
          damaged.push_back(i);
          continue;
        }
        stamps[i] = stamp;
        wanted[count] = i;
        offsets[count++] = OffsetOf(location);
      }
    }
    failed.clear();
    failed_keys.clear();
    RETURN_IF_ERROR(reader_.Read({offsets.data(), count}, [&](size_t j, const std::byte* record) {
      const size_t i = wanted[j];
      if (record != nullptr && RecordIsIntact(geometry_, record, stamps[i])) {
        std::memcpy(rows + i * options_.row_bytes, record, options_.row_bytes);
      } else {
        failed.push_back(i);
        failed_keys.push_back(keys[i]);
      }
    }));
    wanted.swap(failed);
  }
  for (const size_t i : damaged) found[i] = kDamagedRow;
  return damage;
}

// Leaves the head with a segment that is not full.
absl::Status LogEngine::MakeRoom(Head& head) {
  if (head.keys.size() == geometry_.records) RETURN_IF_ERROR(Seal(head));
  if (head.segment) return absl::OkStatus();
  if (&head == &write_head_) RETURN_IF_ERROR(CompactWhile(Need::kUrgent));
  if (head.image.size() == 0) {
    head.keys.reserve(geometry_.records);  // Append must not fail once it has changed the index.
    ASSIGN_OR_RETURN(head.image, Pages::Map(geometry_.segment_bytes));
  }
  const std::lock_guard lock(mutex_);
  head.segment = segments_.Allocate();
  if (!head.segment) {
    return absl::ResourceExhaustedError(absl::StrCat(
        data_.path().native(), " has reached the log engine's largest size; use more shards"));
  }
  head.serial = segments_.state(*head.segment).serial;
  return absl::OkStatus();
}

// The image starts with what the segment's last block already holds, so that small writes use the
// same few cache lines over and over.
std::byte* LogEngine::NextRecord(Head& head) const {
  return head.image.data() + head.keys.size() * geometry_.record_bytes % kBlockBytes;
}

// Writes `bytes` from NextRecord on. Whole blocks suit direct I/O, and spare buffered I/O from
// reading a reused block only to replace it. A block written again keeps its earlier bytes, and no
// commit has it yet.
absl::Status LogEngine::WriteImage(Head& head, size_t bytes) {
  const size_t lead = NextRecord(head) - head.image.data();
  const size_t length = RoundUp(lead + bytes, kBlockBytes);
  std::memset(head.image.data() + lead + bytes, 0, length - lead - bytes);
  const uint64_t offset = geometry_.Offset(head.segment.value_or(0), head.keys.size()) - lead;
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
    RETURN_IF_ERROR(WriteImage(head, EncodeKeyList(head.keys, head.serial, NextRecord(head))));
  }
  CrashPoint("log.sealed");
  const std::lock_guard lock(mutex_);
  segments_.Seal(*head.segment);
  head.segment.reset();
  head.keys.clear();
  return absl::OkStatus();
}

// Writes the records of `keys`, which are in the image from NextRecord on, and points the index at
// them. For copies, `from` has the originals' places. An error leaves the head as it was.
absl::Status LogEngine::Append(Head& head, std::span<const Key> keys,
                               std::span<const Location> from) {
  const size_t bytes = keys.size() * geometry_.record_bytes;
  RETURN_IF_ERROR(WriteImage(head, bytes));
  CrashPoint("log.appended");
  const uint32_t segment = head.segment.value_or(0);
  const Location first = geometry_.At(segment, head.keys.size());
  std::vector<Location> places(keys.size());
  std::iota(places.begin(), places.end(), first);
  std::vector<Key> current;
  {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < from.size(); ++i) {
      const SegmentState& victim = segments_.state(geometry_.SegmentOf(from[i]));
      if (victim.live.empty() || !victim.IsLive(geometry_.RecordOf(from[i]))) continue;
      places[current.size()] = first + i;
      current.push_back(keys[i]);
    }
    if (!from.empty()) places.resize(current.size());
    std::vector<Location> old = places;
    RETURN_IF_ERROR(index_.Exchange(from.empty() ? keys : current, old.data()));
    segments_.Appended(segment, head.keys.size() + keys.size());
    for (const Location place : places) segments_.Revive(place);
    for (const Location place : old) {
      if (place != kNowhere) segments_.Kill(place);
    }
    if (!from.empty()) compaction_bytes_ += bytes;
  }
  const std::byte* end = NextRecord(head) + bytes;
  head.keys.insert(head.keys.end(), keys.begin(), keys.end());
  const size_t lead = NextRecord(head) - head.image.data();
  std::memmove(head.image.data(), end - lead, lead);
  return absl::OkStatus();
}

absl::Status LogEngine::Write(KeySpan given, const std::byte* rows) {
  const std::span<const Key> keys = given.keys;
  const std::lock_guard writing(write_mutex_);
  {
    const std::shared_lock lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
  }
  RETURN_IF_ERROR(WithRoomAdvice(AppendRows(keys, rows)));
  TidyAfterChange();
  return absl::OkStatus();
}

absl::Status LogEngine::AppendRows(std::span<const Key> keys, const std::byte* rows) {
  // A buffered piece should still be in the processor's cache when the kernel copies it.
  constexpr uint64_t kBufferedPieceBytes = uint64_t{512} << 10;
  const size_t piece = options_.direct_io
                           ? geometry_.records
                           : DivideRoundingUp(kBufferedPieceBytes, geometry_.record_bytes);
  const size_t row_bytes = geometry_.row_bytes;
  Head& head = write_head_;
  while (!keys.empty()) {
    RETURN_IF_ERROR(MakeRoom(head));
    const size_t count = std::min({keys.size(), piece, geometry_.records - head.keys.size()});
    std::byte* record = NextRecord(head);
    for (size_t i = 0; i < count; ++i, rows += row_bytes, record += geometry_.record_bytes) {
      std::memcpy(record, rows, row_bytes);
      Store64(record + row_bytes,
              Checksum(rows, row_bytes) ^ Stamp(head.serial, head.keys.size() + i, keys[i]));
    }
    RETURN_IF_ERROR(Append(head, keys.first(count)));
    keys = keys.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status LogEngine::Erase(KeySpan given) {
  const std::span<const Key> keys = given.keys;
  std::vector<Location> old(keys.size());
  const std::lock_guard writing(write_mutex_);
  {
    const std::lock_guard lock(mutex_);
    RETURN_IF_ERROR(CheckWritable());
    index_.Erase(keys, old.data());
    for (const Location place : old) {
      if (place != kNowhere) segments_.Kill(place);
    }
  }
  // The keys are gone even on a full disk. The next write that needs room meets the same error.
  Guarded([&] { return CompactWhile(Need::kUrgent); }).IgnoreError();
  TidyAfterChange();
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

std::unique_lock<std::mutex> LogEngine::LockCompaction() {
  ++awaiting_compaction_lock_;
  std::unique_lock lock(compaction_mutex_);
  --awaiting_compaction_lock_;
  return lock;
}

bool LogEngine::Needs(Need need) const {
  const std::shared_lock lock(mutex_);
  return segments_.Needs(need) && fault_.code == absl::StatusCode::kOk && !options_.read_only;
}

absl::Status LogEngine::CompactOne() {
  uint32_t victim = 0;
  SegmentState state;
  {
    const std::lock_guard lock(mutex_);
    const std::optional<uint32_t> picked = segments_.PickVictim();
    if (!picked) return absl::InternalError("the log is over its bound with nothing to compact");
    victim = *picked;
    state = segments_.state(victim);
    segments_.Pin({&victim, 1});
  }
  const absl::Cleanup unpin = [&] {
    const std::lock_guard lock(mutex_);
    if (segments_.state(victim).live.empty()) ++compactions_;
    segments_.Unpin({&victim, 1});
  };
  absl::Status status = MoveRows(victim, state);
  CrashPoint("log.compacted");
  return status;
}

absl::Status LogEngine::MoveRows(uint32_t victim, const SegmentState& state) {
  // The rows stay where they are, and whoever reads them learns of any damage.
  const auto set_aside = [&](const absl::Status& cause) {
    const std::lock_guard lock(mutex_);
    if (!absl::IsResourceExhausted(cause)) segments_.SetAside(victim);
    return absl::IsDataLoss(cause) ? absl::OkStatus() : cause;
  };
  const absl::StatusOr<SegmentReader::List> list = victim_reader_.StartMending(victim, state);
  if (!list.ok() || *list == SegmentReader::List::kInDoubt) return set_aside(list.status());
  Head& head = compaction_head_;
  std::vector<Key> keys;
  std::vector<Location> from;
  for (;;) {
    const absl::StatusOr<const std::byte*> record = victim_reader_.Next();
    if (!record.ok()) return set_aside(record.status());
    if (*record == nullptr) break;
    if (keys.empty()) RETURN_IF_ERROR(MakeRoom(head));
    const uint32_t number = victim_reader_.record();
    const Key key = victim_reader_.keys()[number];
    // Only the stamp is exchanged, so a damaged record stays damaged and stops nothing.
    std::byte* copy = NextRecord(head) + keys.size() * geometry_.record_bytes;
    std::memcpy(copy, *record, geometry_.row_bytes);
    Store64(copy + geometry_.row_bytes,
            Load64(*record + geometry_.row_bytes) ^ Stamp(state.serial, number, key) ^
                Stamp(head.serial, head.keys.size() + keys.size(), key));
    keys.push_back(key);
    from.push_back(geometry_.At(victim, number));
    if (head.keys.size() + keys.size() < geometry_.records) continue;
    RETURN_IF_ERROR(Append(head, keys, from));
    keys.clear();
    from.clear();
  }
  return keys.empty() ? absl::OkStatus() : Append(head, keys, from);
}

absl::Status LogEngine::CompactWhile(Need need) {
  if (!Needs(need)) return absl::OkStatus();
  const std::unique_lock compacting = LockCompaction();
  while (Needs(need)) RETURN_IF_ERROR(CompactOne());
  return absl::OkStatus();
}

// Whoever takes the lock from it wakes it again, through TidyAfterChange.
void LogEngine::CompactInBackground() try {
  absl::Status status;
  {
    const std::lock_guard lock(compaction_mutex_);
    if (!Needs(Need::kDue)) return;
    status = CompactOne();
    if (std::exchange(warned_of_compaction_, !status.ok()) && !status.ok()) return;
  }
  if (!status.ok()) {
    LogWarning(absl::StrCat("compaction failed, and will be tried again: ", status.message()));
  } else if (awaiting_compaction_lock_.load() == 0) {
    compactor_.Wake();
  }
} catch (const std::bad_alloc&) {
  return;  // Even a warning needs memory. The next write tries again.
}

absl::Status LogEngine::Settle() {
  RETURN_IF_ERROR(CompactWhile(Need::kDue));
  const std::lock_guard writing(write_mutex_);
  if (!options_.read_only) ReleaseExcess();
  return absl::OkStatus();
}

// Needs `write_mutex_`.
void LogEngine::ReleaseExcess(size_t at_least) {
  if (const std::shared_lock lock(mutex_); at_least == 0 && !segments_.HasExcess()) return;
  std::unique_lock lock(mutex_);
  const std::vector<uint32_t> excess = segments_.TakeExcess(at_least);
  lock.unlock();
  const absl::Cleanup give_back = [&] {
    lock.lock();
    for (const uint32_t segment : excess) segments_.AddHole(segment);
  };
  for (size_t i = 0, run = 1; i < excess.size(); ++i, ++run) {
    if (i + 1 < excess.size() && excess[i + 1] + 1 == excess[i]) continue;
    // Where the file system makes no holes, the space waits in the file to be used again.
    data_.Discard(geometry_.Offset(excess[i]), run * geometry_.segment_bytes).IgnoreError();
    run = 0;
  }
}

void LogEngine::TidyAfterChange() {
  ReleaseExcess();
  if (options_.tuning.background && Needs(Need::kDue)) compactor_.Wake();
}

}  // namespace embertier::ssd
