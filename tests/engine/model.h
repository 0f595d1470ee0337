// A plain map that checks a table through random operations.
#ifndef EMBERTIER_TESTS_ENGINE_MODEL_H_
#define EMBERTIER_TESTS_ENGINE_MODEL_H_

#include <bit>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "tests/support/layouts.h"

namespace embertier::test {

inline constexpr size_t kDim = 3;
inline constexpr float kInitial = 2;

// Small whole numbers and lr 1 keep every sum exact, whatever its order.
inline Config ModelConfig(Config config, int seed) {
  config.initializer = {.kind = InitializerKind::kConstant, .value = kInitial};
  config.optimizer = {.kind = OptimizerKind::kSgd, .lr = 1.0};
  config.eviction = {.policy = static_cast<EvictionPolicy>(seed % 4), .threads = seed % 3};
  return config;
}

// Owns `span` keys from `first`, so that several can share a table.
class Model {
 public:
  Model(Key first, int seed, size_t span = 80) : first_(first), span_(span), random_(seed) {}

  const std::map<Key, std::vector<float>>& rows() const { return rows_; }
  size_t keys_waiting() const { return counts_.size(); }
  // Takes the rows and counts of `other`, and goes on with its own random numbers.
  void Reset(const Model& other) {
    rows_ = other.rows_;
    counts_ = other.counts_;
    steps_ = other.steps_;
  }
  void Clear() { Reset(Model(0, 0)); }
  // Counts the rows.
  size_t EraseOlderThan(int64_t step) {
    const size_t before = rows_.size();
    std::erase_if(steps_, [&](const auto& each) {
      return each.second < step && rows_.erase(each.first) + counts_.erase(each.first) > 0;
    });
    return before - rows_.size();
  }
  size_t Draw(size_t below) { return random_() % below; }

  void Step(Table& table) {
    dim_ = table.dim();
    step_ = table.step();
    std::vector<Key> keys(Draw(4) == 0 ? Draw(60) : Draw(6));
    for (Key& key : keys) key = first_ + static_cast<Key>(Draw(Draw(2) == 0 ? span_ / 10 : span_));
    std::vector<float> values(keys.size() * dim_);
    for (float& value : values) value = static_cast<float>(Draw(9)) - 4;
    switch (Draw(10)) {
      case 0:
        ASSERT_OK(table.Upsert(keys, values));
        for (size_t i = 0; i < keys.size(); ++i) {
          Store(keys[i], {&values[i * dim_], &values[i * dim_] + dim_});
        }
        return;
      case 1:
        ASSERT_OK(table.Accumulate(keys, values));
        return Add(keys, values, 1);
      case 2:
        ASSERT_OK(table.ApplyGradients(keys, values));
        return Train(table.config(), keys, values);
      case 3:
        ASSERT_OK(table.Erase(keys));
        for (const Key key : keys) {
          rows_.erase(key);
          counts_.erase(key);
          steps_.erase(key);
        }
        return;
      case 4:
        ASSERT_OK(table.Prefetch(keys));
        return;
      case 5:
        return CheckPooled(table, keys);
      case 6:
        return CheckContains(table, keys);
      default:
        return CheckLookup(table, keys, Draw(5) == 0);
    }
  }

 private:
  std::vector<float> RowOf(Key key) const {
    return rows_.contains(key) ? rows_.at(key) : std::vector<float>(dim_, kInitial);
  }

  void Store(Key key, std::vector<float> row) {
    rows_[key] = std::move(row);
    steps_[key] = step_;
    counts_.erase(key);
  }

  // With [expiry], this model must be the table's only user.
  void Train(const Config& config, const std::vector<Key>& keys, const std::vector<float>& grads) {
    ++step_;
    for (const Key key : std::set<Key>(keys.begin(), keys.end())) {
      if (rows_.contains(key)) continue;
      steps_[key] = step_;
      if (++counts_[key] >= config.admission.min_count) Store(key, RowOf(key));
    }
    for (size_t i = 0; i < keys.size(); ++i) {
      if (rows_.contains(keys[i])) Add({keys[i]}, {&grads[i * dim_], &grads[i * dim_] + dim_}, -1);
    }
    if (config.expiry.after_steps > 0 && step_ % config.expiry.every_steps == 0)
      EraseOlderThan(step_ - config.expiry.after_steps);
  }

  void Add(const std::vector<Key>& keys, const std::vector<float>& values, float sign) {
    for (size_t i = 0; i < keys.size(); ++i) {
      std::vector<float> row = RowOf(keys[i]);
      for (size_t c = 0; c < dim_; ++c) row[c] += sign * values[i * dim_ + c];
      Store(keys[i], row);
    }
  }

  void CheckLookup(Table& table, const std::vector<Key>& keys, bool insert) {
    std::vector<float> rows(keys.size() * dim_);
    std::vector<uint8_t> found(keys.size());
    ASSERT_OK(table.Lookup(keys, rows, {.insert = insert, .found = found}));
    for (size_t i = 0; i < keys.size(); ++i) {
      ASSERT_EQ(found[i] != 0, rows_.contains(keys[i])) << "key " << keys[i];
      ASSERT_EQ(std::vector<float>(&rows[i * dim_], &rows[i * dim_] + dim_), RowOf(keys[i]))
          << "key " << keys[i];
    }
    for (const Key key : keys) {
      if (insert && !rows_.contains(key)) Store(key, RowOf(key));
    }
  }

  void CheckContains(Table& table, const std::vector<Key>& keys) {
    std::vector<uint8_t> found(keys.size());
    ASSERT_OK(table.Contains(keys, found));
    for (size_t i = 0; i < keys.size(); ++i) ASSERT_EQ(found[i] != 0, rows_.contains(keys[i]));
  }

  void CheckPooled(Table& table, const std::vector<Key>& keys) {
    const auto cut = static_cast<int64_t>(Draw(keys.size() + 1));
    const std::vector<int64_t> offsets = {0, cut, static_cast<int64_t>(keys.size())};
    std::vector<float> pooled(2 * dim_, -1);
    std::vector<float> expected(2 * dim_);
    ASSERT_OK(table.LookupPooled({keys, offsets}, pooled));
    for (int64_t i = 0; i < offsets[2]; ++i) {
      for (size_t c = 0; c < dim_; ++c) expected[(i < cut ? 0 : dim_) + c] += RowOf(keys[i])[c];
    }
    ASSERT_EQ(pooled, expected);
  }

  Key first_;
  size_t span_;
  size_t dim_ = 0;
  std::mt19937 random_;
  int64_t step_ = 0;
  std::map<Key, std::vector<float>> rows_;
  std::map<Key, int> counts_;
  std::map<Key, int64_t> steps_;  // Of the last write of a row or a count.
};

inline std::map<Key, std::vector<float>> WeightsOf(Table& table) {
  std::map<Key, std::vector<float>> weights;
  for (const auto& [key, row] : ContentsOf(table).rows) {
    for (const uint32_t bits : row.weights) weights[key].push_back(std::bit_cast<float>(bits));
  }
  return weights;
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_ENGINE_MODEL_H_
