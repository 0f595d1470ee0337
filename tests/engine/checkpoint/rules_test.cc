// The counts of waiting keys, and expired rows, through snapshots and homes.
#include "tests/support/collections.h"
#include "tests/support/snapshots.h"
#include "tests/support/streams.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

void Train(Table& table, int steps) {
  for (int step = 0; step < steps; ++step) StreamStep(table);
}

// Counts show in which keys the next steps admit.
testing::AssertionResult TrainAlike(Table& table, Table& model) {
  if (KeysWaiting(table) != KeysWaiting(model))
    return testing::AssertionFailure() << "other counts";
  Train(table, 3);
  Train(model, 3);
  return Same(ContentsOf(table), ContentsOf(model));
}

class StoredRulesTest : public LayoutTest {
 protected:
  Config Settings(const std::string& name = "test") { return WithRules(MakeConfig(8, 64, name)); }
  std::unique_ptr<Table> Model(int steps) {
    auto model = Open(InMemory(Settings()));
    Train(*model, steps);
    return model;
  }

  const fs::path full_ = folder() / "full";
  const fs::path delta_ = folder() / "delta";
};
INSTANTIATE_LAYOUTS(StoredRulesTest, (Layouts{"host", "host_redis", "gpu_host_ssd"}));

TEST_P(StoredRulesTest, CountsSurviveASnapshotAndItsDeltas) {
  const auto table = Open(Settings());
  const auto resumed = Open(Settings("resumed"));
  const auto replica = Open({.dim = 8, .read_only = true});
  for (int round = 0; round < 4; ++round) {
    Train(*table, 4);
    const fs::path snapshot = folder() / std::to_string(round);
    ASSERT_OK(table->Save(snapshot, {.delta = round > 0}));
    EXPECT_EQ(ManifestOf(snapshot / snapshot::kWaitingFolder).schema.delta, round > 0);
    for (Table* each : {resumed.get(), replica.get()}) ASSERT_OK(each->Load(snapshot));
    EXPECT_EQ(Value(replica->Size()), Value(table->Size()));
  }
  EXPECT_GT(Value(table->GetStats()).keys_expired, 0);
  EXPECT_TRUE(TrainAlike(*resumed, *Model(16)));
}

TEST_P(StoredRulesTest, DeltaHasAllCountsIfItsParentHadNone) {
  Config plain = InMemory(Settings());
  plain.admission = {};
  const auto origin = Open(plain);
  Train(*origin, 2);
  ASSERT_OK(origin->Save(full_));
  const auto table = Open(Settings());
  const auto resumed = Open(Settings("resumed"));
  Train(*resumed, 1);
  for (Table* each : {table.get(), resumed.get()}) ASSERT_OK(each->Load(full_));
  EXPECT_EQ(KeysWaiting(*resumed), 0);
  Train(*table, 3);
  ASSERT_OK(table->Save(delta_, {.delta = true}));
  for (int again = 0; again < 2; ++again) ASSERT_OK(resumed->Load(delta_));
  EXPECT_TRUE(TrainAlike(*resumed, *table));
}

TEST_P(StoredRulesTest, LoadOfTheWeightsAloneOrOfLostCountsSaysSo) {
  const auto table = Open(Settings());
  Train(*table, 5);
  ASSERT_OK(table->Save(full_));
  fs::remove_all(full_ / snapshot::kWaitingFolder);
  EXPECT_TRUE(Fails(table->Load(full_), Code::kNotFound, "without [admission]"));
  EXPECT_GT(KeysWaiting(*table), 0);
  ASSERT_OK(table->Load(full_, {.state = false}));
  EXPECT_EQ(KeysWaiting(*table), 0);
}

TEST_P(StoredRulesTest, ThreeShardsAdmitAndExpireWhatOneDoes) {
  const auto open_shards = [&](int count) {
    std::vector<std::unique_ptr<Table>> shards;
    for (int rank = 0; rank < count; ++rank) {
      Config config = Settings(std::to_string(count));
      config.shard = {rank, count};
      shards.push_back(Open(config));
    }
    return shards;
  };
  for (const auto& shard : open_shards(3)) {
    Train(*shard, 10);
    ASSERT_OK(shard->Save(full_));
    ASSERT_OK(shard->Close());
  }
  Contents all;
  for (const auto& shard : open_shards(2)) {
    ASSERT_OK(shard->Load(full_));
    Train(*shard, 3);
    Contents own = ContentsOf(*shard);
    all.rows.merge(own.rows);
    all.step = own.step;
    ASSERT_OK(shard->Close());
  }
  EXPECT_TRUE(Same(all, ContentsOf(*Model(13))));
}

TEST_P(StoredRulesTest, CollectionKeepsCountsInsideEachTablesFolder) {
  Config config = Settings();
  config.seed.reset();
  config.tables = {{.name = "a", .seed = 7}, {.name = "b", .admission = AdmissionConfig{1}}};
  const auto group = OpenCollection(config);
  Train(group->table(0), 6);
  ASSERT_OK(group->Save(full_));
  EXPECT_EQ(CountFiles(full_), 2);
  Train(group->table(0), 2);
  ASSERT_OK(group->Load(full_));
  const auto alone = Open(InMemory(Settings()));
  ASSERT_OK(alone->Load(full_ / "a"));
  EXPECT_TRUE(TrainAlike(group->table(0), *Model(6)));
  EXPECT_TRUE(TrainAlike(*alone, *Model(6)));
}

class RulesAtHomeTest : public StoredRulesTest {};
INSTANTIATE_LAYOUTS(RulesAtHomeTest, (Layouts{"host_redis", "host_ssd"}));

TEST_P(RulesAtHomeTest, ReaderWithoutTheRulesLosesExpiredRows) {
  const auto table = Open(Settings());
  Train(*table, 16);
  const Contents expected = ContentsOf(*table);
  ASSERT_GT(Value(table->GetStats()).keys_expired, 0);
  ASSERT_OK(table->Close());
  Config config = MakeConfig(8, 64);
  config.read_only = true;
  const Contents seen = ContentsOf(*Open(config));
  ASSERT_EQ(seen.rows.size(), expected.rows.size());
  for (const auto& [key, row] : expected.rows) EXPECT_EQ(seen.rows.at(key).weights, row.weights);
}

TEST_P(RulesAtHomeTest, WriterWithoutAdmissionKeepsTheRowsAndForgetsTheCounts) {
  auto table = Open(Settings());
  Train(*table, 6);
  const Contents expected = ContentsOf(*table);
  ASSERT_OK(table->Close());
  const Warnings warnings;
  Config config = Settings();
  config.admission = {};
  ASSERT_OK(Open(config)->Close());
  EXPECT_TRUE(warnings.Has("forgets the counts")) << warnings.text();
  table = Open(Settings());
  EXPECT_EQ(KeysWaiting(*table), 0);
  EXPECT_TRUE(Same(ContentsOf(*table), expected));
  ASSERT_OK(table->Close());

  config.seed.reset();
  config.tables = {{.name = "a"}};
  EXPECT_TRUE(Fails(Collection::Open(config), Code::kFailedPrecondition, "holds one table"));
}

TEST_P(RulesAtHomeTest, HomeOfAPlainTableHasNoRoomForCountsAndSaysWhatToDo) {
  Config config = Settings();
  config.admission = {};
  ASSERT_OK(Open(config)->Close());
  for (const char* words : {"[admission]", "snapshot"})
    EXPECT_TRUE(Fails(Table::Open(Settings()), Code::kFailedPrecondition, words));
  config = Settings();
  config.read_only = true;
  EXPECT_OK(Table::Open(config));
}

}  // namespace
}  // namespace embertier::test
