#include "tests/support/proxy.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

// Copies may be missing, but never stale.
testing::AssertionResult NoneBut(const absl::StatusOr<Versions>& read, uint64_t version) {
  if (!read.ok()) return IsOk(read);
  for (const auto& [key, has] : *read) {
    if (has != version) return testing::AssertionFailure() << "key " << key << " is at " << has;
  }
  return testing::AssertionSuccess();
}

class RedisCopiesTest : public testing::Test {
 protected:
  // Over all generations.
  size_t RowsInServer() const {
    return std::stoul(server_.Command({"EVAL", R"(
        local rows = 0
        for _, key in ipairs(redis.call('KEYS', '*')) do
          rows = rows + redis.call('HLEN', key) - redis.call('HEXISTS', key, 'writes')
        end
        return rows)",
                                       "0"}));
  }

  // Passes once a write is followed by a read that finds it all.
  bool WorksAgain(Store& copies, uint64_t version) const {
    return Eventually([&] {
      return WriteVersion(copies, keys_, version).ok() &&
             ReadVersions(copies, keys_).value_or(Versions()) == AtVersion(keys_, version);
    });
  }

  RedisServer server_;
  RedisConfig config_ = Patient(server_.url());
  std::vector<Key> keys_ = KeysFrom(-100, 500);
};

TEST_F(RedisCopiesTest, ReadsWritesErasesAndClears) {
  auto copies = OpenCopies(config_);
  EXPECT_OK(copies->Write({}, nullptr));
  EXPECT_EQ(Value(ReadVersions(*copies, keys_)), Versions());
  ASSERT_OK(WriteVersion(*copies, keys_, 1));
  ASSERT_OK(WriteVersion(*copies, keys_, 2));
  ASSERT_OK(copies->Erase(KeysFrom(-200, 200)));
  EXPECT_EQ(Value(ReadVersions(*copies, keys_)), AtVersion(KeysFrom(0, 400), 2));
  EXPECT_EQ(StatsOf(*copies).rows, 400);

  ASSERT_OK(copies->Clear());
  EXPECT_EQ(Value(ReadVersions(*copies, keys_)), Versions());
  EXPECT_EQ(StatsOf(*copies).rows, 0);
  EXPECT_TRUE(Eventually([&] { return RowsInServer() == 0; }));
  ASSERT_OK(WriteVersion(*copies, keys_, 3));
  copies.reset();
  EXPECT_EQ(server_.Command({"DBSIZE"}), "0");
}

TEST_F(RedisCopiesTest, EachOpenStartsEmptyAndSweepsOnlyItsOwnLeftovers) {
  {
    const auto crashed = OpenCopies(config_, Named("*"));
    ASSERT_OK(WriteVersion(*crashed, keys_, 1));
    server_.Dump();
  }
  server_.Restart(RedisServer::Data::kLastDump);
  const auto other = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*other, KeysFrom(0, 50), 2));
  ASSERT_EQ(RowsInServer(), 550);

  const auto copies = OpenCopies(config_, Named("*"));
  EXPECT_EQ(Value(ReadVersions(*copies, keys_)), Versions());
  EXPECT_TRUE(Eventually([&] { return RowsInServer() == 50; }));
  EXPECT_EQ(Value(ReadVersions(*other, keys_)), AtVersion(KeysFrom(0, 50), 2));
}

TEST_F(RedisCopiesTest, StaysWithinItsCapacityAndCountsEvictions) {
  for (const uint64_t capacity : {1, 200}) {
    config_.rows = capacity;
    const auto copies = OpenCopies(config_);
    for (Key first = 0; first < 1000; first += 50) {
      ASSERT_OK(WriteVersion(*copies, KeysFrom(first, 50), 1));
      ASSERT_LE(RowsInServer(), capacity);
    }
    const TierStats stats = StatsOf(*copies);
    EXPECT_EQ(stats.rows, RowsInServer());
    EXPECT_GE(stats.rows, capacity * 9 / 10);
    EXPECT_EQ(stats.rows + stats.evictions, 1000);

    // Those of a large batch that do not fit must not keep their old rows.
    ASSERT_OK(WriteVersion(*copies, KeysFrom(0, 1000), 2));
    EXPECT_TRUE(NoneBut(ReadVersions(*copies, KeysFrom(0, 1000)), 2));
    EXPECT_EQ(RowsInServer(), capacity);
  }
}

TEST_F(RedisCopiesTest, ASmallTierTakesABatchInOneCommandAndSeldomEvicts) {
  config_.rows = 1600;
  const auto copies = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*copies, KeysFrom(0, 1600), 1));
  server_.Command({"CONFIG", "RESETSTAT"});
  for (Key first = 2000; first < 2200; first += 20) {
    ASSERT_OK(WriteVersion(*copies, KeysFrom(first, 20), 1));
  }
  EXPECT_TRUE(server_.Info("cmdstat_hset").starts_with("calls=10,"));
  EXPECT_TRUE(server_.Info("cmdstat_hrandfield").starts_with("calls=2,"));
}

TEST_F(RedisCopiesTest, ALargeTierEvictsFromAllBucketsAndABoundedNumberAtOnce) {
  config_.rows = 320'000;
  const auto copies = OpenCopies(config_, TestStoreSpec(16));
  const std::vector<Key> keys = KeysFrom(0, config_.rows);
  const std::vector<std::byte> rows(keys.size() * 16);
  ASSERT_OK(copies->Write(keys, rows.data()));
  ASSERT_OK(copies->Write(KeysFrom(-1, 1), rows.data()));
  EXPECT_EQ(StatsOf(*copies).evictions, 1 + 16384);
  EXPECT_EQ(RowsInServer(), config_.rows - 16384);
  EXPECT_TRUE(server_.Info("cmdstat_hrandfield").starts_with("calls=16,"));
}

TEST_F(RedisCopiesTest, AnUnreachableServerFailsTheOpen) {
  server_.Kill();
  EXPECT_TRUE(Fails(OpenRedisCopies(config_, TestStoreSpec()), Code::kUnavailable, server_.url()));
}

TEST_F(RedisCopiesTest, OldDataIsNeverTrusted) {
  const auto copies = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*copies, keys_, 1));
  server_.Dump();
  ASSERT_OK(WriteVersion(*copies, keys_, 2));
  server_.Restart(RedisServer::Data::kLastDump);
  // Writing other keys first must not hide what was lost.
  ASSERT_OK(SettledWrite(*copies, KeysFrom(1000, 300), 1));
  EXPECT_EQ(Value(SettledRead(*copies, keys_)), Versions());
  EXPECT_TRUE(Eventually([&] { return RowsInServer() <= 300; }));
}

TEST_F(RedisCopiesTest, FailsFastWhileAwayAndComesBackByItself) {
  const auto copies = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*copies, keys_, 1));
  server_.Dump();
  server_.Kill();
  EXPECT_TRUE(Fails(ReadVersions(*copies, keys_), Code::kUnavailable));
  EXPECT_TRUE(Fails(WriteVersion(*copies, keys_, 2), Code::kUnavailable, "away"));
  EXPECT_EQ(StatsOf(*copies).detail, "standalone, away");

  server_.Restart(RedisServer::Data::kLastDump);
  EXPECT_EQ(Value(SettledRead(*copies, keys_)), Versions());
  EXPECT_TRUE(WorksAgain(*copies, 3));
}

TEST_F(RedisCopiesTest, AWriteOrEraseThatTimedOutLeavesNoStaleRow) {
  Proxy proxy(server_.port());
  const auto copies = OpenCopies(Hasty(proxy.url()));
  for (const bool erase : {false, true}) {
    ASSERT_TRUE(WorksAgain(*copies, 1));
    proxy.HoldRequest(erase ? "HDEL" : "HSET");
    Settled([&] {
      return erase ? copies->Erase(keys_) : WriteVersion(*copies, keys_, 2);
    }).IgnoreError();
    EXPECT_TRUE(NoneBut(SettledRead(*copies, keys_), erase ? 0 : 2));
    ASSERT_TRUE(WorksAgain(*copies, 3));
    ASSERT_TRUE(Eventually([&] { return proxy.DeliverHeld(); }));
    EXPECT_TRUE(NoneBut(SettledRead(*copies, keys_), 3));
  }
}

TEST_F(RedisCopiesTest, AWriteThatNeverArrivedLeavesNoStaleRow) {
  Proxy proxy(server_.port());
  const auto copies = OpenCopies(Hasty(proxy.url()));
  ASSERT_TRUE(WorksAgain(*copies, 1));
  ASSERT_TRUE(Eventually([&] {
    proxy.HoldRequest("HSET");
    return !WriteVersion(*copies, keys_, 2).ok();
  }));
  EXPECT_EQ(Value(SettledRead(*copies, keys_)), Versions());
}

TEST_F(RedisCopiesTest, AFullServerLosesOnlyTheRowsThatItRefused) {
  const auto copies = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*copies, keys_, 1));
  server_.Command({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_TRUE(Fails(WriteVersion(*copies, KeysFrom(-100, 100), 2), Code::kResourceExhausted));
  EXPECT_EQ(Value(ReadVersions(*copies, keys_)), AtVersion(KeysFrom(0, 400), 1));
}

TEST_F(RedisCopiesTest, SurvivesAServerThatEvicts) {
  server_.Command({"CONFIG", "SET", "maxmemory", "1gb"});
  server_.Command({"CONFIG", "SET", "maxmemory-policy", "allkeys-lru"});
  const auto copies = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*copies, keys_, 1));
  server_.Command({"DEL", server_.Command({"RANDOMKEY"})});
  const Versions left = Value(ReadVersions(*copies, keys_));
  EXPECT_TRUE(NoneBut(left, 1));
  EXPECT_GT(left.size(), keys_.size() / 2);
  EXPECT_EQ(StatsOf(*copies).rows, left.size());
  EXPECT_TRUE(WorksAgain(*copies, 2));
}

void ExpectNoStaleCopyWhileConnectionsDrop(uint64_t capacity) {
  const RedisServer server;
  Proxy proxy(server.port());
  RedisConfig config = Patient(proxy.url());
  config.rows = capacity;
  const auto copies = OpenCopies(config);
  std::vector<std::jthread> threads(4);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&, keys = KeysFrom(static_cast<Key>(i) * 1000, 100)] {
      for (uint64_t version = 1; version <= 40; ++version) {
        if (version % 8 == 0) proxy.BreakReplies(Proxy::Fault::kDrop, 50, 1);
        WriteVersion(*copies, keys, version).IgnoreError();
        ASSERT_TRUE(NoneBut(SettledRead(*copies, keys), version));
      }
    });
  }
}

TEST(RedisConcurrency, CopiesAreNeverStaleWhileConnectionsDropAndRowsAreEvicted) {
  ExpectNoStaleCopyWhileConnectionsDrop(300);
}

TEST(RedisConcurrency, CopiesInManyBucketsAreNeverStaleWhileConnectionsDrop) {
  ExpectNoStaleCopyWhileConnectionsDrop(0);
}

}  // namespace
}  // namespace embertier::test
