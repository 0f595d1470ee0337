#include "tests/support/collections.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

#include "api/cli/workload.h"
#include "base/status.h"
#include "engine/config/tables.h"

namespace embertier::test {
namespace {

// What one table sees of a batch: its features, one after another.
struct Share {
  Bags bags(Combiner combiner) const { return {keys, offsets, combiner, weights}; }

  std::vector<Key> keys;
  std::vector<int64_t> offsets = {0};
  std::vector<float> weights;
  std::vector<size_t> places;  // Of each of its floats, among the batch's.
};

std::map<size_t, Share> SharesOf(const RandomBatch& batch, const Config& config) {
  const size_t samples = batch.pooled() ? (batch.offsets.size() - 1) / batch.features.size() : 0;
  std::map<size_t, Share> shares;
  size_t key = 0;
  size_t place = 0;
  for (size_t i = 0; i < batch.features.size(); ++i) {
    const auto [table, keys] = batch.features[i];
    const size_t dim = config.tables[table].dim;
    Share& share = shares[table];
    for (size_t bag = 0; bag < samples; ++bag) {
      share.offsets.push_back(share.keys.size() + batch.offsets[i * samples + bag + 1] - key);
      for (size_t column = 0; column < dim; ++column)
        share.places.push_back(bag * batch.grads.size() / samples + place + column);
    }
    for (size_t at = 0; !batch.pooled() && at < keys * dim; ++at)
      share.places.push_back(place + at);
    for (const size_t end = key + keys; key < end; ++key) {
      share.keys.push_back(batch.keys[key]);
      if (!batch.weights.empty()) share.weights.push_back(batch.weights[key]);
    }
    place += batch.pooled() ? dim : keys * dim;
  }
  return shares;
}

}  // namespace

Config WithMixedTables(Config config) {
  using Kind = OptimizerKind;
  const auto table = [](const char* name, size_t dim, DType dtype, Kind kind) {
    return TableConfig{.name = name, .dim = dim, .dtype = dtype, .optimizer = {{.kind = kind}}};
  };
  config.seed.reset();
  config.tables = {table("user", 4, DType::kFloat32, Kind::kSgd),
                   table("item", 24, DType::kFloat16, Kind::kAdam),
                   table("shop", 8, DType::kBFloat16, Kind::kSgd),
                   table("hour", 1, DType::kFloat32, Kind::kRowwiseAdagrad),
                   table("query/word", 2, DType::kFloat32, Kind::kAdagrad),
                   table("city", 20, DType::kFloat32, Kind::kFtrl),
                   table("brand", 9, DType::kFloat32, Kind::kAdamW)};
  return config;
}

std::unique_ptr<Collection> OpenCollection(const Config& config) {
  return Value(Collection::Open(config));
}

RandomBatch::RandomBatch(const Config& completed, uint64_t seed, size_t distinct_keys) {
  std::mt19937_64 random(seed);
  const size_t samples = random() % 2 == 0 ? 0 : 1 + random() % 12;
  if (samples > 0) offsets = {0};
  size_t count = 0;
  size_t floats = 0;
  features.resize(1 + random() % 10);
  for (Feature& feature : features) {
    feature.table = tables.emplace_back(random() % completed.tables.size());
    const bool empty = random() % 8 == 0;
    if (samples == 0 && !empty) feature.keys = random() % 40;
    for (size_t bag = 0; bag < samples; ++bag) {
      feature.keys += empty ? 0 : random() % 5;
      offsets.push_back(count + feature.keys);
    }
    count += feature.keys;
    floats += (samples > 0 ? samples : feature.keys) * completed.tables[feature.table].dim;
  }
  keys.resize(count);
  KeySampler(distinct_keys, 0.7, seed).Fill(keys);
  combiner = static_cast<Combiner>(random() % 3);
  if (samples > 0 && random() % 2 == 0) weights = RandomFloats(count, ~seed);
  for (float& weight : weights) weight += 2;
  grads = RandomFloats(floats, seed);
}

absl::StatusOr<std::vector<float>> Lookup(Collection& group, const RandomBatch& batch) {
  std::vector<float> rows(batch.grads.size(), -1);
  RETURN_IF_ERROR(batch.pooled() ? group.LookupPooled(batch.tables, batch.bags(), rows)
                                 : group.Lookup(batch.features, batch.keys, rows));
  return rows;
}

absl::Status Apply(Collection& group, const RandomBatch& batch, const GradientOptions& options) {
  return batch.pooled()
             ? group.ApplyPooledGradients(batch.tables, batch.bags(), batch.grads, options)
             : group.ApplyGradients(batch.features, batch.keys, batch.grads, options);
}

Alone::Alone(const Config& collection) : config_(Completed(collection)) {
  for (const Config& table : ConfigsOfTables(collection)) tables_.push_back(Open(InMemory(table)));
}

absl::StatusOr<std::vector<float>> Lookup(Alone& alone, const RandomBatch& batch) {
  std::vector<float> rows(batch.grads.size());
  for (const auto& [index, share] : SharesOf(batch, alone.config())) {
    std::vector<float> own(share.places.size());
    RETURN_IF_ERROR(batch.pooled()
                        ? alone.table(index).LookupPooled(share.bags(batch.combiner), own)
                        : alone.table(index).Lookup(share.keys, own));
    for (size_t i = 0; i < own.size(); ++i) rows[share.places[i]] = own[i];
  }
  return rows;
}

absl::Status Apply(Alone& alone, const RandomBatch& batch, const GradientOptions& options) {
  for (const auto& [index, share] : SharesOf(batch, alone.config())) {
    std::vector<float> own;
    own.reserve(share.places.size());
    for (const size_t place : share.places) own.push_back(batch.grads[place]);
    GradientOptions its{.lr = options.lr, .step = options.step};
    for (const TableSchedule& schedule : options.by_table) {
      if (schedule.table == index && schedule.lr) its.lr = schedule.lr;
      if (schedule.table == index && schedule.step) its.step = schedule.step;
    }
    Table& table = alone.table(index);
    RETURN_IF_ERROR(batch.pooled()
                        ? table.ApplyPooledGradients(share.bags(batch.combiner), own, its)
                        : table.ApplyGradients(share.keys, own, its));
  }
  return absl::OkStatus();
}

testing::AssertionResult Same(const std::vector<Contents>& actual,
                              const std::vector<Contents>& expected) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " tables, not " << expected.size();
  for (size_t i = 0; i < actual.size(); ++i) {
    if (auto same = Same(actual[i], expected[i]); !same) return same << " in table " << i;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult TrainBoth(Collection& group, Alone& alone, uint64_t first, int steps,
                                   size_t distinct_keys) {
  for (uint64_t seed = first; seed < first + steps; ++seed) {
    const RandomBatch batch(group.config(), seed, distinct_keys);
    const std::vector<float> rows = Value(Lookup(group, batch));
    const std::vector<float> expected = Value(Lookup(alone, batch));
    if (!rows.empty() && std::memcmp(rows.data(), expected.data(), 4 * rows.size()) != 0)
      return testing::AssertionFailure() << "the rows of batch " << seed << " differ";
    if (auto applied = IsOk(Apply(group, batch)); !applied) return applied;
    if (auto applied = IsOk(Apply(alone, batch)); !applied) return applied;
  }
  return testing::AssertionSuccess();
}

}  // namespace embertier::test
