// `embertier export`: turns a snapshot into the files of TFRA or HierarchicalKV, or into CSV.
#include <algorithm>
#include <random>
#include <set>

#include "absl/strings/str_format.h"
#include "api/cli/commands.h"
#include "api/cli/foreign_files.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/terminal.h"
#include "base/file.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/snapshot/writer.h"

namespace embertier::cli {
namespace {

namespace fs = std::filesystem;
using snapshot::Chunk;
using snapshot::Manifest;

// New files, which get their names only once the whole snapshot has proved intact.
class Outputs {
 public:
  Outputs() = default;
  ~Outputs() {
    for (const Output& output : outputs_) {
      RemoveFile(output.named ? output.path : output.temporary).IgnoreError();
    }
  }
  Outputs(const Outputs&) = delete;
  Outputs& operator=(const Outputs&) = delete;

  absl::Status Add(const fs::path& path) {
    if (std::error_code ignored; fs::exists(path, ignored) || !paths_.insert(path).second) {
      return absl::AlreadyExistsError(
          absl::StrCat(path.native(), " exists; remove it, or export to another place"));
    }
    RETURN_IF_ERROR(MakeDirectories(FolderOf(path)));
    // No user has this name, and TFRA would not take it for a shard if it were left behind.
    std::random_device random;
    const std::string temporary = absl::StrFormat("embertier-%08x%08x.tmp", random(), random());
    ASSIGN_OR_RETURN(File file, File::Open(FolderOf(path) / temporary, File::Mode::kCreate));
    outputs_.push_back({path, file.path()});
    open_.push_back({std::move(file)});
    return absl::OkStatus();
  }

  // The open files are numbered in the order of Add.
  absl::Status Append(size_t index, std::span<const std::byte> bytes) {
    OpenFile& each = open_[index];
    return each.file.WriteAt(std::exchange(each.size, each.size + bytes.size()), bytes);
  }

  absl::Status CloseFiles() {
    for (const OpenFile& each : open_) RETURN_IF_ERROR(each.file.Sync());
    open_.clear();
    return absl::OkStatus();
  }

  // The files are closed.
  absl::StatusOr<std::vector<Json>> Finish() {
    std::vector<Json> names;
    std::set<fs::path> folders;
    for (Output& output : outputs_) {
      RETURN_IF_ERROR(RenameFile(output.temporary, output.path));
      output.named = true;
      names.emplace_back(output.path.native());
      folders.insert(FolderOf(output.path));
    }
    for (const fs::path& folder : folders) RETURN_IF_ERROR(SyncDirectory(folder));
    outputs_.clear();
    return names;
  }

 private:
  struct Output {
    fs::path path;
    fs::path temporary;
    bool named = false;
  };
  struct OpenFile {
    File file;
    uint64_t size = 0;
  };

  static fs::path FolderOf(const fs::path& path) {
    return path.has_parent_path() ? path.parent_path() : fs::path(".");
  }

  std::vector<Output> outputs_;
  std::vector<OpenFile> open_;
  std::set<fs::path> paths_;
};

// Of one table.
struct Export {
  absl::Status Stream(const std::vector<Slot>& slots,
                      const std::function<absl::Status(const Chunk&)>& write) const {
    return ForEachBatch("exporting", source, manifest, {.slots = slots}, write);
  }

  const fs::path& source;
  const Manifest& manifest;
  fs::path destination;
  Outputs& outputs;
};

// One shard of each table. TFRA spreads the keys over its own shards when it restores them.
// `present` has the names in the destination, sorted.
absl::Status ToTfra(Export& job, std::string table, const std::string& scope,
                    const std::vector<std::string>& present) {
  const snapshot::Schema& schema = job.manifest.schema;
  if (table.empty()) return UsageError("the snapshot has no table name; give --table");
  table = TfraStem(std::move(table));
  std::vector<std::string> stems = {table};
  for (const Slot& slot : schema.slots) {
    stems.push_back(
        TfraStem(absl::StrCat(table, scope.empty() ? "" : "_", scope, "_", ToTfraSlot(slot.name))));
  }
  for (const std::string& stem : stems) {
    // TFRA would read the shards of an earlier save along with ours.
    const auto name = std::ranges::lower_bound(present, stem + "_mht_");
    if (name != present.end() && name->starts_with(stem + "_mht_")) {
      return absl::AlreadyExistsError(
          absl::StrCat((job.destination / *name).native(), " exists; export to another folder"));
    }
    for (const char* kind : {"keys", "values"}) {
      RETURN_IF_ERROR(job.outputs.Add(job.destination / (stem + "_mht_1of1_rank0_size1-" + kind)));
    }
  }
  const size_t state_dim = schema.layout().state_dim;
  std::vector<float> values;
  return job.Stream(schema.slots, [&](const Chunk& batch) {
    values.resize(batch.weights.size());
    for (size_t i = 0; i < stems.size(); ++i) {
      for (size_t row = 0; i > 0 && row < batch.keys.size(); ++row) {
        const Slot& slot = schema.slots[i - 1];
        const float* from = &batch.state[row * state_dim + slot.offset];
        float* to = &values[row * schema.dim];
        // A row-wise accumulator stands for each of the row's columns.
        std::fill(std::copy_n(from, slot.width, to), to + schema.dim, from[0]);
      }
      RETURN_IF_ERROR(job.outputs.Append(2 * i, std::as_bytes(batch.keys)));
      RETURN_IF_ERROR(job.outputs.Append(
          2 * i + 1, std::as_bytes(i == 0 ? batch.weights : std::span<const float>(values))));
    }
    return absl::OkStatus();
  });
}

absl::Status ToHkv(Export& job) {
  for (const char* name : {"keys", "values", "scores"}) {
    RETURN_IF_ERROR(job.outputs.Add(job.destination / name));
  }
  uint64_t reserved = 0;
  const auto write = [&](const Chunk& batch) {
    reserved += std::ranges::count_if(batch.keys, [](Key key) { return key < 0 && key >= -4; });
    RETURN_IF_ERROR(job.outputs.Append(0, std::as_bytes(batch.keys)));
    RETURN_IF_ERROR(job.outputs.Append(1, std::as_bytes(batch.weights)));
    return job.outputs.Append(2, std::as_bytes(batch.steps));
  };
  RETURN_IF_ERROR(job.Stream({}, write));
  if (reserved > 0) {
    LogWarning(
        absl::StrCat(Printable(job.destination),
                     ": keys from -4 to -1, which HierarchicalKV reserves by default: ", reserved));
  }
  return absl::OkStatus();
}

absl::Status ToCsv(Export& job) {
  const snapshot::Schema& schema = job.manifest.schema;
  RETURN_IF_ERROR(job.outputs.Add(job.destination));
  std::string text = "key,step";
  for (size_t i = 0; i < schema.dim; ++i) absl::StrAppend(&text, ",weights.", i);
  for (const Slot& slot : schema.slots) {
    for (size_t i = 0; i < slot.width; ++i) absl::StrAppend(&text, ",state.", slot.name, ".", i);
  }
  text += '\n';
  RETURN_IF_ERROR(job.outputs.Append(0, std::as_bytes(std::span(text))));
  return job.Stream(schema.slots, [&](const Chunk& batch) {
    text.clear();
    for (size_t row = 0; row < batch.keys.size(); ++row) {
      absl::StrAppend(&text, batch.keys[row], ",", batch.steps[row]);
      for (const std::span<const float> all : {batch.weights, batch.state}) {
        const size_t width = all.size() / batch.keys.size();
        for (const float value : all.subspan(row * width, width)) AppendFloat(text += ',', value);
      }
      text += '\n';
    }
    return job.outputs.Append(0, std::as_bytes(std::span(text)));
  });
}

void WarnAboutState(const std::vector<SavedTable>& tables, const Arguments& arguments) {
  const auto stateful = std::ranges::find_if(
      tables, [](const SavedTable& table) { return !table.manifest.schema.slots.empty(); });
  if (stateful == tables.end()) return;
  if (arguments.Text("--to") == "hkv") LogWarning("the format has no optimizer state");
  if (arguments.Text("--to") != "tfra" || !arguments.Text("--slot-scope").empty()) return;
  const std::string stem = TfraStem(
      absl::StrCat(stateful->name, "_", ToTfraSlot(stateful->manifest.schema.slots.front().name)));
  LogWarning(absl::StrCat("slots have short names, such as ", Printable(stem),
                          "; TFRA finds them only under its own names, so see --slot-scope"));
}

// TFRA keeps a model's tables in one folder. Otherwise each of a collection gets a place in DEST.
absl::StatusOr<std::vector<Json>> WriteFiles(const std::vector<SavedTable>& tables, bool collection,
                                             const Arguments& arguments) {
  const std::string format = arguments.Text("--to");
  const fs::path destination = arguments.Text("DEST");
  std::vector<std::string> present;
  if (format == "tfra") {
    RETURN_IF_ERROR(MakeDirectories(destination));
    ASSIGN_OR_RETURN(present, ListDirectory(destination));
    std::ranges::sort(present);
  }
  Outputs outputs;
  for (const SavedTable& table : tables) {
    Export job{table.folder, table.manifest, destination, outputs};
    absl::Status status;
    if (format == "tfra") {
      status = ToTfra(job, table.name, arguments.Text("--slot-scope"), present);
    } else {
      if (collection)
        job.destination /= table.folder.filename().concat(format == "csv" ? ".csv" : "");
      status = format == "hkv" ? ToHkv(job) : ToCsv(job);
    }
    RETURN_IF_ERROR(collection ? Within("table " + Quoted(table.name), status) : status);
    RETURN_IF_ERROR(outputs.CloseFiles());
  }
  WarnAboutState(tables, arguments);
  return outputs.Finish();
}

absl::StatusOr<Report> Run(const Arguments& arguments) {
  const std::string format = arguments.Text("--to");
  if (format != "tfra" && (arguments.Has("--table") || arguments.Has("--slot-scope"))) {
    return UsageError("--table and --slot-scope are for --to tfra");
  }
  const fs::path source = arguments.Text("SNAPSHOT");
  const fs::path destination = arguments.Text("DEST");
  if (destination.empty()) return UsageError("DEST is empty");
  const bool collection = HoldsCollection(source);
  std::vector<SavedTable> tables;
  if (collection) {
    if (arguments.Has("--table")) return PointToTable(source, "--table");
    ASSIGN_OR_RETURN(tables, ReadSavedTables(source));
  } else {
    if (format == "csv" && !destination.has_filename()) {
      return UsageError("for csv, DEST is a file, such as items.csv");
    }
    ASSIGN_OR_RETURN(tables.emplace_back(), ReadSavedTable(source));
    tables[0].name = arguments.Optional("--table").value_or(tables[0].name);
  }
  uint64_t rows = 0;
  for (const SavedTable& table : tables) {
    rows += table.manifest.rows();
    if (!table.manifest.schema.delta) continue;
    return absl::FailedPreconditionError(
        absl::StrCat(source.native(), " is a delta, which has only some rows; load it into a ",
                     "table after its parent, and export a full snapshot of that"));
  }
  CatchInterrupts();
  const absl::StatusOr<std::vector<Json>> files = WriteFiles(tables, collection, arguments);
  if (!files.ok()) return snapshot::OrElsewhere(files.status());
  return Report{absl::StrCat("exported ", HumanCount(rows), " rows",
                             collection ? " of " + Counted(tables.size(), "table") : "", " to ",
                             Printable(destination), "\n"),
                {{"rows", rows}, {"files", *files}}};
}

}  // namespace

Command ExportCommand() {
  return {"export",
          "Write a snapshot's rows for TFRA or HierarchicalKV, or as CSV",
          {{"--to", "The format to write", Parameter::kRequired, "", {"tfra", "hkv", "csv"}},
           {"SNAPSHOT", "A full snapshot's folder", Parameter::kRequired},
           {"DEST", "A folder, or for one table as csv a file", Parameter::kRequired},
           {"--table", "tfra: the variable's name; by default the snapshot's"},
           {"--slot-scope", "tfra: what stands between the table's name and a slot's"}},
          Run};
}

}  // namespace embertier::cli
