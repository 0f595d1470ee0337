// A call that fails in one table says what it did in all.
#include <future>

#include "tests/engine/valves.h"
#include "tests/support/allocations.h"
#include "tests/support/collections.h"

namespace embertier::test {
namespace {

// Applies `batch` to `alone`, and gives the steps that its tables are then at.
std::vector<TableSchedule> ApplyAlone(Alone& alone, const RandomBatch& batch) {
  EXPECT_OK(Apply(alone, batch));
  std::vector<TableSchedule> steps;
  steps.reserve(batch.tables.size());
  for (const size_t table : batch.tables)
    steps.push_back({.table = table, .step = alone.table(table).step()});
  return steps;
}

absl::Status ApplyTheRest(Collection& group, const RandomBatch& batch, const absl::Status& failure,
                          std::span<const TableSchedule> steps) {
  const std::vector<uint8_t> applied = AppliedMask(failure).value_or(std::vector<uint8_t>());
  return Apply(group, batch, {.skip = applied, .by_table = steps});
}

class CollectionOrderingTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(CollectionOrderingTest, (Layouts{"host_ssd", "host_redis", "gpu_host_ssd"}));

TEST_P(CollectionOrderingTest, ARetryWithTheRestGivesWhatOneGoodCallWould) {
  Config config = WithMixedTables(MakeConfig(1, 16));
  config.eviction.threads = 0;
  Valve reads;
  Valve writes;
  const auto group = Value(Internals::OpenCollection(config, WithValves(reads, writes)));
  Alone alone(config);
  int partly_done = 0;
  for (uint64_t seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    const RandomBatch batch(group->config(), seed);
    const std::vector<TableSchedule> steps = ApplyAlone(alone, batch);
    Valve& valve = seed % 2 == 0 ? reads : writes;
    valve.FailAfter(static_cast<int>(seed / 2 % 6));
    const absl::Status status = Apply(*group, batch);
    valve.Release();
    if (!status.ok()) {
      ASSERT_TRUE(Fails(status, Code::kUnavailable, "injected"));
      partly_done +=
          std::ranges::count(AppliedMask(status).value_or(std::vector<uint8_t>()), 1) > 0;
      ASSERT_OK(ApplyTheRest(*group, batch, status, steps));
    }
    ASSERT_TRUE(Same(*group, alone));
  }
  EXPECT_GT(partly_done, 10);
  ASSERT_OK(group->Close());
}

TEST_P(CollectionOrderingTest, AllTablesStayReadableWhileNothingCanBeWritten) {
  Config config = WithMixedTables(MakeConfig(1, 16));
  Valve reads;
  Valve writes;
  const auto group = Value(Internals::OpenCollection(config, WithValves(reads, writes)));
  Alone alone(config);
  ASSERT_TRUE(TrainBoth(*group, alone, 0, 20));
  writes.FailAfter(0);
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const RandomBatch batch(group->config(), seed);
    ASSERT_EQ(Value(Lookup(*group, batch)), Value(Lookup(alone, batch)));
  }
  writes.Release();
  EXPECT_TRUE(Same(*group, alone));
  ASSERT_OK(group->Close());
}

class CollectionOutOfMemoryModelTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(CollectionOutOfMemoryModelTest, (Layouts{"host", "host_ssd"}));

TEST_P(CollectionOutOfMemoryModelTest, AFailedGradientSaysWhatItDid) {
  Config config = WithMixedTables(MakeConfig(1, 64));
  config.eviction.threads = 0;
  const auto group = OpenCollection(config);
  Alone alone(config);
  int failures = 0;
  for (uint64_t grace = 0; grace < 200; ++grace) {
    SCOPED_TRACE(grace);
    const RandomBatch batch(group->config(), grace % 7, 60 + grace);
    const std::vector<TableSchedule> steps = ApplyAlone(alone, batch);
    // A new thread has no scratch yet.
    const absl::Status status = std::async(std::launch::async, [&] {
                                  const FailingAllocation failing(grace);
                                  return Apply(*group, batch);
                                }).get();
    if (status.ok()) continue;
    ++failures;
    ASSERT_EQ(status.code(), Code::kResourceExhausted) << status;
    ASSERT_OK(ApplyTheRest(*group, batch, status, steps));
  }
  EXPECT_GT(failures, 20);
  EXPECT_TRUE(Same(*group, alone));
  ASSERT_OK(group->Close());
}

}  // namespace
}  // namespace embertier::test
