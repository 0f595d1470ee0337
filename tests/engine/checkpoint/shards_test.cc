// Several shards saving into one folder, and any number loading it.
#include <cerrno>
#include <thread>

#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

constexpr SaveOptions kDelta{.delta = true};

// The workers of one job.
class Workers {
 public:
  explicit Workers(int count, ShardBy by = ShardBy::kKey) {
    for (int rank = 0; rank < count; ++rank) {
      Config config = HostOnly(3, OptimizerKind::kAdam);
      config.shard = {rank, count, by};
      tables_.push_back(Open(config));
    }
  }

  Table& operator[](int rank) { return *tables_[rank]; }

  // Erases a few keys and trains some others, depending only on the step.
  void Train() {
    for (const auto& table : tables_) {
      const int64_t step = table->step();
      EXPECT_OK(table->Erase(Owned(*table, Range(step * 7, 10))));
      const std::vector<Key> keys = Owned(*table, Range(step * 30, 200));
      std::vector<float> grads;
      for (const Key key : keys) grads.insert(grads.end(), 3, static_cast<float>(key + step));
      EXPECT_OK(table->ApplyGradients(keys, grads));
    }
  }

  void Save(const fs::path& folder, SaveOptions options = {}) {
    for (const auto& table : tables_) EXPECT_OK(table->Save(folder, options));
  }
  void Load(const fs::path& folder) {
    for (const auto& table : tables_) EXPECT_OK(table->Load(folder));
  }

  // Also checks that each key is with its owner.
  Contents All() {
    Contents all;
    for (const auto& table : tables_) {
      const Contents own = ContentsOf(*table);
      for (const auto& [key, row] : own.rows) EXPECT_EQ(Owned(*table, {key}).size(), 1);
      all.rows.insert(own.rows.begin(), own.rows.end());
      all.step = std::max(all.step, own.step);
    }
    return all;
  }

 private:
  static std::vector<Key> Owned(const Table& table, std::vector<Key> keys) {
    const ShardConfig shard = table.config().shard;
    std::erase_if(keys, [&](Key key) {
      return shard.rank !=
             (shard.by == ShardBy::kKey ? ShardOf(key, shard.count) : key % shard.count);
    });
    return keys;
  }

  std::vector<std::unique_ptr<Table>> tables_;
};

class Shards : public testing::Test {
 protected:
  Contents Saved() { return Loaded(HostOnly(3, OptimizerKind::kAdam), {snap_}); }
  bool Published() { return fs::exists(snap_ / "manifest.json"); }

  absl::Status SaveToFullDisk(Table& table, SaveOptions options = {}) {
    const FaultyFiles files(
        [](const FileEvent& event) { return event.op == FileOp::kWrite ? ENOSPC : 0; });
    return table.Save(snap_, options);
  }

  const TempDir dir_;
  const fs::path base_ = dir_ / "base";
  const fs::path snap_ = dir_ / "snap";
};

TEST_F(Shards, KeysThatTheCallerPlacedAreAllSavedAndReturnToTheirShards) {
  Workers savers(3, ShardBy::kCaller);
  savers.Train();
  savers.Save(base_);
  savers.Train();
  savers.Save(snap_, kDelta);
  // Or an earlier release would read only the parts that ShardOf points to.
  EXPECT_NE(ReadText(base_ / "manifest.json").find("\"version\": 2"), std::string::npos);
  for (const ShardConfig& shape : std::vector<ShardConfig>{
           {0, 3, ShardBy::kCaller}, {0, 1, ShardBy::kCaller}, {0, 3}, {0, 4}}) {
    Workers loaders(shape.count, shape.by);
    loaders.Load(base_);
    loaders.Load(snap_);
    EXPECT_TRUE(Same(loaders.All(), savers.All()));
  }
}

TEST_F(Shards, ACallersShardErasesOnlyWhatItsOwnShareErased) {
  Workers savers(2, ShardBy::kCaller);
  for (const int rank : {0, 1}) ASSERT_OK(Put(savers[rank], {7}, 1));
  savers.Save(base_);
  ASSERT_OK(Erase(savers[0], {7}));
  savers.Save(snap_, kDelta);
  Workers loaders(2, ShardBy::kCaller);
  loaders.Load(base_);
  loaders.Load(snap_);
  for (const int rank : {0, 1}) EXPECT_EQ(Value(loaders[rank].Size()), rank);
}

TEST_F(Shards, ACallersShardRefusesKeysThatWerePlacedOtherwise) {
  Workers(2).Save(base_);
  Workers(3, ShardBy::kCaller).Save(snap_);
  Workers loaders(2, ShardBy::kCaller);
  loaders.Train();
  const Contents before = loaders.All();
  for (const fs::path& folder : {base_, snap_})
    EXPECT_TRUE(Fails(loaders[1].Load(folder), Code::kFailedPrecondition, "only the caller knows"));
  EXPECT_TRUE(Same(loaders.All(), before));

  ASSERT_OK(Workers(2)[0].Save(dir_ / "mixed"));
  EXPECT_TRUE(Fails(loaders[1].Save(dir_ / "mixed"), Code::kFailedPrecondition, "[shard] by"));
}

TEST_F(Shards, SavedByFourLoadedByAnyNumber) {
  Workers savers(4);
  savers.Train();
  savers.Save(base_);
  savers.Train();
  savers.Save(snap_, kDelta);
  const Contents saved = savers.All();
  savers.Train();
  for (const int count : {1, 3, 4, 8}) {
    Workers loaders(count);
    loaders.Load(base_);
    loaders.Load(snap_);
    EXPECT_TRUE(Same(loaders.All(), saved));
    loaders.Train();
    EXPECT_TRUE(Same(loaders.All(), savers.All()));

    // The chain goes on with the new number of workers.
    loaders.Save(dir_ / "next", kDelta);
    EXPECT_TRUE(Same(Loaded(HostOnly(3, OptimizerKind::kAdam), {base_, snap_, dir_ / "next"}),
                     savers.All()));
  }
}

TEST_F(Shards, ManifestAppearsWithTheLastAndHasTheLargestCounters) {
  Workers workers(3);
  workers.Train();
  ASSERT_OK(workers[1].SetStep(9));
  const Key key = ContentsOf(workers[0]).rows.begin()->first;
  ASSERT_OK(workers[0].Accumulate({&key, 1}, RandomFloats(3, 1)));
  const Warnings warnings;
  for (const int rank : {1, 0, 2}) {
    EXPECT_FALSE(Published());
    ASSERT_OK(workers[rank].Save(snap_));
  }
  EXPECT_EQ(ManifestOf(snap_).step, 9);
  EXPECT_EQ(ManifestOf(snap_).accumulations, 1);
  EXPECT_TRUE(warnings.Has("shard 1 at step 9"));
  EXPECT_EQ(CountFiles(snap_), 4);
}

TEST_F(Shards, ConcurrentSavesCompleteOneFolderAgainAndAgain) {
  Workers workers(4);
  for (int round = 0; round < 10; ++round) {
    workers.Train();
    {
      std::vector<std::jthread> threads(4);
      for (int rank = 0; rank < 4; ++rank) {
        threads[rank] = std::jthread([&, rank] { EXPECT_OK(workers[rank].Save(snap_)); });
      }
    }
    ASSERT_TRUE(Same(Saved(), workers.All())) << round;
  }
}

TEST_F(Shards, EarlierSnapshotStaysUntilTheLastHasFinished) {
  Workers before(3);
  before.Train();
  before.Save(snap_);
  for (const int count : {3, 2}) {
    const Contents earlier = Saved();
    Workers workers(count);
    for (int i = 0; i < count; ++i) workers.Train();
    for (int rank = 0; rank < count; ++rank) {
      EXPECT_TRUE(Same(Saved(), earlier));
      ASSERT_OK(workers[rank].Save(snap_));
    }
    EXPECT_TRUE(Same(Saved(), workers.All()));
    EXPECT_EQ(CountFiles(snap_), count + 1);
  }
}

TEST_F(Shards, AbandonedSaveDoesNotMixIn) {
  for (const bool reached : {true, false}) {
    std::vector<int> order = {0, 1, 2};
    do {
      fs::remove_all(snap_);
      Workers workers(3);
      workers.Train();
      // Shards 0 and 2 finish. Shard 1 fails, or is killed before it begins.
      ASSERT_OK(workers[0].Save(snap_));
      ASSERT_OK(workers[2].Save(snap_));
      ASSERT_TRUE(!reached || !SaveToFullDisk(workers[1]).ok());
      workers.Train();
      const Warnings steps_differ;
      for (const int rank : order) {
        EXPECT_FALSE(reached && Published());
        ASSERT_OK(workers[rank].Save(snap_));
      }
      EXPECT_TRUE(Same(Saved(), workers.All())) << reached << order[0] << order[1];
      EXPECT_EQ(CountFiles(snap_), 4);
    } while (std::next_permutation(order.begin(), order.end()));
  }
}

TEST_F(Shards, KilledSaveDoesNotMixInAtTheSameStep) {
  for (const int first : {0, 1}) {
    fs::remove_all(snap_);
    fs::remove_all(base_);
    Workers killed(2);
    ASSERT_OK(killed[0].Save(base_));
    {
      // The folder as a kill would leave it, while shard 1 writes.
      const FaultyFiles files([&](const FileEvent& event) {
        if (event.op == FileOp::kSync && !fs::exists(snap_)) fs::copy(base_, snap_);
        return 0;
      });
      ASSERT_OK(killed[1].Save(base_));
    }
    EXPECT_TRUE(fs::exists(snap_));
    Workers workers(2);
    workers.Train();
    for (const int rank : {first, 1 - first}) {
      EXPECT_FALSE(Published());
      ASSERT_OK(workers[rank].SetStep(0));
      ASSERT_OK(workers[rank].Save(snap_));
    }
    EXPECT_TRUE(Same(Saved(), workers.All()));
    EXPECT_EQ(CountFiles(snap_), 3);
  }
}

TEST_F(Shards, ANamedRunNeverMixesWithAKilledOne) {
  for (const std::string_view killed_id : {"", "run 1"}) {
    std::vector<int> order = {0, 1, 2};
    do {
      fs::remove_all(snap_);
      Workers killed(3);
      killed.Save(snap_, {.run_id = killed_id});
      const Contents earlier = Saved();
      ASSERT_OK(killed[0].SetStep(1));
      ASSERT_OK(killed[2].SetStep(1));
      for (const int rank : {0, 2}) ASSERT_OK(killed[rank].Save(snap_, {.run_id = killed_id}));

      Workers restarted(3);
      restarted.Train();  // To the same step, with other rows.
      for (const int rank : order) {
        EXPECT_TRUE(Same(Saved(), earlier));
        ASSERT_OK(restarted[rank].Save(snap_, {.run_id = "run 2"}));
      }
      EXPECT_TRUE(Same(Saved(), restarted.All()));
      EXPECT_EQ(CountFiles(snap_), 4);

      restarted.Train();
      restarted.Save(snap_, {.run_id = "run 2"});
      EXPECT_TRUE(Same(Saved(), restarted.All()));
    } while (std::next_permutation(order.begin(), order.end()));
  }
}

TEST_F(Shards, OneMayRepeatItsFailedDelta) {
  Workers workers(2);
  workers.Train();
  workers.Save(base_);
  workers.Train();
  ASSERT_OK(workers[0].Save(snap_, kDelta));
  ASSERT_TRUE(Fails(SaveToFullDisk(workers[1], kDelta), Code::kResourceExhausted));
  ASSERT_OK(workers[1].Save(snap_, kDelta));
  EXPECT_TRUE(Same(Loaded(HostOnly(3, OptimizerKind::kAdam), {base_, snap_}), workers.All()));
}

TEST_F(Shards, SavesOfDifferentKindsAreRefused) {
  Workers workers(2);
  workers.Save(base_);
  ASSERT_OK(workers[0].Save(snap_, kDelta));
  EXPECT_TRUE(Fails(workers[1].Save(snap_), Code::kFailedPrecondition, "shard 0 saved a delta"));
  EXPECT_TRUE(Fails(workers[0].Load(snap_), Code::kNotFound, "a shard has not finished"));
}

TEST_F(Shards, EveryShardSparesTheFullSnapshotWhateverNumberSavedIt) {
  Workers savers(2);
  savers.Train();
  savers.Save(snap_);
  Workers others(5);
  others.Load(snap_);
  others.Save(dir_ / "a", kDelta);
  others.Save(dir_ / "b", kDelta);
  for (int rank = 0; rank < 5; ++rank) {
    EXPECT_TRUE(Fails(others[rank].Save(snap_, kDelta), Code::kFailedPrecondition, "builds on"));
  }
  EXPECT_TRUE(Same(Saved(), savers.All()));
}

TEST_F(Shards, EveryShardRefusesADamagedDelta) {
  Workers savers(2);
  savers.Save(base_);
  savers.Train();
  savers.Save(snap_, kDelta);
  FlipLastBit(LastPart(snap_));
  Workers loaders(2);
  loaders.Load(base_);
  for (const int rank : {0, 1}) EXPECT_TRUE(Fails(loaders[rank].Load(snap_), Code::kDataLoss));
}

TEST_F(Shards, KeysOfOtherShardsAreLeftOutWithAWarning) {
  Workers workers(2);
  const Warnings warnings;
  for (const int rank : {0, 1}) ASSERT_OK(Put(workers[rank], Range(0, 100), 1));
  workers.Save(snap_);
  EXPECT_EQ(ManifestOf(snap_).rows(), 100);
  EXPECT_TRUE(warnings.Has("belong to other shards"));
}

}  // namespace
}  // namespace embertier::test
