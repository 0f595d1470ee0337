// Redis's faults and its readers, as a table's user sees them.
#include "embertier/table.h"

#include <cmath>

#include "tests/support/layouts.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

constexpr size_t kDim = 4;

Config WithAdam(Config config) {
  config.optimizer.kind = OptimizerKind::kAdam;
  return config;
}

TierStats RedisStats(Table& table) { return *Value(table.GetStats()).tier("redis"); }

std::vector<float> Filled(const std::vector<Key>& keys, float value) {
  std::vector<float> rows(keys.size() * kDim, value);
  return rows;
}

class RedisAboveSsdTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(RedisAboveSsdTest, Layouts({"host_redis_ssd", "gpu_host_redis_ssd"}));

TEST_P(RedisAboveSsdTest, TrainingIsTheSameWhenRedisDiesAndComesBackEmptyOrOld) {
  const Config config = WithAdam(MakeConfig(kDim));
  const auto table = Open(config);
  const auto reference = Open(InMemory(config));
  const auto train = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      TrainStep(*table);
      TrainStep(*reference);
    }
  };
  const auto serves_again = [&] {
    const uint64_t hits = RedisStats(*table).hits;
    return Eventually([&] {
      train(1);
      return RedisStats(*table).hits > hits;
    });
  };

  for (const auto data : {RedisServer::Data::kLastDump, RedisServer::Data::kEmpty}) {
    for (const int steps_without : {0, 3}) {
      ASSERT_TRUE(serves_again());
      redis().Dump();
      train(4);
      {
        const std::jthread killer([&] { redis().Kill(); });
        train(steps_without);
      }
      train(steps_without);
      redis().Restart(data);
      train(3);
    }
  }
  ASSERT_TRUE(serves_again());
  EXPECT_GT(RedisStats(*table).errors, 0);
  EXPECT_TRUE(Same(ContentsOf(*table), ContentsOf(*reference)));
}

class RedisTableTest : public LayoutTest {
 protected:
  static Config ReaderOf(Config config, std::chrono::milliseconds staleness, uint64_t cache_rows) {
    config.read_only = true;
    config.max_staleness = staleness;
    config.host.rows = cache_rows;
    return config;
  }

  std::vector<Key> keys_ = Range(0, 200);
};
INSTANTIATE_LAYOUTS(RedisTableTest, Layouts({"host_redis", "gpu_host_redis"}));

TEST_P(RedisTableTest, ReopeningWithAnotherDimOrOptimizerNamesBoth) {
  const Config config = WithAdam(MakeConfig(kDim));
  ASSERT_OK(Open(config)->Close());
  Config wider = config;
  wider.dim = 12;
  Config adagrad = config;
  adagrad.optimizer.kind = OptimizerKind::kAdagrad;
  for (const char* text : {"dim 4", "dim 12"}) {
    EXPECT_TRUE(Fails(Table::Open(wider), Code::kFailedPrecondition, text));
  }
  for (const char* text : {"adam", "adagrad"}) {
    EXPECT_TRUE(Fails(Table::Open(adagrad), Code::kFailedPrecondition, text));
  }
}

TEST_P(RedisTableTest, DirtyRowsOutliveAServerThatIsOutOfMemory) {
  const Config config = MakeConfig(kDim);
  const std::vector<Key> few = Range(0, 4);
  auto table = Open(config);
  redis().Command({"CONFIG", "SET", "maxmemory", "1"});
  ASSERT_OK(table->Upsert(few, Filled(few, 1)));
  EXPECT_TRUE(Fails(table->Flush(), Code::kResourceExhausted, "out of memory"));
  EXPECT_EQ(Rows(*table, few), Filled(few, 1));

  redis().Command({"CONFIG", "SET", "maxmemory", "0"});
  ASSERT_TRUE(Eventually([&] { return table->Flush().ok(); }));
  ASSERT_OK(table->Close());
  EXPECT_EQ(Rows(*Open(config), few), Filled(few, 1));
}

TEST_P(RedisTableTest, AServerThatComesBackEmptyReinitialisesNothing) {
  const Config config = MakeConfig(kDim);
  const std::vector<Key> few = Range(0, 4);
  {
    const auto first = Open(config);
    ASSERT_OK(first->Upsert(keys_, Filled(keys_, 1)));
    ASSERT_OK(first->Close());
  }
  const auto table = Open(config);
  Rows(*table, few);
  redis().Dump();
  const TempDir kept;
  const std::filesystem::path folder = redis().List({"CONFIG", "GET", "dir"})[1];
  std::filesystem::copy(folder / "dump.rdb", kept / "dump.rdb");
  redis().Restart();

  ASSERT_OK(table->Upsert(few, Filled(few, 2)));
  const std::vector<Key> cold = Range(100, 4);
  std::vector<float> rows = Filled(cold, 0);
  EXPECT_TRUE(Fails(table->Lookup(cold, rows), Code::kDataLoss));
  EXPECT_TRUE(Fails(table->Flush(), Code::kDataLoss));
  EXPECT_EQ(Rows(*table, few), Filled(few, 2));

  // With its data restored, the server takes the rows that waited.
  std::filesystem::copy(kept / "dump.rdb", folder / "dump.rdb");
  redis().Restart(RedisServer::Data::kLastDump);
  ASSERT_TRUE(Eventually([&] { return table->Flush().ok(); }));
  ASSERT_OK(table->Close());
  EXPECT_EQ(Rows(*Open(config), {0, 100}), (std::vector<float>{2, 2, 2, 2, 1, 1, 1, 1}));
}

TEST_P(RedisTableTest, ReadersFollowTheWriterWithinTheirStaleness) {
  const Config config = WithAdam(MakeConfig(kDim));
  const auto writer = Open(config);
  ASSERT_OK(writer->Upsert(keys_, Filled(keys_, 1)));
  ASSERT_OK(writer->Flush());

  constexpr std::chrono::milliseconds kStaleness(20);
  const auto eager = Open(ReaderOf(config, kStaleness, 1000));
  const auto lazy = Open(ReaderOf(config, std::chrono::hours(1), 1000));
  EXPECT_EQ(eager->state_dim(), 0);
  const std::vector<Key> watched = {1, 2, 900};
  const std::vector<float> before = Rows(*writer, watched);
  EXPECT_EQ(Rows(*eager, watched), before);
  EXPECT_EQ(Rows(*lazy, watched), before);
  EXPECT_FALSE(eager->Upsert(watched, before).ok());

  const std::vector<Key> changed = {1, 900, 901};
  ASSERT_OK(writer->ApplyGradients(changed, Filled(changed, 1)));
  ASSERT_OK(writer->Erase(std::vector<Key>{2}));
  ASSERT_OK(writer->Flush());
  // The promise is about time itself. The margin is for coarse clocks.
  std::this_thread::sleep_for(3 * kStaleness);
  EXPECT_EQ(Rows(*eager, watched), Rows(*writer, watched));
  EXPECT_EQ(Value(eager->Size()), keys_.size() + 1);
  EXPECT_EQ(Rows(*lazy, {1}), Filled({1}, 1));
}

TEST_P(RedisTableTest, ReadersSeeWholeRowsWhileTheWriterLoadsDeltas) {
  const Config config = MakeConfig(kDim);
  const auto trainer = Open(InMemory(config));
  const auto snapshot = [&](int version) { return folder() / std::to_string(version); };
  constexpr int kLast = 4;
  for (int version = 0; version <= kLast; ++version) {
    ASSERT_OK(trainer->Upsert(keys_, Filled(keys_, static_cast<float>(version))));
    ASSERT_OK(trainer->Save(snapshot(version), {.delta = version > 0}));
  }
  const auto writer = Open(config);
  ASSERT_OK(writer->Load(snapshot(0)));

  const auto reader = Open(ReaderOf(config, std::chrono::milliseconds(1), 64));
  const std::jthread loader([&] {
    for (int version = 1; version <= kLast; ++version) EXPECT_OK(writer->Load(snapshot(version)));
  });
  EXPECT_TRUE(Eventually([&] {
    std::vector<float> rows = Filled(keys_, -1);
    EXPECT_OK(reader->Lookup(keys_, rows));
    for (size_t i = 0; i < rows.size(); ++i) {
      EXPECT_TRUE(rows[i] == rows[i - i % kDim] && rows[i] == std::floor(rows[i])) << rows[i];
    }
    return rows == Filled(keys_, kLast);
  }));
}

}  // namespace
}  // namespace embertier::test
