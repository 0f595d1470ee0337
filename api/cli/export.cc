// `embertier export`: turns a snapshot into the files of TFRA or HierarchicalKV, or into CSV.
#include <algorithm>
#include <random>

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
      RemoveFile(output.named ? output.path : output.file.path()).IgnoreError();
    }
  }
  Outputs(const Outputs&) = delete;
  Outputs& operator=(const Outputs&) = delete;

  absl::Status Add(const fs::path& path) {
    if (std::error_code ignored; fs::exists(path, ignored)) {
      return absl::AlreadyExistsError(
          absl::StrCat(path.native(), " exists; remove it, or export to another place"));
    }
    RETURN_IF_ERROR(MakeDirectories(FolderOf(path)));
    // No user has this name, and TFRA would not take it for a shard if it were left behind.
    std::random_device random;
    const std::string temporary = absl::StrFormat("embertier-%08x%08x.tmp", random(), random());
    ASSIGN_OR_RETURN(File file, File::Open(FolderOf(path) / temporary, File::Mode::kCreate));
    outputs_.push_back({path, std::move(file)});
    return absl::OkStatus();
  }

  // Files are numbered in the order of Add.
  absl::Status Append(size_t index, std::span<const std::byte> bytes) {
    Output& output = outputs_[index];
    return output.file.WriteAt(std::exchange(output.size, output.size + bytes.size()), bytes);
  }

  absl::StatusOr<std::vector<Json>> Finish() {
    for (const Output& output : outputs_) RETURN_IF_ERROR(output.file.Sync());
    std::vector<Json> names;
    for (Output& output : outputs_) {
      RETURN_IF_ERROR(RenameFile(output.file.path(), output.path));
      output.named = true;
      names.emplace_back(output.path.native());
    }
    RETURN_IF_ERROR(SyncDirectory(FolderOf(outputs_[0].path)));
    outputs_.clear();
    return names;
  }

 private:
  struct Output {
    fs::path path;
    File file;
    uint64_t size = 0;
    bool named = false;
  };

  static fs::path FolderOf(const fs::path& path) {
    return path.has_parent_path() ? path.parent_path() : fs::path(".");
  }

  std::vector<Output> outputs_;
};

struct Export {
  absl::Status Stream(const std::vector<Slot>& slots,
                      const std::function<absl::Status(const Chunk&)>& write) const {
    return ForEachBatch("exporting", source, manifest, {.slots = slots}, write);
  }

  fs::path source;
  Manifest manifest;
  fs::path destination;
  Outputs outputs;
};

// One shard of each table. TFRA spreads the keys over its own shards when it restores them.
absl::Status ToTfra(Export& job, std::string table, const std::string& scope) {
  const snapshot::Schema& schema = job.manifest.schema;
  if (table.empty()) return UsageError("the snapshot has no table name; give --table");
  table = TfraStem(std::move(table));
  std::vector<std::string> stems = {table};
  for (const Slot& slot : schema.slots) {
    stems.push_back(
        TfraStem(absl::StrCat(table, scope.empty() ? "" : "_", scope, "_", ToTfraSlot(slot.name))));
  }
  if (stems.size() > 1 && scope.empty()) {
    LogWarning(absl::StrCat("slots have short names, such as ", Printable(stems[1]),
                            "; TFRA finds them only under its own names, so see --slot-scope"));
  }
  RETURN_IF_ERROR(MakeDirectories(job.destination));
  ASSIGN_OR_RETURN(const std::vector<std::string> present, ListDirectory(job.destination));
  for (const std::string& stem : stems) {
    // TFRA would read the shards of an earlier save along with ours.
    for (const std::string& name : present) {
      if (!name.starts_with(stem + "_mht_")) continue;
      return absl::AlreadyExistsError(
          absl::StrCat((job.destination / name).native(), " exists; export to another folder"));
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
  if (!job.manifest.schema.slots.empty()) LogWarning("the format has no optimizer state");
  if (reserved > 0) {
    LogWarning(
        absl::StrCat("keys from -4 to -1, which HierarchicalKV reserves by default: ", reserved));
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

absl::StatusOr<std::vector<Json>> WriteFiles(Export& job, const Arguments& arguments) {
  const std::string format = arguments.Text("--to");
  if (format == "tfra") {
    RETURN_IF_ERROR(ToTfra(job, arguments.Optional("--table").value_or(job.manifest.name),
                           arguments.Text("--slot-scope")));
  } else {
    RETURN_IF_ERROR(format == "hkv" ? ToHkv(job) : ToCsv(job));
  }
  return job.outputs.Finish();
}

absl::StatusOr<Report> Run(const Arguments& arguments) {
  const std::string format = arguments.Text("--to");
  if (format != "tfra" && (arguments.Has("--table") || arguments.Has("--slot-scope"))) {
    return UsageError("--table and --slot-scope are for --to tfra");
  }
  Export job{.source = arguments.Text("SNAPSHOT"), .destination = arguments.Text("DEST")};
  if (job.destination.empty()) return UsageError("DEST is empty");
  if (format == "csv" && !job.destination.has_filename()) {
    return UsageError("for csv, DEST is a file, such as items.csv");
  }
  ASSIGN_OR_RETURN(job.manifest, snapshot::ReadManifest(job.source));
  if (job.manifest.schema.delta) {
    return absl::FailedPreconditionError(
        absl::StrCat(job.source.native(), " is a delta, which has only some rows; load it into a ",
                     "table after its parent, and export a full snapshot of that"));
  }
  RETURN_IF_ERROR(snapshot::CheckParts(job.source, job.manifest));
  CatchInterrupts();
  const absl::StatusOr<std::vector<Json>> files = WriteFiles(job, arguments);
  if (!files.ok()) return snapshot::OrElsewhere(files.status());
  const uint64_t rows = job.manifest.rows();
  return Report{
      absl::StrCat("exported ", HumanCount(rows), " rows to ", Printable(job.destination), "\n"),
      {{"rows", rows}, {"files", *files}}};
}

}  // namespace

Command ExportCommand() {
  return {"export",
          "Write a snapshot's rows for TFRA or HierarchicalKV, or as CSV",
          {{"--to", "The format to write", Parameter::kRequired, "", {"tfra", "hkv", "csv"}},
           {"SNAPSHOT", "A full snapshot's folder", Parameter::kRequired},
           {"DEST", "A folder, or for csv a file", Parameter::kRequired},
           {"--table", "tfra: the variable's name; by default the snapshot's"},
           {"--slot-scope", "tfra: what stands between the table's name and a slot's"}},
          Run};
}

}  // namespace embertier::cli
