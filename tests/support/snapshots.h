#ifndef EMBERTIER_TESTS_SUPPORT_SNAPSHOTS_H_
#define EMBERTIER_TESTS_SUPPORT_SNAPSHOTS_H_

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/snapshot/manifest.h"
#include "tests/support/layouts.h"
#include "tests/support/warnings.h"

namespace embertier::test {

inline Config HostOnly(size_t dim, OptimizerKind optimizer = OptimizerKind::kNone) {
  Config config{.name = "test", .dim = dim, .seed = 1};
  config.optimizer.kind = optimizer;
  config.host.capacity = uint64_t{32} << 20;
  return config;
}

// Sets every weight of the rows to `value`.
inline absl::Status Put(Table& table, const std::vector<Key>& keys, float value) {
  return table.Upsert(keys, std::vector<float>(keys.size() * table.dim(), value));
}

inline absl::Status Erase(Table& table, const std::vector<Key>& keys) { return table.Erase(keys); }

// What the snapshots give a new table with the settings of `config`.
inline Contents Loaded(const Config& config, const std::vector<std::filesystem::path>& folders) {
  const std::unique_ptr<Table> table = Open(InMemory(config));
  for (const std::filesystem::path& folder : folders) EXPECT_OK(table->Load(folder));
  return ContentsOf(*table);
}

inline snapshot::Manifest ManifestOf(const std::filesystem::path& folder) {
  return Value(snapshot::ReadManifest(folder));
}

inline std::filesystem::path LastPart(const std::filesystem::path& folder) {
  return folder / ManifestOf(folder).shares.back().parts.back().file;
}

inline void FlipLastBit(const std::filesystem::path& file) {
  std::string bytes = ReadText(file);
  bytes.back() ^= 1;
  WriteText(file, bytes);
}

inline size_t CountFiles(const std::filesystem::path& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_SNAPSHOTS_H_
