#include "engine/gpu/gpu_call.h"

#include <algorithm>
#include <utility>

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
  return {tier, work,           std::move(features), InputByKey(work, request, size, keys, "keys"),
          size, request.samples};
}

}  // namespace

GpuCall::GpuCall(gpu::HashTier& tier, gpu::Workspace& work, std::span<const gpu::Feature> features,
                 const Batch& request, gpu::Touch how, uint8_t* found)
    : batch(MakeBatch(tier, work, features, request, found)),
      touch(how),
      request_(request),
      granted_(request.parts.size()) {}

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
  if (const gpu::ManyFeatures* many = batch.many()) {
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
  if (request_.placement.on_device) {
    work.Launch(gpu::CheckBags{pooling.offsets, work.counters(), count, size}, count + 1);
  }
  work.Launch(gpu::ScaleTerms{pooling.offsets, weights, work.counters(), pooling.scales,
                              pooling.bag_of, bags.combiner},
              count, size / 16 > count ? gpu::kWarpLanes : 1);
  return pooling;
}

absl::Status GpuCall::ExplainOffsets() const {
  const Bags& bags = request_.bags;
  const int64_t* offsets = batch.work.Fetched(bags.offsets.data(), bags.offsets.size());
  RETURN_IF_ERROR(batch.work.Finish());
  RETURN_IF_ERROR(CheckOffsets({offsets, bags.offsets.size()}, bags.keys.size()));
  return absl::InvalidArgumentError("offsets changed during the call; write them on its stream");
}

absl::Status GpuCall::CountNewKeys() {
  for (size_t i = 0; i < granted_.size(); ++i) {
    TableState& table = *request_.parts[i].table;
    const uint32_t absent = batch.tally(i).absent;
    granted_[i] = absent > 0 ? table.count.TryAdd(absent) : 0;
    if (granted_[i] < absent && full_ == nullptr) full_ = &table;
  }
  return full_ != nullptr ? Guarded([&] { return CreateOnlyGranted(); }) : absl::OkStatus();
}

void GpuCall::UncountNewKeys() {
  for (size_t i = 0; i < granted_.size(); ++i) request_.parts[i].table->count.Remove(granted_[i]);
}

void GpuCall::CountNonfinite() {
  for (size_t i = 0; i < request_.parts.size(); ++i) {
    const uint32_t rows = batch.tally(i).nonfinite;
    if (rows != 0) request_.parts[i].table->nonfinite_gradients += rows;
  }
}

// The first new keys of each part get what it was granted. A key's first position decides for all.
absl::Status GpuCall::CreateOnlyGranted() {
  const size_t size = batch.view.size;
  std::vector<uint32_t> leaders(size);
  std::vector<uint8_t> found(size);
  batch.work.Download(leaders.data(), batch.view.leaders, size);
  batch.work.Download(found.data(), batch.view.found, size);
  RETURN_IF_ERROR(batch.work.Finish());
  enum class Answer : uint8_t { kUndecided, kGiven, kRefused };
  std::vector<Answer> answers(size, Answer::kUndecided);
  refused_.assign(skip_.begin(), skip_.end());
  refused_.resize(size);
  size_t i = 0;
  for (size_t part = 0; part < granted_.size(); ++part) {
    uint64_t left = granted_[part];
    for (const size_t end = i + request_.parts[part].keys; i < end; ++i) {
      if (found[i] != 0) continue;
      Answer& answer = answers[leaders[i]];
      if (answer == Answer::kUndecided) {
        answer = left > 0 ? Answer::kGiven : Answer::kRefused;
        if (left > 0) --left;
      }
      if (answer == Answer::kRefused) refused_[i] = 1;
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
