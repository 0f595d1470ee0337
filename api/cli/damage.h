// What `verify` and `save` found wrong, for people and as JSON.
#ifndef EMBERTIER_API_CLI_DAMAGE_H_
#define EMBERTIER_API_CLI_DAMAGE_H_

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "api/cli/command.h"
#include "tiers/ssd/ssd.h"

namespace embertier::cli {

// Whether an error says that stored bytes are wrong, gone or unreadable.
bool IsDamage(const absl::Status& status);

// In these, `table` is empty unless it is known, and one of a collection.
absl::Status InTable(const std::string& table, const absl::Status& status);

class DamageList {
 public:
  // Commits share files, so damage that loses no row is listed only the first time.
  void Add(const Damage& damage, const std::string& table = "");
  void Add(const std::string& file, const absl::Status& error, uint64_t lost_rows = 0,
           const std::string& table = "");
  // For as long as this object lives.
  auto sink() {
    return [this](const Damage& damage, const std::string& table = "") { Add(damage, table); };
  }

  bool empty() const { return entries_.empty(); }
  uint64_t lost_rows() const { return lost_rows_; }
  const std::string& text() const { return text_; }
  Json json() const { return entries_; }

 private:
  std::set<std::pair<std::string, std::string>> seen_;  // Files, and their errors.
  std::vector<Json> entries_;
  std::string text_;
  uint64_t lost_rows_ = 0;
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_DAMAGE_H_
