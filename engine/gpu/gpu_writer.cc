#include "engine/gpu/gpu_writer.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "base/guarded.h"
#include "base/status.h"

namespace embertier {
namespace {

// A sweep keeps a quarter of each bucket clean, and comes round again before a quarter of that
// has been used.
constexpr uint64_t kSlotsPerNewcomer = 16;

}  // namespace

absl::StatusOr<std::unique_ptr<GpuWriter>> GpuWriter::Open(gpu::Device& device, gpu::HashTier& tier,
                                                           const gpu::Budget& budget,
                                                           LowerTiers& lower, bool background) {
  std::unique_ptr<GpuWriter> writer(new GpuWriter(tier, lower, budget.staging_rows));
  // Both hold rows and then keys; the device's also has slots. A flush thus needs no new memory.
  ASSIGN_OR_RETURN(writer->pinned_staging_,
                   device.Allocate(gpu::Space::kPinned, budget.pinned_bytes));
  ASSIGN_OR_RETURN(writer->device_staging_,
                   device.Allocate(gpu::Space::kDevice,
                                   budget.pinned_bytes + budget.staging_rows * sizeof(uint32_t)));
  if (background) writer->job_.emplace([self = writer.get()] { self->PayDebt(); });
  return writer;
}

void GpuWriter::Demand(uint64_t rows) {
  const uint64_t added = rows * kSlotsPerNewcomer;
  if (debt_.fetch_add(added) + added < staging_rows_) return;  // Too little for a large copy.
  if (job_) return job_->Wake();
  PayDebt();
}

void GpuWriter::PayDebt() {
  const uint64_t capacity = tier_.capacity();
  // Whole buckets, whose cold quarters fit in the staging buffer.
  const uint64_t stride =
      std::max<uint64_t>(uint64_t{staging_rows_} * 4 / gpu::kBucketSlots, 1) * gpu::kBucketSlots;
  for (uint64_t debt = std::min(debt_.exchange(0), capacity); debt > 0;) {
    const std::lock_guard lock(mutex_);
    const uint32_t first = cursor_;
    const auto slots = static_cast<uint32_t>(std::min(stride, capacity - first));
    cursor_ = first + slots == capacity ? 0 : first + slots;
    debt -= std::min<uint64_t>(debt, slots);
    // The rows stay dirty. The call that then needs room, or a flush, meets the error itself.
    if (!WriteRange(first, slots, true).ok()) return;
  }
}

absl::Status GpuWriter::WriteAll() {
  const std::lock_guard lock(mutex_);
  for (uint32_t first = 0; first < tier_.capacity(); first += staging_rows_) {
    RETURN_IF_ERROR(WriteRange(first, std::min(staging_rows_, tier_.capacity() - first), false));
  }
  return absl::OkStatus();
}

absl::Status GpuWriter::WriteRange(uint32_t first, uint32_t slots, bool only_cold) {
  const size_t keys_offset = staging_rows_ * tier_.row_bytes();
  std::byte* device_rows = device_staging_.get();
  auto* device_keys = reinterpret_cast<Key*>(device_rows + keys_offset);
  auto* listed = reinterpret_cast<uint32_t*>(device_keys + staging_rows_);
  std::byte* rows = pinned_staging_.get();
  auto* keys = reinterpret_cast<Key*>(rows + keys_offset);

  ASSIGN_OR_RETURN(const gpu::WorkspacePool::Lease work, tier_.pool().Borrow());
  uint32_t count = 0;
  {
    const gpu::HashTier::TableLock locked(tier_, *work);
    work->Launch(
        gpu::ListDirty{locked.table(), work->counters(), listed, first, staging_rows_, only_cold},
        slots);
    ASSIGN_OR_RETURN(const gpu::Counters counters, work->ReadCounters());
    count = std::min(counters.listed, staging_rows_);
    if (count == 0) return absl::OkStatus();
    work->Launch(gpu::CopyOut{locked.table(), listed, device_keys, device_rows, nullptr}, count,
                 tier_.row_lanes());
  }
  // With the table unlocked: the copy and the write overlap the callers' kernels.
  work->Download(rows, device_rows, count * tier_.row_bytes());
  work->Download(keys, device_keys, count);
  RETURN_IF_ERROR(work->Finish());
  absl::Status status = Guarded([&] { return lower_.WriteRows(std::span(keys, count), rows); });
  if (!status.ok()) ++errors_;
  const gpu::HashTier::TableLock locked(tier_, *work);
  work->Launch(gpu::Settle{locked.table(), listed, status.ok()}, count);
  status.Update(work->Finish());
  return status;
}

void GpuBacklog::Reserve(size_t keys, size_t rows) {
  keys_.reserve(keys);
  rows_.reserve(rows * row_bytes_);
}

absl::Status GpuBacklog::Write(std::span<const Key> keys, const std::byte* rows) {
  absl::Status status = Guarded([&] { return lower_.WriteRows(keys, rows); });
  if (status.ok()) return status;
  keys_.assign(keys.begin(), keys.end());
  rows_.assign(rows, rows + keys.size() * row_bytes_);
  size_ = keys.size();
  return status;
}

absl::Status GpuBacklog::Erase(std::span<const Key> keys) {
  absl::Status status = Guarded([&] { return lower_.EraseRows(keys); });
  if (status.ok()) return status;
  keys_.assign(keys.begin(), keys.end());
  size_ = keys.size();
  return status;
}

void GpuBacklog::Overlay(std::span<const Key> keys, std::byte* rows, uint8_t* found) const {
  if (keys_.empty()) return;
  absl::flat_hash_map<Key, size_t> held(2 * keys_.size());
  for (size_t i = 0; i < keys_.size(); ++i) held[keys_[i]] = i;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto match = held.find(keys[i]);
    if (match == held.end()) continue;
    found[i] = rows_.empty() ? 0 : 1;
    if (found[i] != 0)
      memcpy(rows + i * row_bytes_, &rows_[match->second * row_bytes_], row_bytes_);
  }
}

void GpuBacklog::Forget(std::span<const Key> erased) {
  const size_t row_bytes = rows_.empty() ? 0 : row_bytes_;
  size_t kept = 0;
  for (size_t i = 0; i < keys_.size(); ++i) {
    if (std::ranges::binary_search(erased, keys_[i])) continue;
    if (row_bytes != 0) memmove(&rows_[kept * row_bytes], &rows_[i * row_bytes], row_bytes);
    keys_[kept++] = keys_[i];
  }
  keys_.resize(kept);
  rows_.resize(kept * row_bytes);
  size_ = kept;
}

absl::Status GpuBacklog::Drain() {
  if (keys_.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(rows_.empty() ? lower_.EraseRows(keys_) : lower_.WriteRows(keys_, rows_.data()));
  Clear();
  return absl::OkStatus();
}

void GpuBacklog::Clear() {
  keys_ = std::vector<Key>();
  rows_ = std::vector<std::byte>();
  size_ = 0;
}

}  // namespace embertier
