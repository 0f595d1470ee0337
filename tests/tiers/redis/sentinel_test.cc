#include "tests/support/proxy.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

class RedisSentinelTest : public RedisReplicaTest {
 protected:
  RedisSentinelTest() { Name(sentinel_, master_); }

  static void Name(const RedisServer& sentinel, const RedisServer& master) {
    if (!sentinel.List({"SENTINEL", "MASTERS"}).empty()) {
      sentinel.Command({"SENTINEL", "REMOVE", "main"});
    }
    sentinel.Command(
        {"SENTINEL", "MONITOR", "main", "127.0.0.1", std::to_string(master.port()), "1"});
    sentinel.Command({"SENTINEL", "SET", "main", "down-after-milliseconds", "600000"});
  }

  static std::string Host(int port) { return "127.0.0.1:" + std::to_string(port); }

  std::string Url(const std::string& name = "main") const {
    return "redis+sentinel://" + Host(dead_.number()) + "," + Host(sentinel_.port()) + "/" + name;
  }

  // Parts the servers, so that the sentinel cannot join them again. It still names the master.
  void Part() {
    sentinel_.Command({"SENTINEL", "REMOVE", "main"});
    Detach();
    Name(sentinel_, master_);
  }

  // What a failover comes to, without the sentinel's own timers.
  void Promote() {
    master_.Kill();
    Name(sentinel_, replica_);
  }

  // Whether the table comes to read from the replica.
  bool Follows(Home& home) const {
    replica_.Command({"CONFIG", "RESETSTAT"});
    return Eventually([&] {
      home.Poll().IgnoreError();
      return !replica_.Info("cmdstat_hmget").empty();
    });
  }

  ReservedPort dead_;
  RedisServer sentinel_{{"--sentinel"}};
};

TEST_F(RedisSentinelTest, FollowsAFailover) {
  EXPECT_TRUE(Fails(ProbeRedis(Patient(Url("other")), true), Code::kNotFound, "other"));
  EXPECT_TRUE(Fails(ProbeRedis(Patient(sentinel_.url()), true), Code::kInvalidArgument,
                    "redis+sentinel://"));
  AddDocumentedUser(sentinel_, "asker", "`sentinel_user`");
  const auto home = OpenHome(Patient(Url() + "?sentinel_user=asker&sentinel_password=p%40ss"));
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  Part();
  Promote();
  EXPECT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(keys_, 1));
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys_, 2));
}

TEST_F(RedisSentinelTest, NoticesAFailoverThatLostWrites) {
  const auto home = OpenHome(Patient(Url()));
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  Part();
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  Promote();
  EXPECT_TRUE(Fails(ReadVersions(*home, keys_), Code::kDataLoss, "lost writes"));
}

TEST_F(RedisSentinelTest, LeavesAnOldMasterThatStillTakesWrites) {
  const auto home = OpenHome(Patient(Url()));
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  Part();
  Name(sentinel_, replica_);
  ASSERT_TRUE(Follows(*home));
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  EXPECT_EQ(Value(ScanVersions(*OpenHome(Patient(replica_.url()), ReaderSpec()))),
            AtVersion(keys_, 2));
}

TEST_F(RedisSentinelTest, AFlushThatAPlannedFailoverLostIsReportedEvenByClose) {
  const auto home = OpenHome(Patient(Url()));
  Part();
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  ASSERT_OK(home->Commit({.rows = keys_.size()}, ""));
  Name(sentinel_, replica_);
  ASSERT_TRUE(Follows(*home));
  EXPECT_TRUE(Fails(home->Close(), Code::kDataLoss, "lost writes"));
}

TEST_F(RedisSentinelTest, ASentinelThatKeepsItsOldAnswerDrawsNobodyBack) {
  // A second sentinel, as it seems, which is cut off and names the old master throughout.
  Proxy stale(sentinel_.port());
  Proxy current(sentinel_.port());
  stale.RewriteReplies(std::to_string(replica_.port()), std::to_string(master_.port()));
  const auto home = OpenHome(
      Patient("redis+sentinel://" + Host(current.port()) + "," + Host(stale.port()) + "/main"));
  ASSERT_TRUE(Eventually([&] { return stale.requests() > 1; }));
  Part();
  Name(sentinel_, replica_);
  ASSERT_TRUE(Follows(*home));
  for (uint64_t version = 1; version <= 3; ++version) {
    const size_t requests = stale.requests();
    ASSERT_TRUE(Eventually([&] { return stale.requests() > requests + 1; }));
    // Not even when it is the only one that can be reached.
    if (version == 2) current.Retarget(dead_.number());
    replica_.Command({"CLIENT", "KILL", "TYPE", "normal"});
    ASSERT_OK(WriteVersion(*home, keys_, version));
  }
  EXPECT_EQ(Value(ScanVersions(*OpenHome(Patient(master_.url()), ReaderSpec()))), Versions());
}

TEST_F(RedisSentinelTest, AReconnectAsksAgainThoughTheOldMasterIsBack) {
  ASSERT_OK(WriteVersion(*OpenHome(Patient(Url())), keys_, 1));
  Part();
  Proxy way(sentinel_.port());
  const auto reader =
      OpenHome(Patient("redis+sentinel://" + Host(way.port()) + "/main"), ReaderSpec());
  // The poll hangs, so it cannot be what tells the reader.
  way.BreakReplies(Proxy::Fault::kStall, 0, 1);
  ASSERT_TRUE(Eventually([&] { return way.faults() == 1; }));
  Promote();
  master_.Restart();
  EXPECT_EQ(Value(ReadVersions(*reader, keys_)), AtVersion(keys_, 1));
}

TEST_F(RedisSentinelTest, WithNoSentinelOnlyTheProcessThatTheyNamedIsUsed) {
  const auto home = OpenHome(Hasty(Url()));
  ASSERT_OK(SettledWrite(*home, keys_, 1));
  sentinel_.Kill();
  master_.Command({"CLIENT", "KILL", "TYPE", "normal"});
  EXPECT_EQ(Value(SettledRead(*home, keys_)), AtVersion(keys_, 1));

  master_.Dump();
  master_.Restart(RedisServer::Data::kLastDump);
  EXPECT_TRUE(Fails(ReadVersions(*home, keys_), Code::kUnavailable, "sentinel 127.0.0.1"));
  sentinel_.Restart();
  Name(sentinel_, master_);
  EXPECT_EQ(Value(SettledRead(*home, keys_)), AtVersion(keys_, 1));
}

TEST_F(RedisSentinelTest, AServerThatIsNamedButIsAReplicaIsNotUsed) {
  ASSERT_OK(WriteVersion(*OpenHome(Patient(Url())), keys_, 1));
  Name(sentinel_, replica_);
  EXPECT_TRUE(Eventually([&] {
    return Fails(OpenRedisHome(Hasty(Url()), ReaderSpec()), Code::kUnavailable, "not a master");
  }));
}

}  // namespace
}  // namespace embertier::test
