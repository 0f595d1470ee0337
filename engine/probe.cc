#include "engine/probe.h"

#include <unistd.h>

#include "absl/strings/str_join.h"
#include "base/names.h"
#include "base/status.h"
#include "engine/config/tables.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/sizing.h"
#include "kernels/cpu_rows.h"
#include "kernels/row_spec.h"
#include "tiers/redis/redis.h"
#include "tiers/ssd/ssd.h"

namespace embertier {
namespace {

absl::StatusOr<std::string> ProbeHost(const Config& config) {
  RETURN_IF_ERROR(HostPlanOf(config).status());
  constexpr std::array kInstructions = {"baseline instructions", "AVX2", "AVX-512"};
  const int64_t mebibytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE) >> 20;
  return absl::StrCat(kInstructions[static_cast<int>(BestInstructionSet())], ", ", mebibytes,
                      " MiB installed, threads = ", ThreadsOf(config));
}

}  // namespace

// Homes store these descriptions and compare them, so their wording is part of the formats.
StoreSpec PlainSpecOf(const Config& config) {
  // Who places the keys is nothing to a store.
  StoreSpec spec{
      .name = config.name,
      .shard = {config.shard.rank, config.shard.count},
      .weights_layout = absl::StrCat("dim ", config.dim, ", ", NameOf(config.dtype), ", "),
      .row_bytes = RowSpec(config).layout.row_bytes(),
      .read_only = config.read_only};
  spec.layout = absl::StrCat(spec.weights_layout, "optimizer ", NameOf(config.optimizer.kind));
  std::vector<std::string> slots;
  for (const Slot& slot : SlotsOf(config.optimizer, config.dim)) slots.push_back(slot.name);
  if (!slots.empty()) absl::StrAppend(&spec.layout, " (", absl::StrJoin(slots, ", "), ")");
  return spec;
}

StoreSpec CatalogSpecOf(const Config& config) {
  return {config.name,
          {config.shard.rank, config.shard.count},
          kCollectionLayout,
          kCollectionLayout,
          SizeClassesOf(config).back(),
          config.read_only,
          /*collection=*/true};
}

StoreSpec StoreSpecOf(const Config& config) {
  return NeedsCatalog(config) ? CatalogSpecOf(config) : PlainSpecOf(config);
}

std::vector<TierProbe> ProbeTiers(const Config& config) {
  std::vector<TierProbe> probes;
  if (config.gpu) {
    absl::StatusOr<std::string> gpu = ProbeGpu(*config.gpu);
    if (config.gpu->optional && absl::IsUnavailable(gpu.status())) {
      gpu = absl::StrCat("left out: ", gpu.status().message());
    }
    probes.push_back({"gpu", gpu});
  }
  probes.push_back({"host", ProbeHost(WithDefaults(config))});
  if (config.redis) probes.push_back({"redis", ProbeRedis(*config.redis, !config.ssd)});
  if (config.ssd) probes.push_back({"ssd", ProbeSsd(*config.ssd, StoreSpecOf(config))});
  return probes;
}

}  // namespace embertier
