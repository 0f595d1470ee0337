// `embertier diff`: compares two snapshots key by key, however their rows are ordered or sharded.
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "api/cli/commands.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/spill.h"
#include "api/cli/terminal.h"
#include "base/names.h"
#include "base/status.h"

namespace embertier::cli {
namespace {

using snapshot::Manifest;

// Stands for a row. An erased key has a step that no row has.
struct Digest {
  uint64_t weights = 0;
  uint64_t state = 0;
  int64_t step = INT64_MIN;
};

// The keys that differ in one way.
struct Tally {
  static constexpr size_t kExamples = 5;

  void Add(Key key) {
    ++count;
    examples.insert(std::ranges::upper_bound(examples, key), key);
    if (examples.size() > kExamples) examples.pop_back();
  }

  const char* name;
  const char* label;
  uint64_t count = 0;
  std::vector<Key> examples = {};  // The lowest.
};

enum Difference { kOnlyInA, kOnlyInB, kWeights, kState, kSteps };
using Tallies = std::array<Tally, 5>;

// One that differs.
struct Setting {
  const char* name;  // As `inspect --json` has it.
  std::string text;
};

std::vector<Setting> CompareSettings(const Manifest& a, const Manifest& b) {
  std::vector<Setting> settings;
  const auto compare = [&settings](const char* name, const auto& in_a, const auto& in_b) {
    if (absl::StrCat(in_a) == absl::StrCat(in_b)) return;
    settings.push_back({name, absl::StrCat(in_a, " in A, ", in_b, " in B")});
  };
  compare("delta", a.schema.delta ? "delta" : "full", b.schema.delta ? "delta" : "full");
  compare("dim", a.schema.dim, b.schema.dim);
  compare("dtype", NameOf(a.schema.dtype), NameOf(b.schema.dtype));
  compare("optimizer", NameOf(a.optimizer.kind), NameOf(b.optimizer.kind));
  compare("slots", SlotNames(a.schema.slots), SlotNames(b.schema.slots));
  compare("step", a.step, b.step);
  if (a.seed && b.seed) {
    compare("seed", *a.seed, *b.seed);
    if (a.initializer != b.initializer) settings.push_back({"initializer", "differs"});
  }
  return settings;
}

std::vector<Slot> CommonSlots(const snapshot::Schema& a, const snapshot::Schema& b) {
  std::vector<Slot> common;
  size_t offset = 0;
  for (const Slot& slot : a.slots) {
    const auto other = std::ranges::find(b.slots, slot.name, &Slot::name);
    if (other == b.slots.end() || other->width != slot.width) continue;
    common.push_back({slot.name, offset, slot.width});
    offset += slot.width;
  }
  return common;
}

absl::Status AddDigests(const snapshot::Chunk& batch, size_t side, Spill& spill) {
  const auto add = [&](Key key, const Digest& digest) {
    const absl::Status status = spill.Add(key, side, reinterpret_cast<const std::byte*>(&digest));
    return absl::IsResourceExhausted(status)
               ? WithAdvice(status, "make room, or set TMPDIR to a folder on another disk")
               : status;
  };
  for (const Key key : batch.erased) RETURN_IF_ERROR(add(key, {}));
  for (size_t i = 0; i < batch.keys.size(); ++i) {
    const auto hash = [&](std::span<const float> all) {
      const size_t width = all.size() / batch.keys.size();
      return XXH3_64bits(all.data() + i * width, width * sizeof(float));
    };
    RETURN_IF_ERROR(add(batch.keys[i], {hash(batch.weights), hash(batch.state), batch.steps[i]}));
  }
  return absl::OkStatus();
}

// In each group, the records of A come before those of B.
absl::Status CompareDigests(Spill& spill, Tallies& tallies) {
  Progress progress("comparing");
  for (size_t group = 0; group < spill.groups(); ++group) {
    RETURN_IF_ERROR(CheckInterrupt());
    absl::flat_hash_map<Key, Digest> unmatched;
    RETURN_IF_ERROR(spill.Drain(group, [&](Key key, size_t side, const std::byte* payload) {
      Digest digest;
      std::memcpy(&digest, payload, sizeof(digest));
      if (side == 0) {
        unmatched[key] = digest;
      } else if (const auto node = unmatched.extract(key); node.empty()) {
        tallies[kOnlyInB].Add(key);
      } else {
        if (node.mapped().weights != digest.weights) tallies[kWeights].Add(key);
        if (node.mapped().state != digest.state) tallies[kState].Add(key);
        if (node.mapped().step != digest.step) tallies[kSteps].Add(key);
      }
    }));
    for (const auto& entry : unmatched) tallies[kOnlyInA].Add(entry.first);
    progress.Update(group + 1, spill.groups());
  }
  return absl::OkStatus();
}

Report Summarize(const std::vector<Setting>& settings, const Tallies& tallies, uint64_t rows) {
  std::string text;
  std::vector<Json> names;
  for (const Setting& setting : settings) {
    absl::StrAppend(&text, setting.name, ": ", setting.text, "\n");
    names.emplace_back(setting.name);
  }
  Json json = {{"same", true}, {"settings", names}};
  for (const Tally& tally : tallies) {
    json[tally.name] = {{"count", tally.count}, {"keys", tally.examples}};
    if (tally.count == 0) continue;
    absl::StrAppend(&text, tally.label, ": ", HumanCount(tally.count), " (");
    for (const Key key : tally.examples) {
      absl::StrAppend(&text, key == tally.examples[0] ? "" : ", ", key);
    }
    text += tally.count > tally.examples.size() ? ", ...)\n" : ")\n";
  }
  const bool same = text.empty();
  json["same"] = same;
  if (same) text = absl::StrCat("the same: ", HumanCount(rows), " rows\n");
  return {text, json, !same};
}

absl::StatusOr<Report> DiffTables(const SavedTable& in_a, const SavedTable& in_b) {
  const Manifest& a = in_a.manifest;
  const Manifest& b = in_b.manifest;
  const char* const scratch = std::getenv("TMPDIR");
  Spill spill(scratch != nullptr && *scratch != '\0' ? scratch : "/tmp", sizeof(Digest),
              (a.rows() + a.erased()) * 2 * (sizeof(Key) + sizeof(Digest)));
  for (const size_t side : {0, 1}) {
    const SavedTable& table = side == 0 ? in_a : in_b;
    RETURN_IF_ERROR(
        ForEachBatch("reading " + Printable(table.folder), table.folder, table.manifest,
                     {.slots = CommonSlots(a.schema, b.schema)},
                     [&](const snapshot::Chunk& batch) { return AddDigests(batch, side, spill); }));
  }
  Tallies tallies = {{{"only_in_a", "keys only in A"},
                      {"only_in_b", "keys only in B"},
                      {"weights", "keys with other weights"},
                      {"state", "keys with other optimizer state"},
                      {"steps", "keys last written at another step"}}};
  RETURN_IF_ERROR(CompareDigests(spill, tallies));
  return Summarize(CompareSettings(a, b), tallies, a.rows());
}

absl::StatusOr<Report> DiffCollections(const std::string& a, const std::string& b) {
  ASSIGN_OR_RETURN(const std::vector<SavedTable> in_a, ReadSavedTables(a));
  ASSIGN_OR_RETURN(const std::vector<SavedTable> in_b, ReadSavedTables(b));
  std::map<std::string, std::array<const SavedTable*, 2>> pairs;
  for (const SavedTable& table : in_a) pairs[table.name][0] = &table;
  for (const SavedTable& table : in_b) pairs[table.name][1] = &table;

  std::string text;
  std::array<std::vector<std::string>, 2> only;
  Json entries = Json::array();
  uint64_t rows = 0;
  for (const auto& [name, pair] : pairs) {
    if (pair[0] == nullptr || pair[1] == nullptr) {
      only[pair[0] == nullptr ? 1 : 0].push_back(name);
      text += AboutTable(name, pair[0] == nullptr ? "only in B" : "only in A");
      continue;
    }
    ASSIGN_OR_RETURN(const Report report, DiffTables(*pair[0], *pair[1]));
    rows += pair[0]->manifest.rows();
    entries.push_back({{"name", name}});
    entries.back().update(report.json);
    if (report.failed) text += AboutTable(name, report.text);
  }
  const bool same = text.empty();
  if (same) {
    text = absl::StrCat("the same: ", Counted(pairs.size(), "table"), ", ", Counted(rows, "row"),
                        "\n");
  }
  return Report{text,
                {{"same", same},
                 {"tables_only_in_a", only[0]},
                 {"tables_only_in_b", only[1]},
                 {"tables", entries}},
                !same};
}

absl::StatusOr<Report> Diff(const Arguments& arguments) {
  CatchInterrupts();
  const std::string a = arguments.Text("A");
  const std::string b = arguments.Text("B");
  if (HoldsCollection(a) && HoldsCollection(b)) return DiffCollections(a, b);
  std::vector<SavedTable> tables;
  for (const std::string& folder : {a, b}) {
    if (HoldsCollection(folder)) continue;
    ASSIGN_OR_RETURN(tables.emplace_back(), ReadSavedTable(folder));
  }
  if (tables.size() == 2) return DiffTables(tables[0], tables[1]);
  return PointToTable(HoldsCollection(a) ? a : b, "a comparison with a table");
}

}  // namespace

Command DiffCommand() {
  return {
      "diff",
      "Compare two snapshots bit for bit; exits with 1 if they differ",
      {{"A", "A snapshot's folder", Parameter::kRequired}, {"B", "Another", Parameter::kRequired}},
      Diff};
}

}  // namespace embertier::cli
