// Small readers and checks for text that people wrote.
#ifndef EMBERTIER_BASE_TEXT_H_
#define EMBERTIER_BASE_TEXT_H_

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "embertier/types.h"

namespace embertier {

// A decimal from -2^63 to 2^64 - 1, with or without a trailing ".0", or hexadecimal after "0x".
// From 2^63 on, the key has the number's bits.
std::optional<Key> ParseKey(std::string_view text);

bool IsUtf8(std::string_view text);

// Cut between characters after about `bytes`, and marked "..." if cut.
std::string Shortened(std::string_view text, size_t bytes);

// For a message: the first few, quoted, and how many more there are.
std::string SomeNames(std::span<const std::string> names);

}  // namespace embertier

#endif  // EMBERTIER_BASE_TEXT_H_
