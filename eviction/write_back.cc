#include "eviction/write_back.h"

#include <algorithm>
#include <utility>

#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"

namespace embertier {
namespace {

// Large enough for the stores to stream, small enough to stay in the processor's cache.
size_t BatchRows(size_t row_bytes) { return std::clamp<size_t>((1 << 20) / row_bytes, 4, 8192); }

}  // namespace

WriteBack::WriteBack(DirtySource& source, Sink sink, size_t row_bytes, int threads)
    : source_(source),
      sink_(std::move(sink)),
      row_bytes_(row_bytes),
      lanes_(std::clamp<size_t>(threads, 1, source.shard_count())) {
  for (size_t i = 0; i < lanes_.size() && threads > 0; ++i) {
    Lane& lane = lanes_[i];
    lane.next_shard = i;
    lane.job = std::make_unique<Job>([this, &lane] { RunInBackground(lane); });
  }
}

WriteBack::~WriteBack() {
  for (Lane& lane : lanes_) lane.job.reset();
}

uint64_t WriteBack::BufferBytes(size_t row_bytes, int threads) {
  return BatchRows(row_bytes) * (row_bytes + 3 * sizeof(Key)) * std::max(threads, 1);
}

void WriteBack::Wake() {
  for (Lane& lane : lanes_) {
    if (lane.job) lane.job->Wake();
  }
}

absl::StatusOr<size_t> WriteBack::WriteBatch(Lane& lane,
                                             const std::function<void(Outgoing&)>& take) {
  const std::lock_guard lock(lane.mutex);
  Outgoing& batch = lane.batch;
  if (batch.rows == nullptr) {
    batch.limit = BatchRows(row_bytes_);
    ASSIGN_OR_RETURN(lane.memory, Pages::Map(batch.limit * row_bytes_));
    batch.rows = lane.memory.data();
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

absl::StatusOr<size_t> WriteBack::RunOnce(uint32_t shard) {
  const size_t lane = shard % lanes_.size();
  return WriteBatch(lanes_[lane], [&](Outgoing& batch) {
    size_t next = shard;
    do {
      source_.TakeCold(next, batch);
      next += lanes_.size();
      if (next >= source_.shard_count()) next = lane;
    } while (next != shard && !batch.full());
  });
}

// After a failure, the next caller that is short of room wakes the job again.
void WriteBack::RunInBackground(Lane& lane) {
  absl::StatusOr<size_t> written = 0;
  do {
    written = RunOnce(lane.next_shard);
    lane.next_shard += lanes_.size();
    if (lane.next_shard >= source_.shard_count()) lane.next_shard %= lanes_.size();
  } while (written.ok() && *written == BatchRows(row_bytes_));
  if (!written.ok() && !lane.failing) {
    LogWarning(absl::StrCat("rows cannot be written down, and stay in memory until they can: ",
                            written.status().message()));
  }
  if (!written.ok() || *written > 0) lane.failing = !written.ok();
}

absl::Status WriteBack::Flush() {
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    size_t shard = lane;
    uint32_t cursor = 0;
    const auto take = [&](Outgoing& batch) {
      while (shard < source_.shard_count() && source_.TakeDirty(shard, cursor, batch)) {
        shard += lanes_.size();
        cursor = 0;
      }
    };
    while (shard < source_.shard_count()) RETURN_IF_ERROR(WriteBatch(lanes_[lane], take).status());
  }
  return absl::OkStatus();
}

void WriteBack::WhilePaused(const std::function<void()>& action) {
  std::vector<std::unique_lock<std::mutex>> locks;
  locks.reserve(lanes_.size());
  for (Lane& lane : lanes_) locks.emplace_back(lane.mutex);
  action();
}

}  // namespace embertier
