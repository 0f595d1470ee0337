// A collection's snapshot: a folder with an ordinary snapshot for each table.
#ifndef EMBERTIER_ENGINE_SNAPSHOT_COLLECTION_H_
#define EMBERTIER_ENGINE_SNAPSHOT_COLLECTION_H_

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/snapshot/writer.h"
#include "kernels/keys.h"

namespace embertier::snapshot {

// The table's name, with '/', '%', control characters and a leading '.' as "%" and two hex digits.
std::string TableFolder(std::string_view name);

// The names of the tables that a save has finished or begun in `folder`, sorted. None if it is no
// collection's snapshot.
std::vector<std::string> ListTables(const std::filesystem::path& folder);

// The manifests of some of ListTables. It refuses tables that different saves of a collection left.
absl::StatusOr<std::vector<Manifest>> ReadManifests(const std::filesystem::path& folder,
                                                    std::span<const std::string> names);

// Writes the snapshots of any number of tables from scans that mix their rows, in bounded memory
// and with few descriptors. No manifest appears before the rows of all tables are durable.
class Writers {
 public:
  struct Target {
    TableId table = 0;  // As the keys name it.
    std::filesystem::path folder;
    Manifest manifest;
    WriteOptions options;
  };

  // With `together`, the manifests say that they are of one save.
  static absl::StatusOr<Writers> Begin(std::vector<Target> targets, bool together);

  // As Writer::Append. `rows` are [n, row_bytes].
  absl::Status Append(KeySpan keys, const std::byte* rows, size_t row_bytes);
  Writer& of(TableId table) { return *writers_.at(table); }
  // As Writer::Finish, for each table.
  absl::StatusOr<std::map<TableId, Identity>> Finish();

 private:
  std::map<TableId, std::unique_ptr<Writer>> writers_;
};

}  // namespace embertier::snapshot

#endif  // EMBERTIER_ENGINE_SNAPSHOT_COLLECTION_H_
