#include "tiers/gpu/hash_tier.h"

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "tiers/gpu/batch.h"

namespace embertier::gpu {
namespace {

constexpr uint64_t kStagingBytes = uint64_t{16} << 20;

// `rows` > 0.
Budget BudgetOfRows(uint64_t rows, SlotShape shape) {
  const uint64_t share = std::max<uint64_t>(rows / 16, std::min<uint64_t>(rows, kBucketSlots / 4));
  const uint64_t staging = std::clamp<uint64_t>(kStagingBytes / shape.row_bytes, 1, share);
  const uint64_t pinned = staging * (shape.row_bytes + sizeof(Key) + shape.owner_bytes());
  return {.rows = static_cast<uint32_t>(rows),
          .staging_rows = static_cast<uint32_t>(staging),
          .device_bytes = RoundUp<uint64_t>(rows, kBucketSlots) + rows * shape.bytes() + pinned +
                          staging * sizeof(uint32_t),
          .pinned_bytes = pinned};
}

void Empty(Workspace& work, const TableView& table) {
  work.Fill(table.digests, 0, size_t{table.buckets} * kBucketSlots);
  work.Fill(table.entries, 0, table.capacity * sizeof(Entry));
}

}  // namespace

absl::StatusOr<Budget> Budget::For(const GpuConfig& config, SlotShape shape) {
  if (config.rows > kMaxRows) {
    return absl::InvalidArgumentError(
        absl::StrCat("[gpu] rows = ", config.rows, " is too many; the most is ", kMaxRows));
  }
  if (config.rows != 0) return BudgetOfRows(config.rows, shape);
  const Budget budget = Within(config.capacity, shape);
  if (budget.rows > 0) return budget;
  return absl::InvalidArgumentError(absl::StrCat("[gpu] capacity of ", config.capacity,
                                                 " bytes holds no row; give at least ",
                                                 BudgetOfRows(1, shape).device_bytes));
}

Budget Budget::Within(uint64_t bytes, SlotShape shape) {
  uint64_t rows = 0;
  for (uint64_t bit = uint64_t{1} << 30; bit > 0; bit /= 2) {
    if (rows + bit <= kMaxRows && BudgetOfRows(rows + bit, shape).device_bytes <= bytes)
      rows += bit;
  }
  return rows > 0 ? BudgetOfRows(rows, shape) : Budget{};
}

uint32_t LanesFor(size_t pieces) {
  return static_cast<uint32_t>(std::bit_ceil(std::min<size_t>(pieces, kWarpLanes)));
}

void HashTier::TableLock::Clear() { Empty(work_, table()); }

std::span<uint32_t> HashTier::TableLock::NewHints(size_t size) {
  tier_.hints_ = {};
  tier_.hint_memory_.Reset();
  if (const auto memory = tier_.hint_memory_.Take(size * sizeof(uint32_t)); memory.ok())
    tier_.hints_ = {reinterpret_cast<uint32_t*>(*memory), size};
  return tier_.hints_;
}

HashTier::HashTier(WorkspacePool& pool, SlotShape shape, EvictionPolicy policy, bool expiring)
    : pool_(pool),
      shape_(shape),
      no_slots_{.row_bytes = static_cast<uint32_t>(shape.row_bytes),
                .policy = policy,
                .expiring = expiring},
      table_(no_slots_) {}

absl::Status HashTier::Allocate(uint32_t rows) {
  std::vector<Memory> memory;
  TableView table = no_slots_;
  const auto exchange = [&] {
    const std::lock_guard lock(mutex_);
    memory_.swap(memory);
    table_ = table;
    table_.now = clock_;
  };
  exchange();
  memory.clear();
  if (rows == 0) return absl::OkStatus();

  const auto allocate = [&]<typename T>(T*& array, size_t count) -> absl::Status {
    ASSIGN_OR_RETURN(memory.emplace_back(),
                     pool_.device().Allocate(Space::kDevice, count * sizeof(T)));
    array = reinterpret_cast<T*>(memory.back().get());
    return absl::OkStatus();
  };
  table.capacity = rows;
  table.buckets = DivideRoundingUp(rows, kBucketSlots);
  RETURN_IF_ERROR(allocate(table.rows, size_t{rows} * table.row_bytes));
  RETURN_IF_ERROR(allocate(table.entries, rows));
  RETURN_IF_ERROR(allocate(table.digests, size_t{table.buckets} * kBucketSlots));
  if (shape_.has_owner) RETURN_IF_ERROR(allocate(table.owners, rows));
  ASSIGN_OR_RETURN(const WorkspacePool::Lease work, pool_.Borrow());
  Empty(*work, table);
  RETURN_IF_ERROR(work->Finish());
  exchange();
  return absl::OkStatus();
}

void HashTier::SetHidden(bool hidden) {
  const std::lock_guard lock(mutex_);
  hidden_ = hidden;
}

absl::Status HashTier::ListUnwritten(Workspace& work, KeyList& keys) {
  const uint32_t piece = std::min<uint32_t>(capacity(), 1 << 16);
  auto* const entries = work.Take<Entry>(piece, Space::kPinned);
  auto* const owners = work.Take<TableId>(shape_.has_owner ? piece : 0, Space::kPinned);
  for (uint32_t first = 0; first < capacity(); first += piece) {
    const uint32_t count = std::min(piece, capacity() - first);
    {
      const TableLock locked(*this, work);
      work.Download(entries, locked.table().entries + first, count);
      if (owners != nullptr) work.Download(owners, locked.table().owners + first, count);
    }
    RETURN_IF_ERROR(work.Finish());
    for (uint32_t i = 0; i < count; ++i) {
      if ((entries[i].marks & kDirty) == 0) continue;
      keys.push_back(entries[i].key, owners != nullptr ? owners[i] : 0);
    }
  }
  return absl::OkStatus();
}

absl::Status HashTier::Overlay(Workspace& work, KeySpan keys, std::byte* rows, uint8_t* found) {
  const size_t bytes = keys.size() * row_bytes();
  Batch batch(*this, work, keys);
  auto* const device_rows = work.Take<std::byte>(bytes);
  auto* const here = work.Take<uint8_t>(keys.size(), Space::kPinned);
  work.Upload(device_rows, rows, bytes);
  {
    TableLock locked(*this, work);
    batch.Find(locked, Touch::kNone);
    work.Launch(CopyFound{batch.table, batch.view, device_rows}, keys.size(), row_lanes());
  }
  work.Download(rows, device_rows, bytes);
  work.Download(here, batch.view.found, keys.size());
  RETURN_IF_ERROR(work.Finish());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (here[i] != 0) found[i] = 1;
  }
  return absl::OkStatus();
}

}  // namespace embertier::gpu
