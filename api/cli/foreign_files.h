// Finds the files that TFRA and HierarchicalKV write: raw arrays of keys and of values.
#ifndef EMBERTIER_API_CLI_FOREIGN_FILES_H_
#define EMBERTIER_API_CLI_FOREIGN_FILES_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace embertier::cli {

struct ForeignShard {
  std::filesystem::path keys;
  std::filesystem::path values;
};

struct ForeignTable {
  std::string name;
  std::vector<ForeignShard> weights;
  std::map<std::string, std::vector<ForeignShard>> slots;  // Each with its own keys and order.
};

struct ForeignModel {
  std::vector<ForeignTable> tables;
  std::vector<std::string> left_out;  // Other tables in the same folder.
};

// `source` holds the files, or is the SavedModel or checkpoint folder around them. `name` may be
// empty if there is only one table. A missing shard is an error.
absl::StatusOr<ForeignModel> FindTfraTable(const std::filesystem::path& source, std::string name);
// Likewise, every table that is neither a slot nor a restrict policy's.
absl::StatusOr<ForeignModel> FindTfraTables(const std::filesystem::path& source);

// What TFRA's file names start with, for a variable's name.
std::string TfraStem(std::string name);

// Keras's "momentum" is scaled by minus the learning rate and ours is not, so neither may pass for
// the other.
inline std::string FromTfraSlot(const std::string& slot) {
  return slot == "momentum" ? "velocity" : slot;
}
inline std::string ToTfraSlot(const std::string& slot) {
  if (slot == "momentum") return "unscaled-momentum";
  return slot == "velocity" ? "momentum" : slot;
}

// `source` is the file of keys, or a folder with one named "keys". `values` may be empty if it has
// the same name with "values" for "keys".
absl::StatusOr<ForeignTable> FindHkvTable(const std::filesystem::path& source,
                                          const std::filesystem::path& values);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_FOREIGN_FILES_H_
