// Output for people: numbers, columns and progress.
#ifndef EMBERTIER_API_CLI_TERMINAL_H_
#define EMBERTIER_API_CLI_TERMINAL_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace embertier::cli {

std::string HumanBytes(uint64_t bytes);                 // "1.5 GiB"
std::string HumanCount(uint64_t count);                 // "1,500,000"
std::string HumanSeconds(double seconds);               // "1.50 ms"
std::string Percent(double ratio);                      // "12.5%"
std::string Counted(uint64_t count, const char* noun);  // "1 table", "4,096 tables"
// With line breaks and other control characters written as escapes.
std::string Printable(const std::string& text);
std::string Quoted(const std::string& text);  // Printable, in double quotes.
// Each of `lines`, after the table's name.
std::string AboutTable(const std::string& name, const std::string& lines);

// Lines of aligned cells. `alignment` has 'l' or 'r' for each column; missing ones are 'l'.
std::string Columns(const std::vector<std::vector<std::string>>& rows,
                    const std::string& alignment = "");

// One line on stderr, redrawn ten times a second and erased at the end. Shown on a terminal only.
class Progress {
 public:
  explicit Progress(std::string label);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // With a `total` of 0, shows the count alone.
  void Update(uint64_t done, uint64_t total);

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  bool visible_;
  Clock::time_point next_draw_;
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_TERMINAL_H_
