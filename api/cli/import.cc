// `embertier import`: turns the files of TFRA or HierarchicalKV into a snapshot.
#include <algorithm>
#include <cstring>
#include <deque>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "api/cli/commands.h"
#include "api/cli/foreign_files.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/spill.h"
#include "api/cli/terminal.h"
#include "base/file.h"
#include "base/log.h"
#include "base/names.h"
#include "base/status.h"
#include "engine/snapshot/collection.h"
#include "kernels/half.h"

namespace embertier::cli {
namespace {

constexpr size_t kReadBytes = size_t{1} << 20;
constexpr size_t kIndexBytesPerKey = 48;

// How the source's arrays are laid out.
struct Encoding {
  size_t value_bytes() const { return dtype == DType::kFloat32 ? 4 : 2; }

  size_t key_bytes = 0;
  DType dtype = DType::kFloat32;
  size_t dim = 0;  // 0 until a shard with keys has shown it.
};

absl::StatusOr<uint64_t> SizeOf(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kRead));
  return file.Size();
}

// Counts the keys. The files record no dim, so their sizes must agree on one.
absl::StatusOr<uint64_t> Measure(const ForeignShard& shard, Encoding& encoding) {
  ASSIGN_OR_RETURN(const uint64_t key_bytes, SizeOf(shard.keys));
  ASSIGN_OR_RETURN(const uint64_t value_bytes, SizeOf(shard.values));
  const char* const advice = "; it is cut short, or --dim, --dtype or --key-dtype is wrong";
  if (key_bytes % encoding.key_bytes != 0) {
    return absl::DataLossError(absl::StrCat(shard.keys.native(), " has ", key_bytes,
                                            " bytes, which do not divide into keys of ",
                                            encoding.key_bytes, advice));
  }
  const uint64_t keys = key_bytes / encoding.key_bytes;
  if (keys == 0 && value_bytes == 0) return 0;
  const uint64_t column_bytes = keys * encoding.value_bytes();
  const uint64_t dim =
      keys == 0 || value_bytes % column_bytes != 0 ? 0 : value_bytes / column_bytes;
  if (dim == 0 || dim > snapshot::kMaxDim || (encoding.dim != 0 && dim != encoding.dim)) {
    return absl::DataLossError(absl::StrCat(
        shard.values.native(), " has ", value_bytes, " bytes, which do not divide into ", keys,
        " rows of ", encoding.dim == 0 ? "" : absl::StrCat(encoding.dim, " "),
        NameOf(encoding.dtype), " values", advice));
  }
  encoding.dim = dim;
  return keys;
}

OptimizerKind OptimizerOf(const std::vector<Slot>& slots) {
  const std::string names = SlotNames(slots);
  if (slots.empty()) return OptimizerKind::kNone;
  if (names == "m, v") return OptimizerKind::kAdam;
  if (names == "accumulator") return OptimizerKind::kAdagrad;
  return names == "accumulator, linear" ? OptimizerKind::kFtrl : OptimizerKind::kExternal;
}

// Joins the weights and the slots by key. Source 0 is the weights, and source i + 1 is slot i.
class Importer {
 public:
  Importer(ForeignTable table, Encoding encoding, int64_t step, float initial_accumulator)
      : table_(std::move(table)), encoding_(encoding), initial_accumulator_(initial_accumulator) {
    manifest_.name = table_.name;
    manifest_.step = step;
    sources_.push_back({&table_.weights});
    for (const auto& [name, shards] : table_.slots) sources_.push_back({&shards});
  }

  // Comes first, and reads only the files' sizes.
  absl::StatusOr<snapshot::Writers::Target> Plan(TableId id, const std::filesystem::path& folder) {
    RETURN_IF_ERROR(FindLayout());
    return snapshot::Writers::Target{id, folder, manifest_, {.expected_rows = sources_[0].records}};
  }

  absl::StatusOr<Report> Run(const std::filesystem::path& folder, snapshot::Writer& writer) {
    const RowLayout layout = manifest_.schema.layout();
    const uint64_t rows = sources_[0].records;
    Spill spill(folder, layout.weight_bytes(), rows * (layout.row_bytes() + kIndexBytesPerKey));
    for (size_t source = 0; source < sources_.size(); ++source) {
      RETURN_IF_ERROR(snapshot::OrElsewhere(Read(source, spill)));
    }
    Progress progress("writing");
    for (size_t group = 0; group < spill.groups(); ++group) {
      RETURN_IF_ERROR(CheckInterrupt());
      RETURN_IF_ERROR(Join(spill, group, writer));
      progress.Update(rows_, rows);
    }
    joined_ = std::vector<std::byte>();
    return Summarize();
  }

 private:
  struct Source {
    const std::vector<ForeignShard>* shards;
    uint64_t records = 0;
    uint64_t matched = 0;  // Distinct keys that have weights too.
    uint64_t orphans = 0;  // Records of keys that have none.
  };

  absl::Status FindLayout() {
    for (Source& source : sources_) {
      for (const ForeignShard& shard : *source.shards) {
        ASSIGN_OR_RETURN(const uint64_t keys, Measure(shard, encoding_));
        source.records += keys;
      }
    }
    const size_t dim = encoding_.dim;
    if (dim == 0)
      return UsageError(absl::StrCat("the table ", Quoted(table_.name),
                                     " is empty, so its dim does not show; give --dim"));
    manifest_.schema = {dim, encoding_.dtype};
    std::vector<Slot>& slots = manifest_.schema.slots;
    for (const auto& [name, shards] : table_.slots) {
      slots.push_back({FromTfraSlot(name), slots.size() * dim, dim});
    }
    manifest_.optimizer.kind = OptimizerOf(slots);

    const RowLayout layout = manifest_.schema.layout();
    blank_row_.resize(layout.row_bytes());
    RowLayout::Meta(blank_row_.data()).step = manifest_.step;
    for (const Slot& slot : slots) {
      if (slot.name != "accumulator") continue;
      std::fill_n(layout.State(blank_row_.data()) + slot.offset, dim, initial_accumulator_);
    }
    return absl::OkStatus();
  }

  Key KeyAt(const std::vector<std::byte>& keys, size_t index) const {
    if (encoding_.key_bytes == sizeof(Key)) return reinterpret_cast<const Key*>(keys.data())[index];
    return reinterpret_cast<const int32_t*>(keys.data())[index];
  }

  absl::Status Read(size_t source, Spill& spill) {
    Progress progress("reading " +
                      (source == 0 ? "weights" : manifest_.schema.slots[source - 1].name));
    const size_t width = manifest_.schema.layout().weight_bytes();
    const size_t most = std::max<size_t>(1, kReadBytes / (width + sizeof(Key)));
    std::vector<std::byte> keys;
    std::vector<std::byte> values;
    uint64_t done = 0;
    for (const ForeignShard& shard : *sources_[source].shards) {
      ASSIGN_OR_RETURN(const uint64_t total, Measure(shard, encoding_));
      ASSIGN_OR_RETURN(const File key_file, File::Open(shard.keys, File::Mode::kRead));
      ASSIGN_OR_RETURN(const File value_file, File::Open(shard.values, File::Mode::kRead));
      for (uint64_t first = 0; first < total; first += most) {
        RETURN_IF_ERROR(CheckInterrupt());
        const size_t count = std::min<uint64_t>(most, total - first);
        keys.resize(count * encoding_.key_bytes);
        values.resize(count * width);
        RETURN_IF_ERROR(key_file.ReadAt(first * encoding_.key_bytes, keys));
        RETURN_IF_ERROR(value_file.ReadAt(first * width, values));
        for (size_t i = 0; i < count; ++i) {
          RETURN_IF_ERROR(spill.Add(KeyAt(keys, i), source, &values[i * width]));
        }
        progress.Update(done += count, sources_[source].records);
      }
    }
    return absl::OkStatus();
  }

  void CopyState(const std::byte* values, float* state) const {
    if (encoding_.dtype == DType::kFloat32) {
      std::memcpy(state, values, encoding_.dim * sizeof(float));
      return;
    }
    const auto* halves = reinterpret_cast<const uint16_t*>(values);
    for (size_t i = 0; i < encoding_.dim; ++i) state[i] = Widen(encoding_.dtype, halves[i]);
  }

  // Records come source by source, and a later one replaces an earlier one of its key.
  absl::Status Join(Spill& spill, size_t group, snapshot::Writer& writer) {
    struct Place {
      size_t row;
      size_t last_source;
    };
    const RowLayout layout = manifest_.schema.layout();
    absl::flat_hash_map<Key, Place> places;
    std::vector<Key> keys;
    joined_.clear();
    RETURN_IF_ERROR(spill.Drain(group, [&](Key key, size_t source, const std::byte* values) {
      auto place = places.find(key);
      if (place == places.end() && source > 0) {
        ++sources_[source].orphans;
        return;
      }
      if (place == places.end()) {
        place = places.emplace(key, Place{keys.size(), 0}).first;
        keys.push_back(key);
        joined_.insert(joined_.end(), blank_row_.begin(), blank_row_.end());
      }
      std::byte* row = &joined_[place->second.row * layout.row_bytes()];
      if (source == 0) {
        std::memcpy(RowLayout::Weights(row), values, layout.weight_bytes());
        return;
      }
      CopyState(values, layout.State(row) + manifest_.schema.slots[source - 1].offset);
      if (std::exchange(place->second.last_source, source) != source) ++sources_[source].matched;
    }));
    rows_ += keys.size();
    return writer.Append(keys, joined_.data());
  }

  Report Summarize() const {
    const snapshot::Schema& schema = manifest_.schema;
    const uint64_t repeated = sources_[0].records - rows_;
    std::string text =
        absl::StrCat("imported ", HumanCount(rows_), " rows of ", schema.dim, " x ",
                     NameOf(schema.dtype), "; optimizer state: ", SlotNames(schema.slots), "\n");
    const auto note = [&text](uint64_t count, const std::string& what) {
      if (count > 0) absl::StrAppend(&text, what, ": ", HumanCount(count), "\n");
    };
    note(repeated, "rows replaced by a later row of the same key");
    std::vector<Json> slots;
    for (size_t i = 0; i < schema.slots.size(); ++i) {
      const std::string& name = schema.slots[i].name;
      const Source& source = sources_[i + 1];
      const uint64_t lacking = rows_ - source.matched;
      note(lacking, absl::StrCat("keys without slot ", name, ", which got its initial value"));
      note(source.orphans, absl::StrCat("rows of slot ", name, " without weights, left out"));
      slots.push_back({{"name", name},
                       {"keys_without_slot", lacking},
                       {"rows_without_weights", source.orphans}});
    }
    return {text,
            {{"name", manifest_.name},
             {"rows", rows_},
             {"dim", schema.dim},
             {"dtype", NameOf(schema.dtype)},
             {"optimizer", NameOf(manifest_.optimizer.kind)},
             {"repeated", repeated},
             {"slots", slots}}};
  }

  const ForeignTable table_;
  Encoding encoding_;
  const float initial_accumulator_;
  snapshot::Manifest manifest_;
  std::vector<Source> sources_;
  std::vector<std::byte> blank_row_;
  std::vector<std::byte> joined_;
  uint64_t rows_ = 0;
};

absl::StatusOr<ForeignModel> FindSource(const Arguments& arguments) {
  const std::string source = arguments.Text("SOURCE");
  if (arguments.Has("--all")) return FindTfraTables(source);
  if (arguments.Text("--from") == "tfra") return FindTfraTable(source, arguments.Text("--table"));
  ASSIGN_OR_RETURN(ForeignTable table, FindHkvTable(source, arguments.Text("--values")));
  table.name = arguments.Text("--table");
  return ForeignModel{{table}};
}

Report SummarizeCollection(const std::vector<Report>& tables) {
  Report report{"", {{"rows", 0}}};
  uint64_t rows = 0;
  for (const Report& table : tables) {
    report.text += AboutTable(table.json["name"], table.text);
    rows += table.json["rows"].get<uint64_t>();
    report.json["tables"].push_back(table.json);
  }
  report.json["rows"] = rows;
  return report;
}

absl::StatusOr<Report> Import(const Arguments& arguments) {
  const bool tfra = arguments.Text("--from") == "tfra";
  if (tfra && arguments.Has("--values")) return UsageError("--values is for --from hkv");
  const bool all = arguments.Has("--all");
  if (all && (!tfra || arguments.Has("--table"))) {
    return UsageError("--all is for --from tfra, in place of --table");
  }
  Encoding encoding{arguments.Text("--key-dtype") == "int32" ? sizeof(int32_t) : sizeof(Key),
                    FromName<DType>(arguments.Text("--dtype")).value_or(DType::kFloat32)};
  if (arguments.Has("--dim")) {
    ASSIGN_OR_RETURN(encoding.dim, arguments.Count("--dim", 1, snapshot::kMaxDim));
  }
  ASSIGN_OR_RETURN(const int64_t step, arguments.Count("--step", 0, INT64_MAX));
  ASSIGN_OR_RETURN(const double accumulator, arguments.Real("--initial-accumulator", 0, 1e30));
  ASSIGN_OR_RETURN(ForeignModel model, FindSource(arguments));
  const std::filesystem::path folder = arguments.Text("SNAPSHOT");
  RETURN_IF_ERROR(CheckHoldsNoSnapshot(folder));
  CatchInterrupts();

  // A failure may come after some tables' manifests have been written.
  std::vector<std::string> begun;
  absl::Cleanup take_back = [&] {
    for (const std::string& table : begun) TakeBack(folder, table);
  };
  std::deque<Importer> importers;
  std::vector<snapshot::Writers::Target> targets;
  for (ForeignTable& table : model.tables) {
    const std::filesystem::path own = FolderOf(folder, begun.emplace_back(all ? table.name : ""));
    importers.emplace_back(std::move(table), encoding, step, static_cast<float>(accumulator));
    ASSIGN_OR_RETURN(auto target, importers.back().Plan(targets.size(), own));
    targets.push_back(std::move(target));
  }
  ASSIGN_OR_RETURN(auto writers, snapshot::Writers::Begin(targets, all));
  std::vector<Report> reports;
  for (const snapshot::Writers::Target& target : targets) {
    ASSIGN_OR_RETURN(reports.emplace_back(),
                     importers[target.table].Run(target.folder, writers.of(target.table)));
  }
  RETURN_IF_ERROR(writers.Finish().status());
  std::move(take_back).Cancel();

  const auto adam = [](const snapshot::Writers::Target& target) {
    return target.manifest.optimizer.kind == OptimizerKind::kAdam;
  };
  if (step == 0 && std::ranges::any_of(targets, adam)) {
    LogWarning("Adam's bias correction starts over, since the files have no step; see --step");
  }
  Report report = all ? SummarizeCollection(reports) : reports.front();
  report.json["left_out"] = model.left_out;
  if (!model.left_out.empty()) {
    absl::StrAppend(&report.text, "not imported: ", Printable(absl::StrJoin(model.left_out, ", ")),
                    "\n");
  }
  return report;
}

}  // namespace

Command ImportCommand() {
  constexpr auto kOptional = Parameter::kOptional;
  return {
      "import",
      "Make a snapshot from the files of TFRA or HierarchicalKV",
      {{"--from", "What wrote the files", Parameter::kRequired, "", {"tfra", "hkv"}},
       {"SOURCE", "tfra: the folder; hkv: the file of keys, or its folder", Parameter::kRequired},
       {"SNAPSHOT", "The folder to write", Parameter::kRequired},
       {"--table", "The table's name; needed if a TFRA folder has several"},
       {"--all", "tfra: every table, as a collection's snapshot", Parameter::kSwitch},
       {"--dim", "Floats in a row; by default derived from the files' sizes"},
       {"--dtype",
        "The type of the values",
        kOptional,
        "float32",
        {"float32", "float16", "bfloat16"}},
       {"--key-dtype", "The type of the keys", kOptional, "int64", {"int64", "int32"}},
       {.name = "--values",
        .help = "hkv: the file of values; by default the keys' name, with values for keys",
        .path = true},
       {"--step", "The optimizer's step, which the files do not record", kOptional, "0"},
       {"--initial-accumulator", "For keys that lack an accumulator", kOptional, "0.1"}},
      Import};
}

}  // namespace embertier::cli
