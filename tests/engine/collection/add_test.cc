// Tables that join an open collection.
#include <atomic>
#include <thread>

#include "tests/support/collections.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

Config WithFirst(size_t count, Config config) {
  config.tables.resize(count);
  return config;
}

std::unique_ptr<Collection> OpenOneByOne(const Config& config) {
  auto group = OpenCollection(WithFirst(1, config));
  for (size_t i = 1; i < config.tables.size(); ++i)
    EXPECT_EQ(Value(group->Add(config.tables[i])), i);
  return group;
}

class AddIdentityTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(AddIdentityTest, AllLayouts());

TEST_P(AddIdentityTest, TablesThatJoinInTrainingGoOnAsTheyWouldAlone) {
  Config config = WithMixedTables(MakeConfig(1, 60));
  // A home that counts rows grows with the widest.
  if (!config.ssd && !config.redis) config.host = {.rows = 5000};
  Alone alone(config);
  auto group = OpenCollection(WithFirst(1, config));
  std::vector<Table*> held = {&group->table(0)};
  for (size_t count = 1; count < config.tables.size(); ++count) {
    for (size_t i = 0; i < count; ++i) {
      for (Table* table : {held[i], &alone.table(i)}) TrainStep(*table, 300, 50);
    }
    held.push_back(&group->table(Value(group->Add(config.tables[count]))));
  }
  EXPECT_EQ(FormatConfig(group->config()), FormatConfig(alone.config()));
  ASSERT_TRUE(TrainBoth(*group, alone, 0, 20));
  EXPECT_EQ(Value(group->GetStats()).tiers[0].name, config.gpu ? "gpu" : "host");
  for (Table* table : {held[0], &alone.table(0)}) ASSERT_OK(table->Clear());
  ASSERT_TRUE(Same(*group, alone));
  if (!config.ssd && !config.redis) return;

  ASSERT_OK(group->Close());
  group = OpenOneByOne(config);
  ASSERT_TRUE(TrainBoth(*group, alone, 20, 5));
  ASSERT_OK(group->Close());
  EXPECT_TRUE(Same(*OpenCollection(config), alone));
  config.read_only = true;
  EXPECT_EQ(Rows(OpenOneByOne(config)->table(3), Range(0, 300)),
            Rows(alone.table(3), Range(0, 300)));
}

TEST_P(AddIdentityTest, OtherThreadsTrainMeanwhile) {
  const Config config = WithMixedTables(MakeConfig(1, 60));
  Alone alone(config);
  const auto group = OpenCollection(WithFirst(1, config));
  std::atomic<bool> done = false;
  std::thread trainer([&] {
    do {
      Table& newest = group->table(Value(group->IndexOf(group->config().tables.back().name)));
      TrainStep(newest, 300, 30);
    } while (!done);
  });
  for (size_t i = 1; i < config.tables.size(); ++i) {
    EXPECT_TRUE(Eventually([&] { return group->table(i - 1).step() > 0; }));
    EXPECT_OK(group->Add(config.tables[i]));
  }
  done = true;
  trainer.join();
  for (size_t i = 0; i < config.tables.size(); ++i) {
    while (alone.table(i).step() < group->table(i).step()) TrainStep(alone.table(i), 300, 30);
  }
  EXPECT_TRUE(Same(*group, alone));
}

class AddTest : public LayoutTest {
 protected:
  Config OneTable() {
    Config config = MakeConfig(4);
    config.seed.reset();
    config.tables = {{"first"}};
    return config;
  }
};
INSTANTIATE_LAYOUTS(AddTest, (Layouts{"host", "host_redis", "host_ssd", "gpu_host"}));

TEST_P(AddTest, ADeltaHasOnlyWhatChanged) {
  const auto group = OpenCollection(OneTable());
  Table& first = group->table(0);
  ASSERT_OK(Put(first, Range(0, 500), 1));
  ASSERT_OK(first.Save(folder() / "full"));
  ASSERT_OK(Put(first, {3, 4}, 2));
  ASSERT_OK(group->Add({"wide", 40}));
  ASSERT_OK(group->Add({"wider", 80}));
  ASSERT_OK(Put(first, {5}, 3));
  ASSERT_OK(first.Save(folder() / "delta", {.delta = true}));
  EXPECT_EQ(ManifestOf(folder() / "delta").rows(), 3);
}

TEST_P(AddTest, AllTablesShareTheRoomOfTheWidestRows) {
  Config config = OneTable();
  (config.ssd ? config.ssd->rows : config.redis ? config.redis->rows : config.host.rows) = 100;
  const auto group = OpenCollection(config);
  ASSERT_OK(Put(group->table(0), Range(0, 60), 1));
  Table& second = group->table(Value(group->Add({"second"})));
  ASSERT_OK(Put(second, Range(0, 40), 1));
  EXPECT_TRUE(Fails(Put(second, {-1}, 1), Code::kResourceExhausted));
  Table& wide = group->table(Value(group->Add({"wide", 400})));
  ASSERT_OK(Put(wide, Range(0, 80), 1));
  EXPECT_TRUE(Fails(Put(wide, Range(80, 20), 1), Code::kResourceExhausted));
}

TEST_P(AddTest, ARefusedTableLeavesNoTrace) {
  const Config config = OneTable();
  auto group = OpenCollection(config);
  ASSERT_OK(Put(group->table(Value(group->Add({"stored"}))), {1}, 1));
  EXPECT_TRUE(Fails(group->Add({"first"}), Code::kAlreadyExists, "\"first\""));
  EXPECT_TRUE(Fails(group->Add({"huge", 1 << 20}), Code::kInvalidArgument, "dim"));
  ASSERT_OK(group->Close());
  EXPECT_TRUE(Fails(group->Add({"late"}), Code::kFailedPrecondition, "closed"));
  if (!config.ssd && !config.redis) return;

  group = OpenCollection(config);
  EXPECT_TRUE(Fails(group->Add({"stored", 9}), Code::kFailedPrecondition, "stored with rows of"));
  EXPECT_TRUE(Fails(group->IndexOf("stored"), Code::kNotFound));
  EXPECT_EQ(Rows(group->table(Value(group->Add({"stored"}))), {1}), std::vector<float>(4, 1));
}

TEST_P(AddTest, AnOpenExportEnds) {
  const auto group = OpenCollection(OneTable());
  ASSERT_OK(Put(group->table(0), Range(0, 10), 1));
  const auto exporter = Value(group->table(0).Export());
  ASSERT_OK(group->Add({"wide", 40}));
  ExportBatch batch;
  EXPECT_TRUE(Fails(exporter->Next(batch), Code::kFailedPrecondition, "joined by another"));
}

TEST(AddAtHomeTest, AFullHostRefusesAnotherSizeOfRowAndKeepsItsRows) {
  const auto group = OpenCollection({.host = {.capacity = 1 << 20}, .tables = {{"first", 4}}});
  Table& first = group->table(0);
  ASSERT_TRUE(Fails(Put(first, Range(0, 1 << 16), 1), Code::kResourceExhausted));
  const Contents before = ContentsOf(first);
  EXPECT_TRUE(Fails(group->Add({"wide", 40}), Code::kResourceExhausted, "too full"));
  EXPECT_TRUE(Same(ContentsOf(first), before));
}

TEST(AddOnSsdTest, ARollbackPastTheAddEmptiesTheTable) {
  Tiers tiers("host_ssd");
  const Config config = WithMixedTables(tiers.MakeConfig(1));
  const auto group = OpenCollection(WithFirst(1, config));
  const uint64_t commit = Value(group->Commit());
  for (size_t i = 1; i < config.tables.size(); ++i)
    TrainStep(group->table(Value(group->Add(config.tables[i]))));
  ASSERT_OK(group->Rollback(commit));
  Alone alone(config);
  ASSERT_TRUE(TrainBoth(*group, alone, 0, 10));
  EXPECT_TRUE(Same(*group, alone));
}

}  // namespace
}  // namespace embertier::test
