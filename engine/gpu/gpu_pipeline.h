// The GPU tier as the top of a table.
#ifndef EMBERTIER_ENGINE_GPU_GPU_PIPELINE_H_
#define EMBERTIER_ENGINE_GPU_GPU_PIPELINE_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/timing.h"
#include "embertier/config.h"
#include "embertier/stats.h"
#include "engine/cache_stack.h"
#include "engine/pipeline.h"
#include "engine/table_state.h"

namespace embertier {

// The GPU tier and all below it. Its slots have one row layout, so it is its table's pipeline too.
class GpuTiers : public CacheStack, public Pipeline {};

// `config.gpu` is set, and the referents outlive the result. Unavailable if there is no usable GPU:
// no driver, no such device or too little memory on it.
absl::StatusOr<std::unique_ptr<GpuTiers>> OpenGpuTiers(const Config& config, TableState& table,
                                                       LowerTiers& lower, Stalls& stalls);

// Touches no device.
absl::StatusOr<Footprint::Tier> GpuFootprint(const GpuConfig& config, const RowLayout& layout);

// Names the device, or gives Unavailable.
absl::StatusOr<std::string> ProbeGpu(const GpuConfig& config);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_GPU_GPU_PIPELINE_H_
