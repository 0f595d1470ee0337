// How each type of setting is read from TOML, checked, and written back.
//
// Each type has Read, Check and Write. An error's message is the rest of a sentence that starts
// with the key and its value.
#ifndef EMBERTIER_ENGINE_CONFIG_VALUES_H_
#define EMBERTIER_ENGINE_CONFIG_VALUES_H_

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/config/document.h"

namespace embertier::settings {

// As TOML on one line, shortened if long. For messages.
std::string Show(const Value& value);

// Text as a TOML key, in quotes if it needs them.
std::string WriteKey(std::string_view key);
// A key or a name that someone typed, escaped and shortened. For messages.
std::string Printable(std::string_view key);

// The index of the name that `word` spells, whatever its letter case, hyphens and underscores.
std::optional<size_t> FindSpelling(std::string_view word, std::span<const char* const> names);
// "did you mean ...?" for a near miss, and otherwise the names.
std::string Suggest(std::string_view word, std::span<const char* const> names);

struct Flag {
  static absl::StatusOr<bool> Read(const Value& value);
  static absl::Status Check(bool /*flag*/) { return absl::OkStatus(); }
  static std::string Write(bool flag) { return flag ? "true" : "false"; }
};

struct Integer {
  int64_t low;
  int64_t high;

  absl::StatusOr<int64_t> Read(const Value& value) const;
  absl::Status Check(int64_t number) const;
  static std::string Write(int64_t number) { return std::to_string(number); }
};

struct Seed {
  static absl::StatusOr<uint64_t> Read(const Value& value);
  static absl::Status Check(uint64_t /*seed*/) { return absl::OkStatus(); }
  static std::string Write(uint64_t seed);
};

struct Device {
  static absl::StatusOr<int> Read(const Value& value);
  static absl::Status Check(int device);
  static std::string Write(int device);
};

// Finite as a float32.
struct Real {
  enum Range { kAny, kNotNegative, kBelowOne };
  Range range;

  static absl::StatusOr<double> Read(const Value& value);
  absl::Status Check(double number) const;
  static std::string Write(double number);
};

// For these three, 0 in a struct means unset; a file leaves the key out.

struct Dim {
  static constexpr Integer kRange{1, 65536};

  static absl::StatusOr<int64_t> Read(const Value& value) { return kRange.Read(value); }
  static absl::Status Check(int64_t dim) { return dim == 0 ? absl::OkStatus() : kRange.Check(dim); }
  static std::string Write(int64_t dim) { return dim == 0 ? "" : std::to_string(dim); }
};

struct Capacity {
  static absl::StatusOr<uint64_t> Read(const Value& value);
  static absl::Status Check(uint64_t bytes);
  static std::string Write(uint64_t bytes);
};

struct Rows {
  static absl::StatusOr<uint64_t> Read(const Value& value);
  static absl::Status Check(uint64_t rows);
  static std::string Write(uint64_t rows) { return rows == 0 ? "" : std::to_string(rows); }
};

struct Duration {
  std::chrono::milliseconds least;

  static absl::StatusOr<std::chrono::milliseconds> Read(const Value& value);
  absl::Status Check(std::chrono::milliseconds duration) const;
  static std::string Write(std::chrono::milliseconds duration);
};

// UTF-8. `${NAME}` reads the environment, and `$${` is a plain `${`.
struct Text {
  size_t max_bytes;

  static absl::StatusOr<std::string> Read(const Value& value);
  absl::Status Check(const std::string& text) const;
  static std::string Write(const std::string& text);
};

// `~` is the home folder.
struct Path {
  static absl::StatusOr<std::filesystem::path> Read(const Value& value);
  static absl::Status Check(const std::filesystem::path& path);
  static std::string Write(const std::filesystem::path& path);
};

// The index of one of `names`.
struct Choice {
  std::span<const char* const> names;

  absl::StatusOr<size_t> Read(const Value& value) const;
  absl::Status Check(size_t index) const;
  std::string Write(size_t index) const;
};

}  // namespace embertier::settings

#endif  // EMBERTIER_ENGINE_CONFIG_VALUES_H_
