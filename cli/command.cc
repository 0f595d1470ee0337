#include "cli/command.h"

#include <atomic>
#include <csignal>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "api/config/units.h"
#include "base/status.h"

namespace embertier::cli {
namespace {

constexpr char kUsagePayload[] = "embertier/usage";

std::atomic<bool> interrupted{false};

}  // namespace

std::string Arguments::Text(const std::string& name) const {
  return Has(name) ? List(name).back() : std::string();
}

absl::StatusOr<uint64_t> Arguments::Count(const std::string& name, uint64_t low,
                                          uint64_t high) const {
  const absl::StatusOr<uint64_t> count = settings::ParseCount(Text(name));
  if (!count.ok()) {
    return UsageError(absl::StrCat(name, " \"", Text(name), "\" ", count.status().message()));
  }
  if (*count >= low && *count <= high) return *count;
  return UsageError(
      absl::StrCat(name, " \"", Text(name), "\" must be a whole number from ", low, " to ", high));
}

absl::StatusOr<double> Arguments::Real(const std::string& name, double low, double high) const {
  double number = 0;
  if (absl::SimpleAtod(Text(name), &number) && number >= low && number <= high) return number;
  return UsageError(
      absl::StrCat(name, " \"", Text(name), "\" must be a number from ", low, " to ", high));
}

absl::Status UsageError(const std::string& message) {
  absl::Status status = absl::InvalidArgumentError(message);
  status.SetPayload(kUsagePayload, absl::Cord());
  return status;
}

bool IsUsageError(const absl::Status& status) {
  return status.GetPayload(kUsagePayload).has_value();
}

void CatchInterrupts() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before = {};
    sigaction(number, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // As under nohup.
  }
}

bool Interrupted() { return interrupted; }

absl::Status CheckInterrupt() {
  return Interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace embertier::cli
