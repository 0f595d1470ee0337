// `embertier inspect`: what a snapshot holds, or one of its rows.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "api/cli/commands.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/terminal.h"
#include "base/names.h"
#include "base/status.h"
#include "base/text.h"
#include "kernels/hash.h"

namespace embertier::cli {
namespace {

using snapshot::Manifest;
using snapshot::ShortName;

std::string KindText(const Manifest& manifest) {
  return absl::StrCat(manifest.schema.delta ? "delta of " + ShortName(manifest.parent) : "full",
                      manifest.incomplete ? ", incomplete" : "");
}

std::string WeightsText(const Manifest& manifest) {
  return absl::StrCat(manifest.schema.dim, " x ", NameOf(manifest.schema.dtype));
}

Report Summarize(const Manifest& manifest) {
  const snapshot::Schema& schema = manifest.schema;
  const uint64_t bytes = snapshot::PartBytes(manifest);
  size_t parts = 0;
  for (const snapshot::Share& share : manifest.shares) parts += share.parts.size();
  std::vector<Json> slots;
  slots.reserve(schema.slots.size());
  for (const Slot& slot : schema.slots) {
    slots.push_back({{"name", slot.name}, {"width", slot.width}});
  }
  const std::string id = ShortName(manifest.identity());
  const char* const initializer = NameOf(manifest.initializer.kind);
  return {
      Columns({{"snapshot", id},
               {"kind", KindText(manifest)},
               {"table", Printable(manifest.name)},
               {"rows", HumanCount(manifest.rows())},
               {"erased", HumanCount(manifest.erased())},
               {"weights", WeightsText(manifest)},
               {"optimizer", NameOf(manifest.optimizer.kind)},
               {"state", SlotNames(schema.slots)},
               {"initializer",
                manifest.seed ? absl::StrCat(initializer, ", seed ", *manifest.seed) : "not known"},
               {"step", HumanCount(manifest.step)},
               {"shards", HumanCount(manifest.shard_count) +
                              (manifest.placed_by_caller() ? ", by caller" : "")},
               {"parts", HumanCount(parts)},
               {"size", HumanBytes(bytes)}}),
      {{"id", id},
       {"delta", schema.delta},
       {"parent", schema.delta ? Json(ShortName(manifest.parent)) : Json()},
       {"incomplete", manifest.incomplete},
       {"name", manifest.name},
       {"rows", manifest.rows()},
       {"erased", manifest.erased()},
       {"dim", schema.dim},
       {"dtype", NameOf(schema.dtype)},
       {"optimizer", NameOf(manifest.optimizer.kind)},
       {"slots", slots},
       {"initializer", manifest.seed ? Json(initializer) : Json()},
       {"seed", manifest.seed ? Json(*manifest.seed) : Json()},
       {"step", manifest.step},
       {"shard_count", manifest.shard_count},
       {"shard_by", NameOf(manifest.shard_by)},
       {"parts", parts},
       {"bytes", bytes}}};
}

Report Summarize(const std::vector<SavedTable>& tables) {
  std::vector<std::vector<std::string>> lines = {
      {"table", "rows", "weights", "optimizer", "step", "size", "kind"}};
  Json entries = Json::array();
  uint64_t rows = 0;
  uint64_t bytes = 0;
  for (const auto& [name, folder, manifest] : tables) {
    const uint64_t own_bytes = snapshot::PartBytes(manifest);
    rows += manifest.rows();
    bytes += own_bytes;
    lines.push_back({Printable(name), HumanCount(manifest.rows()), WeightsText(manifest),
                     NameOf(manifest.optimizer.kind), HumanCount(manifest.step),
                     HumanBytes(own_bytes), KindText(manifest)});
    entries.push_back(Summarize(manifest).json);
    entries.back().update({{"name", name}, {"folder", folder.native()}});
  }
  return {
      absl::StrCat("a collection of ", Counted(tables.size(), "table"), ": ", Counted(rows, "row"),
                   ", ", HumanBytes(bytes), "\n\n", Columns(lines, "lrllrr")),
      {{"rows", rows}, {"bytes", bytes}, {"tables", entries}}};
}

Report DescribeRow(const snapshot::Schema& schema, const snapshot::Chunk& batch, size_t row) {
  std::vector<std::vector<std::string>> lines = {{"key", absl::StrCat(batch.keys[row])},
                                                 {"step", absl::StrCat(batch.steps[row])}};
  const auto show = [&lines](const std::string& name, std::span<const float> values) {
    std::vector<std::string> digits(values.size());
    Json numbers = Json::array();
    for (size_t i = 0; i < values.size(); ++i) {
      AppendFloat(digits[i], values[i]);
      // From its shortest digits: as a double, 0.1f is 0.10000000149011612.
      const bool plain = std::isfinite(values[i]) && digits[i] != "-0";
      numbers.push_back(plain ? Json::parse(digits[i]) : Json(values[i]));
    }
    lines.push_back({Printable(name), absl::StrJoin(digits, " ")});
    return numbers;
  };
  const Json weights = show("weights", batch.weights.subspan(row * schema.dim, schema.dim));
  Json state = Json::object();
  for (const Slot& slot : schema.slots) {
    const size_t at = row * schema.layout().state_dim + slot.offset;
    state[slot.name] = show("state." + slot.name, batch.state.subspan(at, slot.width));
  }
  return {Columns(lines),
          {{"key", batch.keys[row]},
           {"found", true},
           {"step", batch.steps[row]},
           {"weights", weights},
           {"state", state}}};
}

absl::StatusOr<Report> FindRow(const std::string& folder, const Manifest& manifest, Key key) {
  const auto absent = [key](bool erased) {
    return Report{
        absl::StrCat("key ", key, erased ? " is erased by this delta\n" : " is not in it\n"),
        {{"key", key}, {"found", false}, {"erased", erased}},
        !erased};
  };
  Report report = absent(false);
  const ShardConfig owner{static_cast<int>(WorkerOf(key, manifest.shard_count)),
                          manifest.shard_count};
  RETURN_IF_ERROR(ForEachBatch(
      "searching", folder, manifest, {owner, manifest.schema.slots},
      [&](const snapshot::Chunk& batch) {
        if (std::ranges::count(batch.erased, key) > 0) report = absent(true);
        if (const auto found = std::ranges::find(batch.keys, key); found != batch.keys.end()) {
          report = DescribeRow(manifest.schema, batch, found - batch.keys.begin());
        }
        return absl::OkStatus();
      }));
  return report;
}

absl::StatusOr<Report> Inspect(const Arguments& arguments) {
  const std::optional<Key> key = ParseKey(arguments.Text("--key"));
  if (arguments.Has("--key") && !key) {
    return UsageError(absl::StrCat("--key takes a 64-bit integer, not \"",
                                   Printable(arguments.Text("--key")), "\""));
  }
  const std::string folder = arguments.Text("SNAPSHOT");
  if (HoldsCollection(folder)) {
    if (key) return PointToTable(folder, "--key");
    ASSIGN_OR_RETURN(const std::vector<SavedTable> tables, ReadSavedTables(folder));
    return Summarize(tables);
  }
  ASSIGN_OR_RETURN(const SavedTable table, ReadSavedTable(folder));
  if (key) return FindRow(folder, table.manifest, *key);
  return Summarize(table.manifest);
}

}  // namespace

Command InspectCommand() {
  return {"inspect",
          "Describe a snapshot, or show one of its rows",
          {{"SNAPSHOT", "The snapshot's folder", Parameter::kRequired},
           {"--key", "Show this key's weights, optimizer state and step"}},
          Inspect};
}

}  // namespace embertier::cli
