#include "api/cli/damage.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "api/cli/terminal.h"

namespace embertier::cli {

void DamageList::Add(const Damage& damage) {
  const uint64_t lost = damage.keys.size() + damage.unnamed_rows;
  if (lost == 0 && !seen_.emplace(damage.file, damage.what).second) return;
  lost_rows_ += lost;
  const std::string error = absl::StrContains(damage.what, damage.file)
                                ? damage.what
                                : absl::StrCat(damage.file, ": ", damage.what);
  absl::StrAppend(&text_, Printable(error), "\n");
  if (lost > 0) absl::StrAppend(&text_, "  rows lost: ", HumanCount(lost), "\n");
  if (!damage.keys.empty()) {
    absl::StrAppend(&text_, "  keys: ", absl::StrJoin(damage.keys, " "), "\n");
  }
  entries_.push_back(
      {{"file", damage.file}, {"error", error}, {"lost_rows", lost}, {"keys", damage.keys}});
}

void DamageList::Add(const std::string& file, const absl::Status& error, uint64_t lost_rows) {
  Add({.file = file, .what = std::string(error.message()), .unnamed_rows = lost_rows});
}

}  // namespace embertier::cli
