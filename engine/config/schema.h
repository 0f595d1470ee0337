// Every key of a config, listed once for reading, writing and checking.
#ifndef EMBERTIER_ENGINE_CONFIG_SCHEMA_H_
#define EMBERTIER_ENGINE_CONFIG_SCHEMA_H_

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "embertier/config.h"
#include "engine/config/document.h"

namespace embertier::settings {

// One key, bound to its member of a Config or a TableConfig.
struct Field {
  const char* section = "";  // Empty at the top level.
  const char* key = "";
  std::function<absl::Status(const Value&)> read;
  std::function<absl::Status()> check;
  std::function<std::string()> write;  // TOML; empty if unset.
  // Says why the section's kind has no use for this key; empty if it has.
  std::function<std::string()> misfit = [] { return std::string(); };
  std::filesystem::path* path = nullptr;  // The member, if it is a path.
  bool secret = false;                    // Its value appears in no message.

  // "dim" or "[host] rows".
  std::string Name() const;
  // "NAME = VALUE `problem`".
  std::string Describe(const std::string& value, absl::string_view problem) const;
};

// The keys of the sections that `config` has, section by section. They point into `config`.
std::vector<Field> FieldsOf(Config& config);
// The same for the keys of [tables.NAME].
std::vector<Field> FieldsOf(TableConfig& table);

// With every optional section.
Config WithEveryTier();
TableConfig WithEverySection();

// "table "NAME": `message`".
std::string InTable(std::string_view name, absl::string_view message);

struct Fault {
  std::string section;
  std::string key;  // Empty if the section as a whole is at fault.
  std::string message;
  std::optional<size_t> table = {};  // The one of Config::tables that has the section and key.
};

// The first thing that is wrong with `config`.
std::optional<Fault> FindFault(const Config& config);

}  // namespace embertier::settings

#endif  // EMBERTIER_ENGINE_CONFIG_SCHEMA_H_
