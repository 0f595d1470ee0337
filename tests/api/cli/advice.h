// Damages files, and does what the errors then say.
#ifndef EMBERTIER_TESTS_API_CLI_ADVICE_H_
#define EMBERTIER_TESTS_API_CLI_ADVICE_H_

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/file.h"
#include "tests/api/cli/run.h"
#include "tests/support/checks.h"

namespace embertier::test {

using Places = std::map<std::string, std::string>;

// Runs the command that `error` gives in backticks, with `places` for the words in capitals, and
// in turn any that it advises. Gives the report of the first that succeeds.
inline nlohmann::json FollowAdvice(std::string error, const Places& places) {
  for (int turn = 0; turn < 3; ++turn) {
    const size_t start = error.rfind("`embertier ");
    if (start == std::string::npos) break;
    std::vector<std::string> words =
        absl::StrSplit(error.substr(start + 1, error.find('`', start + 1) - start - 1), ' ');
    words.erase(words.begin());
    for (std::string& word : words) word = places.contains(word) ? places.at(word) : word;
    if (words[0] == "save") words.emplace_back("--json");
    const Outcome outcome = RunCommand(words);
    if (words[0] == "save" && outcome.exit_code == 0) return nlohmann::json::parse(outcome.out);
    error = outcome.out + outcome.err;
  }
  throw std::runtime_error("a dead end: " + error);
}

inline void FlipBitAt(const std::filesystem::path& file, size_t offset) {
  const File out = Value(File::Open(file, File::Mode::kUpdate));
  std::byte byte{};
  ASSERT_OK(out.ReadAt(offset, {&byte, 1}));
  byte ^= std::byte{4};
  ASSERT_OK(out.WriteAt(offset, {&byte, 1}));
}

template <typename T>
size_t OffsetOf(const T& value, const std::filesystem::path& file) {
  return ReadText(file).find({reinterpret_cast<const char*>(&value), sizeof(value)});
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_API_CLI_ADVICE_H_
