// One address, with a proxy or a name that leads to one server and then to another.
#include "tests/support/proxy.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

class RedisEndpointTest : public RedisReplicaTest {
 protected:
  static constexpr size_t kWide = 64 << 10;  // A page of a scan then has 15 rows.

  // As a proxy that answers INFO itself.
  void HideWhichServer() { proxy_.RewriteReplies("run_id:", "hidden:"); }

  // Scans a table across a failover, and calls `meanwhile` when that comes.
  void ExpectWholeScan(const std::function<void(Home&)>& meanwhile) {
    const std::vector<Key> keys = KeysInOneBucket(150, 16);
    const auto home = OpenHome(config_, TestStoreSpec(kWide));
    ASSERT_OK(WriteVersion(*home, keys, 1, kWide));
    const auto scan = Value(home->Scan());
    Versions seen = TakeSome(*scan, 70, kWide);
    Detach();
    proxy_.FailOver(replica_.port());
    meanwhile(*home);
    EXPECT_TRUE(TakesTheRest(*scan, seen, kWide));
    std::erase_if(seen, [&](const auto& row) { return row.first > keys.back(); });
    EXPECT_EQ(seen, AtVersion(keys, 1));
  }

  Proxy proxy_{master_.port()};
  RedisConfig config_ = Patient(proxy_.url());
};

TEST_F(RedisEndpointTest, AScanGivesEveryRowAcrossAFailoverThatBreaksNoConnection) {
  ExpectWholeScan([](Home&) {});
}

TEST_F(RedisEndpointTest, AScanGivesEveryRowThoughTheProxyHidesWhichServerAnswers) {
  HideWhichServer();
  ExpectWholeScan([](Home&) {});
}

TEST_F(RedisEndpointTest, KeysThatAreAddedDoNotMakeUpForThoseThatAScanSkipped) {
  HideWhichServer();
  ExpectWholeScan([](Home& home) {
    std::vector<Key> more = KeysInOneBucket(300, 16);
    more.erase(more.begin(), more.begin() + 150);
    ASSERT_OK(WriteVersion(home, more, 1, kWide));
  });
}

TEST_F(RedisEndpointTest, AScanReadsEachRowOnceIfNothingFailsEvenWhileItErases) {
  const std::vector<Key> keys = KeysInOneBucket(150, 16);
  const auto home = OpenHome(Patient(master_.url()), TestStoreSpec(kWide));
  ASSERT_OK(WriteVersion(*home, keys, 1, kWide));
  Detach();
  master_.Command({"CONFIG", "RESETSTAT"});
  const auto scan = Value(home->Scan());
  Versions seen = TakeSome(*scan, 20, kWide);
  ASSERT_OK(home->Erase(std::vector<Key>{seen.begin()->first}));
  EXPECT_TRUE(TakesTheRest(*scan, seen, kWide));
  EXPECT_LT(std::stoul(master_.Info("total_net_output_bytes")), keys.size() * kWide * 11 / 10);
}

TEST_F(RedisEndpointTest, AScanThatNeverKeepsItsServerIsAnError) {
  const auto home = OpenHome(config_, TestStoreSpec(kWide));
  ASSERT_OK(WriteVersion(*home, KeysInOneBucket(300, 16), 1, kWide));
  Detach();
  const auto scan = Value(home->Scan());
  std::vector<Key> keys(300);
  std::vector<std::byte> rows(keys.size() * kWide);
  absl::StatusOr<size_t> count = 1;
  for (int page = 0; count.value_or(0) != 0; ++page) {
    proxy_.FailOver((page % 2 == 0 ? replica_ : master_).port());
    count = scan->Next(keys, rows.data());
  }
  EXPECT_TRUE(Fails(count, Code::kUnavailable, "different servers"));
}

TEST_F(RedisEndpointTest, RemovingATableLeavesNoKeyAcrossAFailover) {
  master_.Command({"EVAL", "for i = 1, 4000 do redis.call('SET', ARGV[1] .. i, '') end", "0",
                   "embertier:items:0:"});
  Detach();
  proxy_.FailOver(replica_.port(), "*2\r\n$6\r\nUNLINK");
  ASSERT_OK(DestroyRedisTable(config_, TestStoreSpec()));
  EXPECT_EQ(replica_.Command({"DBSIZE"}), "0");
}

TEST_F(RedisEndpointTest, AWriteThatAFailoverCutsInTwoIsNotLost) {
  const auto home = OpenHome(config_);
  const auto copies = OpenCopies(config_);
  ASSERT_OK(WriteVersion(*home, {7}, 1));
  ASSERT_OK(WriteVersion(*copies, {7}, 1));
  Detach();
  proxy_.FailOver(replica_.port(), "*4\r\n$7\r\nHINCRBY");
  ASSERT_OK(WriteVersion(*home, {7}, 2));
  EXPECT_EQ(Value(ReadVersions(*home, {7})), AtVersion({7}, 2));

  ASSERT_OK(WriteVersion(*copies, {7}, 2));
  master_.Command({"REPLICAOF", "127.0.0.1", std::to_string(replica_.port())});
  replica_.Command({"CONFIG", "SET", "repl-diskless-sync-delay", "0"});
  ASSERT_TRUE(Eventually([&] { return InSync(replica_, master_); }));
  master_.Command({"REPLICAOF", "NO", "ONE"});
  proxy_.FailOver(master_.port(), "*4\r\n$7\r\nHINCRBY");
  WriteVersion(*copies, {7}, 3).IgnoreError();
  EXPECT_NE(Value(SettledRead(*copies, {7})), AtVersion({7}, 2));
}

TEST_F(RedisEndpointTest, AWriteInFlightDoesNotCoverUpOneThatWasLost) {
  const std::vector<Key> keys = KeysInOneBucket(2, 16);
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys, 1));
  Detach();
  proxy_.HoldRequest("$4\r\nHSET\r\n");
  const std::jthread late([&] {
    EXPECT_TRUE(Fails(WriteVersion(*home, {keys[0]}, 2), Code::kDataLoss, "lost writes"));
  });
  ASSERT_TRUE(Eventually([&] { return proxy_.holds(); }));
  EXPECT_OK(WriteVersion(*home, {keys[1]}, 2));
  proxy_.FailOver(replica_.port());
  EXPECT_TRUE(proxy_.DeliverHeld());
}

TEST_F(RedisEndpointTest, AWriterLeavesADemotedMasterThatSpeaksAsVersionSixDoes) {
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  ASSERT_OK(home->Commit({}, ""));
  Detach();
  const ReservedPort nobody;
  if (!master_.Info("redis_version").starts_with("6.")) {
    proxy_.RewriteReplies(
        "-READONLY",
        "-ERR Error running script (call to f_9b): @user_script:8: @user_script: 8: -READONLY");
  }
  proxy_.Retarget(replica_.port());
  master_.Command({"REPLICAOF", "127.0.0.1", nobody.text()});
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys_, 2));
}

}  // namespace
}  // namespace embertier::test
