// The operations on batches, when the host tier is the top one.
#ifndef EMBERTIER_ENGINE_HOST_HOST_PIPELINE_H_
#define EMBERTIER_ENGINE_HOST_HOST_PIPELINE_H_

#include <memory>

#include "engine/host/host_tiers.h"
#include "engine/pipeline.h"

namespace embertier {

// `tiers` outlives it.
std::unique_ptr<Pipeline> MakeHostPipeline(HostTiers& tiers);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_HOST_PIPELINE_H_
