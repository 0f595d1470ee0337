// Keys for ids that are text.
#ifndef EMBERTIER_HASH_IDS_H_
#define EMBERTIER_HASH_IDS_H_

#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "embertier/types.h"

namespace embertier {

// XXH3-64 of the bytes, with seed 0, which is the same in every release. Give text as UTF-8.
EMBERTIER_API Key HashId(std::string_view text) noexcept;

// Writes the key of each text. The two spans have one length.
EMBERTIER_API absl::Status HashIds(std::span<const std::string_view> texts, std::span<Key> keys);
EMBERTIER_API absl::Status HashIds(std::span<const std::string> texts, std::span<Key> keys);

}  // namespace embertier

#endif  // EMBERTIER_HASH_IDS_H_
