// Training on ids that drift, under [admission] and [expiry].
#ifndef EMBERTIER_TESTS_SUPPORT_STREAMS_H_
#define EMBERTIER_TESTS_SUPPORT_STREAMS_H_

#include <random>
#include <vector>

#include "tests/support/layouts.h"

namespace embertier::test {

inline Config WithRules(Config config) {
  config.optimizer.kind = OptimizerKind::kAdagrad;
  config.admission.min_count = 3;
  config.expiry = {.after_steps = 6, .every_steps = 4};
  return config;
}

// The table's next step, on those of its keys that this shard owns. An id is drawn for 20 steps.
inline void StreamStep(Table& table, size_t batch = 60) {
  const int64_t step = table.step();
  const ShardConfig shard = table.config().shard;
  std::mt19937_64 random(step);
  std::vector<Key> keys(batch);
  for (Key& key : keys) key = static_cast<Key>(step * batch / 4 + random() % (5 * batch));
  std::erase_if(keys, [&](Key key) { return ShardOf(key, shard.count) != shard.rank; });
  EXPECT_OK(table.ApplyGradients(keys, Rows(table, keys)));
}

inline uint64_t KeysWaiting(Table& table) {
  EXPECT_OK(table.Flush());  // The stats do not wait for a sweep.
  return Value(table.GetStats()).keys_waiting;
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_STREAMS_H_
