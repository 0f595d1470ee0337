// A home whose connections drop, stall, or deliver late.
#include "tests/support/proxy.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

constexpr const char* kRecord = "embertier:items:0:home";

class RedisHomeFaultTest : public testing::Test {
 protected:
  // About half of the replies to a read of all keys.
  static constexpr size_t kHalf = 15000;

  RedisServer server_;
  RedisConfig config_ = Patient(server_.url());
  std::vector<Key> keys_ = KeysFrom(-100, 500);
  Proxy proxy_{server_.port()};
};

TEST_F(RedisHomeFaultTest, RepeatsAPipelineThatIsCutAtAnyByte) {
  const auto home = OpenHome(Patient(proxy_.url()));
  uint64_t version = 0;
  for (const size_t bytes : {0, 1, 2, 3, 5, 30, 100, 200}) {
    proxy_.BreakReplies(Proxy::Fault::kDrop, bytes, 1);
    ASSERT_OK(WriteVersion(*home, keys_, ++version));
    proxy_.BreakReplies(Proxy::Fault::kDrop, kHalf + bytes, 2);
    ASSERT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(keys_, version));
  }
  EXPECT_GE(proxy_.faults(), 8);
  EXPECT_EQ(Value(home->State()).rows, keys_.size());
}

TEST_F(RedisHomeFaultTest, AStallOrDropHalfwayGivesRightRowsOrAnError) {
  const auto home = OpenHome(Hasty(proxy_.url()));
  ASSERT_OK(SettledWrite(*home, keys_, 1));
  for (const Proxy::Fault fault : {Proxy::Fault::kStall, Proxy::Fault::kDrop}) {
    const int faults = proxy_.faults();
    proxy_.BreakReplies(fault, kHalf, 1);
    EXPECT_TRUE(Eventually([&] {
      EXPECT_EQ(Value(SettledRead(*home, keys_)), AtVersion(keys_, 1));
      return proxy_.faults() > faults;
    }));

    proxy_.BreakReplies(fault, 100, 1 << 20);
    const absl::Status status = ReadVersions(*home, keys_).status();
    EXPECT_TRUE(absl::IsDeadlineExceeded(status) || absl::IsUnavailable(status)) << status;
    proxy_.Heal();
    EXPECT_EQ(Value(SettledRead(*home, keys_)), AtVersion(keys_, 1));
  }
}

TEST_F(RedisHomeFaultTest, WhatTimedOutCannotLandAfterItsSuccessor) {
  const auto home = OpenHome(Hasty(proxy_.url()));
  const std::vector<Key> keys = {7};
  const std::vector<std::pair<std::string, std::function<absl::Status()>>> calls = {
      {"$4\r\nHSET\r\n", [&] { return WriteVersion(*home, keys, 1); }},
      {"$4\r\nHDEL\r\n", [&] { return home->Erase(keys); }},
      {"'RENAME'", [&] { return home->Clear(); }},
      {"stale notes", [&] { return home->Commit({.notes = "stale notes"}, "").status(); }}};
  uint64_t version = 1;
  for (const auto& [text, call] : calls) {
    proxy_.HoldRequest(text);
    ASSERT_OK(Settled(call));
    ASSERT_OK(SettledWrite(*home, keys, ++version));
    ASSERT_OK(Settled([&] { return home->Commit({.rows = 1, .notes = "new"}, "").status(); }));
    ASSERT_TRUE(Eventually([&] { return proxy_.DeliverHeld(); })) << text;
    EXPECT_EQ(Value(SettledRead(*home, keys)), AtVersion(keys, version)) << text;
    EXPECT_EQ(server_.Command({"HGET", kRecord, "notes"}), "new");
  }
}

TEST_F(RedisHomeFaultTest, LongNotesChangeInOneStep) {
  const auto home = OpenHome(Patient(proxy_.url()));
  const auto reader = OpenHome(config_, ReaderSpec());
  const std::string before(2 << 20, 'a');
  const std::string after = "last piece" + std::string(2 << 20, 'b');
  ASSERT_OK(home->Commit({.notes = before}, ""));
  const std::string fields = server_.Command({"HLEN", kRecord});
  proxy_.HoldRequest("last piece");
  {
    const std::jthread flush([&] { EXPECT_OK(home->Commit({.notes = after}, "")); });
    EXPECT_TRUE(Eventually([&] {
      return std::stoi(server_.Command({"HLEN", kRecord})) == std::stoi(fields) + 4;
    }));
    EXPECT_TRUE(Value(reader->State()).notes == before);
    EXPECT_TRUE(Eventually([&] { return proxy_.DeliverHeld(); }));
  }
  EXPECT_TRUE(Value(reader->State()).notes == after);
}

TEST_F(RedisHomeFaultTest, AReaderReadsAgainIfALoadEndedAfterItMissedAKey) {
  const auto home = OpenHome(config_);
  ASSERT_OK(home->Commit({.filling = true}, ""));
  const auto reader = OpenHome(Patient(proxy_.url()), ReaderSpec());
  proxy_.HoldRequest("$4\r\nload\r\n");
  const std::jthread read(
      [&] { EXPECT_EQ(ReadVersions(*reader, keys_).value_or(Versions()), AtVersion(keys_, 1)); });
  ASSERT_TRUE(Eventually([&] { return proxy_.holds(); }));
  EXPECT_OK(WriteVersion(*home, keys_, 1));
  EXPECT_OK(home->Commit({}, ""));
  EXPECT_TRUE(proxy_.DeliverHeld());
}

TEST(RedisConcurrency, ThreadsKeepTheirRowsInAHomeWhileConnectionsDrop) {
  const RedisServer server;
  Proxy proxy(server.port());
  const auto home = OpenHome(Patient(proxy.url()));
  {
    std::vector<std::jthread> threads(4);
    for (size_t i = 0; i < threads.size(); ++i) {
      threads[i] = std::jthread([&, keys = KeysFrom(static_cast<Key>(i) * 1000, 100)] {
        for (uint64_t version = 1; version <= 40; ++version) {
          if (version % 8 == 0) proxy.BreakReplies(Proxy::Fault::kDrop, 50, 1);
          ASSERT_OK(WriteVersion(*home, keys, version));
          const auto read = ReadVersions(*home, keys);
          ASSERT_OK(read);
          ASSERT_EQ(*read, AtVersion(keys, version));
        }
      });
    }
  }
  EXPECT_GT(proxy.faults(), 0);
  EXPECT_EQ(Value(home->State()).rows, 400);
}

}  // namespace
}  // namespace embertier::test
