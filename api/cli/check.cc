// embertier check: validates a config, probes its tiers and adds up its memory.
#include <algorithm>

#include "api/cli/commands.h"
#include "api/cli/terminal.h"
#include "base/names.h"
#include "base/status.h"
#include "embertier/table.h"
#include "engine/config/tables.h"
#include "engine/probe.h"
#include "kernels/row_spec.h"

namespace embertier::cli {
namespace {

std::string MemoryText(const Footprint::Tier& tier) {
  std::string text;
  const auto add = [&](uint64_t bytes, const char* what) {
    if (bytes != 0) absl::StrAppend(&text, text.empty() ? "" : " + ", HumanBytes(bytes), what);
  };
  add(tier.host_bytes, "");
  add(tier.host_bytes_per_key, " a key");
  add(tier.device_bytes, " on the GPU");
  return text.empty() ? "none" : text;
}

Json MemoryJson(const Footprint::Tier& tier) {
  return {{"host_bytes", tier.host_bytes},
          {"host_bytes_per_key", tier.host_bytes_per_key},
          {"device_bytes", tier.device_bytes}};
}

Json TableJson(const Config& table) {
  return {{"name", table.name},
          {"dim", table.dim},
          {"dtype", NameOf(table.dtype)},
          {"optimizer", NameOf(table.optimizer.kind)},
          {"row_bytes", RowSpec(table).layout.row_bytes()}};
}

Report DescribeTables(const Config& config, const Footprint& footprint) {
  const std::string name = config.name.empty() ? "" : " " + Quoted(config.name);
  const std::vector<Config> tables = ConfigsOfTables(config);
  if (config.tables.empty()) {
    return {absl::StrCat("table", name, ": dim ", config.dim, ", ", NameOf(config.dtype),
                         ", optimizer ", NameOf(config.optimizer.kind), "; ",
                         HumanCount(footprint.row_bytes), " bytes a row\n"),
            TableJson(tables.front())};
  }
  std::vector<std::vector<std::string>> lines = {
      {"table", "dim", "dtype", "optimizer", "bytes a row"}};
  std::vector<Json> entries;
  for (const Config& table : tables) {
    entries.push_back(TableJson(table));
    lines.push_back({Printable(table.name), HumanCount(table.dim), NameOf(table.dtype),
                     NameOf(table.optimizer.kind), HumanCount(entries.back()["row_bytes"])});
  }
  return {absl::StrCat("collection", name, ": ", Counted(tables.size(), "table"), "\n\n",
                       Columns(lines, "lrllr")),
          {{"name", config.name}, {"tables", entries}, {"row_bytes", footprint.row_bytes}}};
}

absl::StatusOr<Report> Check(const Arguments& arguments) {
  const std::string path = arguments.Text("CONFIG");
  ASSIGN_OR_RETURN(const Config config, LoadConfig(path));
  const absl::StatusOr<Footprint> footprint = EstimateFootprint(config);
  if (!footprint.ok()) return Within(path, footprint.status());

  Footprint::Tier total;
  std::vector<std::vector<std::string>> lines = {
      {"tier", config.tables.empty() ? "rows" : "widest rows", "memory", "state"}};
  std::vector<Json> tiers;
  std::string failures;
  for (const TierProbe& probe : ProbeTiers(config)) {
    const auto found = std::ranges::find(footprint->tiers, probe.name, &Footprint::Tier::name);
    const Footprint::Tier tier = found == footprint->tiers.end() ? Footprint::Tier() : *found;
    total.host_bytes += tier.host_bytes;
    total.host_bytes_per_key += tier.host_bytes_per_key;
    total.device_bytes += tier.device_bytes;

    const bool ok = probe.description.ok();
    const std::string state =
        ok ? *probe.description : std::string(probe.description.status().message());
    if (!ok) absl::StrAppend(&failures, probe.name, " failed: ", state, "\n");
    lines.push_back({probe.name, tier.rows == 0 ? "unbounded" : HumanCount(tier.rows),
                     MemoryText(tier), ok ? "ok: " + state : "FAILED"});
    tiers.push_back({{"name", probe.name},
                     {"ok", ok},
                     {ok ? "detail" : "error", state},
                     {"rows", tier.rows == 0 ? Json() : Json(tier.rows)},
                     {"memory", MemoryJson(tier)}});
  }

  const Report tables = DescribeTables(config, *footprint);
  Json json = {{"ok", failures.empty()}};
  json.update(tables.json);
  json.update({{"tiers", tiers}, {"memory", MemoryJson(total)}});
  return Report{
      absl::StrCat(tables.text, "\n", Columns(lines, "lr"), "\nmemory in all: ", MemoryText(total),
                   ", and scratch in proportion to a batch\n", failures),
      json, !failures.empty()};
}

}  // namespace

Command CheckCommand() {
  return {"check",
          "Validate a config, probe each tier, and print the memory that it will use",
          {{"CONFIG", "The TOML file of a collection or a table", Parameter::kRequired}},
          Check};
}

}  // namespace embertier::cli
