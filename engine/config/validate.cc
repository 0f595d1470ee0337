#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "base/status.h"
#include "embertier/config.h"
#include "engine/config/schema.h"
#include "engine/config/tables.h"
#include "engine/config/values.h"
#include "kernels/row_spec.h"

namespace embertier::settings {
namespace {

using MaybeFault = std::optional<Fault>;

template <typename... Parts>
Fault At(const char* section, const char* key, const Parts&... parts) {
  return {section, key, absl::StrCat("[", section, "] ", parts...)};
}

// Each value by itself. A struct has every member, so one that does not apply must be untouched.
MaybeFault CheckFields(const Config& config) {
  Config full = WithDefaults(config);
  Config untouched = config;
  untouched.initializer = {.kind = config.initializer.kind};
  untouched.optimizer = {.kind = config.optimizer.kind};
  untouched = WithDefaults(std::move(untouched));
  const std::vector<Field> fields = FieldsOf(full);
  const std::vector<Field> defaults = FieldsOf(untouched);
  for (size_t i = 0; i < fields.size(); ++i) {
    const Field& field = fields[i];
    std::string problem = field.misfit();
    if (problem.empty() || field.write() == defaults[i].write()) {
      problem = std::string(field.check().message());
    }
    if (!problem.empty()) {
      return Fault{field.section, field.key, field.Describe(field.write(), problem)};
    }
  }
  return std::nullopt;
}

MaybeFault CheckRows(const Config& config) {
  const InitializerConfig& initializer = config.initializer;
  if (initializer.low > initializer.high) {
    return At("initializer", "low", "low = ", initializer.low,
              " is above high = ", initializer.high);
  }
  if (initializer.high - initializer.low > std::numeric_limits<float>::max()) {
    return At("initializer", "high", "high - low must fit in a float32");
  }
  const OptimizerConfig& optimizer = config.optimizer;
  if (optimizer.kind == OptimizerKind::kFtrl && static_cast<float>(optimizer.lr.value_or(1)) == 0) {
    return At("optimizer", "lr", "lr must be more than 0 for ftrl, which divides by it");
  }
  for (const std::string& slot : optimizer.slots) {
    // Slots name tensors and files.
    const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
    if (slot.empty() || !std::ranges::all_of(slot, plain)) {
      return At("optimizer", "slots", "slots must be names of letters, digits, _ and -");
    }
    if (std::ranges::count(optimizer.slots, slot) > 1) {
      return At("optimizer", "slots", "slots has \"", slot, "\" twice");
    }
  }
  if (!optimizer.slot_values.empty() && optimizer.slot_values.size() != optimizer.slots.size()) {
    return At("optimizer", "slot_values", "slot_values has ", optimizer.slot_values.size(),
              " items and slots has ", optimizer.slots.size(), "; give one value for each slot");
  }
  if (config.expiry.after_steps == 0 && config.expiry.every_steps != 0) {
    return At("expiry", "every_steps",
              "every_steps needs after_steps beside it, to say which rows are old");
  }
  return std::nullopt;
}

// For a table with all that it inherits.
MaybeFault CheckInt8(DType dtype, const OptimizerConfig& optimizer,
                     const InitializerConfig& initializer) {
  if (dtype != DType::kInt8) return std::nullopt;
  if (optimizer.kind != OptimizerKind::kNone) {
    return Fault{"", "dtype",
                 "dtype = \"int8\" is for a table with no [optimizer]; remove that, and train in "
                 "a table of another dtype"};
  }
  // No draw is as far as 6 deviations from the mean.
  if (std::abs(initializer.mean) + 12 * initializer.stddev > std::numeric_limits<float>::max())
    return At("initializer", "stddev", "stddev is too large for int8 rows");
  return std::nullopt;
}

MaybeFault CheckTiers(const Config& config) {
  const auto both = [](const auto& tier) { return tier.capacity != 0 && tier.rows != 0; };
  const std::pair<const char*, bool> bounds[] = {{"gpu", config.gpu && both(*config.gpu)},
                                                 {"host", both(config.host)},
                                                 {"redis", config.redis && both(*config.redis)},
                                                 {"ssd", config.ssd && both(*config.ssd)}};
  for (const auto& [section, twice] : bounds) {
    if (twice) return At(section, "rows", "has both capacity and rows; keep one");
  }
  if (config.gpu && config.gpu->capacity == 0 && config.gpu->rows == 0) {
    return At("gpu", "", "needs a capacity, such as capacity = \"8GiB\", or rows");
  }
  if (config.host.when_full == WhenFull::kDrop && (config.gpu || config.redis || config.ssd)) {
    return At("host", "when_full",
              "when_full = \"drop\" is for a table with no other tier; remove it, or [",
              config.ssd ? "ssd" : (config.redis ? "redis" : "gpu"), "]");
  }
  if (config.host.when_full == WhenFull::kDrop &&
      ConfigsOfStoredTables(config).size() > std::max<size_t>(config.tables.size(), 1)) {
    return At("host", "when_full",
              "when_full = \"drop\" would lose the counts of [admission]; remove it, and bound the "
              "table with [expiry]");
  }
  if (config.redis && config.redis->url.empty()) {
    return At("redis", "url", "needs a url, such as url = \"redis://127.0.0.1:6379/0\"");
  }
  if (config.redis && config.name.empty()) {
    return At("redis", "", "needs the ", config.tables.empty() ? "table" : "collection",
              "'s name as its namespace; add name = \"...\" above the sections");
  }
  if (config.redis && config.redis->tls_cert.empty() && !config.redis->tls_key.empty()) {
    return At("redis", "tls_key", "tls_key needs tls_cert beside it");
  }
  if (config.ssd && config.ssd->path.empty()) {
    return At("ssd", "path", "needs a path, such as path = \"data/items\"");
  }
  return std::nullopt;
}

// A table's name is also that of its folder in a snapshot.
absl::Status CheckTableName(const std::string& name) {
  constexpr size_t kMostFolderBytes = 255;
  if (name.empty()) return absl::InvalidArgumentError("must not be empty");
  if (name.ends_with(kWaitingSuffix)) {
    return absl::InvalidArgumentError(absl::StrCat("must not end with \"", Absl(kWaitingSuffix),
                                                   "\", which is kept for [admission]"));
  }
  const auto escaped = [](char c) { return c == '/' || c == '%' || absl::ascii_iscntrl(c); };
  const size_t escapes = std::ranges::count_if(name, escaped) + (name.front() == '.' ? 1 : 0);
  if (name.size() + 2 * escapes > kMostFolderBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "is longer than the ", kMostFolderBytes, " bytes that a folder may have",
        escapes == 0 ? "" : ", where /, %, a control character and a leading dot take 3 each"));
  }
  return Text{kMostFolderBytes}.Check(name);
}

MaybeFault CheckTable(const Config& config, const TableConfig& table) {
  if (const absl::Status status = CheckTableName(table.name); !status.ok()) {
    return Fault{.message = absl::StrCat("its name ", status.message())};
  }
  if (table.dim == 0 && config.dim == 0) {
    return Fault{.message = "dim is required, in the table or above the first section"};
  }
  // What it inherits has been checked.
  const Config own{.dim = table.dim,
                   .dtype = table.dtype.value_or(DType::kFloat32),
                   .initializer = table.initializer.value_or(InitializerConfig()),
                   .optimizer = table.optimizer.value_or(OptimizerConfig()),
                   .admission = table.admission.value_or(AdmissionConfig()),
                   .expiry = table.expiry.value_or(ExpiryConfig())};
  if (MaybeFault fault = CheckFields(own)) return fault;
  if (MaybeFault fault = CheckRows(own)) return fault;
  return CheckInt8(table.dtype.value_or(config.dtype), table.optimizer.value_or(config.optimizer),
                   table.initializer.value_or(config.initializer));
}

MaybeFault CheckRowsCanBeDropped(const Config& config) {
  const std::vector<Config> tables = ConfigsOfTables(config);
  const size_t first = RowSpec(tables.front()).layout.row_bytes();
  for (const Config& table : tables) {
    const size_t bytes = RowSpec(table).layout.row_bytes();
    if (bytes == first) continue;
    return At("host", "when_full", "when_full = \"drop\" needs rows of one size, but table \"",
              Printable(tables.front().name), "\" has ", first, " bytes and table \"",
              Printable(table.name), "\" has ", bytes,
              "; remove it, or make a collection for each size");
  }
  return std::nullopt;
}

MaybeFault CheckCollection(const Config& config) {
  if (config.seed) {
    return Fault{"", "seed",
                 "seed would give all tables the same rows; move it into a [tables.NAME], or "
                 "remove it, and each table's seed comes from its name"};
  }
  absl::flat_hash_set<absl::string_view> names;
  for (size_t i = 0; i < config.tables.size(); ++i) {
    const TableConfig& table = config.tables[i];
    MaybeFault fault;
    if (i == kMostTables) {
      fault = Fault{.message = absl::StrCat("a collection has at most ", kMostTables,
                                            " tables, and this one has ", config.tables.size())};
    } else if (!names.insert(table.name).second) {
      fault = Fault{.message = "two tables have this name"};
    } else {
      fault = CheckTable(config, table);
    }
    if (fault) return Fault{fault->section, fault->key, InTable(table.name, fault->message), i};
  }
  if (const size_t stored = ConfigsOfStoredTables(config).size(); stored > kMostTables) {
    return At("admission", "min_count",
              "counts each table that has it twice, so this collection has ", stored,
              " of at most ", kMostTables);
  }
  return config.host.when_full == WhenFull::kDrop ? CheckRowsCanBeDropped(config) : std::nullopt;
}

}  // namespace

std::optional<Fault> FindFault(const Config& config) {
  if (config.dim == 0 && config.tables.empty()) {
    return Fault{"", "dim", "dim is required: the floats in a row, from 1 to 65536"};
  }
  if (MaybeFault fault = CheckFields(config)) return fault;
  if (MaybeFault fault = CheckRows(config)) return fault;
  if (config.shard.rank >= config.shard.count) {
    return At("shard", "rank", "rank = ", config.shard.rank,
              " must be less than count = ", config.shard.count);
  }
  if (MaybeFault fault = CheckTiers(config)) return fault;
  return config.tables.empty() ? CheckInt8(config.dtype, config.optimizer, config.initializer)
                               : CheckCollection(config);
}

}  // namespace embertier::settings

namespace embertier {

absl::Status ValidateConfig(const Config& config) {
  const std::optional<settings::Fault> fault = settings::FindFault(config);
  return fault ? absl::InvalidArgumentError(fault->message) : absl::OkStatus();
}

}  // namespace embertier
