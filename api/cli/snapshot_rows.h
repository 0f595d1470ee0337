// What the commands that read snapshots share.
#ifndef EMBERTIER_API_CLI_SNAPSHOT_ROWS_H_
#define EMBERTIER_API_CLI_SNAPSHOT_ROWS_H_

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/snapshot/reader.h"

namespace embertier::cli {

// For an argument that may be a snapshot's folder or a config file.
bool NamesSnapshot(const std::filesystem::path& path);

// A table's snapshot, alone or within a collection's. Its parts are there, at their full sizes.
struct SavedTable {
  std::string name;
  std::filesystem::path folder;
  snapshot::Manifest manifest;
};

bool HoldsCollection(const std::filesystem::path& folder);
// The names of a collection's tables, or one empty name for a table's snapshot.
std::vector<std::string> TablesIn(const std::filesystem::path& folder);
// Those, and the hidden tables of their waiting keys.
std::vector<std::string> StoredTablesIn(const std::filesystem::path& folder);
// Of one of those.
std::filesystem::path FolderOf(const std::filesystem::path& folder, const std::string& table);
// Refuses tables that different saves left, as far as their manifests can be read.
absl::Status CheckOneSave(const std::filesystem::path& folder);
absl::StatusOr<SavedTable> ReadSavedTable(const std::filesystem::path& folder);
// Of a collection's snapshot, by name.
absl::StatusOr<std::vector<SavedTable>> ReadSavedTables(const std::filesystem::path& folder);
// Where `needer` takes one table's snapshot and got a collection's: says how to name a table.
absl::Status PointToTable(const std::filesystem::path& folder, const std::string& needer);

// For a folder that a command is to write.
absl::Status CheckHoldsNoSnapshot(const std::filesystem::path& folder);

// For a command that failed: removes the snapshot of one table that it may have published there.
void TakeBack(const std::filesystem::path& folder, const std::string& table);

// Reads to the end, and shows progress under `label`.
absl::Status ForEachBatch(const std::string& label, const std::filesystem::path& folder,
                          const snapshot::Manifest& manifest, snapshot::ReadOptions options,
                          const std::function<absl::Status(const snapshot::Chunk&)>& use);

// As in "m, v", or "none".
std::string SlotNames(const std::vector<Slot>& slots);

// The shortest text that reads back as `value`.
void AppendFloat(std::string& text, float value);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_SNAPSHOT_ROWS_H_
