#include "engine/sizing.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/status.h"
#include "embertier/table.h"
#include "engine/checkpoint/change_log.h"
#include "engine/config/tables.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/host/host_tiers.h"
#include "kernels/row_spec.h"
#include "tiers/redis/redis.h"
#include "tiers/ssd/ssd.h"

namespace embertier {
namespace {

// Its config, state and entry in the catalog, and the buffer of a save.
constexpr uint64_t kBytesPerTable = 12 << 10;

}  // namespace

std::vector<size_t> SizeClassesOf(const Config& config) {
  std::set<size_t> sizes;
  for (const Config& table : ConfigsOfStoredTables(config))
    sizes.insert(RowSpec(table).layout.row_bytes());
  return {sizes.begin(), sizes.end()};
}

absl::StatusOr<HostPlan> HostPlanOf(const Config& config) {
  using Role = HostCache::Role;
  const std::vector<size_t> sizes = SizeClassesOf(config);
  HostCache::Options options{.rows = config.host.rows,
                             .row_bytes = sizes.back(),
                             .policy = config.eviction.policy,
                             .threads = ThreadsOf(config),
                             .elastic = sizes.size() > 1,
                             .size_classes = sizes.size()};
  if (!config.redis && !config.ssd) {
    options.role = config.host.when_full == WhenFull::kDrop ? Role::kDroppingHome : Role::kHome;
  }
  if (FollowsHome(config)) options.max_age = config.max_staleness;
  const double widest_cost = HostCache::BytesPerRow(options);
  if (options.rows == 0) {
    options.rows = static_cast<uint64_t>(static_cast<double>(config.host.capacity) / widest_cost);
  }
  if (options.rows == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("[host] capacity is ", config.host.capacity, " bytes, but one row takes ",
                     static_cast<uint64_t>(std::ceil(widest_cost)), "; raise it"));
  }
  if (!options.elastic) return HostPlan{options.rows, {options}};

  HostPlan plan{config.host.rows == 0
                    ? config.host.capacity
                    : static_cast<uint64_t>(
                          std::min(widest_cost * static_cast<double>(options.rows), 0x1p62))};
  for (const size_t row_bytes : sizes) {
    options.row_bytes = row_bytes;
    options.rows = plan.room / static_cast<uint64_t>(HostCache::BytesPerRow(options));
    // So that a class which was idle can take a batch, until its share has grown.
    options.least_rows = std::clamp<uint64_t>(options.rows / (16 * sizes.size()), 1, 32768);
    plan.size_classes.push_back(options);
  }
  return plan;
}

absl::StatusOr<Footprint> EstimateFootprint(const Config& given) {
  RETURN_IF_ERROR(ValidateConfig(given));
  const Config config = WithDefaults(given);
  const std::vector<size_t> sizes = SizeClassesOf(config);
  Footprint footprint{.row_bytes = sizes.back()};
  if (config.gpu) {
    ASSIGN_OR_RETURN(footprint.tiers.emplace_back(),
                     GpuFootprint(*config.gpu, sizes, ConfigsOfStoredTables(config).size()));
  }

  ASSIGN_OR_RETURN(const HostPlan plan, HostPlanOf(config));
  const HostCache::Options& host = plan.size_classes.back();
  uint64_t bytes = HostCache::MostBytes(plan.size_classes) + config.tables.size() * kBytesPerTable;
  if (host.role == HostCache::Role::kCache) {
    // Of one caller, its helpers and the prefetch thread.
    bytes += (host.threads + 1) * HostTiers::ReadBufferBytes(host);
    for (const size_t row_bytes : sizes)
      bytes += WriteBack::BufferBytes({row_bytes, config.eviction.threads, host.threads});
  }
  // The keys changed since a snapshot: the written ones in a hash set while it grows, above a store
  // only a sixteenth of them, and the erased ones.
  // A load in place remembers the keys that it brings, and has no such changes meanwhile.
  uint64_t per_key = host.role == HostCache::Role::kCache ? 0 : ChangeLog::kBytesPerErasedKey / 2;
  if (!config.read_only) {
    per_key = (host.role == HostCache::Role::kCache ? 3 : 36) + ChangeLog::kBytesPerErasedKey / 2;
    bytes += ChangeLog::kFewestErasedKept * ChangeLog::kBytesPerErasedKey;
  }
  footprint.tiers.push_back(
      {.name = "host", .rows = host.rows, .host_bytes = bytes, .host_bytes_per_key = per_key});

  if (config.redis) {
    // The scan of a home remembers one bucket's keys.
    footprint.tiers.push_back({.name = "redis",
                               .rows = RedisCapacityRows(*config.redis, sizes.back()),
                               .host_bytes_per_key = config.ssd ? 0U : 1U});
  }
  if (config.ssd) footprint.tiers.push_back(SsdFootprint(*config.ssd, sizes.back()));
  return footprint;
}

}  // namespace embertier
