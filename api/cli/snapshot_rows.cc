#include "api/cli/snapshot_rows.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "api/cli/command.h"
#include "api/cli/terminal.h"
#include "base/file.h"
#include "base/status.h"
#include "engine/config/tables.h"
#include "engine/snapshot/collection.h"

namespace embertier::cli {

bool NamesSnapshot(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return path.extension() != ".toml";
  return std::filesystem::is_directory(path, ignored);
}

bool HoldsCollection(const std::filesystem::path& folder) {
  std::error_code ignored;
  return !std::filesystem::is_regular_file(folder / snapshot::kManifestFile, ignored) &&
         !snapshot::ListTables(folder).empty();
}

std::vector<std::string> TablesIn(const std::filesystem::path& folder) {
  return HoldsCollection(folder) ? snapshot::ListTables(folder) : std::vector<std::string>(1);
}

std::vector<std::string> StoredTablesIn(const std::filesystem::path& folder) {
  std::vector<std::string> all;
  for (const std::string& table : TablesIn(folder)) {
    all.push_back(table);
    const auto manifest = snapshot::ReadManifest(FolderOf(folder, table));
    if (manifest.ok() && manifest->has_waiting) all.push_back(table + std::string(kWaitingSuffix));
  }
  return all;
}

std::filesystem::path FolderOf(const std::filesystem::path& folder, const std::string& table) {
  if (table.ends_with(kWaitingSuffix)) {
    return FolderOf(folder, table.substr(0, table.size() - kWaitingSuffix.size())) /
           snapshot::kWaitingFolder;
  }
  return table.empty() ? folder : folder / snapshot::TableFolder(table);
}

absl::Status CheckOneSave(const std::filesystem::path& folder) {
  std::vector<std::string> names = TablesIn(folder);
  std::erase_if(names, [&](const std::string& table) {
    return !snapshot::ReadManifest(FolderOf(folder, table)).ok();
  });
  return snapshot::ReadManifests(folder, names).status();
}

absl::StatusOr<SavedTable> ReadSavedTable(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const snapshot::Manifest manifest, snapshot::ReadManifest(folder));
  RETURN_IF_ERROR(snapshot::CheckParts(folder, manifest));
  return SavedTable{manifest.name, folder, manifest};
}

absl::StatusOr<std::vector<SavedTable>> ReadSavedTables(const std::filesystem::path& folder) {
  const std::vector<std::string> names = snapshot::ListTables(folder);
  ASSIGN_OR_RETURN(auto manifests, snapshot::ReadManifests(folder, names));
  std::vector<SavedTable> tables;
  for (size_t i = 0; i < names.size(); ++i) {
    tables.push_back({names[i], folder / snapshot::TableFolder(names[i]), std::move(manifests[i])});
    RETURN_IF_ERROR(snapshot::CheckParts(tables.back().folder, tables.back().manifest));
  }
  return tables;
}

absl::Status PointToTable(const std::filesystem::path& folder, const std::string& needer) {
  const std::vector<std::string> names = snapshot::ListTables(folder);
  const std::filesystem::path example =
      folder / (names.empty() ? "TABLE" : snapshot::TableFolder(names.front()));
  return UsageError(absl::StrCat(folder.native(), " is a collection's snapshot, and ", needer,
                                 " needs one table's; name its folder, such as ",
                                 example.native()));
}

absl::Status CheckHoldsNoSnapshot(const std::filesystem::path& folder) {
  if (folder.empty()) return absl::InvalidArgumentError("the snapshot's path is empty");
  std::error_code ignored;
  const auto has_manifest = [&](const std::string& table) {
    return std::filesystem::exists(folder / snapshot::TableFolder(table) / snapshot::kManifestFile,
                                   ignored);
  };
  if (!has_manifest("") && std::ranges::none_of(snapshot::ListTables(folder), has_manifest)) {
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError(absl::StrCat(
      folder.native(), " already holds a snapshot; remove it, or name another folder"));
}

void TakeBack(const std::filesystem::path& folder, const std::string& table) {
  const std::filesystem::path own = FolderOf(folder, table);
  if (const absl::StatusOr<snapshot::Manifest> manifest = snapshot::ReadManifest(own);
      manifest.ok()) {
    RemoveFile(own / snapshot::kManifestFile).IgnoreError();
    for (const snapshot::Share& share : manifest->shares) {
      for (const snapshot::Part& part : share.parts) RemoveFile(own / part.file).IgnoreError();
    }
  }
  std::error_code unless_empty;
  if (!table.empty() && std::filesystem::is_directory(own, unless_empty)) {
    std::filesystem::remove(own, unless_empty);
  }
}

absl::Status ForEachBatch(const std::string& label, const std::filesystem::path& folder,
                          const snapshot::Manifest& manifest, snapshot::ReadOptions options,
                          const std::function<absl::Status(const snapshot::Chunk&)>& use) {
  snapshot::WarnIfIncomplete(folder, manifest);
  Progress progress(label);
  const uint64_t total = manifest.rows() + manifest.erased();
  snapshot::Reader reader(folder, manifest, std::move(options));
  for (;;) {
    RETURN_IF_ERROR(CheckInterrupt());
    ASSIGN_OR_RETURN(const snapshot::Chunk* batch, reader.Next());
    if (batch == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(use(*batch));
    progress.Update(static_cast<uint64_t>(reader.progress() * static_cast<double>(total)), total);
  }
}

std::string SlotNames(const std::vector<Slot>& slots) {
  std::string names;
  for (const Slot& slot : slots) absl::StrAppend(&names, names.empty() ? "" : ", ", slot.name);
  return names.empty() ? "none" : Printable(names);
}

void AppendFloat(std::string& text, float value) {
  std::array<char, 32> digits;
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
}

}  // namespace embertier::cli
