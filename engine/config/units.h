// Sizes, counts and durations as people type them.
#ifndef EMBERTIER_ENGINE_CONFIG_UNITS_H_
#define EMBERTIER_ENGINE_CONFIG_UNITS_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace embertier::settings {

// An error's message is the rest of a sentence that starts with the text: "has no unit; ...".

// "8GiB", "8 gi" and "8g" are powers of 1,024; "8GB" is a power of 1,000.
absl::StatusOr<uint64_t> ParseBytes(std::string_view text);
// "1000000", "1_000_000", "1e6", "1000k" or "1M".
absl::StatusOr<uint64_t> ParseCount(std::string_view text);
// "500ms", "1.5s", "2 min" or "1h".
absl::StatusOr<std::chrono::milliseconds> ParseDuration(std::string_view text);

// Exact, in the largest unit that divides the value.
std::string FormatBytes(uint64_t bytes);
std::string FormatDuration(std::chrono::milliseconds duration);

}  // namespace embertier::settings

#endif  // EMBERTIER_ENGINE_CONFIG_UNITS_H_
