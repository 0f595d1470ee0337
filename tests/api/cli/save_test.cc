// save and verify, on the directories of a table's shards.

#include "engine/checkpoint/notes.h"
#include "engine/probe.h"
#include "tests/api/cli/run.h"
#include "tests/support/faulty_files.h"
#include "tests/support/snapshots.h"
#include "tests/support/streams.h"
#include "tiers/ssd/directory.h"
#include "tiers/ssd/ssd.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

class SaveCommand : public LayoutTest {
 protected:
  // 16-bit rounding depends on the seed and the count of accumulate calls, so a resumed job goes on
  // alike only if the snapshot has those too.
  Config ShardConfigOf(int rank, int count) {
    Config config = MakeConfig(/*dim=*/5, 32, "test");
    config.dtype = DType::kBFloat16;
    config.optimizer.kind = OptimizerKind::kAdam;
    config.shard = {rank, count};
    config.ssd->path += std::to_string(count);
    return config;
  }

  void Start(int count) {
    workers_.clear();
    for (int rank = 0; rank < count; ++rank) workers_.push_back(Open(ShardConfigOf(rank, count)));
    WriteText(file_, FormatConfig(ShardConfigOf(0, count)));
  }

  void Crash() {
    for (const auto& worker : workers_) EXPECT_OK(worker->Close({.commit = false}));
  }

  static void Train(Table& table) {
    const ShardConfig shard = table.config().shard;
    std::vector<Key> keys = Range(table.step() * 40, 100);
    std::erase_if(keys, [&](Key key) { return ShardOf(key, shard.count) != shard.rank; });
    const std::vector<float> rows = Rows(table, keys);
    EXPECT_OK(table.ApplyGradients(keys, rows));
    EXPECT_OK(table.Accumulate(keys, rows));
  }

  // Gives all rows.
  Contents TrainAndCommit(const std::string& tag) {
    Contents all;
    for (const auto& worker : workers_) {
      Train(*worker);
      EXPECT_OK(worker->Commit(tag));
      Contents own = ContentsOf(*worker);
      all.rows.merge(own.rows);
      all.step = own.step;
    }
    return all;
  }

  // What the command saves, with these flags.
  Contents Saved(std::vector<std::string> flags = {}) {
    fs::remove_all(snap_);
    flags.insert(flags.begin(), {"save", file_, snap_});
    EXPECT_TRUE(Gives(flags, 0));
    return Loaded(ShardConfigOf(0, 1), {snap_});
  }

  fs::path FolderOf(int rank) {
    return ssd::Directory::PathFor(*workers_[rank]->config().ssd, workers_[rank]->config().shard);
  }

  const std::string file_ = folder() / "table.toml";
  const std::string snap_ = folder() / "snap";
  std::vector<std::unique_ptr<Table>> workers_;
};
INSTANTIATE_LAYOUTS(SaveCommand, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(SaveCommand, CountsOfWaitingKeysAreSavedVerifiedAndRescued) {
  const Config config = WithRules(MakeConfig(/*dim=*/8));
  WriteText(file_, FormatConfig(config));
  const auto table = Open(config);
  for (int step = 0; step < 9; ++step) StreamStep(*table);
  const uint64_t waiting = KeysWaiting(*table);
  const std::string rows = absl::StrCat(" ", Value(table->Size()), " rows");
  ASSERT_OK(table->Close());
  EXPECT_TRUE(Gives({"verify", file_}, 0, {rows}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 0, {rows}));
  EXPECT_TRUE(Gives({"verify", snap_}, 0, {rows}));
  const auto waiting_in = [&](const fs::path& snapshot) {
    const auto loaded = Open(InMemory(config));
    EXPECT_OK(loaded->Load(snapshot));
    return KeysWaiting(*loaded);
  };
  EXPECT_TRUE(Gives({"save", snap_, folder() / "copy"}, 0));
  EXPECT_EQ(waiting_in(folder() / "copy"), waiting);
  FlipLastBit(LastPart(fs::path(snap_) / snapshot::kWaitingFolder));
  EXPECT_TRUE(Gives({"verify", snap_}, 1, {"%waiting"}));
  EXPECT_TRUE(Gives({"save", snap_, folder() / "rescued", "--skip-damaged"}, 0, {rows}));
  EXPECT_EQ(waiting_in(folder() / "rescued"), 0);
}

TEST_P(SaveCommand, KeepsAndFindsEveryKeyThatTheCallerPlaced) {
  Contents all;
  Config config;
  for (const int rank : {0, 1}) {
    config = ShardConfigOf(rank, 2);
    config.shard.by = ShardBy::kCaller;
    const auto table = Open(config);
    ASSERT_OK(Put(*table, Range(rank * 50, 50), 1));
    all.rows.merge(ContentsOf(*table).rows);
    ASSERT_OK(table->Close());
    ASSERT_EQ(Value(Open(config)->Size()), 50);
  }
  WriteText(file_, FormatConfig(config));
  EXPECT_TRUE(Gives({"verify", file_}, 0, {"is intact"}));
  EXPECT_TRUE(Same(Saved(), all));
  EXPECT_TRUE(Gives({"inspect", snap_}, 0, {"2, by caller"}));
  Key foreign = 0;
  while (ShardOf(foreign, 2) == 0) ++foreign;
  EXPECT_TRUE(Gives({"inspect", snap_, "--key", std::to_string(foreign)}, 0, {"weights"}));
}

TEST_P(SaveCommand, ACrashedJobGoesOnExactlyWithAnotherNumberOfWorkers) {
  Start(3);
  TrainAndCommit("one");
  TrainAndCommit("two");
  Train(*workers_[0]);
  ASSERT_OK(workers_[0]->Commit("three"));
  Crash();
  Config wrong = ShardConfigOf(0, 3);
  wrong.shard = {1, 2};
  EXPECT_TRUE(Fails(Table::Open(wrong), Code::kFailedPrecondition, "embertier save CONFIG"));
  WriteText(file_, FormatConfig(wrong));
  ASSERT_TRUE(Gives({"save", file_, snap_}, 0, {R"(("two", step 2))", "later commit"}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"already holds a snapshot"}));
  EXPECT_TRUE(Gives({"verify", file_}, 0, {"is intact"}));

  Start(2);
  for (const auto& worker : workers_) ASSERT_OK(worker->Load(snap_));
  const auto unbroken = Open(InMemory(ShardConfigOf(0, 1)));
  for (int step = 0; step < 3; ++step) Train(*unbroken);
  EXPECT_TRUE(Same(TrainAndCommit("three"), ContentsOf(*unbroken)));
}

TEST_P(SaveCommand, TakesACommitByTagOrIdAndWritesNothingBesideTheTable) {
  Start(2);
  const Contents untagged = TrainAndCommit("");
  const Contents tagged = TrainAndCommit("best");
  EXPECT_TRUE(Same(Saved({"--commit", "1"}), untagged));
  Crash();
  EXPECT_TRUE(Same(Saved({"--commit", "best"}), tagged));
  EXPECT_TRUE(Gives({"save", file_, folder() / "none", "--commit", "worst"}, 1,
                    {R"(no commit "worst")", R"(1 (step 1) 2 ("best", step 2))"}));

  const FaultyFiles watch([&](const FileEvent& event) {
    const bool reads = event.op == FileOp::kOpen || event.op == FileOp::kRead;
    EXPECT_TRUE(reads || !event.path.starts_with(FolderOf(0).parent_path().native())) << event.path;
    return 0;
  });
  EXPECT_OK(RunHere(cli::SaveCommand(), {{"CONFIG", file_}, {"SNAPSHOT", folder() / "again"}}));
  EXPECT_FALSE(Value(RunHere(cli::VerifyCommand(), {{"SNAPSHOT", file_}})).failed);
}

class SaveRules : public SaveCommand {};
INSTANTIATE_LAYOUTS(SaveRules, Layouts{"host_ssd"});

TEST_P(SaveRules, ReusedOrMissingTagsAreMatchedByStep) {
  Start(2);
  for (const char* tag : {"latest", ""}) {
    const Contents shared = TrainAndCommit(tag);
    Train(*workers_[0]);
    const uint64_t ahead = Value(workers_[0]->Commit(tag));
    EXPECT_TRUE(Same(Saved(), shared)) << tag;
    ASSERT_OK(workers_[0]->Rollback(ahead - 1));
  }
}

TEST_P(SaveRules, CommitsOfNoOneInstantAreRefusedUnlessNamed) {
  Start(2);
  const auto refused = [&] {
    return Gives({"save", file_, snap_}, 1, {"one instant", "one new tag", FolderOf(1)});
  };
  for (const auto& worker : workers_) ASSERT_OK(worker->Commit());
  for (int i = 0; i < 2; ++i) ASSERT_OK(workers_[1]->Commit());
  EXPECT_TRUE(refused());
  Train(*workers_[1]);
  for (const auto& worker : workers_) ASSERT_OK(worker->Commit("now"));
  EXPECT_TRUE(refused());
  EXPECT_FALSE(fs::exists(snap_));
  EXPECT_TRUE(Same(Saved({"--commit", "now"}), ContentsOf(*workers_[1])));
}

TEST_P(SaveRules, AMissingShardIsLeftOutOnlyIfAskedAndTheSnapshotSaysSo) {
  Start(3);
  Contents expected = TrainAndCommit("one");
  Crash();
  fs::remove_all(FolderOf(1));
  EXPECT_TRUE(Gives({"verify", file_}, 0, {"1 of 3 shards"}));
  WriteText(file_, FormatConfig(ShardConfigOf(1, 3)));
  EXPECT_TRUE(Gives({"verify", file_}, 1, {FolderOf(1)}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {FolderOf(1), "--skip-damaged"}));
  EXPECT_FALSE(fs::exists(snap_));

  std::erase_if(expected.rows, [](const auto& row) { return ShardOf(row.first, 3) == 1; });
  const Warnings warnings;
  EXPECT_TRUE(Same(Saved({"--skip-damaged"}), expected));
  EXPECT_TRUE(warnings.Has("saved past damage"));
  EXPECT_TRUE(Gives({"verify", snap_}, 0, {"saved past damage"}));
  EXPECT_TRUE(Gives({"inspect", snap_}, 0, {"full, incomplete"}));
}

TEST_P(SaveRules, ACommitThatCannotBeReadGivesWayToAnOlderOneOnlyIfAsked) {
  Start(2);
  const Contents older = TrainAndCommit("one");
  Contents newer = TrainAndCommit("two");
  Crash();
  fs::remove(FolderOf(1) / "commit-2");
  EXPECT_TRUE(Gives({"verify", file_}, 1, {"commit-2"}));
  EXPECT_TRUE(Gives({"verify", file_, "--commit", "one"}, 0));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"commit-2", "--skip-damaged"}));
  EXPECT_TRUE(Same(Saved({"--skip-damaged"}), older));
  EXPECT_FALSE(ManifestOf(snap_).incomplete);

  ASSERT_OK(Open(ShardConfigOf(0, 2))->Commit("three"));
  EXPECT_TRUE(Gives({"save", file_, folder() / "none", "--skip-damaged"}, 1,
                    {"commit-2", "name a damaged commit"}));
  std::erase_if(newer.rows, [](const auto& row) { return ShardOf(row.first, 2) == 1; });
  EXPECT_TRUE(Same(Saved({"--commit", "two", "--skip-damaged"}), newer));
}

TEST_P(SaveRules, HalfALoadIsNotSaved) {
  Start(1);
  const Contents whole = TrainAndCommit("whole");
  Crash();
  // The state that an interrupted load leaves, and that earlier releases went on to commit.
  const Config config = ShardConfigOf(0, 1);
  const auto home = Value(OpenSsd(*config.ssd, StoreSpecOf(config)));
  HomeState state = Value(home->State());
  Notes notes = Value(ReadNotes(state.notes));
  notes.changes.half_loaded = {7};
  state.notes = WriteNotes(notes);
  ASSERT_OK(home->Commit(state, "half"));
  EXPECT_TRUE(Gives({"verify", file_}, 1, {"stopped part-way"}));
  EXPECT_TRUE(Gives({"save", file_, snap_}, 1, {"stopped part-way"}));
  EXPECT_TRUE(Gives({"save", file_, snap_, "--skip-damaged"}, 0, {R"(of commit 1 ("whole")"}));
  EXPECT_TRUE(Same(Loaded(config, {snap_}), whole));
}

TEST_P(SaveRules, KeysOfOtherShardsAreLeftOutWithAWarning) {
  Start(2);
  for (const int rank : {0, 1}) {
    ASSERT_OK(Put(*workers_[rank], Range(0, 50), static_cast<float>(rank)));
    ASSERT_OK(workers_[rank]->Close());
  }
  ASSERT_TRUE(Gives({"save", file_, snap_}, 0, {"saved 50 rows", "left out: 50"}));
  const auto table = Open(InMemory(ShardConfigOf(0, 1)));
  ASSERT_OK(table->Load(snap_));
  for (const Key key : Range(0, 50)) EXPECT_EQ(Rows(*table, {key})[0], ShardOf(key, 2));
}

TEST(TablesWithoutCommits, VerifyReadsRedisAndSaveSaysWhatToDo) {
  Tiers tiers("host_redis");
  const Config config = tiers.MakeConfig(3);
  const std::string file = tiers.folder() / "table.toml";
  WriteText(file, FormatConfig(config));
  const auto table = Open(config);
  ASSERT_OK(Put(*table, Range(0, 100), 1));
  ASSERT_OK(table->Close());
  EXPECT_TRUE(Gives({"verify", file}, 0, {"intact: 100 rows", "no checksums"}));
  EXPECT_TRUE(Gives({"save", file, tiers.folder() / "snap"}, 1, {"no [ssd] tier", "its save"}));
  WriteText(file, "dim = 3");
  EXPECT_TRUE(Gives({"verify", file}, 1, {"nothing is stored"}));
  WriteText(file, "dim = 3\nssd.path = 'nowhere'");
  EXPECT_TRUE(Gives({"verify", file}, 1, {"nowhere"}));
  EXPECT_FALSE(fs::exists(tiers.folder() / "nowhere"));
}

}  // namespace
}  // namespace embertier::test
