// embertier bench: times a workload on each tier of a config alone, and on all of them together.
#include <algorithm>
#include <chrono>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "api/cli/commands.h"
#include "api/cli/scratch_table.h"
#include "api/cli/terminal.h"
#include "api/cli/trace.h"
#include "api/cli/workload.h"
#include "base/log.h"
#include "base/status.h"
#include "embertier/collection.h"
#include "engine/config/tables.h"
#include "engine/gpu/gpu_pipeline.h"

namespace embertier::cli {
namespace {

using Clock = std::chrono::steady_clock;

bool Trains(const Config& table) {
  const OptimizerKind kind = table.optimizer.kind;
  return kind != OptimizerKind::kNone && kind != OptimizerKind::kExternal;
}

struct Row {
  size_t table = 0;
  Key key = 0;
};

struct Batch {
  std::vector<Feature> features;  // One for each table that has a key; those that train come first.
  std::vector<Key> keys;
};

struct Workload {
  std::string kind;  // "lookup", "train" or "upsert".
  std::vector<Config> tables;
  uint64_t keys = 0;  // These two count over all tables.
  uint64_t batch = 0;
  uint64_t batches = 0;  // Timed, after a quarter as many that are not.
  bool prefetch = false;
  double zipf = 0;
  std::vector<Row> trace_rows;        // The distinct ids of a trace, if there is one.
  std::vector<uint32_t> trace_ranks;  // The trace, as indices into them.

  uint64_t warm_ups() const { return (batches + 3) / 4; }
  Row RowOf(uint64_t rank) const {
    return trace_rows.empty() ? Row{rank % tables.size(), KeyOfRank(rank)} : trace_rows[rank];
  }

  Batch ByTable(std::vector<Row>& rows) const {
    std::ranges::stable_sort(
        rows, {}, [&](const Row& row) { return std::pair(!Trains(tables[row.table]), row.table); });
    Batch sorted;
    sorted.keys.reserve(rows.size());
    for (const Row& row : rows) {
      if (sorted.keys.empty() || sorted.features.back().table != row.table) {
        sorted.features.push_back({row.table, 0});
      }
      ++sorted.features.back().keys;
      sorted.keys.push_back(row.key);
    }
    return sorted;
  }

  // Every batch, over the first `count` keys. The tables take turns. A short trace repeats.
  std::vector<Batch> Draw(uint64_t count) const {
    const uint64_t used = std::min<uint64_t>(tables.size(), count);
    KeySampler sampler(count / used, zipf, 1);
    std::vector<Batch> drawn(warm_ups() + batches);
    std::vector<Row> rows(batch);
    uint64_t done = 0;
    for (Batch& each : drawn) {
      for (Row& row : rows) {
        row = RowOf(trace_rows.empty() ? sampler.NextRank() * used + done % used
                                       : trace_ranks[done % trace_ranks.size()] % count);
        ++done;
      }
      each = ByTable(rows);
    }
    return drawn;
  }

  size_t Floats(std::span<const Feature> features) const {
    size_t floats = 0;
    for (const Feature& feature : features) floats += feature.keys * tables[feature.table].dim;
    return floats;
  }
  size_t widest() const { return std::ranges::max_element(tables, {}, &Config::dim)->dim; }
};

struct Layout {
  std::string name;
  Config config;
  uint64_t keys = 0;
};

struct Result {
  std::vector<double> seconds;   // Of each batch, sorted.
  std::vector<TierStats> tiers;  // Their counters cover the timed batches.

  double Quantile(double share) const {
    return seconds[static_cast<size_t>(share * static_cast<double>(seconds.size()))];
  }
  double KeysPerSecond(uint64_t batch) const {
    return static_cast<double>(batch * seconds.size()) /
           std::accumulate(seconds.begin(), seconds.end(), 0.0);
  }
};

absl::Status UseTrace(const Arguments& arguments, const Config& config, Workload& workload) {
  ASSIGN_OR_RETURN(const Trace trace, ReadTrace(arguments.Text("--ids"), config, arguments));
  std::vector<absl::flat_hash_map<Key, uint32_t>> ranks(workload.tables.size());
  workload.trace_ranks.reserve(trace.ids.size());
  for (size_t i = 0; i < trace.ids.size(); ++i) {
    const Row row{trace.TableOf(i), trace.ids[i]};
    const auto [rank, added] = ranks[row.table].try_emplace(row.key, workload.trace_rows.size());
    if (added) workload.trace_rows.push_back(row);
    workload.trace_ranks.push_back(rank->second);
  }
  workload.keys = workload.trace_rows.size();
  return absl::OkStatus();
}

absl::StatusOr<Workload> ReadWorkload(const Arguments& arguments, const Config& config) {
  constexpr uint64_t kMaxItems = uint64_t{1} << 28;
  Workload workload{.kind = arguments.Text("--workload"),
                    .tables = ConfigsOfTables(config),
                    .prefetch = !arguments.Has("--no-prefetch")};
  const bool trains = std::ranges::any_of(workload.tables, Trains);
  if (workload.kind.empty()) workload.kind = trains && !config.read_only ? "train" : "lookup";
  if (workload.kind == "train" && !trains) {
    return UsageError("--workload train needs an [optimizer] that the table runs itself");
  }
  ASSIGN_OR_RETURN(workload.keys, arguments.Count("--keys", 1, uint64_t{1} << 40));
  ASSIGN_OR_RETURN(workload.batch,
                   arguments.Count("--batch-size", 1, kMaxItems / workload.widest()));
  ASSIGN_OR_RETURN(workload.batches, arguments.Count("--batches", 1, kMaxItems / workload.batch));
  ASSIGN_OR_RETURN(workload.zipf, arguments.Real("--zipf", 0, 10));
  if (arguments.Has("--ids")) {
    RETURN_IF_ERROR(UseTrace(arguments, config, workload));
  } else if (arguments.Has("--column") || arguments.Has("--text-ids")) {
    return UsageError(arguments.Has("--column") ? "--column needs --ids"
                                                : "--text-ids needs --ids");
  }
  return workload;
}

// Each tier alone, if there are several, and then all of them.
absl::StatusOr<std::vector<Layout>> Layouts(const Config& config, const Workload& workload) {
  ASSIGN_OR_RETURN(const Footprint footprint, EstimateFootprint(config));
  // A tier is full a little before its last row, since keys do not spread evenly.
  const auto keys_within = [&](const Footprint::Tier& tier) {
    return tier.rows == 0 ? workload.keys : std::min(workload.keys, tier.rows - tier.rows / 5);
  };
  std::vector<Layout> layouts;
  std::vector<std::string> names;
  for (const Footprint::Tier& tier : footprint.tiers) {
    names.push_back(tier.name);
    if (footprint.tiers.size() == 1) break;
    Layout alone{tier.name, config, keys_within(tier)};
    if (tier.name != "gpu") alone.config.gpu.reset();
    if (tier.name != "redis") alone.config.redis.reset();
    if (tier.name != "ssd") alone.config.ssd.reset();
    // Every table has a host tier: the home of a GPU, and the way in to a store.
    if (tier.name == "gpu") {
      alone.config.host = {.rows = alone.keys * 2};
    } else if (tier.name != "host") {
      alone.config.host = {.rows = std::clamp<uint64_t>(alone.keys / 64, 1, workload.batch)};
    }
    layouts.push_back(std::move(alone));
  }
  layouts.push_back({absl::StrJoin(names, "+"), config, keys_within(footprint.tiers.back())});
  return layouts;
}

absl::Status Upsert(Collection& collection, const Batch& batch, std::span<const float> rows) {
  std::span<const Key> keys = batch.keys;
  for (const Feature& feature : batch.features) {
    Table& table = collection.table(feature.table);
    RETURN_IF_ERROR(table.Upsert(keys.first(feature.keys), rows.first(feature.keys * table.dim())));
    keys = keys.subspan(feature.keys);
    rows = rows.subspan(feature.keys * table.dim());
  }
  return absl::OkStatus();
}

absl::Status Update(Collection& collection, const Workload& workload, const Batch& batch,
                    std::span<const float> grads) {
  std::span<const Feature> features = batch.features;
  size_t keys = batch.keys.size();
  while (!features.empty() && !Trains(workload.tables[features.back().table])) {
    keys -= features.back().keys;
    features = features.first(features.size() - 1);
  }
  return collection.ApplyGradients(features, std::span(batch.keys).first(keys),
                                   grads.first(workload.Floats(features)));
}

absl::Status Fill(Collection& collection, const Layout& layout, const Workload& workload) {
  const size_t dim = workload.widest();
  const size_t batch = std::max<size_t>((size_t{1} << 20) / dim, 1);
  std::vector<Row> rows;
  std::vector<float> values;
  Progress progress(layout.name + ": filling");
  for (uint64_t done = 0; done < layout.keys; done += rows.size()) {
    rows.resize(std::min<uint64_t>(batch, layout.keys - done));
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = workload.RowOf(done + i);
    values.resize(rows.size() * dim);
    // Noise, so that no store gains from compression.
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(Mix64(done * dim + i) >> 40) * 0x1p-24F;
    }
    RETURN_IF_ERROR(Upsert(collection, workload.ByTable(rows), values));
    RETURN_IF_ERROR(CheckInterrupt());
    progress.Update(done, layout.keys);
  }
  return collection.Flush();
}

absl::Status Measure(Collection& collection, const Layout& layout, const Workload& workload,
                     Result& result) {
  RETURN_IF_ERROR(Fill(collection, layout, workload));
  const std::vector<Batch> drawn = workload.Draw(layout.keys);
  std::vector<float> rows(workload.batch * workload.widest());
  const std::vector<float> values(rows.size(), 0.01F);
  const bool prefetch = workload.prefetch && workload.kind != "upsert" && layout.name != "host";
  const uint64_t count = workload.warm_ups() + workload.batches;
  std::shared_ptr<PendingPrefetch> pending;
  Stats before;
  Progress progress(layout.name + ": running");
  for (uint64_t i = 0; i < count; ++i) {
    if (i == workload.warm_ups()) {
      ASSIGN_OR_RETURN(before, collection.GetStats());
    }
    const Batch& batch = drawn[i];
    const Batch& next = drawn[(i + 1) % count];
    const std::span<float> read = std::span(rows).first(workload.Floats(batch.features));
    const Clock::time_point start = Clock::now();
    if (pending) RETURN_IF_ERROR(pending->Wait());
    if (prefetch) {
      ASSIGN_OR_RETURN(pending, collection.Prefetch(next.features, next.keys));
    }
    RETURN_IF_ERROR(workload.kind == "upsert"
                        ? Upsert(collection, batch, values)
                        : collection.Lookup(batch.features, batch.keys, read));
    if (workload.kind == "train") RETURN_IF_ERROR(Update(collection, workload, batch, values));
    const std::chrono::duration<double> took = Clock::now() - start;
    if (i >= workload.warm_ups()) result.seconds.push_back(took.count());
    RETURN_IF_ERROR(CheckInterrupt());
    progress.Update(i, count);
  }

  std::ranges::sort(result.seconds);
  ASSIGN_OR_RETURN(const Stats after, collection.GetStats());
  result.tiers = after.tiers;
  for (size_t i = 0; i < result.tiers.size(); ++i) {
    for (const auto counter : {&TierStats::hits, &TierStats::misses, &TierStats::evictions,
                               &TierStats::bytes_read, &TierStats::bytes_written}) {
      result.tiers[i].*counter -= before.tiers[i].*counter;
    }
  }
  return absl::OkStatus();
}

Json ToJson(const Layout& layout, const Workload& workload, const Result& result) {
  std::vector<Json> tiers;
  tiers.reserve(result.tiers.size());
  for (const TierStats& tier : result.tiers) {
    tiers.push_back({{"name", tier.name},
                     {"detail", tier.detail},
                     {"hits", tier.hits},
                     {"misses", tier.misses},
                     {"evictions", tier.evictions},
                     {"bytes_read", tier.bytes_read},
                     {"bytes_written", tier.bytes_written}});
  }
  return {{"name", layout.name},
          {"keys", layout.keys},
          {"keys_per_second", result.KeysPerSecond(workload.batch)},
          {"batch_seconds",
           {{"p50", result.Quantile(0.5)},
            {"p90", result.Quantile(0.9)},
            {"p99", result.Quantile(0.99)}}},
          {"tiers", tiers}};
}

std::vector<std::string> ToLine(const Layout& layout, const Workload& workload,
                                const Result& result) {
  return {layout.name, HumanCount(layout.keys),
          HumanCount(static_cast<uint64_t>(result.KeysPerSecond(workload.batch))),
          HumanSeconds(result.Quantile(0.5)), HumanSeconds(result.Quantile(0.99))};
}

std::string TierText(const Layout& layout, const Result& result) {
  std::vector<std::vector<std::string>> lines = {
      {"within " + layout.name, "hits", "misses", "hit ratio", "read", "written"}};
  for (const TierStats& tier : result.tiers) {
    const auto asked = static_cast<double>(tier.hits + tier.misses);
    lines.push_back({tier.name, HumanCount(tier.hits), HumanCount(tier.misses),
                     asked == 0 ? "-" : Percent(static_cast<double>(tier.hits) / asked),
                     HumanBytes(tier.bytes_read), HumanBytes(tier.bytes_written), tier.detail});
  }
  return Columns(lines, "lrrrrr");
}

absl::StatusOr<Report> Bench(const Arguments& arguments) {
  ASSIGN_OR_RETURN(Config config, LoadConfig(arguments.Text("CONFIG")));
  ASSIGN_OR_RETURN(const Workload workload, ReadWorkload(arguments, config));
  // The scratch table must be filled. Lookups in a read-only table move no optimizer state.
  if (config.read_only && workload.kind != "train") {
    config.optimizer = {};
    for (TableConfig& table : config.tables) table.optimizer.reset();
  }
  config.read_only = false;
  // A table would go on without its GPU, and the host's speed would pass for the GPU's.
  if (config.gpu && std::exchange(config.gpu->optional, false) &&
      absl::IsUnavailable(ProbeGpu(*config.gpu).status())) {
    LogWarning("going on without the optional GPU tier, since there is no GPU");
    config.gpu.reset();
  }
  std::filesystem::path folder = arguments.Text("--scratch");
  if (config.ssd && folder.empty()) {
    ASSIGN_OR_RETURN(folder, FolderBeside(config.ssd->path));
  }
  ASSIGN_OR_RETURN(const std::vector<Layout> layouts, Layouts(config, workload));

  CatchInterrupts();
  std::vector<std::vector<std::string>> lines = {
      {"tiers", "keys", "keys/s", "batch p50", "batch p99"}};
  std::vector<Json> runs;
  std::string details;
  for (const Layout& layout : layouts) {
    const bool whole_stack = &layout == &layouts.back();
    Result result;
    absl::Status status = WithScratchTables(layout.config, folder, [&](Collection& collection) {
      return Measure(collection, layout, workload, result);
    });
    if (status.ok()) {
      lines.push_back(ToLine(layout, workload, result));
      runs.push_back(ToJson(layout, workload, result));
      if (whole_stack) details.insert(0, TierText(layout, result));
    } else if (whole_stack || Interrupted()) {
      return status;
    } else {
      // A Redis server that may evict can cache for an SSD tier, yet not stand alone.
      absl::StrAppend(&details, "\n", layout.name, " alone did not run: ", status.message(), "\n");
      runs.push_back({{"name", layout.name}, {"error", Std(status.message())}});
    }
  }

  const std::string source =
      arguments.Has("--ids") ? "the trace" : absl::StrFormat("Zipf %g", workload.zipf);
  const std::string spread =
      config.tables.empty() ? "" : ", over " + Counted(config.tables.size(), "table");
  return Report{absl::StrCat(workload.kind, ": ", HumanCount(workload.batches), " batches of ",
                             HumanCount(workload.batch), " keys from ", source, spread, "\n\n",
                             Columns(lines, "lrrrr"), "\n", details),
                {{"workload", workload.kind},
                 {"batch_size", workload.batch},
                 {"batches", workload.batches},
                 {"runs", runs}}};
}

}  // namespace

Command BenchCommand() {
  constexpr Parameter::Kind kOptional = Parameter::kOptional;
  return {"bench",
          "Time a workload on scratch tables: on each tier alone, then on all together",
          {{"CONFIG", "The TOML file of a collection or a table; its data is never touched",
            Parameter::kRequired},
           {.name = "--workload",
            .help = "What each batch does; train (lookup, then gradients) if the table can",
            .choices = {"train", "lookup", "upsert"}},
           {"--keys", "Distinct keys to draw from, over all tables", kOptional, "1M"},
           {"--zipf", "Their skew; 0 is uniform", kOptional, "1.05"},
           {.name = "--ids",
            .help = "A trace to replay instead: delimited text, or a .npy file",
            .path = true},
           ColumnFlag(),
           LimitFlag(),
           TextIdsFlag(),
           {"--batch-size", "Keys in a batch, over all tables", kOptional, "4096"},
           {"--batches", "Batches to time", kOptional, "400"},
           {"--no-prefetch", "Do not prefetch one batch ahead", Parameter::kSwitch},
           {.name = "--scratch",
            .help = "A folder for the scratch SSD tier; by default beside the config's",
            .path = true}},
          Bench};
}

}  // namespace embertier::cli
