#ifndef EMBERTIER_TESTS_API_CLI_RUN_H_
#define EMBERTIER_TESTS_API_CLI_RUN_H_

#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "api/cli/commands.h"
#include "tests/support/files.h"
#include "tests/support/process.h"

namespace embertier::test {

// Runs the built command: RunCommand({"check", path, "--json"}).
inline Outcome RunCommand(std::vector<std::string> words) {
  words.insert(words.begin(), EMBERTIER_COMMAND);
  return RunProgram(words);
}

// Runs a command in this process, where a file hook sees it.
inline absl::StatusOr<cli::Report> RunHere(const cli::Command& command,
                                           const std::map<std::string, std::string>& given) {
  cli::Values values;
  for (const auto& [name, value] : given) values[name] = {value};
  return cli::Execute(command, values);
}

// Blanks do not count, in what is printed or in `pieces`.
inline testing::AssertionResult Gives(const std::vector<std::string>& words, int exit_code,
                                      const std::vector<std::string>& pieces = {}) {
  const Outcome outcome = RunCommand(words);
  std::string printed = outcome.out + outcome.err;
  std::erase(printed, ' ');
  bool good = outcome.exit_code == exit_code;
  for (std::string piece : pieces) {
    std::erase(piece, ' ');
    good &= printed.find(piece) != std::string::npos;
  }
  if (good) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit " << outcome.exit_code << "\n"
                                     << outcome.out << outcome.err;
}

template <typename T>
void WriteArray(const std::filesystem::path& path, const std::vector<T>& values) {
  WriteText(path, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_API_CLI_RUN_H_
