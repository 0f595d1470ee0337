#include "api/cli/damage.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "api/cli/terminal.h"
#include "base/status.h"

namespace embertier::cli {
namespace {

// Unlike Printable, it leaves the quotes around a message's names as they are.
std::string OneLine(const std::string& message) {
  std::string line;
  for (const char letter : message) {
    const std::string own(1, letter);
    line += absl::ascii_iscntrl(letter) ? Printable(own) : own;
  }
  return line;
}

}  // namespace

bool IsDamage(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsNotFound(status) || absl::IsUnavailable(status);
}

absl::Status InTable(const std::string& table, const absl::Status& status) {
  return table.empty() ? status : Within("table " + Quoted(table), status);
}

void DamageList::Add(const Damage& damage, const std::string& table) {
  const uint64_t lost = damage.keys.size() + damage.unnamed_rows;
  const std::string error = absl::StrCat(
      table.empty() ? "" : "table " + Quoted(table) + ": ",
      absl::StrContains(damage.what, damage.file) ? "" : damage.file + ": ", damage.what);
  if (lost == 0 && !seen_.emplace(damage.file, error).second) return;
  lost_rows_ += lost;
  absl::StrAppend(&text_, OneLine(error), "\n");
  if (lost > 0) absl::StrAppend(&text_, "  rows lost: ", HumanCount(lost), "\n");
  if (!damage.keys.empty()) {
    absl::StrAppend(&text_, "  keys: ", absl::StrJoin(damage.keys, " "), "\n");
  }
  entries_.push_back(
      {{"file", damage.file}, {"error", error}, {"lost_rows", lost}, {"keys", damage.keys}});
  if (!table.empty()) entries_.back()["table"] = table;
}

void DamageList::Add(const std::string& file, const absl::Status& error, uint64_t lost_rows,
                     const std::string& table) {
  Add({.file = file, .what = std::string(error.message()), .unnamed_rows = lost_rows}, table);
}

}  // namespace embertier::cli
