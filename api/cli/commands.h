// The subcommands, each defined in the file of its name.
#ifndef EMBERTIER_API_CLI_COMMANDS_H_
#define EMBERTIER_API_CLI_COMMANDS_H_

#include <vector>

#include "api/cli/command.h"

namespace embertier::cli {

Command CheckCommand();
Command BenchCommand();
Command PlanCommand();
Command InspectCommand();
Command VerifyCommand();
Command DiffCommand();
Command ImportCommand();
Command ExportCommand();
Command SaveCommand();
Command LoadCommand();

// In the order that --help lists them.
inline std::vector<Command> Commands() {
  return {
      CheckCommand(),
      PlanCommand(),
      BenchCommand(),
      // Snapshots.
      InspectCommand(),
      VerifyCommand(),
      DiffCommand(),
      ImportCommand(),
      ExportCommand(),
      SaveCommand(),
      LoadCommand(),
  };
}

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_COMMANDS_H_
