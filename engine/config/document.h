// TOML text as a tree of settings, so that one file alone includes the TOML library.
#ifndef EMBERTIER_ENGINE_CONFIG_DOCUMENT_H_
#define EMBERTIER_ENGINE_CONFIG_DOCUMENT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace embertier::settings {

// Room for the most tables, each with the longest name and settings.
inline constexpr size_t kMaxConfigBytes = size_t{64} << 20;

struct Value {
  enum class Type { kBoolean, kInteger, kFloat, kString, kList, kTable, kDate };

  Type type = Type::kBoolean;
  int64_t integer = 0;  // Also a boolean.
  double number = 0;
  std::string text;
  std::vector<Value> items;
};

// A key and its value. A section is an entry of type kTable.
struct Entry {
  std::string key;
  int line = 0;
  Value value;
  std::vector<Entry> entries;  // Of a section, in the text's order.
};

// The top-level entries. An error starts with "`source`:LINE: ".
absl::StatusOr<std::vector<Entry>> ReadDocument(std::string_view text, const std::string& source);

}  // namespace embertier::settings

#endif  // EMBERTIER_ENGINE_CONFIG_DOCUMENT_H_
