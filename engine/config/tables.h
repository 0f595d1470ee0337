// A config as a list of tables. A plain table's is a list of one.
#ifndef EMBERTIER_ENGINE_CONFIG_TABLES_H_
#define EMBERTIER_ENGINE_CONFIG_TABLES_H_

#include <cstddef>
#include <string_view>
#include <vector>

#include "embertier/config.h"

namespace embertier {

inline constexpr size_t kMostTables = 8192;

// For each table, the config that would open it alone, with its defaults.
std::vector<Config> ConfigsOfTables(const Config& config);

// The way back, for one of them.
TableConfig TableConfigOf(const Config& own);

// Reads the keys of one [tables.NAME] section, which `text` has with no header.
absl::StatusOr<TableConfig> ParseTable(std::string_view name, std::string_view text);

// `threads`, or the default for this process.
int ThreadsOf(const Config& config);

// WithDefaults, and each of `tables` has every setting.
Config Completed(const Config& config);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CONFIG_TABLES_H_
