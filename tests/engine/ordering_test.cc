// The orders of events that lose data in a naive cache, and stores that fail.
#include <future>

#include "tests/engine/valves.h"
#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

using Floats = std::vector<float>;

class ValveTest : public LayoutTest {
 protected:
  // With no eviction threads, rows move only when the test makes them.
  void Make(uint64_t cache_rows, int threads = 0) {
    config_ = MakeConfig(1, cache_rows);
    config_.initializer = {};
    config_.optimizer = {.kind = OptimizerKind::kAdam, .lr = 0.1};
    config_.eviction = {.policy = EvictionPolicy::kLru, .threads = threads};
    table_ = Value(Internals::Open(config_, WithValves(reads_, writes_)));
  }
  void TearDown() override {
    if (!table_) return;
    EXPECT_OK(table_->Close());
  }

  void Put(Key key, float value) { EXPECT_OK(table_->Upsert(Range(key, 1), Floats{value})); }
  float Get(Key key) { return Rows(*table_, {key})[0]; }
  void EvictAll() {
    for (int i = 0; i < 40; ++i) Get(unused_++);
  }
  // Returns once the flush has copied the dirty rows, and before the home has them.
  std::future<void> StalledFlush() {
    writes_.HoldNext();
    auto flush =
        std::async(std::launch::async, [this] { EXPECT_OK(Internals::CoreOf(*table_).Flush()); });
    writes_.AwaitHeld();
    return flush;
  }

  Valve reads_;
  Valve writes_;
  Config config_;
  std::unique_ptr<Table> table_;
  Key unused_ = 1000;
};

class OrderingTest : public ValveTest {};
INSTANTIATE_LAYOUTS(OrderingTest, (Layouts{"host_redis", "host_ssd"}));

TEST_P(OrderingTest, AStalledFillNeverUndoesALaterWrite) {
  Make(4);
  Put(1, 1);
  EvictAll();
  reads_.HoldNext();
  auto fill = std::async(std::launch::async, [&] { return Get(1); });
  reads_.AwaitHeld();
  const auto calls = [&] { return Value(table_->GetStats()).tier("host")->bytes_written; };
  const uint64_t before = calls();
  auto write = std::async(std::launch::async, [&] { Put(1, 2); });
  EXPECT_TRUE(Eventually([&] { return calls() > before; }));
  EvictAll();
  reads_.Release();
  EXPECT_EQ(fill.get(), 1);
  write.get();
  EXPECT_EQ(Get(1), 2);
  EvictAll();
  EXPECT_EQ(Get(1), 2);
}

TEST_P(OrderingTest, AWriteDuringAFlushStaysDirty) {
  Make(4);
  Put(1, 1);
  std::future<void> flush = StalledFlush();
  Put(1, 2);
  writes_.Release();
  flush.get();
  EvictAll();
  EXPECT_EQ(Get(1), 2);
}

TEST_P(OrderingTest, ARowStaysUntilItsWriteHasLanded) {
  Make(1);
  Put(1, 1);
  std::future<void> flush = StalledFlush();
  const auto calls = [&] { return Value(table_->GetStats()).tier("host")->bytes_read; };
  auto pressure = std::async(std::launch::async, [&] { return Get(2); });
  EXPECT_TRUE(Eventually([&] { return calls() > 0; }));
  for (int i = 0; i < 200; ++i) EXPECT_EQ(Get(1), 1);
  EXPECT_EQ(Value(table_->GetStats()).tier("host")->evictions, 0U);
  writes_.Release();
  flush.get();
  EXPECT_EQ(pressure.get(), 0);
  EXPECT_EQ(Get(1), 1);
}

TEST_P(OrderingTest, EraseDuringFlushStaysErased) {
  Make(4);
  Put(1, 1);
  std::future<void> flush = StalledFlush();
  EXPECT_OK(table_->Erase(Range(1, 1)));
  writes_.Release();
  flush.get();
  EvictAll();
  EXPECT_EQ(Get(1), 0);
  EXPECT_TRUE(ContentsOf(*table_).rows.empty());
}

TEST_P(OrderingTest, ARowInTwoTiersCountsOnce) {
  Make(4);
  Put(1, 1);
  EXPECT_OK(table_->Flush());
  EvictAll();
  Put(1, 2);
  EXPECT_EQ(Value(table_->Size()), 1U);
}

TEST_P(OrderingTest, PinnedRowsGiveWayToABatchLargerThanTheTier) {
  Make(4);
  ASSERT_OK(Value(table_->Prefetch(Range(500, 100)))->Wait());
  const Floats values = RandomFloats(100, 1);
  ASSERT_OK(table_->Upsert(Range(0, 100), values));
  EXPECT_EQ(Rows(*table_, Range(0, 100)), values);
}

TEST_P(OrderingTest, ALookupCancelsItsPrefetchIfThatHasNotBegun) {
  Make(8);
  reads_.HoldNext();
  const auto first = Value(table_->Prefetch(Range(1, 1)));
  reads_.AwaitHeld();
  const auto late = Value(table_->Prefetch(Range(2, 1)));
  Get(2);
  EXPECT_OK(late->Wait());
  EvictAll();
  const auto reads = [&] { return Value(table_->GetStats()).tiers[1].misses; };
  const uint64_t before = reads();
  reads_.Release();
  ASSERT_OK(Value(table_->Prefetch(Range(1, 1)))->Wait());
  EXPECT_EQ(reads(), before + 1);
}

TEST_P(OrderingTest, ThreadsCleanColdRowsAheadOfNeed) {
  Make(64, 1);
  ASSERT_OK(table_->Upsert(Range(0, 64), Floats(64, 1)));
  const auto stats = [&] { return Value(table_->GetStats()); };
  ASSERT_TRUE(Eventually([&] { return stats().tiers[1].bytes_written > 0; }));
  EXPECT_EQ(stats().tier("host")->rows, 64U);
  EXPECT_LT(stats().tier("host")->dirty_rows, 64U);
}

class FailingHomeTest : public ValveTest {};
INSTANTIATE_LAYOUTS(FailingHomeTest, (Layouts{"host_redis", "host_ssd", "gpu_host_ssd"}));

TEST_P(FailingHomeTest, AFailedReadIsAnErrorAndNoMiss) {
  Make(4);
  Put(1, 5);
  ASSERT_OK(table_->Close());
  Make(4);
  reads_.FailAfter(0);
  Floats row(1);
  std::vector<uint8_t> found(1);
  EXPECT_TRUE(Fails(table_->Lookup(Range(1, 1), row), Code::kUnavailable, "injected"));
  EXPECT_TRUE(Fails(table_->Contains(Range(1, 1), found), Code::kUnavailable));
  EXPECT_TRUE(Fails(table_->Accumulate(Range(1, 1), Floats{1}), Code::kUnavailable));
  EXPECT_TRUE(Fails(Value(table_->Prefetch(Range(1, 1)))->Wait(), Code::kUnavailable));
  reads_.Release();
  EXPECT_EQ(Get(1), 5);
}

TEST_P(FailingHomeTest, UnwrittenRowsStayDirtyAndAllRowsStayReadable) {
  Make(4, 1);
  ASSERT_OK(table_->Upsert(Range(100, 20), Floats(20, 7)));
  ASSERT_OK(table_->Flush());
  writes_.FailAfter(0);
  ASSERT_OK(table_->Upsert(Range(0, 4), Floats(4, 3)));
  EXPECT_TRUE(Fails(table_->Flush(), Code::kUnavailable, "injected"));
  EXPECT_TRUE(Fails(table_->Close(), Code::kUnavailable, "injected"));
  EXPECT_EQ(Rows(*table_, Range(100, 20)), Floats(20, 7));
  EXPECT_EQ(Rows(*table_, Range(0, 4)), Floats(4, 3));
  writes_.Release();
  ASSERT_OK(table_->Close());
  Make(4);
  EXPECT_EQ(Rows(*table_, Range(0, 4)), Floats(4, 3));
}

TEST_P(FailingHomeTest, RunningOutOfMemoryLosesNoRowAndBlocksNoKey) {
  for (const int threads : {0, 1}) {
    Make(4, threads);
    const Floats rows(20, static_cast<float>(7 + threads));
    ASSERT_OK(table_->Upsert(Range(0, 20), rows));
    EvictAll();
    reads_.RunOutOfMemory();
    Floats row(1);
    EXPECT_TRUE(Fails(table_->Lookup(Range(0, 1), row), Code::kResourceExhausted));
    reads_.Release();
    EXPECT_EQ(Get(0), rows[0]);

    writes_.RunOutOfMemory();
    ASSERT_OK(table_->Upsert(Range(100, 4), std::span(rows).first(4)));
    EXPECT_TRUE(Fails(table_->Flush(), Code::kResourceExhausted, "out of memory"));
    EXPECT_TRUE(Fails(table_->Flush(), Code::kResourceExhausted));
    writes_.Release();
    ASSERT_OK(table_->Close());
    Make(4);
    EXPECT_EQ(Rows(*table_, Range(100, 4)), Floats(4, rows[0]));
    ASSERT_OK(table_->Close());
  }
}

TEST_P(FailingHomeTest, ARetryWithTheRestGivesWhatOneGoodCallWould) {
  Make(8);
  const std::unique_ptr<Table> memory = Open(InMemory(config_));
  int64_t step = 0;
  for (Valve* valve : {&reads_, &writes_}) {
    for (const int grace : {0, 1}) {
      std::vector<Key> keys = Range(step * 50, 300);
      keys.insert(keys.end(), {keys[0], keys[150], keys[299]});
      const Floats grads = RandomFloats(keys.size(), ++step);
      ASSERT_OK(memory->ApplyGradients(keys, grads));
      valve->FailAfter(grace);
      const absl::Status status = table_->ApplyGradients(keys, grads);
      valve->Release();
      ASSERT_TRUE(Fails(status, Code::kUnavailable, "injected"));
      const std::vector<uint8_t> applied =
          AppliedMask(status).value_or(std::vector<uint8_t>(keys.size()));
      std::vector<Key> rest;
      Floats rest_grads;
      for (size_t i = 0; i < keys.size(); ++i) {
        if (applied[i] != 0) continue;
        rest.push_back(keys[i]);
        rest_grads.push_back(grads[i]);
      }
      ASSERT_OK(grace == 0 ? table_->ApplyGradients(rest, rest_grads, {.step = step})
                           : table_->ApplyGradients(keys, grads, {.step = step, .skip = applied}));
      ASSERT_TRUE(Same(ContentsOf(*table_), ContentsOf(*memory)));
    }
  }
}

}  // namespace
}  // namespace embertier::test
