// Deltas through Table.
#include <cerrno>
#include <random>
#include <thread>

#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

constexpr SaveOptions kDelta{.delta = true};
constexpr Code kRefused = Code::kFailedPrecondition;

class Delta : public LayoutTest {
 protected:
  // Base {1, 2}; A changes 1 and erases 2; B adds 3.
  Contents SaveChain(Table& table) {
    EXPECT_OK(Put(table, {1, 2}, 1));
    EXPECT_OK(table.Save(base_));
    EXPECT_OK(Put(table, {1}, 2));
    EXPECT_OK(Erase(table, {2}));
    EXPECT_OK(table.Save(a_, kDelta));
    EXPECT_OK(Put(table, {3}, 3));
    EXPECT_OK(table.Save(b_, kDelta));
    return ContentsOf(table);
  }

  const fs::path base_ = folder() / "base";
  const fs::path a_ = folder() / "a";
  const fs::path b_ = folder() / "b";
};
INSTANTIATE_LAYOUTS(Delta, AllLayouts());

TEST_P(Delta, AppliesInOrderAndOnce) {
  const Contents expected = SaveChain(*Open(MakeConfig(1)));
  const auto table = Open(MakeConfig(1, 32, "loader"));
  EXPECT_TRUE(Fails(table->Load(a_), kRefused, "its parent is"));
  ASSERT_OK(table->Load(base_));
  EXPECT_TRUE(Fails(table->Load(b_), kRefused, "its parent is"));
  ASSERT_OK(table->Load(a_));
  ASSERT_OK(table->Load(a_));
  ASSERT_OK(table->Load(b_));
  EXPECT_TRUE(Fails(table->Load(a_), kRefused));
  EXPECT_TRUE(Same(ContentsOf(*table), expected));
  EXPECT_EQ(Value(table->Size()), 2);
  EXPECT_EQ(Rows(*table, {1, 3}), (std::vector<float>{2, 3}));
}

TEST_P(Delta, SparesItsFullSnapshotAndItsParentAfterAReopenOrALoad) {
  auto table = Open(MakeConfig(1));
  const Contents expected = SaveChain(*table);
  if (has("redis") || has("ssd")) {
    ASSERT_OK(table->Close());
    table = Open(MakeConfig(1));
  }
  const auto loader = Open(InMemory(table->config()));
  for (const fs::path& each : {base_, a_, b_}) ASSERT_OK(loader->Load(each));
  for (Table* saver : {table.get(), loader.get()}) {
    EXPECT_TRUE(
        Fails(saver->Save(base_, kDelta), kRefused, "full snapshot that this delta builds"));
    EXPECT_TRUE(Fails(saver->Save(b_, kDelta), kRefused, "builds on"));
  }
  ASSERT_OK(table->Save(folder() / "c", kDelta));
  EXPECT_TRUE(Same(Loaded(table->config(), {base_, a_, b_, folder() / "c"}), expected));
}

TEST_P(Delta, IsRefusedAfterLocalWritesButNotReads) {
  SaveChain(*Open(InMemory(MakeConfig(1))));
  const auto table = Open(MakeConfig(1));
  for (int kind = 0; kind < 3; ++kind) {
    ASSERT_OK(table->Load(base_));
    Rows(*table, Range(0, 100));
    ASSERT_OK(table->Load(a_));
    ASSERT_OK(kind == 0 ? Put(*table, {9}, 1) : kind == 1 ? Erase(*table, {1}) : table->Clear());
    const Contents before = ContentsOf(*table);
    EXPECT_TRUE(Fails(table->Load(b_), kRefused, "after its last save or load"));
    EXPECT_TRUE(Same(ContentsOf(*table), before));
  }
}

TEST_P(Delta, HoldsOnlyWhatChanged) {
  const auto table = Open(MakeConfig(2));
  ASSERT_OK(Put(*table, Range(0, 300), 1));
  ASSERT_OK(table->Save(base_));
  Rows(*table, Range(0, 400));
  ASSERT_OK(Erase(*table, {5, 6}));
  ASSERT_OK(Put(*table, {6, 7, 8}, 2));
  ASSERT_OK(Erase(*table, {8}));
  ASSERT_OK(table->Save(a_, kDelta));
  ASSERT_OK(table->Save(b_, kDelta));
  EXPECT_EQ(ManifestOf(a_).rows(), 2);
  EXPECT_EQ(ManifestOf(a_).erased(), 2);
  EXPECT_EQ(ManifestOf(b_).rows() + ManifestOf(b_).erased(), 0);
  EXPECT_TRUE(Same(Loaded(table->config(), {base_, a_, b_}), ContentsOf(*table)));
}

TEST_P(Delta, FollowsRandomWorkThroughFailedSavesAndReopens) {
  Config config = MakeConfig(3);
  config.optimizer.kind = OptimizerKind::kAdagrad;
  auto table = Open(config);
  const auto follower = Open(InMemory(config));
  ASSERT_OK(table->Save(base_));
  ASSERT_OK(follower->Load(base_));
  std::mt19937 random(4);
  for (int round = 0; round < 8; ++round) {
    const fs::path delta = folder() / std::to_string(round);
    for (int i = 0; i < 8; ++i) {
      const std::vector<Key> keys = Range(random() % 100, 20);
      switch (random() % 6) {
        case 0:
          ASSERT_OK(table->Erase(keys));
          break;
        case 1:
          ASSERT_OK(table->EraseOlderThan(table->step() - 3));
          break;
        case 2: {
          const FaultyFiles full_disk([&](const FileEvent& event) {
            return event.op == FileOp::kSync && event.path.starts_with(delta.native()) ? ENOSPC : 0;
          });
          ASSERT_TRUE(Fails(table->Save(delta, {.delta = i % 2 == 0}), Code::kResourceExhausted));
          break;
        }
        case 3:
          if (!has("redis") && !has("ssd")) break;
          ASSERT_OK(table->Close());
          table = Open(config);
          break;
        default:
          ASSERT_OK(table->ApplyGradients(keys, RandomFloats(keys.size() * 3, random())));
      }
    }
    ASSERT_OK(table->Save(delta, kDelta));
    ASSERT_OK(follower->Load(delta));
    ASSERT_TRUE(Same(ContentsOf(*follower), ContentsOf(*table))) << round;
  }
}

TEST_P(Delta, HalfAppliedCanOnlyBeLoadedAgain) {
  const Contents expected = SaveChain(*Open(InMemory(MakeConfig(1))));
  Config config = MakeConfig(1);
  std::unique_ptr<Table> table;
  bool armed = false;
  // Readers go on during a delta. This one stops the load once it sees the erasure.
  config.interrupted = [&] {
    uint8_t found = 1;
    if (armed) std::thread([&] { EXPECT_OK(table->Contains({{2}}, {&found, 1})); }).join();
    return found == 0;
  };
  table = Open(config);
  ASSERT_OK(table->Load(base_));
  armed = true;
  ASSERT_TRUE(Fails(table->Load(a_), Code::kCancelled));
  armed = false;
  if (has("ssd")) {
    EXPECT_TRUE(Fails(table->Commit(), kRefused, "stopped part-way"));
  } else if (has("redis")) {
    ASSERT_OK(table->Close());
    table = Open(config);
  }
  EXPECT_EQ(Rows(*table, {1}), std::vector<float>{1});
  EXPECT_TRUE(Fails(Put(*table, {9}, 1), kRefused, "stopped part-way"));
  EXPECT_TRUE(Fails(table->Load(b_), kRefused, "stopped part-way"));
  EXPECT_TRUE(Fails(table->Save(folder() / "half"), kRefused, "stopped part-way"));
  ASSERT_OK(table->Load(a_));
  ASSERT_OK(table->Load(b_));
  EXPECT_TRUE(Same(ContentsOf(*table), expected));
}

class DeltaRules : public Delta {};
INSTANTIATE_LAYOUTS(DeltaRules, Layouts{"host"});

TEST_P(DeltaRules, NeedAParentAndAFolderOfTheirOwn) {
  const auto table = Open(MakeConfig(1));
  EXPECT_TRUE(Fails(table->Save(a_, kDelta), kRefused, "save a full snapshot first"));
  ASSERT_OK(table->Save(base_));
  EXPECT_TRUE(Fails(table->Save(base_, kDelta), kRefused, "builds on"));
  ASSERT_OK(table->Clear());
  EXPECT_TRUE(Fails(table->Save(a_, kDelta), kRefused, "cleared"));
  ASSERT_OK(table->Save(base_));
  EXPECT_OK(table->Save(a_, kDelta));
}

TEST_P(DeltaRules, MayReuseTheFoldersOfOlderDeltasWithAWarning) {
  const auto table = Open(MakeConfig(1));
  const auto replica = Open(MakeConfig(1));
  SaveChain(*table);
  for (const fs::path& each : {base_, a_, b_}) ASSERT_OK(replica->Load(each));
  for (const fs::path& each : {a_, b_, a_}) {
    const Warnings warnings;
    ASSERT_OK(Put(*table, {Key(Value(table->Size())) + 10}, 4));
    ASSERT_OK(table->Save(each, kDelta));
    EXPECT_TRUE(warnings.Has("another delta of this chain"));
    ASSERT_OK(replica->Load(each));
  }
  EXPECT_TRUE(Same(ContentsOf(*replica), ContentsOf(*table)));
}

TEST_P(DeltaRules, QuietlyReplaceWhatTheyDoNotRestOn) {
  const auto table = Open(MakeConfig(1));
  SaveChain(*table);
  const Warnings warnings;
  ASSERT_OK(table->Load(base_));
  EXPECT_OK(table->Save(a_, kDelta));
  ASSERT_OK(table->Save(b_));
  EXPECT_OK(table->Save(base_, kDelta));
  EXPECT_OK(table->Save(a_, kDelta));
  EXPECT_EQ(warnings.text(), "");
}

TEST_P(DeltaRules, DamageIsFoundBeforeAnythingIsErased) {
  SaveChain(*Open(MakeConfig(1)));
  const auto table = Open(MakeConfig(1));
  ASSERT_OK(table->Load(base_));
  FlipLastBit(LastPart(a_));
  EXPECT_TRUE(Fails(table->Load(a_), Code::kDataLoss, LastPart(a_)));
  EXPECT_EQ(Rows(*table, {1, 2}), (std::vector<float>{1, 1}));
  FlipLastBit(LastPart(a_));
  EXPECT_OK(table->Load(a_));
}

TEST_P(DeltaRules, FullTableTakesOnlyWhatFits) {
  const auto source = Open(HostOnly(1));
  ASSERT_OK(Put(*source, Range(0, 50), 1));
  ASSERT_OK(source->Save(base_));
  ASSERT_OK(Erase(*source, Range(0, 10)));
  ASSERT_OK(Put(*source, Range(30, 30), 2));
  ASSERT_OK(source->Save(a_, kDelta));
  const Contents at_a = ContentsOf(*source);
  ASSERT_OK(Put(*source, Range(50, 11), 3));
  ASSERT_OK(source->Save(b_, kDelta));

  Config config = HostOnly(1);
  config.host = {.rows = 50};
  config.read_only = true;
  const auto table = Open(config);
  ASSERT_OK(table->Load(base_));
  ASSERT_OK(table->Load(a_));
  EXPECT_TRUE(Fails(table->Load(b_), Code::kResourceExhausted, "51 rows"));
  EXPECT_TRUE(Same(ContentsOf(*table), at_a));
}

class DeltaOnSsd : public Delta {};
INSTANTIATE_LAYOUTS(DeltaOnSsd, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(DeltaOnSsd, RollbackReturnsToTheCommitsParent) {
  const auto table = Open(MakeConfig(1));
  ASSERT_OK(Put(*table, Range(0, 100), 1));
  ASSERT_OK(table->Save(base_));
  ASSERT_OK(Put(*table, {1}, 2));
  ASSERT_OK(Erase(*table, {2}));
  const uint64_t commit = Value(table->Commit());
  ASSERT_OK(Put(*table, {3}, 2));
  ASSERT_OK(table->Save(a_, kDelta));
  ASSERT_OK(table->Rollback(commit));
  ASSERT_OK(table->Save(b_, kDelta));
  EXPECT_EQ(ManifestOf(b_).rows(), 1);
  EXPECT_TRUE(Same(Loaded(table->config(), {base_, b_}), ContentsOf(*table)));
}

TEST_P(DeltaOnSsd, ManyChangesAreFoundByTheirEpoch) {
  const auto table = Open(MakeConfig(1, 20'000));
  ASSERT_OK(Put(*table, Range(-100, 200), 1));
  ASSERT_OK(table->Save(base_));
  ASSERT_OK(Put(*table, Range(0, 70'000), 2));
  ASSERT_OK(table->Save(a_, kDelta));
  EXPECT_EQ(ManifestOf(a_).rows(), 70'000);
}

class DeltaOnRedis : public Delta {};
INSTANTIATE_LAYOUTS(DeltaOnRedis, Layouts{"host_redis"});

TEST_P(DeltaOnRedis, ReplicasFollowTheWriterAndCannotLoad) {
  SaveChain(*Open(InMemory(MakeConfig(1))));
  Config config = MakeConfig(1);
  const auto writer = Open(config);
  ASSERT_OK(writer->Load(base_));
  config.read_only = true;
  config.max_staleness = std::chrono::milliseconds(1);
  const auto replica = Open(config);
  EXPECT_EQ(Rows(*replica, {1}), std::vector<float>{1});
  EXPECT_TRUE(Fails(replica->Load(a_), kRefused, "read-only"));
  ASSERT_OK(writer->Load(a_));
  EXPECT_TRUE(Eventually([&] { return Rows(*replica, {1}) == std::vector<float>{2}; }));
  ASSERT_OK(replica->Save(folder() / "copy"));
  EXPECT_EQ(ManifestOf(folder() / "copy").rows(), 1);
}

}  // namespace
}  // namespace embertier::test
