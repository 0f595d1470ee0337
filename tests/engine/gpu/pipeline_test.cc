// The GPU tier over lower tiers that a test can stall and break.
#include <atomic>
#include <future>
#include <thread>

#include "engine/gpu/gpu_pipeline.h"
#include "tests/engine/gpu/devices.h"
#include "tests/engine/gpu/scripted_tiers.h"

namespace embertier::test {
namespace {

using Mask = std::vector<uint8_t>;
using Weights = std::map<Key, float>;

class GpuOrderingTest : public LayoutTest {
 protected:
  Config Settings(uint64_t rows, int threads = 0) {
    return {.dim = 1, .eviction = {EvictionPolicy::kLru, threads}, .gpu = MakeConfig(1, rows).gpu};
  }
  void Start(const Config& config) {
    budget_.reset();
    state_ = std::make_unique<TableState>(config);
    TableState* const tables[] = {state_.get()};
    LowerTiers* const lower[] = {&lower_};
    budget_ = Value(OpenGpu(config, tables, lower, stalls_));
    gpu_ = &budget_->size_class(0);
  }

  absl::Status Add(const std::vector<Key>& keys, float delta, const Mask& skip = {}) {
    const std::vector<float> deltas(keys.size(), delta);
    Part part{
        .table = state_.get(), .keys = keys.size(), .params = state_->spec.AccumulateParams(0, 0)};
    return gpu_->Update({{keys}, {&part, 1}}, deltas, skip);
  }
  absl::Status Lookup(const std::vector<Key>& keys, std::span<float> rows) {
    Part part{.table = state_.get(), .keys = keys.size()};
    return gpu_->Lookup({{keys}, {&part, 1}}, rows, {});
  }
  absl::Status Prefetch(const std::vector<Key>& keys, std::optional<uint32_t> asked_at = {}) {
    Part part{.table = state_.get(), .keys = keys.size()};
    return gpu_->Prefetch(
        {.bags = {keys}, .parts = {&part, 1}, .asked_at = asked_at.value_or(gpu_->clock())});
  }
  // Starts `call` on another thread, and returns once that has met its misses.
  std::jthread Missing(const std::function<void()>& call) {
    const uint64_t before = GpuStats().misses;
    std::jthread thread(call);
    EXPECT_TRUE(Eventually([&] { return GpuStats().misses > before; }));
    return thread;
  }
  bool Holds(Key key) {
    const uint64_t before = GpuStats().misses;
    Read({key});
    return GpuStats().misses == before;
  }
  std::vector<float> Read(const std::vector<Key>& keys) {
    std::vector<float> rows(keys.size());
    EXPECT_OK(Lookup(keys, rows));
    return rows;
  }
  TierStats GpuStats() { return budget_->Describe(); }
  // Has another thread do all of `work`, in the middle of a call of this one.
  static void Meanwhile(const std::function<void()>& work) { std::thread(work).join(); }

  ScriptedTiers lower_{RowLayout{.dim = 1}.row_bytes()};
  Stalls stalls_;
  std::unique_ptr<TableState> state_;
  std::unique_ptr<GpuBudget> budget_;
  GpuTiers* gpu_ = nullptr;
};
INSTANTIATE_DEVICES(GpuOrderingTest);

TEST_P(GpuOrderingTest, HitsAndKnownAbsencesNeedNothingFromBelow) {
  Start(Settings(256));
  EXPECT_EQ(Read({1, 2, 1}), std::vector<float>(3));
  EXPECT_EQ(state_->count.rows(), 0);
  ASSERT_OK(Add({1, 2, 1}, 1));
  EXPECT_EQ(Read({1, 2}), (std::vector<float>{2, 1}));
  EXPECT_EQ(state_->count.rows(), 2);
  EXPECT_EQ(lower_.reads, 1);
  EXPECT_TRUE(lower_.Weights().empty());
}

TEST_P(GpuOrderingTest, HitsGoOnWhileAFillWaits) {
  Start(Settings(256));
  ASSERT_OK(Add({1}, 1));
  lower_.Set(2, 20);
  lower_.during_read = [&] { Meanwhile([&] { EXPECT_OK(Add({1}, 1)); }); };
  EXPECT_EQ(Read({1, 2}), (std::vector<float>{2, 20}));
}

TEST_P(GpuOrderingTest, WriteDuringAPrefetchIsNotUndoneByIt) {
  Start(Settings(1));
  lower_.Set(1, 10);
  std::jthread writer;
  lower_.during_read = [&] {
    writer = Missing([&] {
      EXPECT_OK(Add({1}, 1));
      EXPECT_OK(gpu_->Flush());
    });
  };
  ASSERT_OK(Prefetch({1}));
  writer.join();
  EXPECT_EQ(Read({1}), std::vector<float>{11});
  EXPECT_EQ(lower_.reads, 1);
}

TEST_P(GpuOrderingTest, StepWithMissesGoesOnWhileAPrefetchWaits) {
  Start(Settings(256));
  lower_.Set(1, 10);
  lower_.Set(2, 20);
  lower_.during_read = [&] {
    Meanwhile([&] {
      EXPECT_EQ(Read({2, 3}), (std::vector<float>{20, 0}));
      EXPECT_OK(Add({2, 3, 4}, 1));
    });
  };
  ASSERT_OK(Prefetch({1}));
  EXPECT_TRUE(Holds(1));
  EXPECT_EQ(Read({1, 2, 3, 4}), (std::vector<float>{10, 21, 1, 1}));
}

TEST_P(GpuOrderingTest, HitsOfAWaitingCallKeepTheirSlots) {
  Start(Settings(2));
  ASSERT_OK(Add({1}, 1));
  lower_.Set(3, 30);
  lower_.during_read = [&] { Meanwhile([&] { EXPECT_EQ(Read({3}), std::vector<float>{30}); }); };
  ASSERT_OK(Add({1, 2}, 1));
  EXPECT_EQ(Read({1, 2, 3}), (std::vector<float>{2, 1, 30}));
}

TEST_P(GpuOrderingTest, WritesOfOneKeyThatGetsNoSlotBothApply) {
  Start(Settings(1));
  lower_.Set(2, 20);
  Read({1});
  std::jthread other;
  lower_.during_read = [&] { other = Missing([&] { EXPECT_OK(Add({1, 2}, 1)); }); };
  ASSERT_OK(Add({1, 2}, 1));
  other.join();
  EXPECT_EQ(Read({1, 2}), (std::vector<float>{2, 22}));
}

TEST_P(GpuOrderingTest, CallThatWaitedForAFailedFillReadsForItself) {
  Start(Settings(256));
  lower_.Set(1, 10);
  std::jthread other;
  lower_.during_read = [&] {
    other = Missing([&] { EXPECT_EQ(Read({1}), std::vector<float>{10}); });
    throw std::bad_alloc();
  };
  EXPECT_TRUE(Fails(Prefetch({1}), Code::kResourceExhausted));
}

TEST_P(GpuOrderingTest, RowInTwoPrefetchedBatchesStaysForTheSecond) {
  Start(Settings(1));
  for (int batch = 0; batch < 2; ++batch) ASSERT_OK(Prefetch({1}));
  Read({1});
  ASSERT_OK(Add({1}, 1));
  ASSERT_OK(Prefetch({2}));
  EXPECT_TRUE(Holds(1));
}

TEST_P(GpuOrderingTest, PrefetchLeavesTheRowsThatAwaitTheirUpdate) {
  Start(Settings(1));
  ASSERT_OK(Add({5}, 1));
  Read({1});
  ASSERT_OK(Prefetch({2}));
  EXPECT_TRUE(Holds(1));
}

TEST_P(GpuOrderingTest, PrefetchThatItsLookupOvertookHoldsNoSlot) {
  Start(Settings(1));
  const uint32_t asked_at = gpu_->clock();
  Read({1});
  ASSERT_OK(Prefetch({1}, asked_at));
  Read({2});
  EXPECT_TRUE(Holds(2));
}

TEST_P(GpuOrderingTest, WriteDuringAFlushStaysDirty) {
  Start(Settings(256));
  ASSERT_OK(Add({1}, 1));
  lower_.during_write = [&] { Meanwhile([&] { EXPECT_OK(Add({1}, 1)); }); };
  ASSERT_OK(gpu_->Flush());
  EXPECT_EQ(GpuStats().dirty_rows, 1);
  ASSERT_OK(gpu_->Flush());
  EXPECT_EQ(lower_.Weights(), (Weights{{1, 2}}));
}

TEST_P(GpuOrderingTest, RowOnItsWayDownIsReadOnceItHasLanded) {
  Start(Settings(1, /*threads=*/1));
  ASSERT_OK(Add({1}, 5));
  std::promise<void> land;
  lower_.during_write = [&] { land.get_future().wait(); };
  Read({2});
  std::jthread reader = Missing([&] { EXPECT_EQ(Read({1}), std::vector<float>{5}); });
  land.set_value();
  reader.join();
  budget_.reset();
}

TEST_P(GpuOrderingTest, RowThatMadeWayAndCannotLandIsReadAndNeverUndoesALaterWrite) {
  Start(Settings(1));
  ASSERT_OK(Add({1}, 5));
  lower_.during_write = [] { throw std::bad_alloc(); };
  Read({2});
  EXPECT_EQ(GpuStats().dirty_rows, 1);
  EXPECT_EQ(GpuStats().errors, 1);
  EXPECT_EQ(Read({1}), std::vector<float>{5});
  ASSERT_OK(Add({1}, 1));
  ASSERT_OK(gpu_->Flush());
  EXPECT_EQ(lower_.Weights(), (Weights{{1, 6}}));
}

TEST_P(GpuOrderingTest, EraseDuringAFlushStaysErased) {
  Start(Settings(256));
  ASSERT_OK(Add({1}, 1));
  std::jthread eraser;
  lower_.during_write = [&] {
    eraser = std::jthread([&] { EXPECT_OK(gpu_->Erase(*state_, Range(1, 1), {})); });
    // The erase must wait for this write. If it does not, these calls give it time to go first.
    for (int i = 0; i < 200; ++i) {
      GpuStats();
      std::this_thread::yield();
    }
  };
  ASSERT_OK(gpu_->Flush());
  eraser.join();
  ASSERT_OK(gpu_->Flush());
  EXPECT_TRUE(lower_.Weights().empty());
  EXPECT_EQ(state_->count.rows(), 0);
}

TEST_P(GpuOrderingTest, OnlyRowsThatMakeWayGoDownInTheBackground) {
  Start(Settings(64, /*threads=*/1));
  lower_.during_write = [caller = std::this_thread::get_id()] {
    EXPECT_NE(std::this_thread::get_id(), caller);
  };
  ASSERT_OK(Add(Range(0, 64), 1));
  Read(Range(100, 16));
  EXPECT_TRUE(Eventually([&] { return GpuStats().dirty_rows == 48; }));
  EXPECT_EQ(lower_.Weights().size(), 16);
}

TEST_P(GpuOrderingTest, FailedReadIsAnErrorAndAppliesNothing) {
  Start(Settings(256));
  ASSERT_OK(Add({1}, 1));
  lower_.Set(2, 20);
  lower_.reads_fail = true;
  std::vector<float> rows(2);
  EXPECT_TRUE(Fails(Lookup(Range(1, 2), rows), Code::kUnavailable, "cannot read"));
  EXPECT_EQ(AppliedMask(Add({1, 2}, 1)), (Mask{0, 0}));
  EXPECT_EQ(AppliedMask(gpu_->Erase(*state_, Range(1, 2), {})), (Mask{0, 0}));
  EXPECT_EQ(Read({1}), std::vector<float>{1});
  lower_.reads_fail = false;
  EXPECT_EQ(Read({1, 2}), (std::vector<float>{1, 20}));
}

TEST_P(GpuOrderingTest, RowsThatCannotGoDownStayDirtyAndReadable) {
  Start(Settings(4));
  const std::vector<Key> keys = Range(0, 20);
  lower_.writes_fail = true;
  EXPECT_EQ(AppliedMask(Add(keys, 1)), Mask(20, 1));
  EXPECT_EQ(Read(keys), std::vector<float>(20, 1));
  EXPECT_EQ(GpuStats().dirty_rows, 20);
  EXPECT_GT(GpuStats().errors, 0);
  EXPECT_TRUE(Fails(gpu_->Flush(), Code::kUnavailable, "cannot write"));
  EXPECT_EQ(AppliedMask(Add(keys, 1)), Mask(20));

  lower_.writes_fail = false;
  ASSERT_OK(Add(keys, 1));
  ASSERT_OK(gpu_->Flush());
  Weights expected;
  for (const Key key : keys) expected[key] = 2;
  EXPECT_EQ(lower_.Weights(), expected);
  EXPECT_EQ(state_->count.rows(), 20);
}

TEST_P(GpuOrderingTest, EraseThatCannotGoDownHoldsAndNeverHitsALaterWrite) {
  Start(Settings(256));
  ASSERT_OK(Add({1, 2}, 1));
  ASSERT_OK(gpu_->Flush());
  lower_.writes_fail = true;
  EXPECT_EQ(AppliedMask(gpu_->Erase(*state_, Range(1, 2), {})), (Mask{1, 1}));
  EXPECT_EQ(Read({1, 2}), std::vector<float>(2));
  EXPECT_EQ(state_->count.rows(), 0);
  EXPECT_TRUE(Fails(gpu_->Flush(), Code::kUnavailable, "cannot erase"));
  lower_.writes_fail = false;
  ASSERT_OK(Add({2}, 7));
  ASSERT_OK(gpu_->Flush());
  EXPECT_EQ(lower_.Weights(), (Weights{{2, 7}}));
}

TEST_P(GpuOrderingTest, FullTableTakesTheFirstNewKeysAndARetryTheRest) {
  for (const uint64_t rows : {1, 256}) {
    const auto base = static_cast<Key>(rows * 10);
    const std::vector<Key> keys = {base + 1, base + 2, base, base + 3, base + 1, base + 2};
    Start(Settings(rows));
    Room room{.limit = 2};
    state_->count.Bound(room, 1);
    ASSERT_OK(Add({base}, 1));
    Read(keys);
    const absl::Status status = Add(keys, 1);
    EXPECT_TRUE(Fails(status, Code::kResourceExhausted));
    const Mask applied = AppliedMask(status).value_or(Mask{});
    ASSERT_EQ(applied, (Mask{1, 0, 1, 0, 1, 0}));
    EXPECT_EQ(Read(Range(base, 4)), (std::vector<float>{2, 2, 0, 0}));
    room.limit = 3;
    const Mask more = AppliedMask(Add(keys, 1, applied)).value_or(Mask{});
    ASSERT_EQ(more, (Mask{1, 1, 1, 0, 1, 1}));
    room.limit = 4;
    ASSERT_OK(Add(keys, 1, more));
    EXPECT_EQ(Read(Range(base, 4)), (std::vector<float>{2, 2, 2, 1}));
    EXPECT_EQ(state_->count.rows(), 4);
  }
}

TEST_P(GpuOrderingTest, ReplicaRereadsRowsAndAbsencesOnlyOnceStale) {
  Config config = Settings(256);
  config.read_only = true;
  config.redis.emplace();
  for (const bool expires : {false, true}) {
    const Key key = expires ? 1 : 3;
    config.max_staleness = expires ? std::chrono::milliseconds(1) : std::chrono::hours(1);
    Start(config);
    lower_.Set(key, 1);
    EXPECT_EQ(Read({key, key + 1}), (std::vector<float>{1, 0}));
    lower_.Set(key, 2);
    lower_.Set(key + 1, 3);
    const std::vector<float> expected =
        expires ? std::vector<float>{2, 3} : std::vector<float>{1, 0};
    EXPECT_TRUE(Eventually([&] { return Read({key, key + 1}) == expected; }));
    EXPECT_EQ(GpuStats().rows, expires ? 2 : 1);
  }
}

TEST_P(GpuOrderingTest, DropForgetsDirtyRowsAndThoseThatCouldNotGoDown) {
  Start(Settings(4));
  lower_.writes_fail = true;
  EXPECT_TRUE(Fails(Add(Range(0, 20), 1), Code::kUnavailable));
  const Weights below = lower_.Weights();
  ASSERT_OK(gpu_->Drop(std::vector<TableId>{0}));
  lower_.writes_fail = false;
  ASSERT_OK(gpu_->Flush());
  EXPECT_EQ(GpuStats().rows, 0);
  EXPECT_EQ(lower_.Weights(), below);
}

}  // namespace
}  // namespace embertier::test
