// What a subcommand of `embertier` declares. The frame adds --help and --json, prints the result,
// and exits with 0, 1 (failed) or 2 (usage).
#ifndef EMBERTIER_API_CLI_COMMAND_H_
#define EMBERTIER_API_CLI_COMMAND_H_

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace embertier::cli {

using Json = nlohmann::ordered_json;

struct Parameter {
  enum Kind {
    kOptional,  // One value, or none.
    kRequired,  // One value.
    kRepeated,  // An argument: one or more values. A flag: given any number of times.
    kSwitch     // A flag with no value.
  };

  std::string name;  // "CONFIG" is an argument, and "--dim" a flag.
  std::string help;
  Kind kind = kOptional;
  std::string fallback = {};              // The value if none is given; shown by --help.
  std::vector<std::string> choices = {};  // If any, the only values allowed, in any letter case.
  bool path = false;                      // Of a flag; every argument is one.
};

// The values of a command's parameters, by their names.
using Values = std::map<std::string, std::vector<std::string>>;

class Arguments {
 public:
  explicit Arguments(Values values) : values_(std::move(values)) {}

  // Whether it was given, or has a fallback.
  bool Has(const std::string& name) const { return !List(name).empty(); }
  // Empty if absent.
  std::string Text(const std::string& name) const;
  std::optional<std::string> Optional(const std::string& name) const;
  const std::vector<std::string>& List(const std::string& name) const { return values_.at(name); }

  // These give a usage error that names the parameter. A count may be 1e6, 1_000_000 or 1M.
  absl::StatusOr<uint64_t> Count(const std::string& name, uint64_t low, uint64_t high) const;
  absl::StatusOr<double> Real(const std::string& name, double low, double high) const;

 private:
  Values values_;
};

struct Report {
  std::string text;     // For people: whole lines.
  Json json;            // Printed instead with --json.
  bool failed = false;  // Exit with 1 after printing, as for a difference.
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Parameter> parameters;
  absl::StatusOr<Report> (*run)(const Arguments& arguments) = nullptr;
};

// Fills in the fallbacks, refuses a URL for a path, and runs it.
absl::StatusOr<Report> Execute(const Command& command, Values values);

// An error that exits with 2; any other exits with 1.
absl::Status UsageError(const std::string& message);
bool IsUsageError(const absl::Status& status);

// An error, followed by what to do about it.
absl::Status WithAdvice(const absl::Status& error, const char* advice);

// For a command that has something to tidy up: from now on a first SIGINT, SIGTERM or SIGHUP only
// makes Interrupted true.
void CatchInterrupts();
bool Interrupted();
// Cancelled once Interrupted is true.
absl::Status CheckInterrupt();

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_COMMAND_H_
