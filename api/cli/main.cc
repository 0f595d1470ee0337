// The `embertier` command: parses the arguments, runs one subcommand and prints its result.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <map>

#include "absl/strings/str_replace.h"
#include "api/cli/commands.h"
#include "embertier/table.h"
#include "engine/config/values.h"

namespace embertier::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kUsage = 2;

void Declare(CLI::App& app, const Parameter& parameter, std::vector<std::string>& values) {
  if (parameter.kind == Parameter::kSwitch) {
    app.add_flag_callback(
        parameter.name, [&values] { values = {"true"}; }, parameter.help);
    return;
  }
  const bool flag = parameter.name.starts_with('-');
  const auto add = [&values](const std::string& value) { values.push_back(value); };
  CLI::Option* option = app.add_option(parameter.name, CLI::callback_t(), parameter.help);
  if (!parameter.choices.empty()) {
    option->transform(CLI::IsMember(parameter.choices, CLI::ignore_case));
  }
  option->each(add)->type_name(flag ? "VALUE" : "")->default_str(parameter.fallback);
  if (parameter.kind == Parameter::kRepeated) {
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    if (!flag) option->expected(1, -1)->allow_extra_args()->required();
  }
  if (parameter.kind == Parameter::kRequired) option->required();
}

// On one line, with a space after each colon and comma. A path in it need not be UTF-8.
std::string Line(const Json& json) {
  const std::string lines = json.dump(0, ' ', false, Json::error_handler_t::replace);
  return absl::StrReplaceAll(lines, {{",\n", ", "}, {"\n", ""}}) + "\n";
}

int Fail(const std::string& message, const std::string& command, bool json, int exit_code) {
  const std::string program = command.empty() ? "embertier" : "embertier " + command;
  std::fprintf(stderr, "%s: %s\n", program.c_str(), message.c_str());
  if (exit_code == kUsage) std::fprintf(stderr, "See `%s --help`.\n", program.c_str());
  if (json) std::fputs(Line({{"error", message}}).c_str(), stdout);
  return exit_code;
}

int Run(const Command& command, Values values, bool json) {
  const absl::StatusOr<Report> report = Execute(command, std::move(values));
  if (!report.ok()) {
    return Fail(std::string(report.status().message()), command.name, json,
                IsUsageError(report.status()) ? kUsage : kFailed);
  }
  const std::string output = json ? Line(report->json) : report->text;
  if (std::fwrite(output.data(), 1, output.size(), stdout) != output.size() ||
      std::fflush(stdout) != 0) {
    return Fail("cannot write to standard output", command.name, false, kFailed);
  }
  return report->failed ? kFailed : 0;
}

int Main(int argc, char** argv) {
  const std::vector<Command> commands = Commands();
  const std::vector<std::string> words(argv + 1, argv + argc);
  // Known before parsing, so that a usage error is JSON too.
  const bool json = std::ranges::find(words, "--json") != words.end();

  CLI::App app("Embedding tables over GPU memory, host memory, Redis and SSD.", "embertier");
  app.set_version_flag("--version", "embertier " + std::string(Version()));
  app.require_subcommand(1);
  std::map<std::string, Values> values;
  std::vector<const char*> names;
  for (const Command& command : commands) {
    names.push_back(command.name.c_str());
    CLI::App& parser = *app.add_subcommand(command.name, command.summary);
    for (const Parameter& parameter : command.parameters) {
      Declare(parser, parameter, values[command.name][parameter.name]);
    }
    parser.add_flag("--json")->description("Print the result as one JSON object");
  }

  if (words.empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kUsage;
  }
  const auto command = std::ranges::find(commands, words[0], &Command::name);
  if (command == commands.end() && !words[0].starts_with('-')) {
    return Fail("unknown command \"" + words[0] + "\"; " + settings::Suggest(words[0], names), "",
                json, kUsage);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return Fail(error.what(), command == commands.end() ? "" : command->name, json, kUsage);
  }
  if (command == commands.end()) return Fail("name the command first", "", json, kUsage);
  return Run(*command, values[command->name], json);
}

}  // namespace
}  // namespace embertier::cli

int main(int argc, char** argv) {
  try {
    return embertier::cli::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("embertier: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "embertier: %s\n", error.what());
  }
  return embertier::cli::kFailed;
}
