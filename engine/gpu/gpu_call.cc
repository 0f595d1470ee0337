#include "engine/gpu/gpu_call.h"

#include "base/status.h"
#include "engine/pipeline.h"

namespace embertier {

GpuCall::Pooling GpuCall::ScaleBags(const Bags& bags, Placement placement) {
  gpu::Workspace& work = batch.work;
  const uint32_t size = batch.view.size;
  const auto count = static_cast<uint32_t>(bags.offsets.size() - 1);
  const Pooling pooling{work.Input(bags.offsets, "offsets"), work.Take<float>(size),
                        work.Take<uint32_t>(size)};
  const float* weights = work.Input(bags.weights, "weights");
  if (placement.on_device) {
    device_offsets = bags.offsets;
    work.Launch(gpu::CheckBags{pooling.offsets, work.counters(), count, size}, count + 1);
  }
  work.Launch(gpu::ScaleTerms{pooling.offsets, weights, work.counters(), pooling.scales,
                              pooling.bag_of, bags.combiner},
              count, size / 16 > count ? gpu::kWarpLanes : 1);
  return pooling;
}

absl::Status GpuCall::ExplainOffsets() const {
  std::vector<int64_t> offsets(device_offsets.size());
  batch.work.Download(offsets.data(), device_offsets.data(), offsets.size());
  RETURN_IF_ERROR(batch.work.Finish());
  RETURN_IF_ERROR(CheckOffsets(offsets, batch.view.size));
  return absl::InvalidArgumentError("offsets changed during the call; write them on its stream");
}

absl::Status GpuCall::CreateOnly(uint64_t granted) {
  const size_t size = batch.view.size;
  std::vector<uint32_t> leaders(size);
  std::vector<uint8_t> found(size);
  batch.work.Download(leaders.data(), batch.view.leaders, size);
  batch.work.Download(found.data(), batch.view.found, size);
  RETURN_IF_ERROR(batch.work.Finish());
  std::vector<bool> has_room(size);
  refused.assign(skip.begin(), skip.end());
  refused.resize(size);
  for (size_t i = 0; i < size; ++i) {
    if (found[i] != 0 || has_room[leaders[i]]) continue;
    if (granted == 0) {
      refused[i] = 1;
    } else {
      has_room[leaders[i]] = true;
      --granted;
    }
  }
  batch.view.skip = batch.work.Copied<uint8_t>(refused);
  return absl::OkStatus();
}

absl::Status GpuCall::Failed(const absl::Status& status) const {
  if (!batch.view.creates || absl::IsInvalidArgument(status)) return status;
  return WithApplied(status, batch.view.size, [&](size_t i) {
    const bool now = applied && (refused.empty() || refused[i] == 0);
    return now || (!skip.empty() && skip[i] != 0);
  });
}

}  // namespace embertier
