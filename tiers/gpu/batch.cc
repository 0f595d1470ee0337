#include "tiers/gpu/batch.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/status.h"

namespace embertier::gpu {
namespace {

size_t RunSums(uint32_t terms) {
  return terms > kSumRun ? size_t{DivideRoundingUp(terms, kSumRun)} * 2 : 0;
}

}  // namespace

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
  const size_t cells = std::bit_ceil(size * 2);
  view = {.keys = keys,
          .cells = work.Take<uint32_t>(cells),
          .leaders = work.Take<uint32_t>(size),
          .places = work.Take<uint32_t>(size),
          .found = found != nullptr ? found : work.Take<uint8_t>(size),
          .counters = work.counters(),
          .size = static_cast<uint32_t>(size),
          .cell_mask = static_cast<uint32_t>(cells - 1),
          .table = feature.table};
  misses = {.keys = work.Take<Key>(size),
            .tables = work.Take<TableId>(tier.shape().has_owner ? size : 0),
            .index = work.Take<uint32_t>(size)};
}

Batch::Batch(HashTier& hash_tier, Workspace& workspace, std::vector<Feature> features,
             const Key* keys, size_t size, size_t samples, const int64_t* offsets)
    : Batch(hash_tier, workspace, Feature{}, nullptr, size) {
  const size_t count = features.size();
  const ManyFeatures all{
      .all = work.Staged<Feature>(count, [&](Feature* to) { std::ranges::copy(features, to); }),
      .feature_of = work.Take<uint32_t>(size),
      .count = static_cast<uint32_t>(count),
      .samples = static_cast<uint32_t>(samples)};
  const CollectKeys collect{all, keys, offsets, work.Take<Key>(size), work.Take<TableId>(size)};
  work.Launch(collect, size);
  const size_t tables = std::ranges::max_element(features, {}, &Feature::table)->table + 1;
  view.keys = collect.keys;
  view.tables = collect.tables;
  view.tallies = work.Take<Tally>(tables);
  misses.leaders = work.Take<uint32_t>(size);
  if (auto* const pinned = work.Take<Tally>(tables, Space::kPinned)) tallies_ = {pinned, tables};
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

void Batch::Adopt(const HashTier::TableLock& locked) {
  table = locked.table();
  if (locked.hidden()) table.capacity = 0;
  table.scratch_entries = scratch_entries_;
  table.scratch_owners = misses.tables;
  table.scratch_rows = staged_rows;
}

void Batch::ClearCounters() {
  work.ClearCounters();
  if (view.creates) work.Fill(view.tallies, 0, tallies_.size_bytes());
}

void Batch::ClearCells() {
  work.Fill(view.cells, 0xff, (size_t{view.cell_mask} + 1) * sizeof(uint32_t));
}

void Batch::LeaveHints(HashTier::TableLock& locked) {
  if (view.size == 0) return;
  const std::span<uint32_t> hints = locked.NewHints(view.size);
  work.Copy(hints.data(), view.places, hints.size());
}

void Batch::Find(HashTier::TableLock& locked, Touch touch) {
  if (touch != Touch::kNone) locked.Tick();
  Adopt(locked);
  ClearCounters();
  ClearCells();
  const std::span<const uint32_t> hints = locked.hints();
  const bool follows_lookup = touch == Touch::kWrite && hints.size() == view.size;
  work.Launch(gpu::Find{table, view, misses, touch, stale_until, asked_at, hints.data(),
                        follows_lookup ? view.size : 0},
              view.size);
  if (touch == Touch::kPrefetch) work.Launch(Reserve{table, view}, view.size);
  if (touch == Touch::kLookup) LeaveHints(locked);
}

void Batch::Expect(uint32_t count) {
  miss_count = count;
  staged_rows = work.Take<std::byte>(count * tier.row_bytes());
  staged_present = work.Take<uint8_t>(count);
  scratch_entries_ = work.Take<Entry>(count);
  misses.places = work.Take<uint32_t>(count);
  misses.exits = work.Take<uint32_t>(count);
}

void Batch::Claim(Touch touch, Victims victims, const RowList& leaving) {
  work.Launch(gpu::Claim{table, misses, view.counters, touch, victims}, miss_count);
  // Without rows to copy, a lane for each is enough.
  work.Launch(TakeSlots{table, misses, leaving, view.counters, touch}, miss_count,
              leaving.rows != nullptr ? tier.row_lanes() : 1);
}

void Batch::Install(HashTier::TableLock& locked, int64_t read_at, bool weights_follow) {
  Adopt(locked);
  const size_t drawn = weights_follow ? features()[0].layout.weight_bytes() : 0;
  const uint32_t lanes =
      misses.present != nullptr ? tier.row_lanes() : LanesFor((tier.row_bytes() - drawn) / 16);
  Launch(miss_count, lanes, [&]<typename Features>(const Features& each) {
    return gpu::Install<Features>{table, misses, each, read_at, weights_follow};
  });
}

void Batch::Abandon(HashTier::TableLock& locked) {
  Adopt(locked);
  work.Launch(gpu::Abandon{table, misses}, miss_count);
}

void Batch::Locate(HashTier::TableLock& locked, Touch touch) {
  if (view.creates) locked.Tick();
  Adopt(locked);
  ClearCounters();
  work.Launch(gpu::Locate{table, view, misses, touch}, view.size);
  if (touch == Touch::kLookup) LeaveHints(locked);
}

void Batch::ElectWriters() {
  ClearCells();
  work.Launch(gpu::ElectWriters{view}, view.size);
}

Terms Batch::MakeTerms(const float* values, const float* scales, const uint32_t* bag_of) {
  const uint32_t size = view.size;
  uint32_t stride = 0;
  for (const Feature& own : features()) stride = std::max(stride, RoundUp(own.layout.dim, 4U));
  view.positions = work.Take<uint32_t>(size);
  return {.values = values,
          .scales = scales,
          .bag_of = bag_of,
          .order = work.Take<uint32_t>(size),
          .places = work.Take<uint32_t>(size),
          .spans = work.Take<Span>(size),
          .run_sums = work.Take<float>(RunSums(size) * stride),
          .size = size,
          .sum_stride = stride,
          .wide = ColumnsOf({values}).wide};
}

void Batch::SumTerms(const Terms& terms) {
  // One more than the places need, so that kSkipped comes after them.
  const auto bits = static_cast<int>(std::bit_width(table.capacity + miss_count + 1));
  work.Sort({view.places, view.positions, terms.places, terms.order, view.size, bits});
  work.Launch(ListSpans{view, terms}, view.size);
  Launch(RunSums(view.size), ColumnsOf({terms.values}).lanes,
         [&]<typename Features>(const Features& each) {
           return SumRuns<Features>{view, terms, each};
         });
}

absl::StatusOr<Counters> Batch::ReadCounters() {
  if (view.creates) work.Download(tallies_.data(), view.tallies, tallies_.size());
  ASSIGN_OR_RETURN(const Counters counters, work.ReadCounters());
  total_ = {counters.absent, counters.nonfinite};
  return counters;
}

}  // namespace embertier::gpu
