// What a server's error replies mean.
#ifndef EMBERTIER_TIERS_REDIS_ERRORS_H_
#define EMBERTIER_TIERS_REDIS_ERRORS_H_

#include <string_view>

#include "absl/status/status.h"

namespace embertier::redis {

// The word that tells errors apart, such as READONLY. For a script that failed, it is the word
// that the same refusal has outside a script.
std::string_view KindOfError(std::string_view error);

absl::Status StatusOfError(std::string_view error);

// Whether an error is of the kind that time may cure.
bool IsTransient(const absl::Status& status);
// Whether the server refused a command because its key holds another type.
bool IsWrongType(const absl::Status& status);
// Whether it did so because the command's slot is on its way to another node.
bool IsSlotMoving(const absl::Status& status);

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_ERRORS_H_
