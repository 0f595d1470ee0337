// embertier plan: replays a trace through the eviction policy at a range of capacities.
#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "api/cli/commands.h"
#include "api/cli/simulator.h"
#include "api/cli/terminal.h"
#include "api/cli/trace.h"
#include "base/names.h"
#include "base/status.h"
#include "embertier/table.h"

namespace embertier::cli {
namespace {

constexpr size_t kBarWidth = 40;

// Capacities in rows, each with the configured caches that have it.
absl::StatusOr<std::map<uint64_t, std::vector<std::string>>> Capacities(const Config& config,
                                                                        uint64_t distinct) {
  std::map<uint64_t, std::vector<std::string>> capacities;
  for (const uint64_t thousandths : {1, 2, 5, 10, 20, 50, 100, 200, 500, 1000}) {
    capacities.try_emplace(std::max<uint64_t>(distinct * thousandths / 1000, 1));
  }
  ASSIGN_OR_RETURN(const Footprint footprint, EstimateFootprint(config));
  for (const Footprint::Tier& tier : footprint.tiers) {
    if (tier.name == "gpu" || tier.name == "host") capacities[tier.rows].push_back(tier.name);
  }
  return capacities;
}

absl::StatusOr<uint64_t> HostBytes(Config config, uint64_t rows) {
  config.gpu.reset();
  config.host = {.rows = rows};
  ASSIGN_OR_RETURN(const Footprint footprint, EstimateFootprint(config));
  return footprint.tiers.front().host_bytes;
}

absl::StatusOr<Report> Plan(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Config config, LoadConfig(arguments.Text("CONFIG")));
  EvictionPolicy policy = config.eviction.policy;
  if (arguments.Has("--policy")) {
    policy = FromName<EvictionPolicy>(arguments.Text("--policy")).value_or(policy);
  }
  if (policy == EvictionPolicy::kScore) {
    return UsageError("a trace has no scores for the policy \"score\"; choose one with --policy");
  }
  ASSIGN_OR_RETURN(std::vector<Key> ids, ReadTrace(arguments.Text("IDS"), arguments));
  const ShardConfig shard = config.shard;
  std::erase_if(ids, [&](Key id) { return ShardOf(id, shard.count) != shard.rank; });
  if (ids.empty()) return absl::InvalidArgumentError("no id of the trace belongs to this shard");
  absl::flat_hash_set<Key> seen;
  for (const Key id : ids) seen.insert(id);
  const uint64_t distinct = std::exchange(seen, {}).size();
  const auto hit_ratio = [&](uint64_t misses) {
    return 1 - static_cast<double>(misses) / static_cast<double>(ids.size());
  };

  ASSIGN_OR_RETURN(const auto capacities, Capacities(config, distinct));
  std::vector<std::vector<std::string>> lines = {{"rows", "host memory", "hits"}};
  std::vector<Json> points;
  Progress progress("replaying");
  for (const auto& [rows, tiers] : capacities) {
    progress.Update(points.size(), capacities.size());
    const uint64_t misses = rows >= distinct ? distinct : CountMisses(policy, rows, ids);
    ASSIGN_OR_RETURN(const uint64_t bytes, HostBytes(config, rows));
    std::string bar(static_cast<size_t>(hit_ratio(misses) * kBarWidth), '#');
    bar.resize(kBarWidth, '.');
    for (const std::string& tier : tiers) absl::StrAppend(&bar, "  <- [", tier, "]");
    lines.push_back({HumanCount(rows), HumanBytes(bytes), Percent(hit_ratio(misses)), bar});
    points.push_back({{"rows", rows},
                      {"host_bytes", bytes},
                      {"misses", misses},
                      {"hit_ratio", hit_ratio(misses)},
                      {"tiers", tiers}});
  }

  const std::string scope =
      shard.count == 1 ? "" : absl::StrCat(" of shard ", shard.rank, " of ", shard.count);
  return Report{absl::StrCat(HumanCount(ids.size()), " ids", scope, ", ", HumanCount(distinct),
                             " distinct; policy ", NameOf(policy), "\n\n", Columns(lines, "rrr"),
                             "\nThe first use of an id always misses, so no capacity passes ",
                             Percent(hit_ratio(distinct)), " on this trace.\n"),
                {{"ids", ids.size()},
                 {"distinct", distinct},
                 {"policy", NameOf(policy)},
                 {"points", points}}};
}

}  // namespace

Command PlanCommand() {
  return {"plan",
          "From a trace of ids, draw the hit ratio at each capacity",
          {{"CONFIG", "The table's TOML file", Parameter::kRequired},
           {"IDS", "The ids in order of use: delimited text, or a .npy file", Parameter::kRequired},
           ColumnFlag(),
           LimitFlag(),
           {.name = "--policy",
            .help = "The eviction policy, instead of the config's",
            .choices = {"adaptive", "lru", "lfu"}}},
          Plan};
}

}  // namespace embertier::cli
