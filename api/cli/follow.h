// `embertier load --follow`.
#ifndef EMBERTIER_API_CLI_FOLLOW_H_
#define EMBERTIER_API_CLI_FOLLOW_H_

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "embertier/stats.h"

namespace embertier::cli {

struct Following {
  Config config;
  std::optional<size_t> member;  // As for LoadTarget.
  std::string root;
  std::chrono::milliseconds every;
  std::function<absl::Status()> check_fit;  // Must pass before the home is opened.
};

// Keeps the home at the root's newest version until a signal comes, or an error that waiting will
// not mend. Gives the stats at the last version, if there was one.
absl::StatusOr<std::optional<Stats>> Follow(Following following);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_FOLLOW_H_
