#include "api/cli/command.h"

#include <atomic>
#include <csignal>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "base/paths.h"
#include "base/status.h"
#include "engine/config/units.h"

namespace embertier::cli {
namespace {

constexpr char kUsagePayload[] = "embertier/usage";

std::atomic<bool> interrupted{false};

}  // namespace

std::string Arguments::Text(const std::string& name) const {
  return Has(name) ? List(name).back() : std::string();
}

std::optional<std::string> Arguments::Optional(const std::string& name) const {
  return Has(name) ? std::optional(Text(name)) : std::nullopt;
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

absl::StatusOr<Report> Execute(const Command& command, Values values) {
  for (const Parameter& parameter : command.parameters) {
    std::vector<std::string>& given = values[parameter.name];
    if (given.empty() && !parameter.fallback.empty()) given.push_back(parameter.fallback);
    if (!parameter.path && parameter.name.starts_with('-')) continue;
    for (const std::string& path : given)
      RETURN_IF_ERROR(Within(parameter.name, CheckNotUrl(path)));
  }
  return command.run(Arguments(std::move(values)));
}

absl::Status UsageError(const std::string& message) {
  absl::Status status = absl::InvalidArgumentError(message);
  status.SetPayload(kUsagePayload, absl::Cord());
  return status;
}

bool IsUsageError(const absl::Status& status) {
  return status.GetPayload(kUsagePayload).has_value();
}

absl::Status WithAdvice(const absl::Status& error, const char* advice) {
  return {error.code(), absl::StrCat(error.message(), "; ", advice)};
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
