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
    own.admission = table.admission.value_or(shared.admission);
    own.expiry = table.expiry.value_or(shared.expiry);
    configs.push_back(WithDefaults(std::move(own)));
  }
  return configs;
}

std::optional<Config> WaitingConfigOf(const Config& own) {
  const OptimizerKind kind = own.optimizer.kind;
  if (own.admission.min_count == 1 || own.read_only || kind == OptimizerKind::kNone ||
      kind == OptimizerKind::kExternal) {
    return std::nullopt;
  }
  Config waiting = own;
  waiting.name += kWaitingSuffix;
  waiting.dim = 1;
  waiting.dtype = DType::kFloat32;
  waiting.seed = 0;
  waiting.initializer = {};
  waiting.optimizer = {};
  waiting.admission = {};
  return WithDefaults(std::move(waiting));
}

std::vector<Config> ConfigsOfStoredTables(const Config& config) {
  std::vector<Config> all;
  for (Config& own : ConfigsOfTables(config)) {
    std::optional<Config> waiting = WaitingConfigOf(own);
    all.push_back(std::move(own));
    if (waiting) all.push_back(*std::move(waiting));
  }
  return all;
}

std::string StoredName(const Config& config, const Config& own) {
  return config.tables.empty() ? own.name.substr(config.name.size()) : own.name;
}

TableConfig TableConfigOf(const Config& own) {
  return {own.name,        own.dim,       own.dtype,     own.seed,
          own.initializer, own.optimizer, own.admission, own.expiry};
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
