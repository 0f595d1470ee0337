// The process runs out of memory at each allocation in turn.
#include <atomic>

#include "base/guarded.h"
#include "tests/support/allocations.h"
#include "tests/tiers/redis/helpers.h"
#include "tiers/redis/retrying_job.h"

namespace embertier::test {
namespace {

// Whether `call` needed no more than that many allocations.
bool FitsIn(int64_t allocations, const std::function<void()>& call) {
  const FailingAllocation failure(allocations);
  Attempt(call);
  return !failure.happened();
}

class RedisNoMemoryTest : public testing::Test {
 protected:
  RedisServer server_;
  RedisConfig config_ = Patient(server_.url());
  std::vector<Key> keys_ = KeysFrom(0, 3);
  std::vector<std::byte> rows_ = VersionedRows(keys_, 1);
  std::vector<uint8_t> found_ = std::vector<uint8_t>(keys_.size());
};

TEST_F(RedisNoMemoryTest, AHomeWorksAfterACallThatRanOut) {
  const auto home = OpenHome(config_);
  std::vector<std::byte> read(rows_.size());
  const std::vector<std::function<void()>> calls = {
      [&] { home->Read(keys_, read.data(), found_.data()).IgnoreError(); },
      [&] { home->Write(keys_, rows_.data()).IgnoreError(); },
      [&] { home->Erase(keys_).IgnoreError(); }, [&] { home->Clear().IgnoreError(); },
      [&] { home->Commit({}, "").IgnoreError(); }};
  uint64_t version = 1;
  for (const auto& call : calls) {
    for (int64_t allocations = 0; !FitsIn(allocations, call); ++allocations) {
      ASSERT_OK(WriteVersion(*home, keys_, ++version));
      ASSERT_EQ(Value(ReadVersions(*home, keys_)), AtVersion(keys_, version));
      ASSERT_EQ(Value(home->State()).rows, keys_.size());
    }
  }
  EXPECT_GT(version, 100);
}

TEST_F(RedisNoMemoryTest, AScanThatRanOutGoesOnWithEveryRow) {
  const auto home = OpenHome(config_);
  const std::vector<Key> keys = KeysInOneBucket(40, 16);
  ASSERT_OK(WriteVersion(*home, keys, 1));
  std::vector<Key> taken(keys.size());
  std::vector<std::byte> rows(keys.size() * kStoreRowBytes);
  for (int64_t allocations = 0;; ++allocations) {
    const auto scan = Value(home->Scan());
    if (FitsIn(allocations, [&] { scan->Next(taken, rows.data()).IgnoreError(); })) break;
    ASSERT_EQ(Value(ScanVersions(*scan)), AtVersion(keys, 1));
  }
}

TEST_F(RedisNoMemoryTest, AChangeThatRanOutLeavesNoStaleCopy) {
  const auto copies = OpenCopies(config_);
  const std::vector<std::function<void()>> calls = {
      [&] { copies->Write(keys_, rows_.data()).IgnoreError(); },
      [&] { copies->Erase(keys_).IgnoreError(); }, [&] { copies->Clear().IgnoreError(); }};
  for (const auto& call : calls) {
    bool fits = false;
    for (int64_t allocations = 0; !fits; ++allocations) {
      ASSERT_OK(WriteVersion(*copies, keys_, 2));
      ASSERT_EQ(Value(ReadVersions(*copies, keys_)), AtVersion(keys_, 2));
      fits = FitsIn(allocations, call);
      for (const auto& [key, has] : Value(ReadVersions(*copies, keys_))) ASSERT_EQ(has, 1) << key;
    }
  }
}

TEST_F(RedisNoMemoryTest, DestructorsSurvive) {
  std::unique_ptr<Store> stores[] = {OpenHome(config_), OpenCopies(config_)};
  for (std::unique_ptr<Store>& store : stores) {
    ASSERT_OK(WriteVersion(*store, keys_, 1));
    EXPECT_FALSE(FitsIn(0, [&] { store.reset(); }));
    EXPECT_EQ(store, nullptr);
  }
}

TEST(RedisRetryingJob, RunsAgainAfterItRanOut) {
  std::atomic<int> runs = 0;
  redis::RetryingJob job([&] {
    if (++runs < 3) throw std::bad_alloc();
  });
  job.WakeAfter(std::chrono::milliseconds(0));
  EXPECT_TRUE(Eventually([&] { return runs == 3; }));
}

}  // namespace
}  // namespace embertier::test
