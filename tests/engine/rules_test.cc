// [admission] and [expiry]. The model suite checks what they mean on every layout.
#include <future>
#include <thread>

#include "engine/sizing.h"
#include "tests/engine/valves.h"
#include "tests/support/collections.h"
#include "tests/support/snapshots.h"
#include "tests/support/streams.h"
#include "tiers/gpu/hash_tier.h"

namespace embertier::test {
namespace {

using Keys = std::vector<Key>;
using Floats = std::vector<float>;

// A gradient of -1 adds 1 to a row.
Config Counting(Config config, int min_count, ExpiryConfig expiry = {}) {
  config.initializer = {};
  config.optimizer = {.kind = OptimizerKind::kSgd, .lr = 1.0};
  config.admission.min_count = min_count;
  config.expiry = expiry;
  return config;
}

absl::Status Train(Table& table, const Keys& keys, const GradientOptions& options = {}) {
  return table.ApplyGradients(keys, Floats(keys.size() * table.dim(), -1), options);
}

TEST(AdmissionTest, KeyGetsItsRowWithItsThirdGradientCall) {
  const auto table = Open(Counting(HostOnly(1), 3));
  for (int call = 0; call < 2; ++call) {
    ASSERT_OK(Train(*table, {7, 7, 7, 7}));
    EXPECT_EQ(Rows(*table, {7, 7, 7}), Floats(3, 0));
    EXPECT_EQ(Value(table->Size()), 0);
  }
  EXPECT_EQ(Value(table->GetStats()).keys_waiting, 1);
  ASSERT_OK(Train(*table, {7, 8, 7}));
  EXPECT_EQ(Rows(*table, {7, 8}), (Floats{2, 0}));
  const Stats stats = Value(table->GetStats());
  EXPECT_EQ(std::tuple(stats.rows, stats.keys_waiting, stats.keys_admitted), std::tuple(1, 1, 1));
  EXPECT_NE(ToJson(stats).find(R"("keys_waiting":1,"keys_admitted":1,"keys_expired":0)"),
            std::string::npos);
  EXPECT_NE(ToPrometheus({&stats, 1}).find("embertier_keys_waiting{table=\"test\",shard=\"0\"} 1"),
            std::string::npos);
}

TEST(AdmissionTest, EachTableOfACollectionHasItsOwnRuleAndItsIndex) {
  Config config = Counting({.dim = 1}, 2);
  config.tables = {{.name = "a"}, {.name = "b", .admission = AdmissionConfig{1}}};
  const auto group = OpenCollection(config);
  EXPECT_EQ(Value(group->Add({.name = "c", .dim = 9, .admission = AdmissionConfig{3}})), 2);
  EXPECT_EQ(Value(group->Add({.name = "d"})), 3);
  ASSERT_EQ(group->config().tables.size(), 4);
  // Two features of one table are one call.
  const std::vector<Feature> features = {{0, 1}, {1, 1}, {2, 1}, {0, 1}, {3, 1}};
  const std::vector<TableSchedule> faster = {{.table = 3, .lr = 10.0}};
  for (int call = 0; call < 3; ++call)
    ASSERT_OK(group->ApplyGradients(features, Keys(5, 4), Floats(13, -1), {.by_table = faster}));
  const Stats stats = Value(group->GetStats());
  ASSERT_EQ(stats.tables.size(), 4);
  for (size_t i = 0; i < 4; ++i) {
    EXPECT_EQ(Rows(group->table(i), {4})[0], (Floats{4, 3, 1, 20}[i]));
    EXPECT_EQ(stats.tables[i].keys_admitted, i == 1 ? 0 : 1);
  }
}

TEST(AdmissionConcurrencyTest, CallsOfManyThreadsAllCount) {
  const auto table = Open(Counting(HostOnly(1), 50));
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int call = 0; call < 20; ++call) EXPECT_OK(Train(*table, Range(0, 30)));
    });
  }
  threads.clear();
  EXPECT_EQ(Rows(*table, Range(0, 30)), Floats(30, 31));
}

TEST(AdmissionTest, HiddenTablesCountTowardsTheMostTables) {
  Config config = Counting({.dim = 1}, 2);
  for (int i = 0; i <= 4096; ++i) config.tables.push_back({std::to_string(i)});
  EXPECT_TRUE(Fails(ValidateConfig(config), Code::kInvalidArgument, "twice"));
}

class WaitingKeysTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(WaitingKeysTest, (Layouts{"host", "host_ssd", "host_rocksdb"}));

TEST_P(WaitingKeysTest, EachTakesAtMost64BytesOfMemoryOrDisk) {
  constexpr size_t kKeys = 200'000;  // The log grows by whole segments.
  Config config = Counting(MakeConfig(64), 2);
  config.host = {.capacity = 64 * kKeys};
  const auto table = Open(config);
  ASSERT_OK(Train(*table, Range(0, kKeys)));
  ASSERT_EQ(KeysWaiting(*table), kKeys);
  EXPECT_LE(Value(table->GetStats()).tiers.back().bytes, 64 * kKeys);
  // A cache's rows of that size, with their share of its index.
  config.dim = 1;
  config.seed.reset();
  config.tables = {{"counts"}, {"wide", 64}};
  EXPECT_LE(HostCache::BytesPerRow(Value(HostPlanOf(config)).size_classes[0]), 64);
  EXPECT_GE(gpu::Budget::Within(64 * kKeys, {32, /*has_owner=*/true}).rows, kKeys);
}

TEST(ExpiryTest, StepThatJumpsPastAMultipleExpiresRowsAndCounts) {
  const auto table = Open(Counting(HostOnly(1), 2, {.after_steps = 10, .every_steps = 100}));
  ASSERT_OK(table->Upsert(Keys{1, 2}, Floats{5, 5}, {.steps = std::vector<int64_t>{139, 140}}));
  ASSERT_OK(Train(*table, {3}, {.step = 99}));
  ASSERT_OK(Train(*table, {}, {.step = 150}));
  EXPECT_EQ(Rows(*table, {1, 2}), (Floats{0, 5}));
  ASSERT_OK(Train(*table, {3}, {.step = 199}));
  EXPECT_EQ(Rows(*table, {2, 3}), (Floats{5, 0}));
  EXPECT_EQ(Value(table->GetStats()).keys_expired, 1);
}

TEST(ExpiryTest, RoomOfExpiredRowsIsThereForTheNextCall) {
  Config config = Counting(HostOnly(1), 1, {.after_steps = 1, .every_steps = 1});
  config.host = {.rows = 3000};
  const auto table = Open(config);
  for (Key step = 0; step < 200; ++step) ASSERT_OK(Train(*table, Range(step * 1000, 1000)));
  EXPECT_EQ(Value(table->Size()), 2000);
}

// The sweep is held where it flushes, before its scan.
class ExpiryOrderingTest : public LayoutTest {
 protected:
  void HoldASweep() {
    Config config = Counting(MakeConfig(1, 4096), 1, {.after_steps = 5, .every_steps = 10});
    config.eviction.threads = 0;
    table_ = Value(Internals::Open(config, WithValves(reads_, writes_)));
    ASSERT_OK(Train(*table_, Range(0, 100)));
    ASSERT_OK(table_->Flush());
    writes_.HoldNext();
    ASSERT_OK(Train(*table_, {0}, {.step = 10}));
    writes_.AwaitHeld();
  }

  Valve reads_;
  Valve writes_;
  std::unique_ptr<Table> table_;
};
INSTANTIATE_LAYOUTS(ExpiryOrderingTest, (Layouts{"host_ssd", "host_redis", "gpu_host_ssd"}));

TEST_P(ExpiryOrderingTest, RowsAreGoneAndTrainingGoesOnBeforeTheSweepHasBegun) {
  HoldASweep();
  EXPECT_EQ(Rows(*table_, {0, 1}), (Floats{2, 0}));
  ASSERT_OK(Train(*table_, {2}));
  ASSERT_OK(table_->Accumulate(Keys{3}, Floats{7}));
  writes_.Release();
  EXPECT_EQ(Value(table_->Size()), 3);
  EXPECT_EQ(Rows(*table_, {0, 2, 3}), (Floats{2, 1, 7}));
  EXPECT_EQ(Value(table_->GetStats()).keys_expired, 99);
}

TEST_P(ExpiryOrderingTest, RowUpsertedWithAnOldStepAfterwardsStays) {
  HoldASweep();
  auto upserted = std::async(std::launch::async, [&] {
    return table_->Upsert(Keys{4}, Floats{9}, {.steps = std::vector<int64_t>{1}});
  });
  EXPECT_EQ(upserted.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  writes_.Release();
  ASSERT_OK(upserted.get());
  EXPECT_EQ(Value(table_->Size()), 2);
}

TEST_P(ExpiryOrderingTest, HomeLosesTheRowsWithNoFurtherCall) {
  HoldASweep();
  writes_.Release();
  EXPECT_TRUE(Eventually([&] {
    const auto scan = Value(Internals::CoreOf(*table_).home()->Scan());
    Keys keys(200);
    std::vector<std::byte> rows(keys.size() * 32);
    size_t count = 0;
    while (const size_t more = Value(scan->Next(keys, rows.data()))) count += more;
    return count == 1;
  }));
}

class RulesOrderingTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(RulesOrderingTest, (Layouts{"host_ssd", "gpu_host_ssd"}));

TEST_P(RulesOrderingTest, YoungRowsAreReadWhileTheHomeRefusesASweep) {
  Config config = Counting(MakeConfig(1, 64), 1, {.after_steps = 5, .every_steps = 10});
  config.eviction.threads = 0;
  Valve reads;
  Valve writes;
  const auto table = Value(Internals::Open(config, WithValves(reads, writes)));
  ASSERT_OK(Train(*table, Range(0, 8), {.step = 9}));
  writes.FailAfter(0);
  ASSERT_OK(Train(*table, {0}, {.step = 10}));
  EXPECT_FALSE(Train(*table, Range(100, 1000)).ok());
  EXPECT_FALSE(table->Flush().ok());
  ASSERT_TRUE(Internals::CoreOf(*table).expiry.pending());
  EXPECT_EQ(Rows(*table, {0, 1, 7, 50}), (Floats{2, 1, 1, 0}));
  writes.Release();
  EXPECT_OK(table->Close());
}

TEST_P(RulesOrderingTest, RetryOfAFailedCallGivesWhatOneGoodCallWould) {
  Config config = WithRules(MakeConfig(8, 24));
  config.eviction.threads = 0;
  Valve reads;
  Valve writes;
  const auto table = Value(Internals::Open(config, WithValves(reads, writes)));
  const auto model = Open(InMemory(config));
  int failures = 0;
  for (int step = 1; step <= 120; ++step) {
    const Keys keys = Range(step * 7 % 40 + step, 30);
    const Floats grads = RandomFloats(keys.size() * 8, step);
    ASSERT_OK(model->ApplyGradients(keys, grads));
    ASSERT_OK(table->Flush());
    (step % 2 == 0 ? reads : writes).FailAfter(step / 2 % 9);
    const absl::Status status = table->ApplyGradients(keys, grads);
    reads.Release();
    writes.Release();
    if (status.ok()) continue;
    ++failures;
    const auto applied = AppliedMask(status).value_or(std::vector<uint8_t>());
    ASSERT_OK(table->ApplyGradients(keys, grads, {.step = step, .skip = applied}));
    ASSERT_TRUE(Same(ContentsOf(*table), ContentsOf(*model))) << "step " << step;
  }
  EXPECT_GT(failures, 20);
  EXPECT_GT(Value(table->Size()), 20);
}

class RulesIdentityTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(RulesIdentityTest, AllLayouts());

TEST_P(RulesIdentityTest, CollectionEqualsItsTablesAloneInMemory) {
  Config config = WithMixedTables(MakeConfig(4, 64));
  config.admission.min_count = 2;
  config.expiry = {.after_steps = 3, .every_steps = 2};
  const auto group = OpenCollection(config);
  Alone alone(config);
  ASSERT_TRUE(TrainBoth(*group, alone, 0, 16, /*distinct_keys=*/100));
  EXPECT_TRUE(Same(*group, alone));
  const Stats stats = Value(group->GetStats());
  EXPECT_GT(std::min({stats.keys_waiting, stats.keys_admitted, stats.keys_expired}), 0);
}

}  // namespace
}  // namespace embertier::test
