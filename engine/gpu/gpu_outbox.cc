#include "engine/gpu/gpu_outbox.h"

#include <cstring>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/guarded.h"
#include "base/status.h"

namespace embertier {
namespace {

gpu::RowList TakeList(gpu::Workspace& work, gpu::Space space, gpu::SlotShape shape, size_t size) {
  return {work.Take<std::byte>(size * shape.row_bytes, space), work.Take<Key>(size, space),
          work.Take<TableId>(shape.has_owner ? size : 0, space)};
}

}  // namespace

GpuOutbox::GpuOutbox(gpu::HashTier& tier, LowerTiers& lower, bool background, TotalTime& time)
    : tier_(tier), lower_(lower), time_(time) {
  if (background) job_.emplace([this] { TryDeliver(posted_); });
}

absl::StatusOr<GpuOutbox::Draft> GpuOutbox::DraftIn(const gpu::RowList& device,
                                                    const gpu::RowList& host) {
  ASSIGN_OR_RETURN(gpu::WorkspacePool::Lease work, tier_.pool().BorrowBare());
  Draft draft;
  draft.push_back({std::move(work), device, host});
  return draft;
}

absl::StatusOr<GpuOutbox::Draft> GpuOutbox::DraftRows(size_t rows) {
  if (rows == 0) return Draft();
  ASSIGN_OR_RETURN(Draft draft, DraftIn({}, {}));
  Parcel& parcel = draft.front();
  parcel.device = TakeList(*parcel.work, gpu::Space::kDevice, tier_.shape(), rows);
  parcel.host = TakeList(*parcel.work, gpu::Space::kPinned, tier_.shape(), rows);
  RETURN_IF_ERROR(parcel.work->status());
  return draft;
}

absl::StatusOr<GpuOutbox::Draft> GpuOutbox::DraftErases(size_t keys) {
  ASSIGN_OR_RETURN(Draft draft, DraftIn({}, {}));
  Parcel& parcel = draft.front();
  parcel.host = TakeList(*parcel.work, gpu::Space::kPinned, {0, tier_.shape().has_owner}, keys);
  RETURN_IF_ERROR(parcel.work->status());
  return draft;
}

void GpuOutbox::Post(Draft draft, size_t size) {
  if (size == 0) return;
  Parcel& parcel = draft.front();
  parcel.size = size;
  if (parcel.host.rows != nullptr) {
    parcel.work->Download(parcel.host.rows, parcel.device.rows, size * tier_.row_bytes());
    parcel.work->Download(parcel.host.keys, parcel.device.keys, size);
    if (parcel.host.tables != nullptr)
      parcel.work->Download(parcel.host.tables, parcel.device.tables, size);
  }
  const std::lock_guard lock(mutex_);
  parcels_.splice(parcels_.end(), draft);
  keys_ += size;
  ++posted_;
}

void GpuOutbox::Send() {
  if (landed_ == posted_ || stuck_) return;
  if (job_) return job_->Wake();
  TryDeliver(posted_);
}

absl::Status GpuOutbox::Deliver(uint64_t count) {
  if (landed_ >= count) return absl::OkStatus();
  const std::lock_guard lock(delivering_);
  return DeliverLocked(count);
}

bool GpuOutbox::TryDeliver(uint64_t count) {
  if (landed_ < count && !stuck_) {
    const std::lock_guard lock(delivering_);
    // The next write that misses, or a flush, meets the error itself.
    if (!stuck_) DeliverLocked(count).IgnoreError();
  }
  return landed_ >= count;
}

absl::Status GpuOutbox::ReadThrough(KeySpan keys, std::byte* rows, uint8_t* found) {
  const Held held(*this);
  RETURN_IF_ERROR(lower_.ReadRows(keys, rows, found, [](size_t, size_t) {}));
  return held.Overlay(keys, rows, found);
}

absl::Status GpuOutbox::DeliverLocked(uint64_t count) {
  const Timed timed(time_);
  while (landed_ < count) {
    std::unique_lock lock(mutex_);
    const Parcel& parcel = parcels_.front();
    lock.unlock();
    absl::Status status = Guarded([&] {
      RETURN_IF_ERROR(parcel.work->Finish());
      if (parcel.size == 0) return absl::OkStatus();
      return parcel.host.rows != nullptr ? lower_.WriteRows(parcel.keys(), parcel.host.rows)
                                         : lower_.EraseRows(parcel.keys());
    });
    stuck_ = !status.ok();
    if (!status.ok()) {
      ++errors_;
      return status;
    }
    keys_ -= parcel.size;
    Draft spent;
    lock.lock();
    spent.splice(spent.end(), parcels_, parcels_.begin());
    lock.unlock();
    ++landed_;
  }
  return absl::OkStatus();
}

// Oldest first.
absl::Status GpuOutbox::Held::ForParcels(absl::FunctionRef<void(Parcel&)> each) const {
  std::vector<Parcel*> parcels;
  {
    const std::lock_guard lock(outbox_.mutex_);
    for (Parcel& parcel : outbox_.parcels_) parcels.push_back(&parcel);
  }
  for (Parcel* parcel : parcels) {
    RETURN_IF_ERROR(parcel->work->Finish());
    each(*parcel);
  }
  return absl::OkStatus();
}

absl::Status GpuOutbox::Held::Overlay(KeySpan keys, std::byte* rows, uint8_t* found) const {
  const size_t row_bytes = outbox_.tier_.row_bytes();
  absl::flat_hash_map<std::pair<TableId, Key>, const std::byte*> newest(2 * outbox_.keys());
  RETURN_IF_ERROR(ForParcels([&](const Parcel& parcel) {
    const KeySpan own = parcel.keys();
    for (size_t i = 0; i < own.size(); ++i) {
      newest[{own.table(i), own[i]}] =
          parcel.host.rows != nullptr ? parcel.host.rows + i * row_bytes : nullptr;
    }
  }));
  for (size_t i = 0; !newest.empty() && i < keys.size(); ++i) {
    const auto match = newest.find({keys.table(i), keys[i]});
    if (match == newest.end()) continue;
    found[i] = match->second != nullptr ? 1 : 0;
    if (found[i] != 0) memcpy(rows + i * row_bytes, match->second, row_bytes);
  }
  return absl::OkStatus();
}

absl::Status GpuOutbox::Held::List(KeyList& keys) const {
  return ForParcels([&](const Parcel& parcel) { keys.append(parcel.keys()); });
}

absl::Status GpuOutbox::Held::Forget(absl::FunctionRef<bool(TableId, Key)> gone) const {
  const size_t row_bytes = outbox_.tier_.row_bytes();
  RETURN_IF_ERROR(ForParcels([&](Parcel& parcel) {
    const gpu::RowList& list = parcel.host;
    size_t kept = 0;
    for (size_t i = 0; i < parcel.size; ++i) {
      if (gone(parcel.keys().table(i), list.keys[i])) continue;
      if (list.rows != nullptr)
        memmove(list.rows + kept * row_bytes, list.rows + i * row_bytes, row_bytes);
      if (list.tables != nullptr) list.tables[kept] = list.tables[i];
      list.keys[kept++] = list.keys[i];
    }
    outbox_.keys_ -= std::exchange(parcel.size, kept) - kept;
  }));
  return outbox_.keys_ == 0 ? outbox_.DeliverLocked(outbox_.posted_) : absl::OkStatus();
}

}  // namespace embertier
