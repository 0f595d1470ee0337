#include <set>

#include "tests/redis/helpers.h"
#include "tiers/redis/servers.h"

namespace embertier::test {
namespace {

// The slots in which `node` has keys.
std::set<std::string> SlotsInUse(const RedisServer& node) {
  std::set<std::string> slots;
  for (const std::string& key : node.List({"KEYS", "*"})) {
    slots.insert(std::to_string(redis::SlotOfKey(key)));
  }
  return slots;
}

TEST(RedisClusterTest, SpreadsRowsOverAllMasters) {
  RedisCluster cluster;
  const ReservedPort dead;
  const RedisConfig config = Patient("redis://127.0.0.1:" + dead.text() +
                                     ",127.0.0.1:" + std::to_string(cluster.node(1).port()));
  EXPECT_NE(Value(ProbeRedis(config, true)).find("cluster, masters: 3"), std::string::npos);
  EXPECT_TRUE(Fails(ProbeRedis(Patient(cluster.url() + "/1"), true), Code::kFailedPrecondition,
                    "database 1"));
  const StoreSpec spec = Named("{a} *");
  const std::vector<Key> keys = KeysFrom(0, 3000);
  ASSERT_OK(WriteVersion(*OpenHome(config, spec), keys, 1));
  for (size_t i = 0; i < 3; ++i) EXPECT_NEAR(SlotsInUse(cluster.node(i)).size(), 256 / 3.0, 2);
  {
    const auto home = OpenHome(config, spec);
    ASSERT_OK(home->Erase(KeysFrom(1000, 2000)));
    EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(KeysFrom(0, 1000), 1));
    EXPECT_EQ(Value(home->State()).rows, 1000);
    ASSERT_OK(home->Clear());
    EXPECT_EQ(Value(ReadVersions(*home, keys)), Versions());
  }
  ASSERT_OK(DestroyRedisTable(config, spec));
  for (size_t i = 0; i < 3; ++i) EXPECT_EQ(cluster.node(i).Command({"DBSIZE"}), "0");

  cluster.node(2).Command({"CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lfu"});
  EXPECT_TRUE(Fails(OpenRedisHome(config, spec), Code::kFailedPrecondition, "allkeys-lfu"));
}

TEST(RedisClusterTest, RowsAreRightAtEachStepOfAMigration) {
  RedisCluster cluster;
  const RedisConfig config = Patient(cluster.url());
  const std::vector<Key> keys = KeysFrom(0, 2000);
  const auto home = OpenHome(config);
  const auto copies = OpenCopies(config);
  uint64_t version = 1;
  ASSERT_OK(WriteVersion(*home, keys, version));
  ASSERT_OK(WriteVersion(*copies, keys, version));
  const auto check = [&] {
    EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys, version));
    for (const auto& [key, has] : Value(SettledRead(*copies, keys))) ASSERT_EQ(has, version) << key;
    ASSERT_OK(home->Erase(keys));
    ASSERT_OK(WriteVersion(*home, keys, ++version));
    ASSERT_OK(SettledWrite(*copies, keys, version));
    EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(keys, version));
  };

  std::set<std::string> slots = SlotsInUse(cluster.node(0));
  slots.erase(std::next(slots.begin(), 20), slots.end());
  for (const std::string& slot : slots) cluster.BeginMigration(slot, 0, 1);
  check();
  for (const std::string& slot : slots) cluster.MoveKeys(slot, 0, 1);
  check();
  EXPECT_NE(cluster.node(0).Info("errorstat_ASK"), "");
  for (const std::string& slot : slots) cluster.EndMigration(slot, 1);
  check();
  EXPECT_NE(cluster.node(0).Info("errorstat_MOVED"), "");
}

TEST(RedisClusterTest, RowsAreRightAfterTheSeedFailsOver) {
  RedisCluster cluster(/*replica=*/true);
  const std::vector<Key> keys = KeysFrom(0, 2000);
  const auto home = OpenHome(Patient(cluster.url()));
  const auto copies = OpenCopies(Patient(cluster.url()));
  ASSERT_OK(WriteVersion(*home, keys, 1));
  ASSERT_OK(WriteVersion(*copies, keys, 1));

  cluster.FailOver();
  WriteVersion(*copies, keys, 2).IgnoreError();
  EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(keys, 1));
  ASSERT_OK(WriteVersion(*home, keys, 2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys, 2));
  for (const auto& [key, has] : Value(SettledRead(*copies, keys))) ASSERT_EQ(has, 2) << key;
}

TEST(RedisClusterTest, AWriteThatANodeLosesBeforeItsBatchEndsIsMadeAgain) {
  RedisCluster cluster;
  const redis::Keyspace keyspace("items", 0);
  const auto node_of = [](int slot) { return (3 * slot + 2) / redis::kSlots; };
  // The record stays on a node that works throughout.
  const int steady = node_of(redis::SlotOf(keyspace.HomeKey()));
  const int forgetful = (steady + 1) % 3;
  const int slow = (steady + 2) % 3;
  const auto slot_of = [&](Key key) { return keyspace.BucketSlot(redis::BucketOf(key, 256), 256); };
  const std::vector<Key> keys = KeysFrom(0, 5000);
  const auto first = [&](auto wanted) { return *std::ranges::find_if(keys, wanted); };
  const Key waiting = first([&](Key key) { return node_of(slot_of(key)) == slow; });
  const Key lost = first([&](Key key) { return node_of(slot_of(key)) == forgetful; });
  const Key beside = first([&](Key key) { return key != lost && slot_of(key) == slot_of(lost); });

  const auto home = OpenHome(Patient(cluster.url()));
  ASSERT_OK(WriteVersion(*home, {lost, waiting}, 1));
  RedisServer& node = cluster.node(forgetful);
  node.Dump();
  const std::string hash = node.Command({"KEYS", keyspace.KeyIn(slot_of(lost), "rows:*")});
  const std::string count = node.Command({"HGET", hash, "writes"});
  cluster.node(slow).Command({"CLIENT", "PAUSE", "120000", "WRITE"});
  {
    const std::jthread batch([&] { EXPECT_OK(WriteVersion(*home, {lost, waiting}, 2)); });
    EXPECT_TRUE(Eventually([&] { return node.Command({"HGET", hash, "writes"}) != count; }));
    node.Restart(RedisServer::Data::kLastDump);
    // This brings the hash's count back to what the batch was told.
    EXPECT_OK(WriteVersion(*home, {beside}, 2));
    cluster.node(slow).Command({"CLIENT", "UNPAUSE"});
  }
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion({lost, waiting, beside}, 2));
}

class RedisReplicaTest : public testing::Test {
 protected:
  RedisServer master_{{"--repl-diskless-sync-delay", "0"}};
  RedisServer replica_{{"--replicaof", "127.0.0.1", std::to_string(master_.port())}};
  std::vector<Key> keys_ = KeysFrom(0, 500);
};

TEST_F(RedisReplicaTest, ServesReadersButNoWriter) {
  ASSERT_OK(WriteVersion(*OpenHome(Patient(master_.url())), keys_, 1));
  ASSERT_TRUE(Eventually([&] { return InSync(master_, replica_); }));
  const RedisConfig config = Patient(replica_.url());
  EXPECT_EQ(Value(ReadVersions(*OpenHome(config, ReaderSpec()), keys_)), AtVersion(keys_, 1));
  EXPECT_TRUE(Fails(OpenRedisHome(config, TestStoreSpec()), Code::kFailedPrecondition, "replica"));
  EXPECT_TRUE(
      Fails(OpenRedisCopies(config, TestStoreSpec()), Code::kFailedPrecondition, "replica"));
}

class RedisSentinelTest : public RedisReplicaTest {
 protected:
  void SetUp() override {
    ASSERT_TRUE(Eventually([&] { return InSync(master_, replica_); }));
    Monitor(master_);
  }

  void Monitor(const RedisServer& master) {
    sentinel_.Command(
        {"SENTINEL", "MONITOR", "main", "127.0.0.1", std::to_string(master.port()), "1"});
    sentinel_.Command({"SENTINEL", "SET", "main", "down-after-milliseconds", "600000"});
  }

  std::string Url(const std::string& name) const {
    return "redis+sentinel://127.0.0.1:" + dead_.text() +
           ",127.0.0.1:" + std::to_string(sentinel_.port()) + "/" + name;
  }

  // What a failover comes to, without the sentinel's own timers.
  void Promote() {
    master_.Kill();
    sentinel_.Command({"SENTINEL", "REMOVE", "main"});
    replica_.Command({"REPLICAOF", "NO", "ONE"});
    Monitor(replica_);
  }

  ReservedPort dead_;
  RedisServer sentinel_{{"--sentinel"}};
};

TEST_F(RedisSentinelTest, FollowsAFailover) {
  EXPECT_TRUE(Fails(ProbeRedis(Patient(Url("other")), true), Code::kNotFound, "other"));
  EXPECT_TRUE(Fails(ProbeRedis(Patient(sentinel_.url()), true), Code::kInvalidArgument,
                    "redis+sentinel://"));
  const auto home = OpenHome(Patient(Url("main")));
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  ASSERT_TRUE(Eventually([&] { return InSync(master_, replica_); }));
  Promote();
  EXPECT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(keys_, 1));
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys_, 2));
}

TEST_F(RedisSentinelTest, NoticesAFailoverThatLostWrites) {
  const auto home = OpenHome(Patient(Url("main")));
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  ASSERT_TRUE(Eventually([&] { return InSync(master_, replica_); }));
  // So that the sentinel cannot attach the replica again.
  sentinel_.Command({"SENTINEL", "REMOVE", "main"});
  replica_.Command({"REPLICAOF", "NO", "ONE"});
  Monitor(master_);
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  Promote();
  EXPECT_TRUE(Fails(ReadVersions(*home, keys_), Code::kDataLoss, "lost writes"));
}

}  // namespace
}  // namespace embertier::test
