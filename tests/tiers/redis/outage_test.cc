// stale_if_error: what a reader serves while its Redis is away.
#include <chrono>
#include <thread>

#include "tests/support/redis_server.h"
#include "tests/support/snapshots.h"

namespace embertier::test {
namespace {

using std::chrono::milliseconds;

class OutageTest : public LayoutTest {
 protected:
  // Its caches hold `cached_`, of which the last key is absent, and all are stale. Redis has newer
  // rows, and is dead.
  std::unique_ptr<Table> ReaderWithoutRedis(milliseconds stale_if_error,
                                            const std::vector<Key>& crowd = {}) {
    Config config = MakeConfig(/*dim=*/1, /*cache_rows=*/1000);
    const auto writer = Open(config);
    EXPECT_OK(Put(*writer, Range(0, 100), 1));
    EXPECT_OK(writer->Flush());
    config.read_only = true;
    config.max_staleness = milliseconds(2);
    config.stale_if_error = stale_if_error;
    config.redis->timeout = milliseconds(200);
    std::unique_ptr<Table> reader;
    // On a loaded machine even a live server may miss so short a timeout.
    EXPECT_TRUE(Eventually([&] {
      reader = Table::Open(config).value_or(nullptr);
      std::vector<float> rows(crowd.size());
      return reader != nullptr && reader->Lookup(crowd, rows).ok() &&
             reader->Lookup(cached_, before_).ok();
    }));
    EXPECT_OK(Put(*writer, Range(0, 100), 2));
    EXPECT_OK(writer->Close());
    redis().Dump();
    redis().Kill();
    std::this_thread::sleep_for(milliseconds(10));  // The promise is about time itself.
    return reader;
  }

  static bool IsAway(const absl::Status& status) {
    return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
  }

  const std::vector<Key> cached_ = {3, 4, 3, 900};
  std::vector<float> before_ = std::vector<float>(4);
  std::vector<float> out_ = std::vector<float>(4);
};
INSTANTIATE_LAYOUTS(OutageTest, Layouts({"host_redis", "gpu_host_redis"}));

TEST_P(OutageTest, CachedRowsServeAndOthersFailUntilRedisIsBack) {
  const Warnings warnings;
  const auto reader = ReaderWithoutRedis(std::chrono::hours(1));
  // Also after a failed call has tried to read some of them again.
  EXPECT_TRUE(IsAway(reader->Lookup(std::vector<Key>{3, 50, 900, 901}, out_)));
  const uint64_t errors = Value(reader->GetStats()).tier("redis")->errors;
  EXPECT_EQ(Rows(*reader, cached_), before_);
  ASSERT_OK(reader->LookupPooled({cached_, Range(0, 5)}, out_));
  EXPECT_EQ(out_, before_);
  const Stats stats = Value(reader->GetStats());
  EXPECT_EQ(stats.tier("redis")->errors, errors) << "a lookup waited for Redis";
  EXPECT_GT(stats.outage_seconds, 0);
  EXPECT_TRUE(Eventually([&] { return warnings.Has("past max_staleness"); }));

  redis().Restart(RedisServer::Data::kLastDump);
  EXPECT_TRUE(Eventually([&] { return Rows(*reader, cached_)[0] == 2; }));
  EXPECT_TRUE(Eventually([&] { return Value(reader->GetStats()).outage_seconds == 0; }));
}

TEST_P(OutageTest, TheLookupThatMeetsTheOutageSucceedsAndCloseEndsTheProbe) {
  const auto reader = ReaderWithoutRedis(std::chrono::hours(1));
  const auto read = [&] { EXPECT_EQ(Rows(*reader, cached_), before_); };
  {
    const std::jthread other(read);
    read();
  }
  EXPECT_OK(reader->Close());
}

TEST_P(OutageTest, KeysThatCannotBeReadTakeNoRowsPlace) {
  const auto reader = ReaderWithoutRedis(std::chrono::hours(1), /*crowd=*/Range(1000, 4000));
  ASSERT_EQ(Rows(*reader, cached_), before_);
  const auto evictions = [&] { return Value(reader->GetStats()).tiers[0].evictions; };
  const uint64_t before = evictions();
  std::vector<float> rows(2000);
  EXPECT_TRUE(IsAway(reader->Lookup(Range(9000, rows.size()), rows)));
  EXPECT_EQ(evictions(), before);
  EXPECT_EQ(Rows(*reader, cached_), before_);
}

TEST_P(OutageTest, RowsPastTheirGraceAreErrors) {
  for (const int grace : {0, 5}) {
    EXPECT_TRUE(IsAway(ReaderWithoutRedis(milliseconds(grace))->Lookup(cached_, out_))) << grace;
    redis().Restart();
  }
}

}  // namespace
}  // namespace embertier::test
