// Random operations, checked against a plain map.
#include "tests/engine/model.h"

#include <algorithm>
#include <map>
#include <set>
#include <thread>

namespace embertier::test {
namespace {

class ModelTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(ModelTest, AllLayouts());

void CheckAgainstAMap(const Config& config, int seed) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  std::unique_ptr<Table> table = Open(config);
  Model model(-40, seed);
  std::optional<std::pair<uint64_t, Model>> commit;
  for (int round = 0; round < 8; ++round) {
    for (int step = 0; step < 40; ++step) ASSERT_NO_FATAL_FAILURE(model.Step(*table));
    ASSERT_EQ(Value(table->Size()), model.rows().size());
    const size_t event = (round + seed) % 8;
    if (event == 1 && config.ssd) {
      commit = {Value(table->Commit()), model};
    } else if (event == 2 && commit) {
      ASSERT_OK(table->Rollback(commit->first));
      model.Reset(commit->second);
    } else if (event == 3) {
      const int64_t step = table->step() - 3;
      ASSERT_EQ(Value(table->EraseOlderThan(step)), model.EraseOlderThan(step));
    } else if (event == 4 && (config.ssd || config.redis)) {
      ASSERT_OK(table->Close());
      table = Open(config);
    } else if (event == 6) {
      ASSERT_OK(table->Clear());
      model.Clear();
    } else {
      ASSERT_EQ(WeightsOf(*table), model.rows());
      ASSERT_EQ(Value(table->GetStats()).keys_waiting, model.keys_waiting());
    }
  }
  ASSERT_EQ(WeightsOf(*table), model.rows());
  ASSERT_OK(table->Close());
}

TEST_P(ModelTest, OneThreadAgreesWithAMap) {
  for (int seed = 0; seed < 4; ++seed) {
    ASSERT_NO_FATAL_FAILURE(CheckAgainstAMap(
        ModelConfig(MakeConfig(kDim, 1 + seed * 6, std::to_string(seed)), seed), seed));
  }
}

TEST_P(ModelTest, AdmissionAndExpiryAgreeWithAMap) {
  for (int seed = 0; seed < 4; ++seed) {
    // With dim 3 the counts share the rows' size class.
    Config config =
        ModelConfig(MakeConfig(kDim + seed % 2 * 5, 2 + seed * 6, std::to_string(seed)), seed);
    config.admission.min_count = seed == 0 ? 1 : 2 + seed % 2;
    if (seed != 3) config.expiry = {.after_steps = 2 + seed, .every_steps = 1 + seed};
    ASSERT_NO_FATAL_FAILURE(CheckAgainstAMap(config, seed));
  }
}

TEST_P(ModelTest, SeveralThreadsAgreeWithTheirMaps) {
  const std::unique_ptr<Table> table = Open(ModelConfig(MakeConfig(kDim, 12), 4));
  std::vector<Model> models = {{0, 1}, {100, 2}, {200, 3}};
  std::vector<std::thread> threads;
  threads.reserve(models.size());
  for (Model& model : models) {
    threads.emplace_back([&] {
      for (int step = 0; step < 250 && !HasFailure(); ++step) {
        model.Step(*table);
        if (step % 100 == 50) {
          EXPECT_OK(has("ssd") ? table->Commit().status() : table->Flush());
        }
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::map<Key, std::vector<float>> all;
  for (const Model& model : models) all.insert(model.rows().begin(), model.rows().end());
  EXPECT_EQ(WeightsOf(*table), all);
  ASSERT_OK(table->Close());
}

class ConcurrencyTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(ConcurrencyTest, AllLayouts());

TEST_P(ConcurrencyTest, AllUpdatesOfOneKeyApply) {
  Config config = MakeConfig(1, 1);
  config.initializer = {};
  config.optimizer = {.kind = OptimizerKind::kSgd, .lr = 1.0};
  const std::unique_ptr<Table> table = Open(config);
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int step = 0; step < 1000; ++step) {
        EXPECT_OK(table->ApplyGradients(Range(7, 1), std::vector<float>{1}));
        if (step % 25 == 0) Rows(*table, Range(100 + step, 2));  // Pushes the key out.
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(Rows(*table, {7}), std::vector<float>{-4000});
  EXPECT_EQ(table->step(), 4000);
  ASSERT_OK(table->Close());
}

TEST_P(ConcurrencyTest, ExportYieldsEachKeyOnceWhileOthersComeAndGo) {
  const std::unique_ptr<Table> table = Open(MakeConfig(1, 256));
  const std::vector<Key> staying = Range(0, 10000);
  ASSERT_OK(table->Upsert(staying, std::vector<float>(staying.begin(), staying.end())));
  std::atomic<bool> done = false;
  std::thread churn([&] {
    for (int round = 0; round < 300 && !done; ++round) {
      const std::vector<Key> others = Range(-1000 + round % 9 * 100, 100);
      EXPECT_OK(table->Upsert(others, std::vector<float>(others.begin(), others.end())));
      EXPECT_OK(table->Erase(Range(-1000 + round % 7 * 100, 100)));
    }
  });
  std::multiset<Key> seen;
  bool invented = false;
  const std::unique_ptr<Exporter> exporter = Value(table->Export({.batch_rows = 100}));
  for (ExportBatch batch; Value(exporter->Next(batch));) {
    EXPECT_LE(batch.keys.size(), 100U);
    seen.insert(batch.keys.begin(), batch.keys.end());
    invented |= batch.weights != std::vector<float>(batch.keys.begin(), batch.keys.end());
  }
  done = true;
  churn.join();
  EXPECT_FALSE(invented);
  EXPECT_EQ(std::adjacent_find(seen.begin(), seen.end()), seen.end());
  EXPECT_EQ(std::vector<Key>(seen.lower_bound(0), seen.end()), staying);
  ASSERT_OK(table->Close());
}

// Large enough for several shards, for write-back lanes and for reads that overlap the probe.
TEST(ShardedConcurrencyTest, ThreadsThatShareKeysLoseNoUpdate) {
  Tiers tiers("host_ssd");
  Config config = tiers.MakeConfig(2, 16384);
  config.initializer = {};
  config.eviction.threads = 2;
  const std::unique_ptr<Table> table = Open(config);
  constexpr Key kKeys = 40000;
  constexpr Key kBatch = 4000;
  std::vector<std::thread> threads;
  for (const Key stride : {1, 3, 7}) {
    threads.emplace_back([&, stride] {
      for (Key batch = 0; batch < 2 * kKeys / kBatch; ++batch) {
        const auto keys = [&](Key number) {
          return Range(number * stride * kBatch % kKeys, kBatch);
        };
        EXPECT_OK(table->Prefetch(keys(batch + 1)));
        EXPECT_OK(table->Accumulate(keys(batch), std::vector<float>(2 * kBatch, 1)));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(Rows(*table, Range(0, kKeys)) == std::vector<float>(2 * kKeys, 6));
  EXPECT_EQ(Value(table->Size()), kKeys);
  ASSERT_OK(table->Close());
}

}  // namespace
}  // namespace embertier::test
