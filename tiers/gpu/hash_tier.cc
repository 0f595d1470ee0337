#include "tiers/gpu/hash_tier.h"

#include <algorithm>
#include <bit>

#include "base/status.h"

namespace embertier::gpu {
namespace {

constexpr uint64_t kStagingBytes = uint64_t{16} << 20;

uint32_t LanesFor(size_t pieces) {
  return static_cast<uint32_t>(std::bit_ceil(std::min<size_t>(pieces, kWarpLanes)));
}

Budget BudgetOfRows(uint64_t rows, uint64_t row_bytes) {
  const uint64_t share = std::max<uint64_t>(rows / 16, std::min<uint64_t>(rows, kBucketSlots / 4));
  const uint64_t staging = std::clamp<uint64_t>(kStagingBytes / row_bytes, 1, share);
  return {.rows = static_cast<uint32_t>(rows),
          .staging_rows = static_cast<uint32_t>(staging),
          .device_bytes = RoundUp<uint64_t>(rows, kBucketSlots) +
                          rows * (sizeof(Entry) + row_bytes) + row_bytes +
                          staging * (row_bytes + sizeof(Key) + sizeof(uint32_t)),
          .pinned_bytes = staging * (row_bytes + sizeof(Key))};
}

}  // namespace

absl::StatusOr<Budget> Budget::For(const GpuConfig& config, size_t row_bytes) {
  if (config.rows > kMaxRows) {
    return absl::InvalidArgumentError(
        absl::StrCat("[gpu] rows = ", config.rows, " is too many; the most is ", kMaxRows));
  }
  if (config.rows != 0) return BudgetOfRows(config.rows, row_bytes);
  uint64_t rows = 0;
  for (uint64_t bit = uint64_t{1} << 30; bit > 0; bit /= 2) {
    if (rows + bit <= kMaxRows &&
        BudgetOfRows(rows + bit, row_bytes).device_bytes <= config.capacity) {
      rows += bit;
    }
  }
  if (rows > 0) return BudgetOfRows(rows, row_bytes);
  return absl::InvalidArgumentError(absl::StrCat("[gpu] capacity of ", config.capacity,
                                                 " bytes holds no row; give at least ",
                                                 BudgetOfRows(1, row_bytes).device_bytes));
}

void HashTier::TableLock::Clear() {
  work_.Fill(table().digests, 0, size_t{table().buckets} * kBucketSlots);
  work_.Fill(table().entries, 0, table().capacity * sizeof(Entry));
}

absl::StatusOr<std::unique_ptr<HashTier>> HashTier::Open(Device& device, uint32_t rows,
                                                         const RowSpec& spec, EvictionPolicy policy,
                                                         bool expiring) {
  std::unique_ptr<HashTier> tier(new HashTier(device));
  const auto allocate = [&]<typename T>(T*& array, size_t count) -> absl::Status {
    if (count == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(tier->memory_.emplace_back(),
                     device.Allocate(Space::kDevice, count * sizeof(T)));
    array = reinterpret_cast<T*>(tier->memory_.back().get());
    return absl::OkStatus();
  };
  TableView& table = tier->table_;
  table = {.layout = spec.layout,
           .row_bytes = static_cast<uint32_t>(spec.layout.row_bytes()),
           .capacity = rows,
           .buckets = DivideRoundingUp(rows, kBucketSlots),
           .policy = policy,
           .expiring = expiring};
  float* initial_state = nullptr;
  RETURN_IF_ERROR(allocate(table.rows, size_t{rows} * table.row_bytes));
  RETURN_IF_ERROR(allocate(table.entries, rows));
  RETURN_IF_ERROR(allocate(table.digests, size_t{table.buckets} * kBucketSlots));
  RETURN_IF_ERROR(allocate(initial_state, spec.initial_state.size()));
  tier->initializer_ = spec.initializer;
  tier->initial_state_ = initial_state;

  ASSIGN_OR_RETURN(const WorkspacePool::Lease work, tier->pool_.Borrow());
  work->Upload(initial_state, spec.initial_state.data(), spec.initial_state.size());
  TableLock(*tier, *work).Clear();
  RETURN_IF_ERROR(work->Finish());
  return tier;
}

uint32_t HashTier::row_lanes() const { return LanesFor(row_bytes() / 16); }

absl::Status HashTier::ListUnwritten(Workspace& work, std::vector<Key>& keys) {
  const uint32_t piece = std::min<uint32_t>(capacity(), 1 << 16);
  Entry* const entries = work.Take<Entry>(piece, Space::kPinned);
  for (uint32_t first = 0; first < capacity(); first += piece) {
    const uint32_t count = std::min(piece, capacity() - first);
    work.Download(entries, TableLock(*this, work).table().entries + first, count);
    RETURN_IF_ERROR(work.Finish());
    for (const Entry& entry : std::span(entries, count)) {
      if ((entry.marks & (kDirty | kWriting)) != 0) keys.push_back(entry.key);
    }
  }
  return absl::OkStatus();
}

absl::Status HashTier::Overlay(Workspace& work, std::span<const Key> keys, std::byte* rows,
                               uint8_t* found) {
  const size_t bytes = keys.size() * row_bytes();
  Batch batch(*this, work, work.Copied(keys), keys.size());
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

Columns Columns::For(const RowLayout& layout, std::initializer_list<const void*> arrays) {
  const bool wide =
      layout.dim % 4 == 0 && (layout.state_dim < layout.dim || layout.state_offset() % 16 == 0) &&
      std::ranges::all_of(
          arrays, [](const void* array) { return reinterpret_cast<uintptr_t>(array) % 16 == 0; });
  return {wide, LanesFor(wide ? layout.dim / 4 : layout.dim)};
}

Batch::Batch(HashTier& hash_tier, Workspace& workspace, const Key* keys, size_t size,
             uint8_t* found)
    : tier(hash_tier), work(workspace) {
  view = {.keys = keys,
          .leaders = work.Take<uint32_t>(size),
          .places = work.Take<uint32_t>(size),
          .found = found != nullptr ? found : work.Take<uint8_t>(size),
          .counters = work.counters(),
          .size = static_cast<uint32_t>(size)};
}

void Batch::Dedup(Leader leader, uint32_t* positions) {
  const size_t cells = std::bit_ceil(size_t{view.size} * 2);
  const DedupSet set{.batch = view,
                     .cells = work.Take<uint32_t>(cells),
                     .mask = static_cast<uint32_t>(cells - 1),
                     .last_wins = leader == Leader::kLast,
                     .only_missing = leader == Leader::kFirstMissing};
  work.Fill(set.cells, 0xff, cells * sizeof(uint32_t));
  work.Launch(DedupInsert{set}, view.size);
  work.Launch(DedupResolve{set, positions}, view.size);
  has_leaders_ = !set.only_missing;
}

void Batch::Find(HashTier::TableLock& locked, Touch touch) {
  if (touch != Touch::kNone) locked.Tick();
  table = locked.table();
  table.scratch_entries = scratch_entries_;
  table.scratch_rows = scratch_rows_;
  work.ClearCounters();
  work.Launch(gpu::Find{table, view, touch, stale_until}, view.size);
}

absl::Status Batch::ListMisses() {
  if (!has_leaders_) Dedup(Leader::kFirstMissing);
  misses.keys = work.Take<Key>(view.size);
  misses.index = work.Take<uint32_t>(view.size);
  work.Launch(gpu::ListMisses{view, misses}, view.size);
  ASSIGN_OR_RETURN(const Counters counters, work.ReadCounters());
  miss_count = counters.listed;
  return absl::OkStatus();
}

void Batch::Stage(const std::byte* rows, const uint8_t* present) {
  const size_t bytes = miss_count * tier.row_bytes();
  scratch_rows_ = work.Take<std::byte>(bytes);
  scratch_entries_ = work.Take<Entry>(miss_count);
  misses.places = work.Take<uint32_t>(miss_count);
  misses.unplaced = work.Take<uint32_t>(miss_count);
  auto* flags = work.Take<uint8_t>(miss_count);
  misses.present = flags;
  if (present == nullptr) return work.Fill(flags, 0, miss_count);
  work.Upload(flags, present, miss_count);
  if (rows != nullptr) work.Upload(scratch_rows_, rows, bytes);
}

void Batch::Install(Touch touch, uint32_t keep_marks, int64_t read_at) {
  if (miss_count == 0) return;
  table.scratch_entries = scratch_entries_;
  table.scratch_rows = scratch_rows_;
  work.Launch(Claim{table, misses, view.counters, touch, keep_marks}, miss_count);
  work.Launch(gpu::Install{table, misses, view.counters, tier.initializer_, tier.initial_state_,
                           touch, read_at},
              miss_count, tier.row_lanes());
  work.Launch(Locate{table, view, misses, touch}, view.size);
}

Terms GroupTerms(Batch& batch, const float* values, const float* scales, const uint32_t* bag_of) {
  Workspace& work = batch.work;
  const uint32_t size = batch.view.size;
  const uint32_t dim = batch.tier.layout().dim;
  const size_t run_sums = size > kSumRun ? size_t{DivideRoundingUp(size, kSumRun)} * 2 : 0;
  const Columns columns = Columns::For(batch.tier.layout(), {values});
  const Terms terms{.values = values,
                    .scales = scales,
                    .bag_of = bag_of,
                    .order = work.Take<uint32_t>(size),
                    .leaders = work.Take<uint32_t>(size),
                    .begins = work.Take<uint32_t>(size + 1),
                    .ends = work.Take<uint32_t>(size + 1),
                    .run_sums = work.Take<float>(run_sums * dim),
                    .size = size,
                    .dim = dim,
                    .wide = columns.wide};
  auto* positions = work.Take<uint32_t>(size);
  batch.Dedup(Batch::Leader::kFirst, positions);
  work.Sort({batch.view.leaders, positions, terms.leaders, terms.order, size,
             static_cast<int>(std::bit_width(size))});
  work.Launch(BoundTerms{terms}, size);
  work.Launch(SumRuns{terms, work.counters()}, run_sums, columns.lanes);
  return terms;
}

}  // namespace embertier::gpu
