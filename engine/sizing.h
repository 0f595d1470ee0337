#ifndef EMBERTIER_ENGINE_SIZING_H_
#define EMBERTIER_ENGINE_SIZING_H_

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "engine/host/host_budget.h"

namespace embertier {

// The row_bytes of each size class of a valid config, rising.
std::vector<size_t> SizeClassesOf(const Config& config);

// The host tier of a valid config that has its defaults.
absl::StatusOr<HostPlan> HostPlanOf(const Config& config);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_SIZING_H_
