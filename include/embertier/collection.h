// The tables of one model in one set of tiers: one budget, one directory and one commit.
//
// Each table gives the same bits as a Table of that name and those settings, opened alone. What
// table.h says of threads, arguments and failed writes holds here too. Calls name a table by its
// index in Config::tables.
#ifndef EMBERTIER_COLLECTION_H_
#define EMBERTIER_COLLECTION_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "embertier/table.h"

namespace embertier {

// A batch has the keys of one feature after another. Several features may name one table, which
// then sees their keys as one batch, in that order.
struct Feature {
  size_t table = 0;
  size_t keys = 0;
};

class EMBERTIER_API Collection {
 public:
  // A table that was not stored starts empty. A stored one that `config` lacks stays until Drop.
  static absl::StatusOr<std::unique_ptr<Collection>> Open(const Config& config);

  // Never commits, and warns if that loses writes.
  ~Collection();
  Collection(const Collection&) = delete;
  Collection& operator=(const Collection&) = delete;

  // As opened. Each of its tables has every setting filled in.
  const Config& config() const;
  size_t table_count() const;
  absl::StatusOr<size_t> IndexOf(std::string_view name) const;
  // For `index` < table_count(). It lives as long as the collection, and refuses Commit, Rollback
  // and Close.
  Table& table(size_t index);

  // `rows` and `grads` have each feature's [keys, dim], one after another.
  absl::Status Lookup(std::span<const Feature> features, std::span<const Key> keys,
                      std::span<float> rows, Placement placement = {});
  // Raises the step of each table that it names, once, even if the table has no key.
  absl::Status ApplyGradients(std::span<const Feature> features, std::span<const Key> keys,
                              std::span<const float> grads, const GradientOptions& options = {});

  // `tables` has the table of each of F features, or is empty for one feature for each table.
  // `bags` has B bags for the first feature, then B for the next, and so F * B + 1 offsets.
  // `pooled` and `grads` are [B, the sum of the features' dims].
  absl::Status LookupPooled(std::span<const size_t> tables, const Bags& bags,
                            std::span<float> pooled, Placement placement = {});
  absl::Status ApplyPooledGradients(std::span<const size_t> tables, const Bags& bags,
                                    std::span<const float> grads,
                                    const GradientOptions& options = {});

  // `keys` is copied.
  absl::StatusOr<std::shared_ptr<PendingPrefetch>> Prefetch(std::span<const Feature> features,
                                                            std::span<const Key> keys);
  absl::StatusOr<std::shared_ptr<PendingPrefetch>> Prefetch(std::span<const Feature> features,
                                                            std::span<const Key> keys,
                                                            Placement placement);

  // Sums over the tables, with the largest of their steps, and Stats::tables.
  absl::StatusOr<Stats> GetStats();

  // As in Table, for all tables at one instant.
  absl::Status Flush();
  absl::StatusOr<uint64_t> Commit(std::string_view tag = {});
  absl::StatusOr<std::vector<CommitInfo>> Commits();
  absl::Status Rollback(uint64_t commit_id);

  // `folder` has an ordinary snapshot for each table, under its name. A table that it lacks is
  // empty after a full load, and left as it is by a delta.
  absl::Status Save(const std::filesystem::path& folder, const SaveOptions& options = {});
  absl::Status Load(const std::filesystem::path& folder, const LoadOptions& options = {});
  absl::StatusOr<uint64_t> Publish(const std::filesystem::path& root,
                                   const PublishOptions& options = {});
  // The oldest among the tables.
  absl::StatusOr<uint64_t> LoadedVersion();

  // Adds a table, as if it had been last in the config, and gives its index.
  absl::StatusOr<size_t> Add(const TableConfig& table);
  // Removes a stored table that the config lacks. On SSD that lasts from the next commit on.
  absl::Status Drop(std::string_view name);

  absl::Status Close(const CloseOptions& options = {});

 private:
  friend class Internals;
  struct Impl;

  explicit Collection(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace embertier

#endif  // EMBERTIER_COLLECTION_H_
