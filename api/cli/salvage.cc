#include "api/cli/salvage.h"

#include <map>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "api/cli/command.h"
#include "api/cli/snapshot_rows.h"
#include "api/cli/terminal.h"
#include "base/file.h"
#include "base/status.h"
#include "engine/config/tables.h"
#include "engine/snapshot/part.h"

namespace embertier::cli {
namespace {

namespace fs = std::filesystem;
using snapshot::Manifest;
using snapshot::Part;
using snapshot::PartReader;

absl::StatusOr<Manifest> MendedManifest(const fs::path& folder, const std::string& table,
                                        DamageList& damage) {
  absl::StatusOr<Manifest> manifest = snapshot::ReadManifest(folder);
  if (!absl::IsDataLoss(manifest.status())) return manifest;
  const fs::path file = folder / snapshot::kManifestFile;
  ASSIGN_OR_RETURN(std::string text, ReadWholeFile(file, snapshot::kMaxManifestBytes));
  const std::optional<std::string> mended = snapshot::MendOneBit(std::move(text));
  if (!mended) {
    return absl::DataLossError(absl::StrCat(
        file.native(), " is damaged beyond mending; take it from a copy of the snapshot, or read ",
        "the parts' keys and weights with any safetensors reader"));
  }
  damage.Add({.file = file, .what = "one bit was wrong, and is mended"}, table);
  return snapshot::ParseManifest(*mended);
}

struct Copy {
  std::optional<Part> part;  // Unset unless every row was read.
  absl::Status fault;        // Of the source.
};

// An error is the destination's.
absl::StatusOr<Copy> CopyPart(const fs::path& from, const fs::path& to,
                              const snapshot::Schema& schema, const Part& part) {
  const auto reader = PartReader::OpenUnchecked(from, schema, part);
  if (!reader.ok()) return Copy{.fault = reader.status()};
  snapshot::PartWriter writer(schema, part.rows, part.erased);
  std::vector<Key> erased;
  bool created = false;
  Copy copy;
  for (snapshot::Block block; !(*reader)->done();) {
    RETURN_IF_ERROR(CheckInterrupt());
    copy.fault = (*reader)->Next(block);
    if (!copy.fault.ok() && !(*reader)->done()) return copy;
    erased.insert(erased.end(), block.erased.begin(), block.erased.end());
    if (erased.size() == part.erased && !std::exchange(created, true)) {
      RETURN_IF_ERROR(writer.Create(to / part.file, erased));
    }
    RETURN_IF_ERROR(writer.Append(block.columns, block.rows));
  }
  ASSIGN_OR_RETURN(copy.part, writer.Finish());
  return copy;
}

// Leaves in `manifest` the parts that it kept, and adds to `made` each file that it began.
absl::Status CopyParts(const fs::path& from, const fs::path& to, const std::string& table,
                       DamagedPart policy, Manifest& manifest, std::vector<fs::path>& made,
                       DamageList& damage) {
  RETURN_IF_ERROR(MakeDirectories(to));
  Progress progress(table.empty() ? "copying" : "copying " + Quoted(table));
  const uint64_t rows = manifest.rows();
  uint64_t rows_done = 0;
  for (snapshot::Share& share : manifest.shares) {
    for (const Part& part : std::exchange(share.parts, {})) {
      made.push_back(to / part.file);
      ASSIGN_OR_RETURN(const Copy copy, CopyPart(from, to, manifest.schema, part));
      progress.Update(rows_done += part.rows, rows);
      const bool keep = copy.part && (copy.fault.ok() || policy == DamagedPart::kKeep);
      if (!copy.fault.ok()) {
        if (policy == DamagedPart::kRefuse || absl::IsResourceExhausted(copy.fault)) {
          return snapshot::WithWayOut(copy.fault);
        }
        const char* const outcome =
            keep ? "; its rows are kept, and some are wrong"
            : copy.part
                ? "; which of its rows are wrong is not known, and --keep-unchecked keeps all"
                : "";
        damage.Add({.file = from / part.file,
                    .what = absl::StrCat(copy.fault.message(), outcome),
                    .unnamed_rows = keep ? 0 : part.rows},
                   table);
        manifest.incomplete = true;
      }
      if (keep) {
        share.parts.push_back(*copy.part);
      } else {
        RETURN_IF_ERROR(RemoveFile(made.back()));
      }
    }
  }
  return SyncDirectory(to);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Salvage(const fs::path& from, const fs::path& to,
                                                 DamagedPart policy, DamageList& damage) {
  RETURN_IF_ERROR(CheckOneSave(from));
  std::map<std::string, Manifest> manifests;
  std::vector<std::string> left_out;
  absl::Status first_loss;
  for (const std::string& table : StoredTablesIn(from)) {
    const fs::path folder = FolderOf(from, table);
    absl::StatusOr<Manifest> manifest = MendedManifest(folder, table, damage);
    if (manifest.ok()) {
      manifests[table] = *std::move(manifest);
      continue;
    }
    if (!IsDamage(manifest.status())) return InTable(table, manifest.status());
    first_loss.Update(InTable(table, manifest.status()));
    left_out.push_back(table);
    damage.Add(folder / snapshot::kManifestFile,
               WithAdvice(manifest.status(), "the table is left out"), 0, table);
  }
  if (manifests.empty()) return first_loss;
  if (!left_out.empty() && policy == DamagedPart::kRefuse) return snapshot::WithWayOut(first_loss);

  CatchInterrupts();
  std::vector<fs::path> made;
  absl::Cleanup take_back = [&] {
    for (const auto& [table, manifest] : manifests) {
      RemoveFile(FolderOf(to, table) / snapshot::kManifestFile).IgnoreError();
    }
    for (const fs::path& file : made) RemoveFile(file).IgnoreError();
    for (const auto& [table, manifest] : manifests) TakeBack(to, table);
  };
  for (auto& [table, manifest] : manifests) {
    RETURN_IF_ERROR(InTable(table, CopyParts(FolderOf(from, table), FolderOf(to, table), table,
                                             policy, manifest, made, damage)));
    // A collection has no manifest of its own in which to say that it lacks a table.
    manifest.incomplete |= !left_out.empty();
    manifest.has_waiting = manifests.contains(table + std::string(kWaitingSuffix));
  }
  for (const auto& [table, manifest] : manifests) {
    RETURN_IF_ERROR(WriteFileAtomically(FolderOf(to, table) / snapshot::kManifestFile,
                                        snapshot::FormatManifest(manifest)));
  }
  std::move(take_back).Cancel();
  return left_out;
}

}  // namespace embertier::cli
