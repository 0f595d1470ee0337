// What `embertier load` fills: a table, a collection, or one table of a collection.
#ifndef EMBERTIER_API_CLI_LOAD_TARGET_H_
#define EMBERTIER_API_CLI_LOAD_TARGET_H_

#include <memory>
#include <optional>
#include <string>

#include "base/status.h"
#include "embertier/collection.h"

namespace embertier::cli {

class LoadTarget {
 public:
  static absl::StatusOr<LoadTarget> Open(const Config& config, std::optional<size_t> member) {
    LoadTarget target;
    target.commits_ = config.ssd.has_value();
    if (config.tables.empty()) {
      ASSIGN_OR_RETURN(target.alone_, Table::Open(config));
      target.table_ = target.alone_.get();
    } else {
      ASSIGN_OR_RETURN(target.group_, Collection::Open(config));
      if (member) target.table_ = &target.group_->table(*member);
    }
    return target;
  }

  bool commits() const { return commits_; }

  absl::Status Load(const std::string& folder) {
    return table_ != nullptr ? table_->Load(folder) : group_->Load(folder);
  }
  absl::StatusOr<Stats> GetStats() {
    return table_ != nullptr ? table_->GetStats() : group_->GetStats();
  }
  // Makes the rows last. Of Redis it also proves that the server still has them.
  absl::Status Keep(const std::string& tag) {
    if (!commits_) return alone_ ? alone_->Flush() : group_->Flush();
    return (alone_ ? alone_->Commit(tag) : group_->Commit(tag)).status();
  }
  absl::Status Close(const CloseOptions& options) {
    return alone_ ? alone_->Close(options) : group_->Close(options);
  }

 private:
  std::unique_ptr<Table> alone_;
  std::unique_ptr<Collection> group_;
  Table* table_ = nullptr;
  bool commits_ = false;
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_LOAD_TARGET_H_
