#include "engine/config/tables.h"

#include "base/cores.h"
#include "kernels/row_spec.h"

namespace embertier {

std::vector<Config> ConfigsOfTables(const Config& config) {
  if (config.tables.empty()) return {WithDefaults(config)};
  Config shared = config;
  shared.tables = {};
  std::vector<Config> configs;
  configs.reserve(config.tables.size());
  for (const TableConfig& table : config.tables) {
    Config own = shared;
    own.name = table.name;
    own.dim = table.dim != 0 ? table.dim : shared.dim;
    own.dtype = table.dtype.value_or(shared.dtype);
    own.seed = table.seed;
    own.initializer = table.initializer.value_or(shared.initializer);
    own.optimizer = table.optimizer.value_or(shared.optimizer);
    configs.push_back(WithDefaults(std::move(own)));
  }
  return configs;
}

TableConfig TableConfigOf(const Config& own) {
  return {own.name, own.dim, own.dtype, own.seed, own.initializer, own.optimizer};
}

int ThreadsOf(const Config& config) { return config.threads > 0 ? config.threads : ShareOfCores(); }

Config Completed(const Config& config) {
  Config full = WithDefaults(config);
  if (config.tables.empty()) return full;
  full.seed.reset();
  full.tables.clear();
  for (const Config& own : ConfigsOfTables(config)) full.tables.push_back(TableConfigOf(own));
  return full;
}

}  // namespace embertier
