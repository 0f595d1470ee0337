// embertier plan: replays a trace through the eviction policy at a range of capacities.
#include <algorithm>
#include <cmath>
#include <map>

#include "api/cli/budget_split.h"
#include "api/cli/commands.h"
#include "api/cli/key_counts.h"
#include "api/cli/terminal.h"
#include "api/cli/trace.h"
#include "base/names.h"
#include "base/status.h"
#include "embertier/table.h"
#include "engine/config/tables.h"
#include "engine/sizing.h"
#include "engine/snapshot/manifest.h"
#include "kernels/hash.h"
#include "kernels/row_spec.h"

namespace embertier::cli {
namespace {

constexpr size_t kBarWidth = 40;

struct Use {
  uint64_t ids = 0;
  uint64_t distinct = 0;
};

// The part of a trace that belongs to a config's shard.
struct Traffic {
  Use all;
  std::vector<Use> tables;
  std::vector<ClassTrace> classes;
  double widest_row_cost = 0;  // In bytes of [host] capacity.
  uint64_t batch_size = 0;
  uint64_t batches = 0;
  std::vector<KeyCounts::Kept> kept;
};

absl::StatusOr<Traffic> ReadTraffic(const Config& config, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const HostPlan host, HostPlanOf(WithDefaults(config)));
  Traffic traffic;
  traffic.widest_row_cost = HostCache::BytesPerRow(host.size_classes.back());
  std::map<size_t, ClassTrace> by_row_bytes;
  for (const HostCache::Options& each : host.size_classes) {
    by_row_bytes[each.row_bytes].row_cost = HostCache::BytesPerRow(each) / traffic.widest_row_cost;
  }
  std::vector<ClassTrace*> class_of;
  for (const Config& table : ConfigsOfTables(config)) {
    class_of.push_back(&by_row_bytes[RowSpec(table).layout.row_bytes()]);
  }
  traffic.tables.resize(class_of.size());

  ASSIGN_OR_RETURN(traffic.batch_size, arguments.Count("--batch-size", 1, UINT32_MAX));
  ASSIGN_OR_RETURN(const Trace trace, ReadTrace(arguments.Text("IDS"), config, arguments));
  traffic.batches = (trace.ids.size() - 1) / traffic.batch_size + 1;
  KeyCounts counts;
  for (size_t i = 0; i < trace.ids.size(); ++i) {
    if (!snapshot::Owns(config.shard, trace.ids[i])) continue;
    const size_t table = trace.TableOf(i);
    // Two of 2^64 pairs of table and id may become one key, which no hit ratio will show.
    const Key key = trace.ids[i] ^ static_cast<Key>(table == 0 ? 0 : Mix64(table));
    const auto batch = static_cast<uint32_t>(i / traffic.batch_size);
    const uint64_t first_use = counts.Add(key, batch) ? 1 : 0;
    class_of[table]->keys.push_back(key);
    class_of[table]->distinct += first_use;
    for (Use* use : {&traffic.all, &traffic.tables[table]}) {
      ++use->ids;
      use->distinct += first_use;
    }
  }
  if (traffic.all.ids == 0) {
    return absl::InvalidArgumentError("no id of the trace belongs to this shard");
  }
  traffic.kept = counts.KeptByEachMinCount();
  for (auto& [row_bytes, each] : by_row_bytes) {
    if (!each.keys.empty()) traffic.classes.push_back(std::move(each));
  }
  return traffic;
}

Report DescribeTables(const Config& config, const std::vector<Use>& uses) {
  std::vector<std::vector<std::string>> lines = {{"table", "ids", "distinct"}};
  Json entries = Json::array();
  for (size_t i = 0; i < config.tables.size(); ++i) {
    const std::string& name = config.tables[i].name;
    lines.push_back({Printable(name), HumanCount(uses[i].ids), HumanCount(uses[i].distinct)});
    entries.push_back({{"name", name}, {"ids", uses[i].ids}, {"distinct", uses[i].distinct}});
  }
  return {Columns(lines, "lrr"), entries};
}

Report DescribeAdmission(const Traffic& traffic) {
  const auto share = [](uint64_t part, uint64_t whole) {
    return Percent(static_cast<double>(part) / static_cast<double>(whole));
  };
  std::vector<std::vector<std::string>> lines = {
      {"min_count", "rows", "of all", "their traffic", "trained on"}};
  Json entries = Json::array();
  for (const KeyCounts::Kept& kept : traffic.kept) {
    lines.push_back({HumanCount(kept.min_count), HumanCount(kept.rows),
                     share(kept.rows, traffic.all.distinct), share(kept.ids, traffic.all.ids),
                     share(kept.trained_ids, traffic.all.ids)});
    entries.push_back({{"min_count", kept.min_count},
                       {"rows", kept.rows},
                       {"ids", kept.ids},
                       {"trained_ids", kept.trained_ids}});
  }
  return {absl::StrCat("What [admission] would keep, over ", HumanCount(traffic.batches),
                       traffic.batches == 1 ? " batch" : " batches", " of ",
                       Counted(traffic.batch_size, "id"), " (--batch-size):\n\n",
                       Columns(lines, "rrrrr")),
          entries};
}

// Capacities in widest rows, each with the configured caches that have it.
absl::StatusOr<std::map<uint64_t, std::vector<std::string>>> Capacities(const Config& config,
                                                                        uint64_t enough) {
  std::map<uint64_t, std::vector<std::string>> capacities;
  for (const uint64_t thousandths : {1, 2, 5, 10, 20, 50, 100, 200, 500, 1000}) {
    capacities.try_emplace(std::max<uint64_t>(enough * thousandths / 1000, 1));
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
  ASSIGN_OR_RETURN(Traffic traffic, ReadTraffic(config, arguments));
  const Use all = traffic.all;
  const auto hit_ratio = [&](uint64_t misses) {
    return 1 - static_cast<double>(misses) / static_cast<double>(all.ids);
  };

  const BudgetSplit split(policy, std::move(traffic.classes));
  ASSIGN_OR_RETURN(const auto capacities, Capacities(config, split.enough()));
  const bool collection = !config.tables.empty();
  std::vector<std::vector<std::string>> lines = {
      {collection ? "capacity" : "rows", "host memory", "hits"}};
  std::vector<Json> points;
  Progress progress("replaying");
  for (const auto& [rows, tiers] : capacities) {
    progress.Update(points.size(), capacities.size());
    const uint64_t misses = split.Misses(rows);
    const auto budget =
        static_cast<uint64_t>(std::ceil(static_cast<double>(rows) * traffic.widest_row_cost));
    ASSIGN_OR_RETURN(const uint64_t bytes, HostBytes(config, rows));
    std::string bar(static_cast<size_t>(hit_ratio(misses) * kBarWidth), '#');
    bar.resize(kBarWidth, '.');
    for (const std::string& tier : tiers) absl::StrAppend(&bar, "  <- [", tier, "]");
    lines.push_back({collection ? HumanBytes(budget) : HumanCount(rows), HumanBytes(bytes),
                     Percent(hit_ratio(misses)), bar});
    points.push_back({{"rows", rows},
                      {"host_bytes", bytes},
                      {"misses", misses},
                      {"hit_ratio", hit_ratio(misses)},
                      {"tiers", tiers}});
    if (collection) points.back()["capacity"] = budget;
  }

  const ShardConfig shard = config.shard;
  const std::string scope =
      shard.count == 1 ? "" : absl::StrCat(" of shard ", shard.rank, " of ", shard.count);
  Report report{absl::StrCat(HumanCount(all.ids), " ids", scope, ", ", HumanCount(all.distinct),
                             " distinct; policy ", NameOf(policy), "\n\n"),
                {{"ids", all.ids},
                 {"distinct", all.distinct},
                 {"policy", NameOf(policy)},
                 {"points", points}}};
  if (collection) {
    Report tables = DescribeTables(config, traffic.tables);
    absl::StrAppend(&report.text, tables.text, "\n");
    report.json["tables"] = std::move(tables.json);
  }
  Report admission = DescribeAdmission(traffic);
  report.json["batch_size"] = traffic.batch_size;
  report.json["admission"] = std::move(admission.json);
  absl::StrAppend(&report.text, Columns(lines, "rrr"),
                  "\nThe first use of an id always misses, so no capacity passes ",
                  Percent(hit_ratio(all.distinct)), " on this trace.\n\n", admission.text);
  return report;
}

}  // namespace

Command PlanCommand() {
  return {"plan",
          "From a trace of ids, draw the hit ratio at each capacity, and what admission keeps",
          {{"CONFIG", "The TOML file of a collection or a table", Parameter::kRequired},
           {"IDS",
            "The ids in order of use, in a column for each table: delimited text, or a .npy file",
            Parameter::kRequired},
           ColumnFlag(),
           LimitFlag(),
           TextIdsFlag(),
           {"--batch-size", "Ids in a batch, over all tables; min_count counts a key's batches",
            Parameter::kOptional, "4096"},
           {.name = "--policy",
            .help = "The eviction policy, instead of the config's",
            .choices = {"adaptive", "lru", "lfu"}}},
          Plan};
}

}  // namespace embertier::cli
