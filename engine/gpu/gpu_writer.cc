#include "engine/gpu/gpu_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/guarded.h"
#include "base/status.h"

namespace embertier {
namespace {

// A sweep keeps a quarter of each bucket clean, and comes round again before a quarter of that
// has been used.
constexpr uint64_t kSlotsPerNewcomer = 16;

}  // namespace

GpuWriter::GpuWriter(gpu::HashTier& tier, LowerTiers& lower, bool background)
    : tier_(tier), lower_(lower) {
  if (background) job_.emplace([this] { PayDebt(); });
}

absl::Status GpuWriter::Allocate(const gpu::Budget& budget) {
  pinned_staging_.reset();
  device_staging_.reset();
  staging_rows_ = 0;
  cursor_ = 0;
  if (budget.rows == 0) return absl::OkStatus();
  // Both hold rows, keys and tables; the device's also has slots. A flush thus needs no new memory.
  gpu::Device& device = tier_.pool().device();
  ASSIGN_OR_RETURN(pinned_staging_, device.Allocate(gpu::Space::kPinned, budget.pinned_bytes));
  ASSIGN_OR_RETURN(device_staging_,
                   device.Allocate(gpu::Space::kDevice,
                                   budget.pinned_bytes + budget.staging_rows * sizeof(uint32_t)));
  staging_rows_ = budget.staging_rows;
  return absl::OkStatus();
}

void GpuWriter::Demand(uint64_t rows) {
  const uint64_t added = rows * kSlotsPerNewcomer;
  if (debt_.fetch_add(added) + added < staging_rows_) return;  // Too little for a large copy.
  if (job_) return job_->Wake();
  PayDebt();
}

void GpuWriter::PayDebt() {
  for (uint64_t debt = debt_.exchange(0); debt > 0;) {
    const std::lock_guard lock(mutex_);
    const uint64_t capacity = tier_.capacity();
    if (capacity == 0) return;
    debt = std::min(debt, capacity);
    // Whole buckets, whose cold quarters fit in the staging buffer.
    const uint64_t stride =
        std::max<uint64_t>(uint64_t{staging_rows_} * 4 / gpu::kBucketSlots, 1) * gpu::kBucketSlots;
    const uint32_t first = cursor_;
    const auto slots = static_cast<uint32_t>(std::min(stride, capacity - first));
    cursor_ = first + slots == capacity ? 0 : first + slots;
    debt -= std::min<uint64_t>(debt, slots);
    // The rows stay dirty. The call that then needs room, or a flush, meets the error itself.
    if (!WriteRange(first, slots, true).ok()) return;
  }
}

absl::Status GpuWriter::WriteAll() {
  for (uint32_t first = 0; first < tier_.capacity(); first += staging_rows_) {
    RETURN_IF_ERROR(
        WriteRange(first, std::min<uint32_t>(staging_rows_, tier_.capacity() - first), false));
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
  const bool has_owner = tier_.shape().has_owner;
  auto* device_tables = has_owner ? reinterpret_cast<TableId*>(listed + staging_rows_) : nullptr;
  auto* tables = has_owner ? reinterpret_cast<TableId*>(keys + staging_rows_) : nullptr;

  ASSIGN_OR_RETURN(const gpu::WorkspacePool::Lease work, tier_.pool().Borrow());
  uint32_t count = 0;
  {
    const gpu::HashTier::TableLock locked(tier_, *work);
    work->Launch(
        gpu::ListDirty{locked.table(), work->counters(), listed, first, staging_rows_, only_cold},
        slots);
    ASSIGN_OR_RETURN(const gpu::Counters counters, work->ReadCounters());
    count = std::min<uint32_t>(counters.listed, staging_rows_);
    if (count == 0) return absl::OkStatus();
    work->Launch(
        gpu::CopyOut{locked.table(), listed, device_keys, device_tables, device_rows, nullptr},
        count, tier_.row_lanes());
  }
  // With the table unlocked: the copy and the write overlap the callers' kernels.
  work->Download(rows, device_rows, count * tier_.row_bytes());
  work->Download(keys, device_keys, count);
  if (has_owner) work->Download(tables, device_tables, count);
  RETURN_IF_ERROR(work->Finish());
  absl::Status status = Guarded([&] { return lower_.WriteRows({{keys, count}, tables}, rows); });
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

absl::Status GpuBacklog::Write(KeySpan keys, const std::byte* rows) {
  absl::Status status = Guarded([&] { return lower_.WriteRows(keys, rows); });
  if (status.ok()) return status;
  keys_.append(keys);
  rows_.assign(rows, rows + keys.size() * row_bytes_);
  size_ = keys.size();
  return status;
}

absl::Status GpuBacklog::Erase(KeySpan keys) {
  absl::Status status = Guarded([&] { return lower_.EraseRows(keys); });
  if (status.ok()) return status;
  keys_.append(keys);
  size_ = keys.size();
  return status;
}

void GpuBacklog::Overlay(KeySpan keys, std::byte* rows, uint8_t* found) const {
  if (keys_.empty()) return;
  absl::flat_hash_map<std::pair<TableId, Key>, size_t> held(2 * keys_.size());
  for (size_t i = 0; i < keys_.size(); ++i) held[{keys_.tables[i], keys_.keys[i]}] = i;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto match = held.find({keys.table(i), keys[i]});
    if (match == held.end()) continue;
    found[i] = rows_.empty() ? 0 : 1;
    if (found[i] != 0)
      memcpy(rows + i * row_bytes_, &rows_[match->second * row_bytes_], row_bytes_);
  }
}

void GpuBacklog::Forget(absl::FunctionRef<bool(TableId, Key)> gone) {
  const size_t row_bytes = rows_.empty() ? 0 : row_bytes_;
  size_t kept = 0;
  for (size_t i = 0; i < keys_.size(); ++i) {
    if (gone(keys_.tables[i], keys_.keys[i])) continue;
    if (row_bytes != 0) memmove(&rows_[kept * row_bytes], &rows_[i * row_bytes], row_bytes);
    keys_.tables[kept] = keys_.tables[i];
    keys_.keys[kept++] = keys_.keys[i];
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
  keys_ = KeyList();
  rows_ = std::vector<std::byte>();
  size_ = 0;
}

}  // namespace embertier
