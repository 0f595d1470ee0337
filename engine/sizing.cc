#include "engine/sizing.h"

#include <cmath>

#include "base/status.h"
#include "embertier/table.h"
#include "engine/checkpoint/change_log.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/host/host_tiers.h"
#include "kernels/row_spec.h"
#include "tiers/redis/redis.h"
#include "tiers/ssd/ssd.h"

namespace embertier {

absl::StatusOr<HostCache::Options> HostOptionsOf(const Config& config) {
  using Role = HostCache::Role;
  const RowLayout layout = RowSpec(config).layout;
  HostCache::Options options{
      .rows = config.host.rows, .row_bytes = layout.row_bytes(), .policy = config.eviction.policy};
  if (!config.redis && !config.ssd) {
    options.role = config.host.when_full == WhenFull::kDrop ? Role::kDroppingHome : Role::kHome;
  }
  const double row_cost = HostCache::BytesPerRow(options.role, options.row_bytes);
  if (options.rows == 0) {
    options.rows = static_cast<uint64_t>(static_cast<double>(config.host.capacity) / row_cost);
  }
  if (options.rows == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("[host] capacity is ", config.host.capacity, " bytes, but one row takes ",
                     static_cast<uint64_t>(std::ceil(row_cost)), "; raise it"));
  }
  if (FollowsHome(config)) options.max_age = config.max_staleness;
  return options;
}

absl::StatusOr<Footprint> EstimateFootprint(const Config& given) {
  RETURN_IF_ERROR(ValidateConfig(given));
  const Config config = WithDefaults(given);
  const RowLayout layout = RowSpec(config).layout;
  Footprint footprint{.row_bytes = layout.row_bytes()};
  if (config.gpu) {
    ASSIGN_OR_RETURN(footprint.tiers.emplace_back(), GpuFootprint(*config.gpu, layout));
  }

  ASSIGN_OR_RETURN(const HostCache::Options host, HostOptionsOf(config));
  auto bytes = static_cast<uint64_t>(std::ceil(static_cast<double>(host.rows) *
                                               HostCache::BytesPerRow(host.role, host.row_bytes)));
  if (host.role == HostCache::Role::kCache) {
    // The read buffers of one caller and of the prefetch thread.
    bytes += 2 * HostTiers::kReadBufferBytes +
             WriteBack::BufferBytes(host.row_bytes, config.eviction.threads);
  }
  // The keys changed since a snapshot: the written ones in a hash set while it grows, above a store
  // only a sixteenth of them, and the erased ones.
  uint64_t per_key = 0;
  if (!config.read_only) {
    per_key = (host.role == HostCache::Role::kCache ? 3 : 36) + ChangeLog::kBytesPerErasedKey / 2;
    bytes += ChangeLog::kFewestErasedKept * ChangeLog::kBytesPerErasedKey;
  }
  footprint.tiers.push_back(
      {.name = "host", .rows = host.rows, .host_bytes = bytes, .host_bytes_per_key = per_key});

  if (config.redis) {
    // The scan of a home remembers one bucket's keys.
    footprint.tiers.push_back({.name = "redis",
                               .rows = RedisCapacityRows(*config.redis, layout.row_bytes()),
                               .host_bytes_per_key = config.ssd ? 0U : 1U});
  }
  if (config.ssd) footprint.tiers.push_back(SsdFootprint(*config.ssd, layout.row_bytes()));
  return footprint;
}

}  // namespace embertier
