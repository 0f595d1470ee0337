#include "embertier/hash_ids.h"

// Ids are short, so a call into the shared library would be much of the work.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/guarded.h"

namespace embertier {
namespace {

template <typename Text>
absl::Status HashEach(std::span<const Text> texts, std::span<Key> keys) {
  return Guarded([&] {
    if (keys.size() != texts.size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("keys has ", keys.size(), " entries; it must have ", texts.size()));
    }
    std::ranges::transform(texts, keys.begin(), HashId);
    return absl::OkStatus();
  });
}

}  // namespace

Key HashId(std::string_view text) noexcept {
  return static_cast<Key>(XXH3_64bits(text.data(), text.size()));
}

absl::Status HashIds(std::span<const std::string_view> texts, std::span<Key> keys) {
  return HashEach(texts, keys);
}

absl::Status HashIds(std::span<const std::string> texts, std::span<Key> keys) {
  return HashEach(texts, keys);
}

}  // namespace embertier
