#include <set>

#include "tests/tiers/redis/helpers.h"
#include "tiers/redis/servers.h"

namespace embertier::test {
namespace {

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

  cluster.node(2).Command({"CONFIG", "SET", "maxmemory", "1gb"});
  cluster.node(2).Command({"CONFIG", "SET", "maxmemory-policy", "allkeys-lfu"});
  EXPECT_TRUE(Fails(OpenRedisHome(config, spec), Code::kFailedPrecondition, "allkeys-lfu"));
}

TEST(RedisClusterTest, RowsAreRightAtEachStepOfAMigrationWithTheDocumentedAcls) {
  RedisCluster cluster;
  for (size_t i = 0; i < 3; ++i) {
    AddDocumentedUser(cluster.node(i), "trainer", "a writer");
    AddDocumentedUser(cluster.node(i), "server", "a read-only table");
  }
  const std::string place = ":p%40ss@127.0.0.1:" + std::to_string(cluster.node(0).port());
  const RedisConfig config = Patient("redis://trainer" + place);
  const RedisConfig serving = Patient("redis://server" + place);
  const std::vector<Key> keys = KeysFrom(0, 2000);
  auto home = OpenHome(config);
  const auto reader = OpenHome(serving, ReaderSpec());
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
    ASSERT_OK(home->Commit({.rows = keys.size()}, ""));
    ASSERT_OK(home->Close());
    home = OpenHome(config);
    EXPECT_EQ(Value(ReadVersions(*home, keys)), AtVersion(keys, version));
    EXPECT_EQ(Value(ReadVersions(*reader, keys)), AtVersion(keys, version));
    EXPECT_EQ(Value(ScanVersions(*OpenHome(serving, ReaderSpec()))), AtVersion(keys, version));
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
  ASSERT_OK(home->Clear());
  for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(cluster.node(i).List({"ACL", "LOG"}).empty());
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
  const auto node_of = RedisCluster::NodeOf;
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

TEST(RedisClusterTest, AScanGivesEveryRowThoughItsSlotsMove) {
  constexpr size_t kWide = 128 << 10;  // A page then has 7 rows.
  RedisCluster cluster;
  const std::vector<Key> keys = KeysInOneBucket(80, 256);
  const auto home = OpenHome(Patient(cluster.url()), TestStoreSpec(kWide));
  ASSERT_OK(WriteVersion(*home, keys, 1, kWide));
  const int number = redis::Keyspace("items", 0).BucketSlot(0, 256);
  const std::string slot = std::to_string(number);
  const size_t from = RedisCluster::NodeOf(number);
  for (const size_t to : {(from + 1) % 3, from}) {
    const size_t owner = to == from ? (from + 1) % 3 : from;
    const auto scan = Value(home->Scan());
    Versions seen = TakeSome(*scan, 30, kWide);
    cluster.BeginMigration(slot, owner, to);
    cluster.MoveKeys(slot, owner, to);
    // The first scan goes on by ASK, and the second by MOVED.
    if (to == from) cluster.EndMigration(slot, to);
    EXPECT_TRUE(TakesTheRest(*scan, seen, kWide));
    EXPECT_EQ(seen, AtVersion(keys, 1));
    if (to != from) cluster.EndMigration(slot, to);
  }
}

TEST(RedisClusterTest, AWriterOpensAndFencesWhileSlotsMove) {
  RedisCluster cluster;
  const RedisConfig config = Hasty(cluster.url());
  const std::vector<Key> keys = KeysFrom(0, 2000);
  const auto write = [&](uint64_t version, bool flush) {
    const auto home = OpenHome(config);
    EXPECT_EQ(Value(SettledRead(*home, keys)).size(), version == 1 ? 0 : keys.size());
    ASSERT_OK(SettledWrite(*home, keys, version));
    if (!flush) return;
    ASSERT_OK(Settled([&] { return home->Commit({}, "").status(); }));
  };
  const int first = redis::Keyspace("items", 0).BucketSlot(0, 256);
  const std::string slot = std::to_string(first);
  const size_t from = RedisCluster::NodeOf(first);
  const size_t to = (from + 1) % 3;
  const auto names = [&] { return cluster.node(to).List({"CLUSTER", "GETKEYSINSLOT", slot, "9"}); };

  // A new table's keys are made on the slot's next node.
  cluster.BeginMigration(slot, from, to);
  write(1, /*flush=*/false);
  const std::vector<std::string> before = names();
  write(2, /*flush=*/true);
  EXPECT_NE(names(), before);
  cluster.EndMigration(slot, to);

  // Keys that have not left yet cannot be renamed. After a flush they need not be.
  cluster.BeginMigration(slot, to, from);
  write(3, /*flush=*/false);
  EXPECT_TRUE(Eventually([&] {
    const absl::Status status = OpenRedisHome(config, TestStoreSpec()).status();
    EXPECT_FALSE(status.ok());
    return Fails(status, Code::kUnavailable, "--cluster fix");
  }));

  cluster.MoveKeys(slot, to, from);
  const auto home = OpenHome(config);
  EXPECT_EQ(Value(SettledRead(*home, keys)), AtVersion(keys, 3));
  ASSERT_OK(Settled([&] { return home->Clear(); }));
  cluster.EndMigration(slot, from);
  EXPECT_EQ(Value(SettledRead(*home, keys)), Versions());
}

TEST_F(RedisReplicaTest, ServesReadersButNoWriter) {
  ASSERT_OK(WriteVersion(*OpenHome(Patient(master_.url())), keys_, 1));
  Sync();
  const RedisConfig config = Patient(replica_.url());
  EXPECT_EQ(Value(ReadVersions(*OpenHome(config, ReaderSpec()), keys_)), AtVersion(keys_, 1));
  EXPECT_TRUE(Fails(OpenRedisHome(config, TestStoreSpec()), Code::kFailedPrecondition, "replica"));
  EXPECT_TRUE(
      Fails(OpenRedisCopies(config, TestStoreSpec()), Code::kFailedPrecondition, "replica"));
}

}  // namespace
}  // namespace embertier::test
