// The log engine's compaction, and how it gives space back.
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/log_engine.h"

namespace embertier::ssd {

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
  const Geometry& geometry = state.geometry;
  const size_t checked = geometry.checked_bytes();
  Head& head = shelves_.at(geometry.row_bytes).compacting;
  std::byte* copy = nullptr;
  KeyList keys;
  std::vector<Location> from;
  for (;;) {
    const absl::StatusOr<const std::byte*> record = victim_reader_.Next();
    if (!record.ok()) return set_aside(record.status());
    if (*record == nullptr) break;
    if (keys.empty()) {
      RETURN_IF_ERROR(MakeRoom(head));
      copy = StartImage(head);
    }
    const uint32_t number = victim_reader_.record();
    const Key key = victim_reader_.keys()[number];
    // Only the stamp is exchanged, so a damaged record stays damaged and stops nothing.
    std::memcpy(copy, *record, checked);
    Store64(copy + checked, Load64(*record + checked) ^ Stamp(state.serial, number, key) ^
                                Stamp(head.serial, head.keys.size() + keys.size(), key));
    copy += geometry.record_bytes;
    keys.push_back(key, victim_reader_.keys().table(number));
    from.push_back(geometry.At(victim, number));
    if (head.keys.size() + keys.size() < geometry.records) continue;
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

// The rows are gone even on a full disk. The next write that needs room meets the same error.
void LogEngine::TidyAfterErasing() {
  Guarded([&] { return CompactWhile(Need::kUrgent); }).IgnoreError();
  TidyAfterChange();
}

}  // namespace embertier::ssd
