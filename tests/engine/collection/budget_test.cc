// One budget for rows of several sizes.
#include <thread>

#include "api/cli/workload.h"
#include "tests/support/collections.h"

namespace embertier::test {
namespace {

constexpr std::array<size_t, 2> kDims = {8, 128};

Config TwoSizes(Tiers& tiers, uint64_t bytes) {
  Config config = tiers.MakeConfig(1);
  config.seed.reset();
  config.initializer = {};
  config.optimizer = {.kind = OptimizerKind::kSgd, .lr = 1};
  config.host = {.capacity = bytes};
  config.tables = {{"narrow", kDims[0]}, {"wide", kDims[1]}};
  return config;
}

// Lookups of Zipf keys, nine tenths of them in the `busy` table. Gives the misses once settled.
uint64_t SettledMisses(const std::array<Table*, 2>& tables, size_t busy,
                       const std::function<uint64_t()>& misses) {
  constexpr int kSteps = 300;
  uint64_t before = 0;
  for (int step = 0; step < kSteps; ++step) {
    if (step == kSteps * 2 / 3) before = misses();
    for (size_t i = 0; i < tables.size(); ++i) {
      std::vector<Key> keys(i == busy ? 1800 : 200);
      KeySampler(100000, 0.95, 2 * step + i).Fill(keys);
      Rows(*tables[i], keys);
    }
  }
  return misses() - before;
}

TEST(BudgetTest, FollowsTheTrafficToNearTheBestFixedSplit) {
  constexpr uint64_t kBytes = 2 << 20;
  const auto misses_of = [](auto& opened) { return Value(opened.GetStats()).tiers[0].misses; };
  Tiers tiers("host_ssd");
  const auto group = OpenCollection(TwoSizes(tiers, kBytes));
  for (const size_t busy : {0, 1}) {
    uint64_t best = UINT64_MAX;
    for (const uint64_t percent : {5, 15, 30, 50, 70, 85, 95}) {
      Tiers own("host_ssd");
      std::array<std::unique_ptr<Table>, 2> apart;
      for (size_t i = 0; i < 2; ++i) {
        Config config = own.MakeConfig(kDims[i], 0, std::to_string(i));
        config.initializer = {};
        config.host.capacity = kBytes * (i == 0 ? percent : 100 - percent) / 100;
        apart[i] = Open(config);
      }
      best = std::min(best, SettledMisses({apart[0].get(), apart[1].get()}, busy, [&] {
                        return misses_of(*apart[0]) + misses_of(*apart[1]);
                      }));
    }
    const uint64_t shared = SettledMisses({&group->table(0), &group->table(1)}, busy,
                                          [&] { return misses_of(*group); });
    EXPECT_LE(shared, best * 115 / 100) << "while table " << busy << " is busy";
    EXPECT_LE(Value(group->GetStats()).tiers[0].bytes, kBytes);
  }
  ASSERT_OK(group->Close());
}

class BudgetConcurrencyTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(BudgetConcurrencyTest, (Layouts{"host_ssd", "gpu_host_ssd"}));

// Moving memory compacts stripes under fills, prefetches, flushes and write-back.
TEST_P(BudgetConcurrencyTest, NoUpdateIsLostWhileMemoryMoves) {
  Config config = TwoSizes(*this, 1 << 19);
  if (config.gpu) config.gpu->rows = 512;
  config.eviction.threads = 1;
  const auto group = OpenCollection(config);
  constexpr std::array<size_t, 2> kKeys = {6000, 900};
  constexpr size_t kBatch = 300;
  constexpr int kPasses = 4;
  const auto train = [&](size_t order) {
    for (size_t phase = 0; phase < 4; ++phase) {
      const size_t index = (phase + order / 2) % 2;
      Table& table = group->table(index);
      for (size_t at = 0; at < kPasses * kKeys[index]; at += kBatch) {
        EXPECT_OK(table.Prefetch(Range((at + kBatch) % kKeys[index], kBatch)));
        EXPECT_OK(table.Accumulate(Range(at % kKeys[index], kBatch),
                                   std::vector<float>(kBatch * table.dim(), 1)));
      }
      EXPECT_OK(group->Flush());
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(3);
  for (size_t order = 0; order < 3; ++order) threads.emplace_back(train, order);
  for (std::thread& thread : threads) thread.join();
  for (size_t i = 0; i < 2; ++i) {
    EXPECT_TRUE(Rows(group->table(i), Range(0, kKeys[i])) ==
                std::vector<float>(kKeys[i] * kDims[i], 3 * 2 * kPasses));
  }
  ASSERT_OK(group->Close());
}

TEST(BudgetTest, AHomeInMemoryGivesTheRoomOfErasedRowsToAnyTable) {
  constexpr uint64_t kBytes = 4 << 20;
  Tiers tiers("host");
  const auto group = OpenCollection(TwoSizes(tiers, kBytes));
  const auto fill = [&](size_t index) {
    Table& table = group->table(index);
    absl::Status status;
    for (Key first = 0; status.ok(); first += 500) {
      std::vector<float> rows;
      for (const Key key : Range(first, 500))
        rows.insert(rows.end(), table.dim(), static_cast<float>(key));
      status = table.Upsert(Range(first, 500), rows);
    }
    EXPECT_TRUE(Fails(status, Code::kResourceExhausted, table.config().name));
    return Value(table.Size());
  };
  const uint64_t narrow = fill(0);
  EXPECT_GT(narrow * kDims[0] * 4, kBytes / 3);  // The rest is their keys, headers and index.
  EXPECT_EQ(fill(1), 0);

  // Erasing from the front makes the later rows move.
  ASSERT_OK(group->table(0).Erase(Range(0, narrow * 3 / 4)));
  const Contents kept = ContentsOf(group->table(0));
  EXPECT_GT(fill(1) * kDims[1] * 4, kBytes * 2 / 3);
  EXPECT_LE(Value(group->GetStats()).tiers[0].bytes, kBytes);
  EXPECT_TRUE(Same(ContentsOf(group->table(0)), kept));
  for (const auto& [key, row] : kept.rows)
    ASSERT_EQ(Rows(group->table(0), {key}), std::vector<float>(kDims[0], static_cast<float>(key)));

  ASSERT_OK(group->table(1).Clear());
  EXPECT_EQ(fill(0), narrow);
  EXPECT_LE(Value(group->GetStats()).tiers[0].bytes, kBytes);
}

}  // namespace
}  // namespace embertier::test
