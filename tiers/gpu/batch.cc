#include "tiers/gpu/batch.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/status.h"

namespace embertier::gpu {

Feature FeatureOf(const RowSpec& spec, TableId table, const float* initial_state) {
  const RowLayout& layout = spec.layout;
  return {.layout = layout,
          .table = table,
          .wide = layout.dim % 4 == 0 &&
                  (layout.state_dim < layout.dim || layout.state_offset() % 16 == 0),
          .initializer = spec.initializer,
          .initial_state = initial_state};
}

Batch::Batch(HashTier& hash_tier, Workspace& workspace, const Feature& feature, const Key* keys,
             size_t size, uint8_t* found)
    : tier(hash_tier), work(workspace), for_kernels_(OneFeature{feature}) {
  view = {.keys = keys,
          .leaders = work.Take<uint32_t>(size),
          .places = work.Take<uint32_t>(size),
          .found = found != nullptr ? found : work.Take<uint8_t>(size),
          .counters = work.counters(),
          .size = static_cast<uint32_t>(size),
          .table = feature.table};
}

Batch::Batch(HashTier& hash_tier, Workspace& workspace, std::vector<Feature> features,
             const Key* keys, size_t size, size_t samples)
    : Batch(hash_tier, workspace, Feature{}, nullptr, size) {
  const size_t count = features.size();
  const ManyFeatures all{
      .all = work.Staged<Feature>(count, [&](Feature* to) { std::ranges::copy(features, to); }),
      .feature_of = work.Take<uint32_t>(size),
      .count = static_cast<uint32_t>(count),
      .samples = static_cast<uint32_t>(samples)};
  const CollectKeys collect{all, keys, work.Take<Key>(size), work.Take<TableId>(size)};
  work.Launch(collect, size);
  view.keys = collect.keys;
  view.tables = collect.tables;
  view.tallies = work.Take<Tally>(count);
  view.feature_of = all.feature_of;
  tallies_ = work.Take<Tally>(count, Space::kPinned);
  for_kernels_ = all;
  many_features_ = std::move(features);
}

Batch::Batch(HashTier& hash_tier, Workspace& workspace, KeySpan keys)
    : Batch(hash_tier, workspace, Feature{}, workspace.Copied(keys.keys), keys.size()) {
  if (keys.tables != nullptr) view.tables = work.Copied<TableId>({keys.tables, keys.size()});
}

std::span<const Feature> Batch::features() const {
  if (const auto* one = std::get_if<OneFeature>(&for_kernels_)) return {&one->feature, 1};
  return many_features_;
}

Columns Batch::ColumnsOf(std::initializer_list<const void*> arrays) const {
  const auto aligned = [](const void* array) {
    return reinterpret_cast<uintptr_t>(array) % 16 == 0;
  };
  const auto in_step = [](const Feature& own) {
    return !own.wide || (own.origin | own.stride) % 4 == 0;
  };
  const bool wide = std::ranges::all_of(arrays, aligned) &&
                    std::ranges::all_of(features(), in_step) &&
                    std::ranges::any_of(features(), &Feature::wide);
  uint32_t pieces = 0;
  for (const Feature& own : features()) {
    pieces = std::max(pieces, wide && own.wide ? own.layout.dim / 4 : own.layout.dim);
  }
  return {wide, LanesFor(pieces)};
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

Terms Batch::GroupTerms(const float* values, const float* scales, const uint32_t* bag_of) {
  const uint32_t size = view.size;
  uint32_t stride = 0;
  for (const Feature& own : features()) stride = std::max(stride, RoundUp(own.layout.dim, 4U));
  const size_t run_sums = size > kSumRun ? size_t{DivideRoundingUp(size, kSumRun)} * 2 : 0;
  const Columns columns = ColumnsOf({values});
  const Terms terms{.values = values,
                    .scales = scales,
                    .bag_of = bag_of,
                    .order = work.Take<uint32_t>(size),
                    .leaders = work.Take<uint32_t>(size),
                    .begins = work.Take<uint32_t>(size + 1),
                    .ends = work.Take<uint32_t>(size + 1),
                    .run_sums = work.Take<float>(run_sums * stride),
                    .size = size,
                    .sum_stride = stride,
                    .wide = columns.wide};
  auto* positions = work.Take<uint32_t>(size);
  Dedup(Leader::kFirst, positions);
  work.Sort({view.leaders, positions, terms.leaders, terms.order, size,
             static_cast<int>(std::bit_width(size))});
  work.Launch(BoundTerms{terms}, size);
  Launch(run_sums, columns.lanes, [&]<typename Features>(const Features& each) {
    return SumRuns<Features>{terms, each, work.counters()};
  });
  return terms;
}

void Batch::UseScratch() {
  table.scratch_entries = scratch_entries_;
  table.scratch_owners = misses.tables;
  table.scratch_rows = scratch_rows_;
}

void Batch::Find(HashTier::TableLock& locked, Touch touch) {
  if (touch != Touch::kNone) locked.Tick();
  table = locked.table();
  if (locked.hidden()) table.capacity = 0;
  UseScratch();
  work.ClearCounters();
  if (view.creates) work.Fill(view.tallies, 0, many_features_.size() * sizeof(Tally));
  work.Launch(gpu::Find{table, view, touch, stale_until}, view.size);
}

absl::Status Batch::ListMisses() {
  if (!has_leaders_) Dedup(Leader::kFirstMissing);
  misses.keys = work.Take<Key>(view.size);
  misses.tables = work.Take<TableId>(tier.shape().has_owner ? view.size : 0);
  misses.leaders = work.Take<uint32_t>(many() != nullptr ? view.size : 0);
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
  UseScratch();
  work.Launch(Claim{table, misses, view.counters, touch, keep_marks}, miss_count);
  Launch(miss_count, tier.row_lanes(), [&]<typename Features>(const Features& each) {
    return gpu::Install<Features>{table, misses, view.counters, each, touch, read_at};
  });
  work.Launch(Locate{table, view, misses, touch}, view.size);
}

absl::StatusOr<Counters> Batch::ReadCounters() {
  if (view.creates) work.Download(tallies_, view.tallies, many_features_.size());
  ASSIGN_OR_RETURN(const Counters counters, work.ReadCounters());
  total_ = {counters.absent, counters.nonfinite};
  return counters;
}

}  // namespace embertier::gpu
