// Collections of mixed tables, and the same tables opened alone to compare them with.
#ifndef EMBERTIER_TESTS_SUPPORT_COLLECTIONS_H_
#define EMBERTIER_TESTS_SUPPORT_COLLECTIONS_H_

#include <memory>
#include <vector>

#include "embertier/collection.h"
#include "tests/support/layouts.h"

namespace embertier::test {

// Gives `config` seven tables, with every dtype and most optimizers. They make four size classes,
// of which two hold tables of different dims.
Config WithMixedTables(Config config);

// Throws on an error, as does all else here.
std::unique_ptr<Collection> OpenCollection(const Config& config);

// The arguments of a lookup and of its gradient, on features that repeat tables, leave some out,
// and may be empty. All tables draw from the same keys.
struct RandomBatch {
  RandomBatch(const Config& completed, uint64_t seed, size_t distinct_keys = 300);

  bool pooled() const { return !offsets.empty(); }
  Bags bags() const { return {keys, offsets, combiner, weights}; }

  std::vector<Feature> features;
  std::vector<size_t> tables;
  std::vector<Key> keys;
  std::vector<int64_t> offsets;
  Combiner combiner = Combiner::kSum;
  std::vector<float> weights;
  std::vector<float> grads;
};

absl::StatusOr<std::vector<float>> Lookup(Collection& group, const RandomBatch& batch);
absl::Status Apply(Collection& group, const RandomBatch& batch,
                   const GradientOptions& options = {});

// Each table of a collection as a Table in memory.
class Alone {
 public:
  explicit Alone(const Config& collection);

  const Config& config() const { return config_; }
  size_t table_count() const { return tables_.size(); }
  Table& table(size_t index) { return *tables_[index]; }

  friend absl::StatusOr<std::vector<float>> Lookup(Alone& alone, const RandomBatch& batch);
  friend absl::Status Apply(Alone& alone, const RandomBatch& batch, const GradientOptions& options);

 private:
  Config config_;
  std::vector<std::unique_ptr<Table>> tables_;
};
absl::Status Apply(Alone& alone, const RandomBatch& batch, const GradientOptions& options = {});

// For a Collection or an Alone.
template <typename Group>
std::vector<Contents> ContentsOfAll(Group& group) {
  std::vector<Contents> all;
  all.reserve(group.table_count());
  for (size_t i = 0; i < group.table_count(); ++i) all.push_back(ContentsOf(group.table(i)));
  return all;
}

testing::AssertionResult Same(const std::vector<Contents>& actual,
                              const std::vector<Contents>& expected);
inline testing::AssertionResult Same(Collection& group, Alone& alone) {
  return Same(ContentsOfAll(group), ContentsOfAll(alone));
}

// Looks up and updates the batches of `steps` seeds from `first` on in both, and compares the rows.
testing::AssertionResult TrainBoth(Collection& group, Alone& alone, uint64_t first, int steps,
                                   size_t distinct_keys = 300);

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_COLLECTIONS_H_
