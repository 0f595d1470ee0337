#include "tiers/redis/resp.h"

#include <sys/resource.h>
#include <unistd.h>

#include "base/guarded.h"
#include "tests/support/allocations.h"
#include "tests/support/checks.h"

namespace embertier::test {
namespace {

using redis::Reader;
using redis::Reply;
using redis::Words;

void Ignore(const Reply& /*reply*/) {}

std::string Repeated(const std::string& text, size_t times) {
  std::string all;
  for (size_t i = 0; i < times; ++i) all += text;
  return all;
}

TEST(RedisReader, GivesTheSameRepliesWhereverTheyAreCut) {
  const std::string first = "*4\r\n$4\r\na\r\nb\r\n$-1\r\n*2\r\n:-12\r\n+OK\r\n$0\r\n\r\n";
  const std::string wire = first + "-OOM no\r\n*0\r\n";
  for (size_t cut = 1; cut < first.size(); ++cut) {
    Reader reader;
    std::vector<Reply> replies;
    const auto keep = [&](const Reply& reply) { replies.push_back(reply); };
    ASSERT_OK(reader.Feed(wire.substr(0, cut), keep));
    EXPECT_TRUE(replies.empty());
    EXPECT_FALSE(reader.BetweenReplies());
    reader.Trim(0);
    ASSERT_OK(reader.Feed(wire.substr(cut), keep));
    EXPECT_TRUE(reader.BetweenReplies());

    ASSERT_EQ(replies.size(), 3);
    EXPECT_EQ(replies[0].Flatten(), (Words{"a\r\nb", "", "-12", "OK", ""}));
    EXPECT_EQ(replies[0].type(2), Reply::Type::kNil);
    EXPECT_EQ(replies[0].After(3), 6);
    EXPECT_TRUE(Fails(replies[1].ToStatus(), Code::kResourceExhausted));
    EXPECT_EQ(replies[2].Flatten(), Words{""});
  }
}

TEST(RedisReader, TakesLongRepliesBeforeAndAfterATrim) {
  const std::string text(200'000, 'x');
  const std::string wire = "*1001\r\n$200000\r\n" + text + "\r\n" + Repeated(":7\r\n", 1000);
  Words expected(1001, "7");
  expected[0] = text;
  Reader reader;
  int right = 0;
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(reader.Feed(
        wire + wire, [&](const Reply& reply) { right += reply.Flatten() == expected ? 1 : 0; }));
    reader.Trim(0);
  }
  EXPECT_EQ(right, 4);
}

void ExpectRefused(const Words& wires) {
  for (const std::string& wire : wires) {
    EXPECT_TRUE(Fails(Reader().Feed(wire, Ignore), Code::kUnavailable, "protocol"))
        << wire.substr(0, 40);
  }
}

TEST(RedisReader, RefusesWhatIsNotTheProtocol) {
  ExpectRefused({"HTTP/1.1 400", "$x\r\n", "$1\r\nabc+\r\n", ":\r\n", "*-2\r\n"});
  // RESP3, which no connection asks for.
  ExpectRefused({",1.5\r\n", "*2\r\n#t\r\n:1\r\n", "%1\r\n:1\r\n:2\r\n", "|1\r\n:1\r\n:2\r\n"});
}

TEST(RedisReader, RefusesAReplyThatWouldTakeUnboundedMemory) {
  ExpectRefused({"$1073741825\r\n", "*1\r\n$9223372036854775807\r\n", "*16777216\r\n",
                 "*99999999999\r\n", Repeated("*9000000\r\n", 2), Repeated("*1\r\n", 9),
                 "+" + std::string(100'000, 'x')});
  EXPECT_OK(Reader().Feed(Repeated("*1\r\n", 8) + ":1\r\n", Ignore));
}

TEST(RedisReader, ThrowsWhenItsOwnMemoryRunsOut) {
  const std::string wire = "*100\r\n" + Repeated("+some text\r\n", 100);
  for (uint64_t allocations = 0;; ++allocations) {
    const FailingAllocation failure(allocations);
    const bool fits = Attempt([&] { Reader().Feed(wire, Ignore).IgnoreError(); });
    ASSERT_NE(fits, failure.happened());
    if (!fits) continue;
    EXPECT_GT(allocations, 0);
    break;
  }
}

TEST(RedisReader, ThrowsWhenHiredisRunsOutOfMemory) {
  const auto run_out = [] {
    const std::string some(1 << 20, 'x');
    Reader reader;
    absl::Status status = reader.Feed("$1000000000\r\n", Ignore);
    const rlimit nothing{};
    setrlimit(RLIMIT_AS, &nothing);
    const bool fits = Attempt([&] {
      for (int i = 0; i < 900 && status.ok(); ++i) status = reader.Feed(some, Ignore);
    });
    _exit(fits ? 1 : 0);
  };
  EXPECT_EXIT(run_out(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace embertier::test
