// A config as a list of tables. A plain table's is a list of one.
#ifndef EMBERTIER_ENGINE_CONFIG_TABLES_H_
#define EMBERTIER_ENGINE_CONFIG_TABLES_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "embertier/config.h"

namespace embertier {

inline constexpr size_t kMostTables = 8192;

// For each table, the config that would open it alone, with its defaults.
std::vector<Config> ConfigsOfTables(const Config& config);

// Ends the name of the hidden table that counts a table's waiting keys.
inline constexpr std::string_view kWaitingSuffix = " (waiting keys)";

// That hidden table's config, for one of ConfigsOfTables that can have waiting keys.
std::optional<Config> WaitingConfigOf(const Config& own);
// ConfigsOfTables, each followed by that of its waiting keys.
std::vector<Config> ConfigsOfStoredTables(const Config& config);
// What the catalog of `config` calls one of those. A plain table has no name there.
std::string StoredName(const Config& config, const Config& own);
// Whether a new home is laid out for several tables.
inline bool NeedsCatalog(const Config& config) {
  return !config.tables.empty() || config.admission.min_count > 1;
}

// The way back, for one of ConfigsOfTables.
TableConfig TableConfigOf(const Config& own);

// Reads the keys of one [tables.NAME] section, which `text` has with no header.
absl::StatusOr<TableConfig> ParseTable(std::string_view name, std::string_view text);

// `threads`, or the default for this process.
int ThreadsOf(const Config& config);

// WithDefaults, and each of `tables` has every setting.
Config Completed(const Config& config);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CONFIG_TABLES_H_
