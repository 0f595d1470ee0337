// What each call does to rows, on every layout.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

using Floats = std::vector<float>;

class RowsTest : public LayoutTest {
 protected:
  Table& Make(size_t dim, uint64_t cache_rows = 1, OptimizerKind kind = OptimizerKind::kSgd) {
    config_ = MakeConfig(dim, cache_rows);
    config_.optimizer = {.kind = kind, .lr = 1.0};
    return *(table_ = Open(config_));
  }
  void TearDown() override {
    if (!table_) return;
    EXPECT_OK(table_->Close({.commit = false}));
  }

  Config config_;
  std::unique_ptr<Table> table_;
};
INSTANTIATE_LAYOUTS(RowsTest, AllLayouts());

TEST_P(RowsTest, NoKeyIsReserved) {
  Table& table = Make(2);
  const std::vector<Key> keys = {0, -1, -2, -3, -4, Key{1} << 32, INT64_MIN, INT64_MAX};
  const Floats rows = RandomFloats(16, 1);
  ASSERT_OK(table.Upsert(keys, rows));
  Rows(table, Range(100, 8));
  EXPECT_EQ(Rows(table, keys), rows);
  ASSERT_OK(table.Save(folder() / "snapshot"));
  ASSERT_OK(table.Clear());
  ASSERT_OK(table.Load(folder() / "snapshot"));
  EXPECT_EQ(Rows(table, keys), rows);
  EXPECT_EQ(Value(table.Size()), 8U);
}

TEST_P(RowsTest, TheLastOfManyDuplicatesWins) {
  Table& table = Make(1);
  Floats values(100000);
  std::iota(values.begin(), values.end(), 0.0F);
  ASSERT_OK(table.Upsert(std::vector<Key>(values.size(), 7), values));
  EXPECT_EQ(Value(table.Size()), 1U);
  EXPECT_EQ(Rows(table, {7}), Floats{99999});
}

TEST_P(RowsTest, ABatchMayBeFarLargerThanTheTiers) {
  Table& table = Make(2, has("redis") || has("gpu") ? 16 : 1);
  const std::vector<Key> keys = Range(0, 10000);
  Floats expected = Rows(table, keys);
  ASSERT_OK(table.ApplyGradients(keys, Floats(expected.size(), 1)));
  for (float& value : expected) value -= 1;
  EXPECT_TRUE(Rows(table, keys) == expected);
  EXPECT_EQ(Value(table.Size()), keys.size());
}

TEST_P(RowsTest, AGradientReachesRowsEvictedSinceTheLookup) {
  Table& table = Make(1, 2);
  ASSERT_OK(table.Upsert(Range(1, 2), Floats{10, 20}));
  Rows(table, {1, 2});
  for (Key first = 100; first < 200; first += 10)
    ASSERT_OK(Value(table.Prefetch(Range(first, 10)))->Wait());
  ASSERT_OK(table.ApplyGradients(Range(1, 2), Floats{1, 2}));
  EXPECT_EQ(Rows(table, {1, 2}), (Floats{9, 18}));
}

TEST_P(RowsTest, UnseenKeysReadAsTheirInitialRowsAndAreNotStored) {
  Table& table = Make(4);
  const Floats first = Rows(table, {1, 2, 3});
  EXPECT_EQ(Rows(table, {1, 2, 3}), first);
  EXPECT_EQ(Value(table.Size()), 0U);
  const Floats elsewhere = Rows(*Open(InMemory(config_)), {3, 1});
  EXPECT_TRUE(std::equal(&elsewhere[0], &elsewhere[4], &first[8]));
  EXPECT_TRUE(std::equal(elsewhere.begin() + 4, elsewhere.end(), first.begin()));
  EXPECT_NE(first[0], first[4]);
}

TEST_P(RowsTest, EveryCallTakesAnEmptyBatch) {
  Table& table = Make(2);
  const std::vector<int64_t> offsets = {0, 0, 0};
  Floats pooled(4, 1);
  EXPECT_OK(table.Lookup({}, {}));
  EXPECT_OK(table.Contains({}, {}));
  EXPECT_OK(table.Upsert({}, {}));
  EXPECT_OK(table.Accumulate({}, {}));
  EXPECT_OK(table.Erase({}));
  EXPECT_OK(table.ApplyGradients({}, {}));
  EXPECT_OK(table.ApplyPooledGradients({{}, offsets}, pooled));
  EXPECT_OK(table.LookupPooled({{}, offsets, Combiner::kMean}, pooled));
  EXPECT_OK(Value(table.Prefetch({}))->Wait());
  EXPECT_EQ(pooled, Floats(4, 0));
  EXPECT_EQ(table.step(), 2);
  EXPECT_TRUE(ContentsOf(table).rows.empty());
}

TEST_P(RowsTest, DefaultsReplaceInitialRowsAndInsertKeepsTheFirst) {
  Table& table = Make(1);
  ASSERT_OK(table.Upsert(Range(1, 1), Floats{5}));
  const std::vector<Key> keys = {2, 1, 2};
  Floats rows(3);
  std::vector<uint8_t> found(3);
  ASSERT_OK(table.Lookup(keys, rows, {.defaults = Floats{9}}));
  EXPECT_EQ(rows, (Floats{9, 5, 9}));
  ASSERT_OK(table.Lookup(keys, rows, {.defaults = Floats{6, 7, 8}}));
  EXPECT_EQ(rows, (Floats{6, 5, 8}));
  ASSERT_OK(
      table.Lookup(keys, rows, {.defaults = Floats{6, 7, 8}, .insert = true, .found = found}));
  EXPECT_EQ(rows, (Floats{6, 5, 6}));
  EXPECT_EQ(found, (std::vector<uint8_t>{0, 1, 0}));
  EXPECT_EQ(Rows(table, {2}), Floats{6});
  EXPECT_EQ(Value(table.Size()), 2U);
}

TEST_P(RowsTest, UpsertKeepsTheStateAndEraseDropsIt) {
  Table& table = Make(1, 1, OptimizerKind::kAdagrad);
  const auto state = [&] {
    Floats rows(1);
    Floats slots(1, -1);
    EXPECT_OK(table.Lookup(Range(1, 1), rows, {.state = slots}));
    return slots[0];
  };
  ASSERT_OK(table.ApplyGradients(Range(1, 2), Floats{3, 1}));
  Rows(table, {8, 9});
  ASSERT_OK(table.Upsert(Range(1, 1), Floats{4}));
  EXPECT_EQ(state(), 9);
  ASSERT_OK(table.Erase(Range(1, 1)));
  EXPECT_EQ(state(), 0);
  ASSERT_OK(table.Upsert(Range(1, 1), Floats{4}));
  EXPECT_EQ(state(), 0);
}

TEST_P(RowsTest, UpsertWritesBackAllThatExportYields) {
  Table& table = Make(3, 8, OptimizerKind::kAdam);
  for (int step = 0; step < 4; ++step) TrainStep(table, 100, 30);
  const std::unique_ptr<Table> copy = Open(InMemory(config_));
  const std::unique_ptr<Exporter> exporter = Value(table.Export({.batch_rows = 7}));
  for (ExportBatch batch; Value(exporter->Next(batch));) {
    ASSERT_OK(
        copy->Upsert(batch.keys, batch.weights, {.state = batch.state, .steps = batch.steps}));
  }
  ASSERT_OK(copy->SetStep(4));
  EXPECT_TRUE(Same(ContentsOf(*copy), ContentsOf(table)));
}

TEST_P(RowsTest, EraseOlderThanGoesByTheLastWrite) {
  Table& table = Make(1, 4);
  ASSERT_OK(table.ApplyGradients(Range(0, 30), Floats(30, 1)));
  ASSERT_OK(table.ApplyGradients(Range(20, 20), Floats(20, 1), {.step = 10}));
  ASSERT_OK(table.Accumulate(Range(0, 1), Floats{1}));
  Rows(table, Range(0, 10));
  EXPECT_EQ(Value(table.EraseOlderThan(10)), 19U);
  const Contents contents = ContentsOf(table);
  EXPECT_EQ(contents.rows.size(), 21U);
  EXPECT_TRUE(contents.rows.contains(0) && contents.rows.contains(20));
}

TEST_P(RowsTest, AClosedTableReopensWithAllItHadAndRefusesAnotherLayout) {
  Table& table = Make(3, 8, OptimizerKind::kAdagrad);
  for (int step = 0; step < 3; ++step) TrainStep(table, 100, 30);
  const Contents before = ContentsOf(table);
  const std::unique_ptr<Exporter> exporter = Value(table.Export());
  ASSERT_OK(table.Close());
  ExportBatch batch;
  EXPECT_TRUE(Fails(exporter->Next(batch), Code::kFailedPrecondition, "closed"));
  EXPECT_TRUE(Fails(table.Size(), Code::kFailedPrecondition, "closed"));
  if (!has("redis") && !has("ssd")) return;
  Config wider = config_;
  wider.dim = 4;
  EXPECT_TRUE(Fails(Table::Open(wider), Code::kFailedPrecondition, "dim 3"));
  table_ = Open(config_);
  EXPECT_TRUE(Same(ContentsOf(*table_), before));
}

TEST_P(RowsTest, TheTopTierCountsTheBytesThatCallsMove) {
  Table& table = Make(4, 8);
  ASSERT_OK(table.Upsert(Range(0, 3), Floats(12, 1)));
  Rows(table, {0, 1});
  const TierStats top = Value(table.GetStats()).tiers[0];
  EXPECT_EQ(top.bytes_written, 3U * 32);
  EXPECT_EQ(top.bytes_read, 2U * 32);
}

TEST(ArgumentsTest, BadOnesAreNamedAndChangeNothing) {
  const auto table = Open({.dim = 2, .optimizer = {.kind = OptimizerKind::kAdam}});
  const std::vector<Key> keys = {1, 2};
  const Floats good(4, 1);
  Floats three(3);
  Floats out(4);
  const auto refused = [](const absl::Status& status, const std::string& text) {
    return Fails(status, Code::kInvalidArgument, text);
  };
  using Offsets = std::vector<int64_t>;
  EXPECT_TRUE(refused(table->Lookup(keys, three), "rows has 3 values, but needs 2 x 2"));
  EXPECT_TRUE(refused(table->Lookup(keys, out, {.defaults = three}), "defaults"));
  EXPECT_TRUE(refused(table->Upsert(keys, good, {.state = three}), "state"));
  EXPECT_TRUE(refused(table->Upsert(keys, good, {.placement = {true}}), "[gpu]"));
  EXPECT_TRUE(refused(table->Accumulate(keys, three), "deltas"));
  EXPECT_TRUE(refused(table->ApplyGradients(keys, three), "grads"));
  EXPECT_TRUE(refused(table->ApplyGradients(keys, good, {.lr = -1.0}), "lr"));
  EXPECT_TRUE(refused(table->ApplyGradients(keys, good, {.step = 0}), "step"));
  for (const Offsets& offsets : {Offsets{}, Offsets{1, 1, 2}, Offsets{0, 1, 3}, Offsets{0, 3, 2}}) {
    EXPECT_TRUE(refused(table->ApplyPooledGradients({keys, offsets}, good), "offsets"));
    EXPECT_TRUE(refused(table->LookupPooled({keys, offsets}, out), "offsets"));
  }
  EXPECT_TRUE(Fails(table->Commit(), Code::kFailedPrecondition, "[ssd]"));
  EXPECT_TRUE(Same(ContentsOf(*table), {}));
  EXPECT_TRUE(Fails(Open({.dim = 2})->ApplyGradients(keys, good), Code::kFailedPrecondition,
                    "[optimizer]"));
  EXPECT_TRUE(Fails(Open({.dim = 2, .read_only = true})->Erase(keys), Code::kFailedPrecondition,
                    "read_only"));
  EXPECT_TRUE(
      refused(Table::Open({.dim = 1000, .host = {.capacity = 100}}).status(), "one row takes"));
}

TEST(LimitsTest, TheWidestRowTrainsThroughSsd) {
  Tiers tiers("host_ssd");
  Config config = tiers.MakeConfig(65536, 1);
  config.optimizer.kind = OptimizerKind::kAdam;
  const auto tiered = Open(config);
  const auto memory = Open(InMemory(config));
  for (Table* table : {tiered.get(), memory.get(), tiered.get(), memory.get()})
    TrainStep(*table, 4, 3);
  EXPECT_TRUE(Same(ContentsOf(*tiered), ContentsOf(*memory)));
  EXPECT_OK(tiered->Close());
}

TEST(LimitsTest, MoreThanTwoBillionElementsStayExact) {
  if (!SlowTestsWanted()) GTEST_SKIP() << "needs 5 GiB; set EMBERTIER_SLOW_TESTS";
  constexpr size_t kRows = (size_t{1} << 21) + 1024;
  const auto table = Open({.dim = 1024, .dtype = DType::kBFloat16, .host = {.rows = kRows}});
  Floats rows(1024 * 1024, 1);
  for (size_t first = 0; first < kRows; first += 1024) {
    rows.back() = static_cast<float>(first >> 14);
    ASSERT_OK(table->Upsert(Range(static_cast<Key>(first), 1024), rows));
  }
  EXPECT_EQ(Value(table->Size()), kRows);
  EXPECT_EQ(Rows(*table, {kRows - 1}).back(), 128);
}

TEST(ShardOfTest, StridedKeysSpreadEvenly) {
  std::vector<int> counts(8);
  for (Key i = 0; i < 100000; ++i) ++counts[ShardOf(i * 1024, 8)];
  for (const int count : counts) EXPECT_NEAR(count, 12500, 625);
}

// A full shard would refuse keys early, so this shows that one worker's keys use all shards evenly.
TEST(FullHostTest, TakesExactlyItsRowsEvenFromOneWorkersStridedKeys) {
  const auto table = Open({.dim = 1, .host = {.rows = 50000}});
  std::vector<Key> keys;
  for (Key i = 0; keys.size() < 50010; ++i) {
    if (ShardOf(i * 1024, 8) == 3) keys.push_back(i * 1024);
  }
  const absl::Status status = table->Upsert(keys, Floats(keys.size(), 1));
  ASSERT_TRUE(Fails(status, Code::kResourceExhausted, "[host]"));
  EXPECT_EQ(Value(table->Size()), 50000U);
  std::vector<uint8_t> found(keys.size());
  ASSERT_OK(table->Contains(keys, found));
  EXPECT_TRUE(AppliedMask(status) == found);
  ASSERT_OK(table->Erase(std::span(keys).first(1)));
  EXPECT_OK(table->Upsert(Range(-1, 1), Floats{1}));
}

TEST(FullHostTest, DropKeepsTheHotRows) {
  const auto table = Open({.dim = 1, .host = {.rows = 100, .when_full = WhenFull::kDrop}});
  ASSERT_OK(table->Upsert(Range(0, 10), Floats(10, 1)));
  for (Key first = 100; first < 2000; first += 50) {
    EXPECT_EQ(Rows(*table, Range(0, 10)), Floats(10, 1));
    ASSERT_OK(table->Upsert(Range(first, 50), Floats(50, 2)));
    ASSERT_OK(table->Erase(Range(first, first == 1950 ? 0 : 3)));
  }
  EXPECT_EQ(ContentsOf(*table).rows.size(), 100U);
}

TEST(ForkTest, TheChildsUseFailsAndItsExitTouchesNothing) {
  Tiers tiers("host_redis_ssd");
  Config config = tiers.MakeConfig(4, 16);
  config.optimizer.kind = OptimizerKind::kAdagrad;
  std::unique_ptr<Table> table = Open(config);
  const std::unique_ptr<Table> memory = Open(InMemory(config));
  for (int round = 0; round < 5; ++round) {
    TrainStep(*table);
    TrainStep(*memory);
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = absl::IsFailedPrecondition(table->Erase(Range(0, 1))) &&
                           absl::IsFailedPrecondition(table->Close());
      table.reset();
      _exit(refused ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  ASSERT_OK(table->Close());
  EXPECT_TRUE(Same(ContentsOf(*Open(config)), ContentsOf(*memory)));
}

}  // namespace
}  // namespace embertier::test
