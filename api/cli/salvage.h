// Copies what is intact of a snapshot.
#ifndef EMBERTIER_API_CLI_SALVAGE_H_
#define EMBERTIER_API_CLI_SALVAGE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "api/cli/damage.h"

namespace embertier::cli {

// A part has one checksum for each tensor, so its damaged rows cannot be told from the others.
enum class DamagedPart : uint8_t { kRefuse, kLeaveOut, kKeep };

// The copy keeps the snapshot's ids, so that the deltas which rest on it still load. Gives the
// tables of a collection that are left out for want of a manifest.
absl::StatusOr<std::vector<std::string>> Salvage(const std::filesystem::path& from,
                                                 const std::filesystem::path& to,
                                                 DamagedPart policy, DamageList& damage);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_SALVAGE_H_
