#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/support/warnings.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

constexpr const char* kRecord = "embertier:items:0:home";

HomePlace Standalone() {
  return [server = std::make_shared<RedisServer>()](const StoreSpec& spec) {
    return OpenRedisHome(Patient(server->url()), spec);
  };
}

INSTANTIATE_TEST_SUITE_P(Redis, StoreConformance, Homes({{"Standalone", Standalone}}), HomeName);

class RedisHomeTest : public testing::Test {
 protected:
  RedisServer server_;
  RedisConfig config_ = Patient(server_.url());
  std::vector<Key> keys_ = KeysFrom(-100, 500);
};

TEST_F(RedisHomeTest, RefusesAServerThatMayEvict) {
  server_.Command({"CONFIG", "SET", "maxmemory", "1gb"});
  server_.Command({"CONFIG", "SET", "maxmemory-policy", "allkeys-lru"});
  EXPECT_TRUE(
      Fails(OpenRedisHome(config_, TestStoreSpec()), Code::kFailedPrecondition, "allkeys-lru"));
  EXPECT_TRUE(Fails(ProbeRedis(config_, true), Code::kFailedPrecondition, "allkeys-lru"));
  EXPECT_OK(ProbeRedis(config_, false));
  EXPECT_EQ(server_.Command({"DBSIZE"}), "0");

  // Rows have no expiry, so this policy cannot touch them.
  server_.Command({"CONFIG", "SET", "maxmemory-policy", "volatile-lru"});
  ASSERT_OK(WriteVersion(*OpenHome(config_), keys_, 1));
  EXPECT_NE(server_.Info("db0").find("expires=0,"), std::string::npos);
}

TEST_F(RedisHomeTest, OutOfMemoryFailsWritesButNotReadsErasesOrReopening) {
  auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  server_.Command({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_TRUE(Fails(WriteVersion(*home, keys_, 2), Code::kResourceExhausted, "maxmemory"));
  ASSERT_OK(home->Erase(KeysFrom(-100, 100)));
  ASSERT_OK(home->Commit({.rows = 400}, ""));
  home.reset();
  home = OpenHome(config_);
  EXPECT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(KeysFrom(0, 400), 1));

  server_.Command({"CONFIG", "SET", "maxmemory", "0"});
  ASSERT_OK(WriteVersion(*home, keys_, 2));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys_, 2));
}

void ExpectDataLoss(Home& home, const std::vector<Key>& keys) {
  EXPECT_TRUE(Fails(ReadVersions(home, keys), Code::kDataLoss));
  EXPECT_TRUE(Fails(WriteVersion(home, keys, 9), Code::kDataLoss));
  EXPECT_TRUE(Fails(home.Erase(keys), Code::kDataLoss));
  EXPECT_TRUE(Fails(ReadVersions(home, keys), Code::kDataLoss));
  EXPECT_TRUE(Fails(ScanVersions(home), Code::kDataLoss));
  EXPECT_TRUE(Fails(home.Commit({}, ""), Code::kDataLoss));
}

TEST_F(RedisHomeTest, AnEmptiedServerIsAnErrorAndNeverAMiss) {
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  const auto reader = OpenHome(config_, ReaderSpec());
  server_.Command({"FLUSHALL"});
  ExpectDataLoss(*home, keys_);
  EXPECT_TRUE(Fails(home->Clear(), Code::kDataLoss));
  EXPECT_TRUE(Fails(ReadVersions(*reader, keys_), Code::kDataLoss, "emptied"));
  EXPECT_TRUE(Fails(reader->Poll(), Code::kDataLoss, "open each reader again"));
  EXPECT_TRUE(Fails(reader->State(), Code::kDataLoss));

  // A new table of the same name is not the old one.
  const auto fresh = OpenHome(config_);
  ExpectDataLoss(*home, keys_);
  EXPECT_TRUE(Fails(ReadVersions(*reader, keys_), Code::kDataLoss));
  EXPECT_EQ(Value(ScanVersions(*fresh)), Versions());
}

TEST_F(RedisHomeTest, AServerThatComesBackEmptyIsLeftEmpty) {
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  server_.Restart();
  EXPECT_TRUE(Fails(WriteVersion(*home, keys_, 2), Code::kDataLoss));
  ExpectDataLoss(*home, keys_);
  EXPECT_EQ(server_.Command({"DBSIZE"}), "0");
}

TEST_F(RedisHomeTest, GoesOnAfterARestartThatLostNothingButNotAfterOneThatDid) {
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  server_.Dump();
  server_.Restart(RedisServer::Data::kLastDump);
  EXPECT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(keys_, 1));
  ASSERT_OK(WriteVersion(*home, keys_, 2));

  server_.Restart(RedisServer::Data::kLastDump);
  EXPECT_TRUE(Fails(WriteVersion(*home, {7}, 3), Code::kDataLoss, "lost writes"));
  ExpectDataLoss(*home, keys_);
}

TEST_F(RedisHomeTest, RefusesATableThatLacksABucket) {
  ASSERT_OK(WriteVersion(*OpenHome(config_), keys_, 1));
  server_.Command({"DEL", server_.Command({"KEYS", "*:rows:*"})});
  EXPECT_TRUE(Fails(OpenRedisHome(config_, TestStoreSpec()), Code::kDataLoss));
  EXPECT_TRUE(Fails(OpenRedisHome(config_, ReaderSpec()), Code::kDataLoss));
}

TEST_F(RedisHomeTest, ARowOfAnotherSizeIsAnErrorUntilItIsOverwritten) {
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  const std::string field(8, '\0');
  for (const std::string& hash : server_.List({"KEYS", "*:rows:*"})) {
    if (server_.Command({"HDEL", hash, field}) == "1")
      server_.Command({"HSET", hash, field, "short"});
  }
  EXPECT_TRUE(Fails(ReadVersions(*home, {0}), Code::kDataLoss, "5 bytes"));
  EXPECT_TRUE(Fails(ScanVersions(*home), Code::kDataLoss, "5 bytes"));

  std::vector<std::byte> rows = VersionedRows(keys_, 2);
  std::vector<uint8_t> found(keys_.size());
  EXPECT_TRUE(Fails(home->Read(keys_, rows.data(), found.data()), Code::kDataLoss, "key 0 "));
  for (size_t i = 0; i < keys_.size(); ++i) EXPECT_EQ(found[i], keys_[i] == 0 ? kDamagedRow : 1);
  ASSERT_OK(WriteVersion(*home, {0}, 1));
  EXPECT_EQ(Value(ScanVersions(*home)), AtVersion(keys_, 1));
}

TEST_F(RedisHomeTest, ASupersededWriterChangesNothing) {
  auto old = OpenHome(config_);
  ASSERT_OK(WriteVersion(*old, keys_, 1));
  const auto reader = OpenHome(config_, ReaderSpec());
  server_.Command({"HSET", kRecord, "holder", ""});
  const auto successor = OpenHome(config_);
  ASSERT_OK(successor->Commit({.step = 5, .rows = keys_.size()}, ""));

  for (const absl::Status& status :
       {WriteVersion(*old, keys_, 2), old->Erase(keys_), old->Clear(),
        old->Commit({.step = 9}, "").status(), ReadVersions(*old, keys_).status()}) {
    EXPECT_TRUE(Fails(status, Code::kFailedPrecondition, "another writer"));
  }
  old.reset();
  EXPECT_NE(server_.Command({"HGET", kRecord, "holder"}), "");
  EXPECT_EQ(Value(ScanVersions(*successor)), AtVersion(keys_, 1));
  EXPECT_EQ(Value(ReadVersions(*reader, keys_)), AtVersion(keys_, 1));
  EXPECT_EQ(Value(reader->State()).step, 5);
}

TEST_F(RedisHomeTest, AWriterThatTheServerForgotIsSupersededToo) {
  ASSERT_OK(WriteVersion(*OpenHome(config_), keys_, 1));
  server_.Dump();
  auto forgotten = OpenHome(config_);
  ASSERT_OK(WriteVersion(*forgotten, keys_, 2));
  server_.Restart(RedisServer::Data::kLastDump);
  const auto successor = OpenHome(config_);
  ASSERT_OK(WriteVersion(*successor, keys_, 3));

  for (const absl::Status& status : {WriteVersion(*forgotten, keys_, 4), forgotten->Clear(),
                                     forgotten->Commit({}, "").status()}) {
    EXPECT_TRUE(Fails(status, Code::kFailedPrecondition, "another writer"));
  }
  forgotten.reset();
  EXPECT_NE(server_.Command({"HGET", kRecord, "holder"}), "");
  EXPECT_EQ(Value(ScanVersions(*successor)), AtVersion(keys_, 3));
}

TEST_F(RedisHomeTest, TakesOverALeaseThatRunsOut) {
  ASSERT_OK(WriteVersion(*OpenHome(config_), keys_, 1));
  const int64_t soon = std::stoll(server_.Command({"TIME"})) * 1000 + 1500;
  server_.Command({"HSET", kRecord, "holder", "1@elsewhere x y", "expires", std::to_string(soon)});
  EXPECT_EQ(Value(ScanVersions(*OpenHome(config_))), AtVersion(keys_, 1));
}

TEST_F(RedisHomeTest, AKilledWriterLeavesAnUncleanStateWithExactRows) {
  const pid_t child = fork();
  if (child == 0) {
    const auto home = OpenRedisHome(config_, TestStoreSpec());
    if (home.ok() && WriteVersion(**home, keys_, 1).ok() &&
        (*home)->Commit({.step = 4, .rows = keys_.size()}, "").ok() &&
        (*home)->Erase(KeysFrom(0, 10)).ok()) {
      raise(SIGKILL);
    }
    _exit(1);
  }
  int result = 0;
  ASSERT_EQ(waitpid(child, &result, 0), child);
  ASSERT_TRUE(WIFSIGNALED(result));

  const Warnings warnings;
  OpenHome(config_, ReaderSpec());
  EXPECT_EQ(warnings.text(), "");
  const auto home = OpenHome(config_);
  EXPECT_TRUE(warnings.Has("stopped without closing"));
  const HomeState state = Value(home->State());
  EXPECT_FALSE(state.clean);
  EXPECT_EQ(state.step, 4);
  EXPECT_EQ(state.rows, keys_.size() - 10);
  ASSERT_OK(home->Commit(state, ""));
  EXPECT_TRUE(Value(home->State()).clean);
}

// As when one node of a cluster restarts from its dump while the table is closed.
TEST_F(RedisHomeTest, ARecordAndRowsOfDifferentAgesAreNotClean) {
  const std::vector<std::pair<uint64_t, std::function<absl::Status(Home&)>>> changes = {
      {keys_.size(), [&](Home& home) { return WriteVersion(home, {7}, 2); }},
      {keys_.size() - 1, [&](Home& home) { return home.Erase(KeysFrom(7, 1)); }},
      {0, [&](Home& home) { return home.Clear(); }}};
  for (const auto& [rows_after, change] : changes) {
    for (const bool record_is_older : {false, true}) {
      server_.Command({"FLUSHALL"});
      const Warnings warnings;
      auto home = OpenHome(config_);
      ASSERT_OK(WriteVersion(*home, keys_, 1));
      ASSERT_OK(home->Commit({.rows = keys_.size()}, ""));
      home.reset();
      std::map<std::string, std::string> older;
      for (const std::string& key : server_.List({"KEYS", "*"})) {
        if ((key == kRecord) == record_is_older) older[key] = server_.Command({"DUMP", key});
      }
      home = OpenHome(config_);
      ASSERT_OK(change(*home));
      ASSERT_OK(home->Commit({.rows = rows_after}, ""));
      home.reset();
      EXPECT_TRUE(Value(OpenHome(config_)->State()).clean);
      EXPECT_EQ(warnings.text(), "");

      for (const auto& [key, dump] : older) server_.Command({"RESTORE", key, "0", dump, "REPLACE"});
      const HomeState state = Value(OpenHome(config_)->State());
      EXPECT_FALSE(state.clean);
      EXPECT_EQ(state.rows, record_is_older ? rows_after : keys_.size());
      EXPECT_TRUE(warnings.Has("lost writes"));
    }
  }
}

TEST_F(RedisHomeTest, AForkedChildNeitherUsesNorReleasesItsParentsTable) {
  auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(WriteVersion(*home, keys_, 2));
    home.reset();
    const auto own = OpenRedisHome(config_, ReaderSpec());
    _exit(refused && own.ok() && ReadVersions(**own, keys_).ok() ? 0 : 1);
  }
  int result = 0;
  ASSERT_EQ(waitpid(child, &result, 0), child);
  EXPECT_EQ(result, 0);
  EXPECT_NE(server_.Command({"HGET", kRecord, "holder"}), "");
  EXPECT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(keys_, 1));
}

TEST_F(RedisHomeTest, AReaderNeedsATableAndFollowsItsWriter) {
  EXPECT_TRUE(Fails(OpenRedisHome(config_, ReaderSpec()), Code::kNotFound, "no such table"));
  EXPECT_EQ(server_.Command({"DBSIZE"}), "0");
  const auto home = OpenHome(config_);
  const auto reader = OpenHome(config_, ReaderSpec());
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  EXPECT_EQ(Value(reader->State()).rows, keys_.size());
  EXPECT_TRUE(Fails(WriteVersion(*reader, keys_, 2), Code::kFailedPrecondition, "read-only"));
  EXPECT_TRUE(Fails(reader->Clear(), Code::kFailedPrecondition, "read-only"));
  ASSERT_OK(home->Clear());
  ASSERT_OK(WriteVersion(*home, {1}, 3));
  EXPECT_EQ(Value(ReadVersions(*reader, keys_)), AtVersion({1}, 3));
}

TEST_F(RedisHomeTest, ShardsAreApartAndRefuseAnotherCount) {
  const auto shard = [](int rank, int count) {
    StoreSpec spec = TestStoreSpec();
    spec.shard = {rank, count};
    return spec;
  };
  ASSERT_OK(WriteVersion(*OpenHome(config_, shard(0, 2)), keys_, 1));
  EXPECT_EQ(Value(ScanVersions(*OpenHome(config_, shard(1, 2)))), Versions());
  for (const StoreSpec& spec : {shard(0, 1), shard(1, 3), shard(2, 3), ReaderSpec()}) {
    EXPECT_TRUE(Fails(OpenRedisHome(config_, spec), Code::kFailedPrecondition, "snapshot"));
  }
}

TEST_F(RedisHomeTest, NamesStayText) {
  const std::vector<std::string> names = {"a",   "A",  "a b", "a%20b",  "{a}",      "a}{",
                                          "*",   "a*", "[a]", "a:0:x",  "a:0",      "\"a'",
                                          "a\\", "é",  "",    "a\r\nb", {"a\0b", 3}};
  std::vector<std::unique_ptr<Home>> homes;
  for (size_t i = 0; i < names.size(); ++i) {
    homes.push_back(OpenHome(config_, Named(names[i])));
    ASSERT_OK(WriteVersion(*homes[i], keys_, i));
  }
  while (!homes.empty()) {
    const size_t last = homes.size() - 1;
    EXPECT_EQ(Value(ScanVersions(*homes[last])), AtVersion(keys_, last));
    homes.pop_back();
    ASSERT_OK(DestroyRedisTable(config_, Named(names[last])));
  }
  EXPECT_EQ(server_.Command({"DBSIZE"}), "0");
}

TEST_F(RedisHomeTest, AScanRepeatsNoKeyWhenTheServerRestarts) {
  constexpr size_t kWide = 16384;  // Makes the pages short.
  const auto home = OpenHome(config_, TestStoreSpec(kWide));
  const std::vector<Key> steady = KeysFrom(0, 1600);
  ASSERT_OK(WriteVersion(*home, steady, 1, kWide));
  const auto scan = Value(home->Scan());
  Versions seen = TakeSome(*scan, 10, kWide);

  // The new process hashes with another seed, so the scan's cursor is void.
  server_.Dump();
  server_.Restart(RedisServer::Data::kLastDump);
  EXPECT_TRUE(TakesTheRest(*scan, seen, kWide));
  EXPECT_EQ(seen, AtVersion(steady, 1));
}

TEST_F(RedisHomeTest, KeepsNotesLongerThanAnyStringThatTheServerTakes) {
  server_.Command({"CONFIG", "SET", "proto-max-bulk-len", "1mb"});
  const auto home = OpenHome(config_);
  const auto reader = OpenHome(config_, ReaderSpec());
  for (const size_t size : {3 << 20, (1 << 20) + 1, 0, 2 << 20, 5}) {
    std::string notes(size, '\0');
    for (size_t i = 0; i < size; ++i) notes[i] = static_cast<char>((size + i) % 251);
    ASSERT_OK(home->Commit({.notes = notes}, ""));
    EXPECT_TRUE(Value(reader->State()).notes == notes) << size;
  }
  EXPECT_LT(std::stoul(server_.Command({"MEMORY", "USAGE", kRecord, "SAMPLES", "0"})), 100'000);

  // Listing the pieces for each one stored would be quadratic.
  server_.Command({"CONFIG", "RESETSTAT"});
  ASSERT_OK(home->Commit({.notes = std::string(8 << 20, 'n')}, ""));
  EXPECT_TRUE(server_.Info("cmdstat_hkeys").starts_with("calls=2,"));
}

TEST_F(RedisHomeTest, PollingLeavesTheNotesOnTheServer) {
  const auto home = OpenHome(config_);
  ASSERT_OK(home->Commit({.step = 7, .notes = std::string(1 << 20, 'n')}, ""));
  const auto reader = OpenHome(config_, ReaderSpec());
  server_.Command({"CONFIG", "RESETSTAT"});
  EXPECT_EQ(Value(reader->Poll()).step, 7);
  const std::string stats = server_.Command({"INFO", "stats"});
  const std::string field = "total_net_output_bytes:";
  EXPECT_LT(std::stoul(stats.substr(stats.find(field) + field.size())), 10'000);
}

TEST_F(RedisHomeTest, AReaderNeverTakesHalfALoadForTheWholeTable) {
  auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, keys_, 1));
  const auto reader = OpenHome(config_, ReaderSpec());
  const auto scan = Value(reader->Scan());
  ASSERT_OK(home->Commit({.filling = true}, ""));
  ASSERT_OK(home->Clear());
  ASSERT_OK(WriteVersion(*home, {1, 2}, 2));
  home.reset();

  EXPECT_TRUE(Value(reader->Poll()).filling);
  EXPECT_EQ(Value(ReadVersions(*reader, {1, 2})), AtVersion({1, 2}, 2));
  EXPECT_TRUE(Fails(ReadVersions(*reader, keys_), Code::kUnavailable, "load the snapshot again"));
  EXPECT_TRUE(Fails(OpenHome(config_, ReaderSpec())->Scan(), Code::kUnavailable, "full load"));

  home = OpenHome(config_);
  EXPECT_TRUE(Value(home->State()).filling);
  EXPECT_EQ(Value(ReadVersions(*home, keys_)), AtVersion({1, 2}, 2));
  ASSERT_OK(home->Commit({}, ""));
  EXPECT_FALSE(Value(reader->State()).filling);
  EXPECT_EQ(Value(ReadVersions(*reader, keys_)), AtVersion({1, 2}, 2));
  EXPECT_EQ(Value(ScanVersions(*reader)), AtVersion({1, 2}, 2));
  EXPECT_TRUE(Fails(ScanVersions(*scan), Code::kUnavailable, "start it again"));
}

TEST_F(RedisHomeTest, ReportsItsCapacityAndRows) {
  config_.capacity = 1 << 20;
  const auto home = OpenHome(config_);
  ASSERT_OK(WriteVersion(*home, KeysFrom(0, home->capacity_rows()), 1));
  TierStats stats;
  home->Describe(stats);
  EXPECT_EQ(stats.detail, "standalone");
  EXPECT_EQ(stats.rows, home->capacity_rows());
  uint64_t bytes = 0;
  for (const std::string& hash : server_.List({"KEYS", "*:rows:*"})) {
    bytes += std::stoull(server_.Command({"MEMORY", "USAGE", hash, "SAMPLES", "0"}));
  }
  EXPECT_LE(bytes, config_.capacity * 11 / 10);
  EXPECT_GE(bytes, config_.capacity / 3);
}

}  // namespace
}  // namespace embertier::test
