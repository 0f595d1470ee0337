#include "engine/gpu/gpu_call.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/guarded.h"
#include "base/status.h"

namespace embertier {
namespace {

size_t RowsOf(const Batch& request, const Part& part) {
  return request.pooled() ? request.samples : part.keys;
}

// A multiple of 16 bytes, so that the next part's rows are aligned.
size_t PackedFloatsOf(const Batch& request, const Part& part) {
  return RoundUp<size_t>(RowsOf(request, part) * part.table->spec.layout.dim, 4);
}

// Puts the parts' pieces of an array over the caller's keys end to end.
template <typename T>
void PackByKey(const Batch& request, std::span<const T> array, T* to) {
  for (const Part& part : request.parts)
    to = std::copy_n(array.data() + part.first_key, part.keys, to);
}

// Such an array, as Feature::from_key addresses it. The parts have `size` keys.
template <typename T>
const T* InputByKey(gpu::Workspace& work, const Batch& request, size_t size,
                    std::span<const T> array, const char* name) {
  if (request.placement.on_device || array.empty()) return work.Input(array, name);
  return work.Staged<T>(size, [&](T* to) { PackByKey(request, array, to); });
}

gpu::Batch MakeBatch(gpu::HashTier& tier, gpu::Workspace& work,
                     std::span<const gpu::Feature> of_tables, const Batch& request,
                     uint8_t* found) {
  const std::span<const Key> keys = request.bags.keys;
  const auto feature_of = [&](const Part& part) {
    gpu::Feature feature = of_tables[part.table->number];
    feature.params = part.params;
    return feature;
  };
  if (const Part& only = request.parts.front();
      request.parts.size() == 1 && only.keys == keys.size() &&
      request.stride(only) == only.table->spec.layout.dim) {
    return {tier, work, feature_of(only), work.Input(keys, "keys"), keys.size(), found};
  }

  const bool in_place = request.placement.on_device;
  std::vector<gpu::Feature> features;
  features.reserve(request.parts.size());
  size_t size = 0;
  size_t bags = 0;
  size_t floats = 0;
  for (const Part& part : request.parts) {
    gpu::Feature& own = features.emplace_back(feature_of(part));
    own.first = static_cast<uint32_t>(size);
    own.from_key = static_cast<uint32_t>(in_place ? part.first_key : size);
    own.from_bag = static_cast<uint32_t>(in_place ? part.first_bag : bags);
    own.stride = in_place ? request.stride(part) : own.layout.dim;
    own.origin =
        (in_place ? part.first_float : floats) - (request.pooled() ? bags : size) * own.stride;
    size += part.keys;
    bags += request.samples;
    floats += PackedFloatsOf(request, part);
  }
  const Key* const from = InputByKey(work, request, size, keys, "keys");
  const int64_t* offsets = request.uncut ? work.Input(request.bags.offsets, "offsets") : nullptr;
  return {tier, work, std::move(features), from, size, request.samples, offsets};
}

}  // namespace

GpuCall::GpuCall(gpu::HashTier& tier, gpu::Workspace& work, std::span<const gpu::Feature> features,
                 const Batch& request, gpu::Touch how, uint8_t* found)
    : batch(MakeBatch(tier, work, features, request, found)), touch(how), request_(request) {
  for (const Part& part : request.parts) granted_.emplace_back(part.table, 0);
  std::ranges::sort(granted_, {}, [](const auto& each) { return each.first->number; });
  granted_.erase(std::unique(granted_.begin(), granted_.end()), granted_.end());
}

GpuCall::Loan::Loan(GpuCall& call) : call_(call) {
  RowCount& first = call.granted_.front().first->count;
  const auto same_room = [&](const auto& each) { return each.first->count.room() == first.room(); };
  gpu::BatchView& view = call.batch.view;
  view.has_room =
      view.creates && std::ranges::all_of(call.granted_, same_room) && first.Borrow(view.size);
}

GpuCall::Loan::~Loan() {
  gpu::BatchView& view = call_.batch.view;
  if (!std::exchange(view.has_room, false)) return;
  uint64_t left = view.size;
  for (const auto& [table, rows] : call_.granted_) {
    table->count.AddBorrowed(rows);
    left -= rows;
  }
  call_.granted_.front().first->count.Repay(left, 0);
}

size_t GpuCall::PackedFloats() const {
  size_t floats = 0;
  for (const Part& part : request_.parts) floats += PackedFloatsOf(request_, part);
  return floats;
}

template <typename Copy>
void GpuCall::ForFloats(Copy copy) const {
  size_t start = 0;
  for (const Part& part : request_.parts) {
    const size_t dim = part.table->spec.layout.dim;
    if (request_.pooled()) {
      for (size_t bag = 0; bag < request_.samples; ++bag) {
        copy(part.first_float + bag * request_.pooled_dim, start + bag * dim, dim);
      }
    } else {
      copy(part.first_float, start, part.keys * dim);
    }
    start += PackedFloatsOf(request_, part);
  }
}

const float* GpuCall::Input(std::span<const float> array, const char* name) {
  if (!packed()) return batch.work.Input(array, name);
  return batch.work.Staged<float>(PackedFloats(), [&](float* staged) {
    ForFloats([&](size_t theirs, size_t ours, size_t count) {
      std::copy_n(array.data() + theirs, count, staged + ours);
    });
  });
}

float* GpuCall::Output(std::span<float> array, const char* name) {
  return packed() ? batch.work.Take<float>(PackedFloats()) : batch.work.Output(array, name);
}

absl::Status GpuCall::Deliver(std::span<float> array, const float* output) {
  if (!packed()) {
    batch.work.Deliver(array, output);
    return batch.work.Finish();
  }
  const float* staged = batch.work.Fetched(output, PackedFloats());
  RETURN_IF_ERROR(batch.work.Finish());
  ForFloats([&](size_t theirs, size_t ours, size_t count) {
    std::copy_n(staged + ours, count, array.data() + theirs);
  });
  return absl::OkStatus();
}

void GpuCall::Skip(std::span<const uint8_t> marks) {
  if (marks.empty()) return;
  skip_.resize(batch.view.size);
  PackByKey(request_, marks, skip_.data());
  batch.view.skip =
      batch.work.Staged<uint8_t>(skip_.size(), [&](uint8_t* to) { std::ranges::copy(skip_, to); });
}

GpuCall::Pooling GpuCall::ScaleBags() {
  gpu::Workspace& work = batch.work;
  const Bags& bags = request_.bags;
  const uint32_t size = batch.view.size;
  Pooling pooling{.scales = work.Take<float>(size), .bag_of = work.Take<uint32_t>(size)};
  const float* weights = nullptr;
  if (const gpu::ManyFeatures* many = batch.many(); many != nullptr && !request_.uncut) {
    pooling.bags = request_.parts.size() * request_.samples;
    const auto pack = [&](int64_t* to) {
      for (const Part& part : request_.parts) {
        to = std::copy_n(bags.offsets.data() + part.first_bag, request_.samples, to);
      }
    };
    const gpu::CollectBags collect{
        .features = *many,
        .from_offsets = packed() ? work.Staged<int64_t>(pooling.bags, pack)
                                 : work.Input(bags.offsets, "offsets"),
        .from_weights = InputByKey(work, request_, size, bags.weights, "weights"),
        .offsets = work.Take<int64_t>(pooling.bags + 1),
        .weights = work.Take<float>(bags.weights.empty() ? 0 : size),
        .size = size};
    work.Launch(collect, std::max<size_t>(pooling.bags + 1, size));
    pooling.offsets = collect.offsets;
    weights = collect.weights;
  } else {
    pooling.bags = bags.offsets.size() - 1;
    pooling.offsets = work.Input(bags.offsets, "offsets");
    weights = work.Input(bags.weights, "weights");
  }
  const auto count = static_cast<uint32_t>(pooling.bags);
  if (request_.uncut) {
    const size_t parts = request_.parts.size();
    const gpu::PickOffsets pick{pooling.offsets, work.Take<int64_t>(parts + 1), work.counters(),
                                static_cast<uint32_t>(request_.samples)};
    work.Launch(pick, count + 1);
    starts_ = work.Fetched(pick.picked, parts + 1);
  }
  if (request_.placement.on_device) {
    work.Launch(gpu::CheckBags{pooling.offsets, work.counters(), count, size}, count + 1);
  }
  work.Launch(gpu::ScaleTerms{pooling.offsets, weights, work.counters(), pooling.scales,
                              pooling.bag_of, bags.combiner},
              count, size / 16 > count ? gpu::kWarpLanes : 1);
  return pooling;
}

absl::StatusOr<gpu::Counters> GpuCall::ReadCounters() {
  ASSIGN_OR_RETURN(const gpu::Counters counters, batch.ReadCounters());
  if (counters.bad_offsets != 0) {
    const Bags& bags = request_.bags;
    const int64_t* offsets = batch.work.Fetched(bags.offsets.data(), bags.offsets.size());
    RETURN_IF_ERROR(batch.work.Finish());
    RETURN_IF_ERROR(CheckOffsets({offsets, bags.offsets.size()}, bags.keys.size()));
    return absl::InvalidArgumentError("offsets changed during the call; write them on its stream");
  }
  if (starts_ != nullptr) CutAt({starts_, request_.parts.size() + 1}, request_.parts);
  return counters;
}

absl::Status GpuCall::CountNewKeys() {
  for (auto& [table, rows] : granted_) {
    const uint32_t absent = batch.tally(table->number).absent;
    rows = absent > 0 ? table->count.TryAdd(absent) : 0;
    if (rows < absent && full_ == nullptr) full_ = table;
  }
  return full_ != nullptr ? Guarded([&] { return CreateOnlyGranted(); }) : absl::OkStatus();
}

void GpuCall::UncountNewKeys() {
  for (auto& [table, rows] : granted_) table->count.Remove(std::exchange(rows, 0));
}

void GpuCall::NoteApplied() {
  applied = true;
  for (auto& [table, rows] : granted_) {
    const gpu::Tally& tally = batch.tally(table->number);
    if (batch.view.has_room) rows = tally.absent;
    if (tally.nonfinite != 0) table->nonfinite_gradients += tally.nonfinite;
  }
}

// The first new keys of each table get what it was granted. A key's first position decides for all.
absl::Status GpuCall::CreateOnlyGranted() {
  const size_t size = batch.view.size;
  const uint32_t* const places = batch.work.Fetched(batch.view.places, size);
  const uint8_t* const found = batch.work.Fetched(batch.view.found, size);
  RETURN_IF_ERROR(batch.work.Finish());
  absl::flat_hash_map<const TableState*, uint64_t> left(granted_.begin(), granted_.end());
  absl::flat_hash_map<uint32_t, bool> is_given;  // By place.
  refused_.assign(skip_.begin(), skip_.end());
  refused_.resize(size);
  size_t i = 0;
  for (const Part& part : request_.parts) {
    uint64_t& rows = left[part.table];
    for (const size_t end = i + part.keys; i < end; ++i) {
      if (found[i] != 0) continue;
      const auto [answer, first] = is_given.emplace(places[i], rows > 0);
      if (first && rows > 0) --rows;
      if (!answer->second) refused_[i] = 1;
    }
  }
  batch.view.skip = batch.work.Copied<uint8_t>(refused_);
  return absl::OkStatus();
}

absl::Status GpuCall::Outcome(absl::Status status) const {
  if (status.ok() && full_ != nullptr) status = full_->Named(full_->count.Full());
  if (status.ok() || !batch.view.creates || absl::IsInvalidArgument(status)) return status;
  return WithApplied(status, batch.view.size, [&](size_t i) {
    const bool now = applied && (refused_.empty() || refused_[i] == 0);
    return now || (!skip_.empty() && skip_[i] != 0);
  });
}

}  // namespace embertier
