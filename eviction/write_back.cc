#include "eviction/write_back.h"

#include <algorithm>
#include <utility>

#include "base/guarded.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/status.h"

namespace embertier {
namespace {

// Large enough for the stores to stream, small enough to stay in the processor's cache.
size_t BatchRows(size_t row_bytes) { return std::clamp<size_t>((1 << 20) / row_bytes, 4, 8192); }

// A few let callers copy rows out side by side. More would only make the batches smaller.
size_t OutletsFor(const WriteBack::Options& options) {
  return std::max(options.background_threads, std::min(options.call_threads, 4));
}

}  // namespace

WriteBack::WriteBack(DirtySource& source, Sink sink, const Options& options)
    : source_(source),
      sink_(std::move(sink)),
      options_(options),
      outlets_(std::min(OutletsFor(options), source.stripe_count())) {
  for (size_t i = 0; i < outlets_.size(); ++i) outlets_[i].next_stripe = i;
  const size_t jobs = std::min<size_t>(options.background_threads, outlets_.size());
  for (size_t first = 0; first < jobs; ++first) {
    jobs_.push_back(std::make_unique<Job>([this, first, jobs] {
      for (bool more = true; std::exchange(more, false);) {
        for (size_t i = first; i < outlets_.size(); i += jobs) more |= RunInBackground(outlets_[i]);
      }
    }));
  }
}

uint64_t WriteBack::BufferBytes(const Options& options) {
  return BatchRows(options.row_bytes) * (options.row_bytes + 4 * sizeof(Key)) * OutletsFor(options);
}

void WriteBack::Wake() {
  for (const auto& job : jobs_) job->Wake();
}

absl::StatusOr<size_t> WriteBack::WriteBatch(Outlet& outlet,
                                             const std::function<void(Outgoing&)>& take) {
  std::unique_lock next(outlet.turnstile);
  const std::lock_guard lock(outlet.mutex);
  next.unlock();
  Outgoing& batch = outlet.batch;
  if (batch.rows == nullptr) {
    batch.limit = BatchRows(row_bytes_);
    ASSIGN_OR_RETURN(outlet.memory, Pages::Map(batch.limit * row_bytes_));
    batch.rows = outlet.memory.data();
  }
  batch.keys.clear();
  batch.erased.clear();
  batch.sources.clear();
  // Rows that were taken look clean until they are settled.
  const absl::Status status = Guarded([&] {
    batch.sources.reserve(batch.limit);
    batch.keys.reserve(batch.limit);
    batch.erased.reserve(batch.limit);
    take(batch);
    return batch.sources.empty() ? absl::OkStatus() : sink_(batch);
  });
  if (!batch.sources.empty()) source_.Settle(batch, status.ok());
  RETURN_IF_ERROR(status);
  return batch.sources.size();
}

absl::StatusOr<size_t> WriteBack::RunOnce(uint32_t stripe) {
  const size_t outlet = stripe % outlets_.size();
  return WriteBatch(outlets_[outlet], [&](Outgoing& batch) {
    size_t next = stripe;
    do {
      source_.TakeCold(next, batch);
      next += outlets_.size();
      if (next >= source_.stripe_count()) next = outlet;
    } while (next != stripe && !batch.full());
  });
}

// After a failure, the next caller that is short of room wakes the job again.
bool WriteBack::RunInBackground(Outlet& outlet) {
  const absl::StatusOr<size_t> written = RunOnce(outlet.next_stripe);
  outlet.next_stripe += outlets_.size();
  if (outlet.next_stripe >= source_.stripe_count()) outlet.next_stripe %= outlets_.size();
  if (!written.ok() && !outlet.failing) {
    LogWarning(absl::StrCat("rows cannot be written down, and stay in memory until they can: ",
                            written.status().message()));
  }
  if (!written.ok() || *written > 0) outlet.failing = !written.ok();
  return written.ok() && *written == BatchRows(row_bytes_);
}

absl::Status WriteBack::Flush() {
  return Parallel(options_.call_threads, outlets_.size(), [this](size_t outlet) {
    size_t stripe = outlet;
    uint32_t cursor = 0;
    const auto take = [&](Outgoing& batch) {
      while (stripe < source_.stripe_count() && source_.TakeDirty(stripe, cursor, batch)) {
        stripe += outlets_.size();
        cursor = 0;
      }
    };
    while (stripe < source_.stripe_count())
      RETURN_IF_ERROR(WriteBatch(outlets_[outlet], take).status());
    return absl::OkStatus();
  });
}

WriteBack::Paused WriteBack::Pause() {
  Paused locks;
  locks.reserve(outlets_.size());
  for (Outlet& outlet : outlets_) locks.emplace_back(outlet.mutex);
  return locks;
}

}  // namespace embertier
