// One call's way through a size class.
//
// A batch of hits locks the table once: Find, then the call's kernels. A batch with misses takes
// their slots under that same lock, and marks them as filling. With no lock it then reads their
// rows, which it installs under a second one. No fill can be stale:
//
// - A call that meets a filling slot waits for it, holding nothing, and starts again.
// - A read from below waits for the parcels that were posted before its slots were taken.
// - A write that has to keep rows in scratch lets no other call miss until it has posted them.
#include <algorithm>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "base/guarded.h"
#include "base/status.h"
#include "engine/gpu/gpu_class.h"
#include "engine/outage.h"

namespace embertier {
namespace {

using gpu::Counters;
using gpu::Space;
using gpu::Touch;
using TableLock = gpu::HashTier::TableLock;

// After this many ticks with no write, nobody seems to be training.
constexpr uint32_t kMostTicksInAStep = 16;

int64_t Now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

class GpuClass::Passage {
 public:
  Passage(GpuClass& tier, GpuCall& call, absl::FunctionRef<void()> apply)
      : class_(tier), call_(call), apply_(apply) {}
  ~Passage();

  absl::Status Run();
  // The parcels that must land before the call is done.
  uint64_t owed() const { return owed_; }

 private:
  // Why the call has to start again.
  enum class Obstacle { kNone, kOtherCall, kOutbox };

  absl::StatusOr<Obstacle> Probe(Touch touch);
  absl::Status Claim(uint32_t count);
  absl::Status Fetch();
  absl::Status Install();
  absl::StatusOr<Counters> Apply(absl::FunctionRef<void()> apply);

  TotalTime& stall(TotalTime& time) { return prefetches_ ? unreported_ : time; }

  GpuClass& class_;
  GpuCall& call_;
  const absl::FunctionRef<void()> apply_;
  gpu::Batch& batch_ = call_.batch;
  gpu::Workspace& work_ = batch_.work;
  GpuCommons& commons_ = class_.commons_;
  GpuPhases& phases_ = commons_.phases;
  GpuOutbox& outbox_ = class_.outbox_;
  const bool writes_ = batch_.view.creates;
  const bool prefetches_ = call_.touch == Touch::kPrefetch;
  TotalTime unreported_;

  GpuMoves::Mover mover_{class_.moves_};
  bool counted_ = false;  // In the stats.
  bool holds_slots_ = false;
  uint64_t earlier_parcels_ = 0;
  uint64_t owed_ = 0;
  uint32_t unplaced_ = 0;
  int64_t read_at_ = 0;
  // The misses, in pinned memory.
  KeySpan keys_;
  std::byte* rows_ = nullptr;
  uint8_t* present_ = nullptr;
  uint64_t* left_ = nullptr;
};

GpuClass::Passage::~Passage() {
  if (!holds_slots_) return;
  Attempt([&] {
    work_.Recover();
    TableLock locked(class_.tier_, work_);
    batch_.Abandon(locked);
  });
}

absl::Status GpuClass::Passage::Run() {
  // Its keys may wait on a stream that is far behind, which must not happen under the table's lock.
  if (prefetches_) RETURN_IF_ERROR(work_.Finish());
  // Only the first try counts as a use.
  for (Touch touch = call_.touch;; touch = std::min(touch, Touch::kPin)) {
    const uint64_t endings = class_.moves_.endings();
    ASSIGN_OR_RETURN(const Obstacle obstacle, Probe(touch));
    if (obstacle == Obstacle::kNone) break;
    if (obstacle == Obstacle::kOutbox) {
      RETURN_IF_ERROR(outbox_.Deliver(outbox_.posted()));
      continue;
    }
    const Timed timed(stall(commons_.stalls.fill));
    if (!class_.moves_.WaitPast(endings))
      return absl::InternalError("a call that failed on the GPU has left its slots unfilled");
  }
  if (batch_.miss_count == 0) return absl::OkStatus();
  RETURN_IF_ERROR(Fetch());
  return Install();
}

auto GpuClass::Passage::Probe(Touch touch) -> absl::StatusOr<Obstacle> {
  std::optional<Timed<TotalTime>> timed(std::in_place, phases_.probe);
  TableLock locked(class_.tier_, work_);
  const GpuCall::Loan loan(call_);
  batch_.Find(locked, touch);
  ASSIGN_OR_RETURN(const Counters counters, Apply(apply_));
  if (writes_) class_.last_write_ = batch_.table.now;
  if (!prefetches_ && !std::exchange(counted_, true)) {
    class_.hits_ += batch_.view.size - counters.missing;
    class_.misses_ += counters.missing;
    (writes_ ? class_.rows_written_ : class_.rows_read_) += batch_.view.size;
  }
  // A prefetch leaves to others what they are bringing up.
  if ((prefetches_ ? counters.listed : counters.missing) == 0) return Obstacle::kNone;
  if (writes_ && outbox_.stuck()) return Obstacle::kOutbox;
  const bool pins = call_.touch >= Touch::kLookup;
  if ((counters.filling != 0 && !prefetches_) ||
      !mover_.TryJoin(pins ? std::optional(batch_.table.now) : std::nullopt)) {
    return Obstacle::kOtherCall;
  }
  timed.emplace(phases_.claim);
  RETURN_IF_ERROR(Claim(counters.listed));
  return Obstacle::kNone;
}

// Under Find's lock.
absl::Status GpuClass::Passage::Claim(uint32_t count) {
  const uint32_t now = batch_.table.now;
  // In an outage, a row that made way could not be read again.
  const Outage* const outage = class_.lower_.outage();
  const bool away = outage != nullptr && Outage::IsAway(outage->changes());
  const Touch touch = away ? Touch::kNone : call_.touch;
  const bool places = touch != Touch::kNone;
  // While nothing can go down, only clean rows make way.
  const bool takes_dirty = places && !class_.read_only_ && !outbox_.stuck();
  gpu::Victims victims{takes_dirty ? 0 : gpu::kDirty, class_.moves_.PinnedTicks(now)};
  if (const uint32_t since = now - class_.last_write_; prefetches_ && since <= kMostTicksInAStep) {
    // What was looked up since the last update is about to get its own.
    victims.keep_ticks = std::max(victims.keep_ticks, since - 1);
  }
  ASSIGN_OR_RETURN(GpuOutbox::Draft leaving,
                   outbox_.DraftRows(takes_dirty ? std::min(count, batch_.table.capacity) : 0));
  const size_t watched = commons_.balancer && places ? count : 0;
  batch_.Expect(count);
  batch_.misses.left = work_.Take<uint64_t>(watched);
  left_ = work_.Take<uint64_t>(watched, Space::kPinned);
  rows_ = work_.Take<std::byte>(count * class_.tier_.row_bytes(), Space::kPinned);
  present_ = work_.Take<uint8_t>(count, Space::kPinned);
  const Key* const keys = work_.Fetched(batch_.misses.keys, count);
  const TableId* const tables = work_.Fetched(batch_.misses.tables, count);
  RETURN_IF_ERROR(work_.status());
  keys_ = {{keys, count}, tables};

  batch_.Claim(touch, victims, leaving.empty() ? gpu::RowList{} : leaving.front().device);
  holds_slots_ = true;
  work_.Download(left_, batch_.misses.left, watched);
  ASSIGN_OR_RETURN(const Counters counters, work_.ReadCounters());
  earlier_parcels_ = outbox_.posted();
  outbox_.Post(std::move(leaving), counters.dirty);
  unplaced_ = counters.unplaced;
  if (writes_ && unplaced_ > 0) mover_.Close();
  class_.evictions_ += counters.evicted;
  class_.filled_ = std::min<uint64_t>(class_.filled_ + counters.filled, batch_.table.capacity);
  return absl::OkStatus();
}

// Each thread queues the copy of a piece as soon as it has read it.
absl::Status GpuClass::Passage::Fetch() {
  const size_t row_bytes = class_.tier_.row_bytes();
  std::mutex stream;
  const auto send_up = [&](size_t begin, size_t end) {
    if (call_.touch != Touch::kNone &&
        std::any_of(present_ + begin, present_ + end, std::identity())) {
      const std::lock_guard lock(stream);
      work_.Upload(batch_.staged_rows + begin * row_bytes, rows_ + begin * row_bytes,
                   (end - begin) * row_bytes);
    }
    if (left_ != nullptr) {
      commons_.balancer->Missed(class_.options_.number, keys_.subspan(begin, end - begin),
                                left_ + begin);
    }
  };
  bool landed = false;
  {
    const Timed phase(phases_.earlier_write_backs);
    const Timed timed(stall(commons_.stalls.room));
    landed = outbox_.TryDeliver(earlier_parcels_);
  }
  read_at_ = Now();
  const Outage* const outage = class_.lower_.outage();
  const uint64_t changes = outage != nullptr ? outage->changes() : 0;
  if (const Timed timed(phases_.gather); landed) {
    RETURN_IF_ERROR(class_.lower_.ReadRows(keys_, rows_, present_, send_up));
  } else {
    RETURN_IF_ERROR(outbox_.ReadThrough(keys_, rows_, present_));
    send_up(0, keys_.size());
  }
  // These rows may have used up their grace in the host tier, so they serve this call alone.
  if (outage != nullptr && (Outage::IsAway(changes) || outage->changes() != changes))
    read_at_ = INT64_MIN;
  work_.Upload(batch_.staged_present, present_, keys_.size());
  batch_.misses.present = batch_.staged_present;
  // The cores are free now, and most of the rows that made way have arrived.
  outbox_.Send();
  const Timed timed(phases_.upload);
  return work_.Finish();  // Not under the lock, where it would hold up other calls.
}

absl::Status GpuClass::Passage::Install() {
  const Timed timed(phases_.install);
  const uint32_t in_scratch = writes_ ? unplaced_ : 0;
  ASSIGN_OR_RETURN(GpuOutbox::Draft leaving, outbox_.DraftRows(in_scratch));
  auto* const places = work_.Take<uint32_t>(in_scratch);
  RETURN_IF_ERROR(work_.status());

  TableLock locked(class_.tier_, work_);
  const GpuCall::Loan loan(call_);
  batch_.Install(locked, read_at_, call_.sets_weights && batch_.view.has_room);
  holds_slots_ = false;
  if (prefetches_) return work_.Finish();
  batch_.Locate(locked, call_.touch);
  if (writes_) class_.last_write_ = batch_.table.now;
  const auto apply = [&] {
    apply_();
    if (in_scratch == 0) return;
    gpu::Counters* const counters = work_.counters();
    work_.Launch(gpu::ListDirty{batch_.table, counters, places, batch_.table.capacity},
                 batch_.miss_count);
    work_.Launch(gpu::CopyOut{batch_.table, counters, places, leaving.front().device}, in_scratch,
                 class_.tier_.row_lanes());
  };
  ASSIGN_OR_RETURN(const Counters counters, Apply(apply));
  outbox_.Post(std::move(leaving), counters.dirty);
  if (counters.dirty != 0) owed_ = outbox_.posted();
  return absl::OkStatus();
}

// Under the lock that gave the positions their places. With misses, it applies nothing.
absl::StatusOr<Counters> GpuClass::Passage::Apply(absl::FunctionRef<void()> apply) {
  batch_.view.gated = true;
  apply();
  ASSIGN_OR_RETURN(Counters counters, call_.ReadCounters());
  if (counters.missing != 0 || !writes_) return counters;
  if (counters.absent != 0 && !batch_.view.has_room) {
    // The home is nearly full, so the host says which of the new keys get in.
    batch_.view.gated = false;
    absl::Status status = call_.CountNewKeys();
    if (status.ok()) apply();
    const absl::StatusOr<Counters> again = call_.ReadCounters();
    status.Update(again.status());
    if (!status.ok()) {
      call_.UncountNewKeys();
      return status;
    }
    counters = *again;
  }
  call_.NoteApplied();
  return counters;
}

absl::Status GpuClass::Run(GpuCall& call, absl::FunctionRef<void()> apply) {
  if (lifetime_) {
    const Outage* const outage = lower_.outage();
    call.batch.stale_until = Now() - *lifetime_ - (outage != nullptr ? outage->grace().count() : 0);
  }
  uint64_t owed = 0;
  absl::Status status = Guarded([&] {
    Passage passage(*this, call, apply);
    RETURN_IF_ERROR(passage.Run());
    owed = passage.owed();
    return absl::OkStatus();
  });
  if (call.batch.miss_count == 0) return call.Outcome(std::move(status));
  if (owed != 0) {
    const Timed timed(commons_.stalls.room);
    status = outbox_.Deliver(owed);
  }
  if (!status.ok()) outbox_.Send();
  if (commons_.balancer) commons_.balancer->Rebalance();
  return call.Outcome(std::move(status));
}

}  // namespace embertier
