// Tables that share a hash table, and size classes that share a budget, over scripted lower tiers.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <random>
#include <set>
#include <thread>

#include "engine/gpu/gpu_class.h"
#include "tests/engine/gpu/devices.h"
#include "tests/engine/gpu/scripted_tiers.h"
#include "tests/engine/gpu/watched_device.h"
#include "tests/support/warnings.h"

namespace embertier::test {
namespace {

using Mask = std::vector<uint8_t>;
using Weights = std::map<Key, float>;
using Floats = std::vector<float>;
// Of one size class, in the order of their tables.
using Features = std::vector<std::pair<TableId, std::vector<Key>>>;

// Tables of zeros on the emulated device.
class Rig {
 public:
  // `dims` has each table's, rising.
  Rig(const std::vector<size_t>& dims, GpuConfig gpu, int threads = 0) {
    gpu.device = GpuConfig::kEmulated;
    Config config{.eviction = {.threads = threads}, .gpu = gpu};
    std::vector<TableState*> tables;
    std::vector<LowerTiers*> lower;
    size_t row_bytes = 0;
    for (const size_t dim : dims) {
      config.name = absl::StrCat("t", tables.size());
      config.dim = dim;
      TableState& table =
          tables_.emplace_back(config, static_cast<TableId>(tables.size()), dims.size());
      if (table.spec.layout.row_bytes() != row_bytes) {
        row_bytes = table.spec.layout.row_bytes();
        lower.push_back(&lower_.emplace_back(row_bytes));
      }
      table.size_class = lower.size() - 1;
      tables.push_back(&table);
    }
    budget_ = Value(Watching(watch, [&] { return OpenGpu(config, tables, lower, stalls_); }));
  }

  TableState& table(TableId number) { return tables_[number]; }
  ScriptedTiers& below(TableId number) { return lower_[table(number).size_class]; }
  GpuClass& tier(TableId number) {
    return static_cast<GpuClass&>(budget_->size_class(table(number).size_class));
  }
  TierStats Stats() { return budget_->Describe(); }

  absl::Status Add(const Features& features, float delta, const Mask& skip = {}) {
    Call call = Lay(features);
    return tier(features[0].first)
        .Update({{call.keys}, call.parts}, Floats(call.floats, delta), skip);
  }
  // The first weight of each row.
  Floats Read(const Features& features) {
    Call call = Lay(features);
    Floats rows(call.floats);
    EXPECT_OK(tier(features[0].first).Lookup({{call.keys}, call.parts}, rows, {}));
    Floats firsts;
    for (const Part& part : call.parts) {
      for (size_t i = 0; i < part.keys; ++i)
        firsts.push_back(rows[part.first_float + i * part.table->config.dim]);
    }
    return firsts;
  }

  DeviceWatch watch;

 private:
  struct Call {
    std::vector<Key> keys;
    std::vector<Part> parts;
    size_t floats = 0;
  };

  Call Lay(const Features& features) {
    Call call;
    for (const auto& [number, keys] : features) {
      call.parts.push_back({.table = &table(number),
                            .first_key = call.keys.size(),
                            .keys = keys.size(),
                            .first_float = call.floats,
                            .params = table(number).spec.AccumulateParams(0, 0)});
      call.keys.insert(call.keys.end(), keys.begin(), keys.end());
      call.floats += keys.size() * table(number).config.dim;
    }
    return call;
  }

  std::deque<TableState> tables_;
  std::deque<ScriptedTiers> lower_;
  Stalls stalls_;
  std::unique_ptr<GpuBudget> budget_;
};

TEST(GpuTablesOrderingTest, OneKeyIsARowInEachTableWhereverItLies) {
  for (const uint64_t rows : {1, 256}) {
    Rig rig({1, 2, 3}, {.rows = rows});
    rig.below(1).Set(7, 10, 1);
    ASSERT_OK(rig.Add({{0, {7}}, {1, {7, 7}}, {1, {7}}, {2, {8}}}, 1));
    EXPECT_EQ(rig.below(0).reads, 1);
    EXPECT_EQ(rig.Read({{0, {7, 8}}, {1, {7}}, {2, {7, 8}}}), (Floats{1, 0, 13, 0, 1}));
    ASSERT_OK(rig.tier(1).Erase(rig.table(1), Range(7, 2), {}));
    ASSERT_OK(rig.tier(0).Flush());
    EXPECT_EQ(rig.below(0).Weights(0), (Weights{{7, 1}}));
    EXPECT_EQ(rig.below(1).Weights(1), Weights{});
    EXPECT_EQ(rig.below(2).Weights(2), (Weights{{8, 1}}));
    EXPECT_EQ(rig.table(0).count.rows(), 1);
    EXPECT_EQ(rig.table(2).count.rows(), 1);
  }
}

TEST(GpuTablesOrderingTest, UnwrittenRowsKeepTheirTables) {
  Rig rig({1, 1, 1}, {.rows = 8});
  const std::vector<Key> keys = Range(0, 6);
  rig.below(0).writes_fail = true;
  EXPECT_EQ(AppliedMask(rig.Add({{0, keys}, {1, keys}, {1, keys}, {2, keys}}, 1)), Mask(24, 1));
  KeyList unwritten;
  ASSERT_OK(rig.tier(0).ListUnwritten(unwritten));
  std::set<std::pair<TableId, Key>> distinct;
  for (size_t i = 0; i < unwritten.size(); ++i)
    distinct.emplace(unwritten.tables[i], unwritten.keys[i]);
  EXPECT_EQ(distinct.size(), 18);

  std::vector<std::array<float, 8>> rows(unwritten.size());
  Mask found(unwritten.size());
  ASSERT_OK(rig.tier(0).Peek(unwritten, reinterpret_cast<std::byte*>(rows.data()), found.data()));
  EXPECT_EQ(found, Mask(found.size(), 1));
  for (size_t i = 0; i < rows.size(); ++i) EXPECT_EQ(rows[i][4], unwritten.tables[i] == 1 ? 2 : 1);

  rig.below(0).writes_fail = false;
  KeyList doomed;
  doomed.append(keys, 2);
  ASSERT_OK(rig.tier(0).EraseThrough(doomed));
  const Weights dropped = rig.below(0).Weights(0);
  ASSERT_OK(rig.tier(0).Drop(std::vector<TableId>{0}));
  EXPECT_EQ(rig.Stats().dirty_rows, 6);
  ASSERT_OK(rig.tier(0).Flush());
  EXPECT_EQ(rig.below(0).Weights(0), dropped);
  EXPECT_EQ(rig.Read({{1, keys}}), Floats(6, 2));
  EXPECT_EQ(rig.Read({{2, keys}}), Floats(6, 0));
}

TEST(GpuTablesOrderingTest, FullTableRefusesOnlyItsOwnNewKeysAndARetryTakesThem) {
  Rig rig({1, 2}, {.rows = 64});
  Room room{.limit = 2};
  rig.table(0).count.Bound(room, 1);
  const Features features = {{0, {1, 1}}, {0, {2, 3, 1, 3}}, {1, {1, 2, 3}}};
  const absl::Status status = rig.Add(features, 1);
  EXPECT_TRUE(Fails(status, Code::kResourceExhausted, "\"t0\""));
  const Mask applied = AppliedMask(status).value_or(Mask{});
  ASSERT_EQ(applied, (Mask{1, 1, 1, 0, 1, 0, 1, 1, 1}));
  room.limit = 3;
  ASSERT_OK(rig.Add(features, 1, applied));
  EXPECT_EQ(rig.Read({{0, Range(1, 3)}, {1, Range(1, 3)}}), (Floats{3, 1, 2, 1, 1, 1}));
  EXPECT_EQ(rig.table(0).count.rows(), 3);
  EXPECT_EQ(rig.table(1).count.rows(), 3);
}

TEST(GpuTablesOrderingTest, LongRunsOfSkippedKeysOfSeveralDimsAreLeftAlone) {
  Rig rig({1, 4}, {.rows = 64});
  Mask skip(600, 1);
  skip[0] = skip[599] = 0;
  ASSERT_OK(rig.Add({{0, std::vector<Key>(300, 5)}, {1, std::vector<Key>(300, 5)}}, 1, skip));
  EXPECT_EQ(rig.Read({{0, {5}}, {1, {5}}}), (Floats{1, 1}));
}

TEST(GpuTablesOrderingTest, NonfiniteRowsCountInTheirOwnTables) {
  Rig rig({1, 1, 1}, {.rows = 64});
  for (int round = 0; round < 2; ++round)
    ASSERT_OK(rig.Add({{0, {1}}, {2, {1, 2, 2}}, {2, {1}}}, INFINITY));
  EXPECT_EQ(rig.table(0).nonfinite_gradients, 2);
  EXPECT_EQ(rig.table(1).nonfinite_gradients, 0);
  EXPECT_EQ(rig.table(2).nonfinite_gradients, 4);
}

TEST(GpuTablesTest, LaunchesCopiesAndWaitsDoNotGrowWithTheTables) {
  const auto count_work = [](size_t tables) {
    Rig rig(std::vector<size_t>(tables, 4), {.rows = 1 << 15});
    Features features;
    for (size_t table = 0; table < tables; ++table)
      features.emplace_back(table, Range(0, 4096 / tables));
    rig.Read(features);
    EXPECT_EQ(rig.below(0).reads, 1);
    EXPECT_OK(rig.Add(features, 1));
    const int waits = rig.watch.waits;
    EXPECT_OK(rig.Add(features, 1));
    EXPECT_EQ(rig.watch.waits - waits, 1);
    return std::array<int, 3>{rig.watch.launches, rig.watch.copies, rig.watch.waits};
  };
  EXPECT_EQ(count_work(2), count_work(4096));
}

constexpr uint64_t kBudget = 128 << 10;
constexpr TableId kNarrow = 0;
constexpr TableId kWide = 1;
const std::vector<size_t> kDims = {8, 128};

// Draws batches, and remembers how often each key was drawn.
class Traffic {
 public:
  explicit Traffic(uint64_t seed) : random_(seed) {}

  // Key k comes about as often as 1 / k.
  Features Draw(TableId table, size_t count, double keys = 8000) {
    std::vector<Key> batch(count);
    for (Key& key : batch) {
      key = static_cast<Key>(std::pow(keys, std::uniform_real_distribution()(random_)));
      ++drawn[table][key];
    }
    return {{table, batch}};
  }

  std::map<TableId, Weights> drawn;

 private:
  std::mt19937_64 random_;
};

double ShareOf(Rig& rig, TableId table) {
  return static_cast<double>(rig.tier(table).share()) / kBudget;
}

// Adds 1 to keys of `table` until `done`, and says whether that came.
bool TrainUntil(Rig& rig, Traffic& traffic, TableId table, const std::function<bool()>& done) {
  for (int step = 0; step < 5000 && !done(); ++step) EXPECT_OK(rig.Add(traffic.Draw(table, 64), 1));
  return done();
}

void ExpectEveryRow(Rig& rig, Traffic& traffic) {
  for (const auto& [table, weights] : traffic.drawn) {
    ASSERT_OK(rig.tier(table).Flush());
    EXPECT_TRUE(rig.below(table).Weights(table) == weights) << "table " << table;
    EXPECT_EQ(rig.table(table).count.rows(), weights.size());
  }
}

TEST(GpuBudgetTest, MemoryGoesToTheBusyClassWithinTheBudget) {
  Rig rig(kDims, {.capacity = kBudget});
  EXPECT_LE(rig.watch.bytes, kBudget + sizeof(gpu::Counters));
  // A batch larger than any that follows brings the scratch to its full size.
  const size_t slots = rig.watch.bytes;
  for (const Key first : {-1000, -2000}) rig.Read({{kWide, Range(first, 256)}});
  const size_t scratch = rig.watch.bytes - slots;
  rig.watch.most_bytes = 0;

  Traffic traffic(1);
  for (const TableId busy : {kWide, kNarrow, kWide}) {
    EXPECT_TRUE(TrainUntil(rig, traffic, busy, [&] { return ShareOf(rig, busy) > 0.9; }));
  }
  EXPECT_LE(rig.watch.most_bytes, kBudget + scratch + 1024);  // The writer has scratch too.
  EXPECT_EQ(rig.Stats().errors, 0);
  ExpectEveryRow(rig, traffic);
}

TEST(GpuBudgetTest, SmallBusyClassKeepsItsRowsAndLittleMore) {
  Rig rig(kDims, {.capacity = kBudget});
  Traffic traffic(2);
  const Features small = {{kNarrow, Range(0, 20)}};
  const auto run = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      rig.Read(small);
      rig.Read(traffic.Draw(kWide, 64));
    }
  };
  run(600);
  EXPECT_LT(ShareOf(rig, kNarrow), 0.05);
  const int reads = rig.below(kNarrow).reads;
  run(300);
  EXPECT_LE(rig.below(kNarrow).reads - reads, 3);
}

TEST(GpuBudgetTest, SwappedTrafficSettlesNearTheBestFixedSplit) {
  constexpr int kSteps = 400;
  // The misses of some steps, each of which has `keys` of each table that `rig` has.
  const auto misses_of = [](Rig& rig, const std::vector<size_t>& keys, int settling) {
    Traffic traffic(3);
    uint64_t before = 0;
    for (int step = -settling; step < kSteps; ++step) {
      if (step == 0) before = rig.Stats().misses;
      for (size_t table = 0; table < keys.size(); ++table) {
        rig.Read(traffic.Draw(static_cast<TableId>(table), keys[table]));
      }
    }
    return static_cast<double>(rig.Stats().misses - before);
  };
  Rig shared(kDims, {.capacity = kBudget});
  for (const std::vector<size_t>& keys : {std::vector<size_t>{96, 4}, {4, 96}}) {
    double best = INFINITY;
    for (const uint64_t sixteenths : {1, 4, 8, 12, 15}) {
      Rig narrow({kDims[kNarrow]}, {.capacity = kBudget / 16 * sixteenths});
      Rig wide({kDims[kWide]}, {.capacity = kBudget / 16 * (16 - sixteenths)});
      best = std::min(
          best, misses_of(narrow, {keys[kNarrow]}, 200) + misses_of(wide, {keys[kWide]}, 200));
    }
    const double misses = misses_of(shared, keys, 1500);
    EXPECT_LE(misses, best * 1.15);
  }
}

TEST(GpuBudgetTest, ClassWhoseRowsCannotGoDownKeepsThemAndItsMemory) {
  Rig rig(kDims, {.capacity = kBudget});
  Traffic traffic(4);
  const double half = ShareOf(rig, kNarrow);
  ASSERT_OK(rig.Add(traffic.Draw(kNarrow, 64), 1));
  rig.below(kNarrow).writes_fail = true;
  ASSERT_TRUE(TrainUntil(rig, traffic, kWide, [&] { return rig.Stats().errors >= 2; }));
  EXPECT_EQ(ShareOf(rig, kNarrow), half);
  EXPECT_EQ(ShareOf(rig, kWide), half);
  rig.below(kNarrow).writes_fail = false;
  EXPECT_TRUE(TrainUntil(rig, traffic, kWide, [&] { return ShareOf(rig, kWide) > 0.8; }));
  ExpectEveryRow(rig, traffic);
}

TEST(GpuBudgetTest, ClassThatGetsNoMemoryWorksOnAndGetsItLater) {
  // Enough for the size that the class had, and too little even for that.
  for (const bool keeps : {true, false}) {
    const Warnings warnings;
    Rig rig(kDims, {.capacity = kBudget});
    const double kept = keeps ? ShareOf(rig, kWide) : 0;
    Traffic traffic(5);
    for (const Key first : {-1000, -2000}) rig.Read({{kWide, Range(first, 256)}});  // For scratch.
    rig.watch.largest_granted = keeps ? kBudget / 2 : kBudget / 4;
    ASSERT_TRUE(TrainUntil(rig, traffic, kWide, [&] { return rig.watch.refusals >= 3; }));
    EXPECT_EQ(ShareOf(rig, kWide), kept);
    EXPECT_GT(rig.Stats().errors, 0);
    EXPECT_TRUE(warnings.Has("the device is full")) << warnings.text();
    rig.watch.largest_granted = SIZE_MAX;
    EXPECT_TRUE(TrainUntil(rig, traffic, kWide, [&] { return ShareOf(rig, kWide) > 0.8; }));
    ExpectEveryRow(rig, traffic);
  }
}

TEST(GpuBudgetConcurrencyTest, HitDuringAResizeIsNotLost) {
  Rig rig(kDims, {.capacity = kBudget});
  ASSERT_OK(rig.Add({{kNarrow, {1}}}, 1));
  std::jthread adder;
  rig.below(kNarrow).during_write = [&] {
    const TierStats before = rig.Stats();
    adder = std::jthread([&] { EXPECT_OK(rig.Add({{kNarrow, {1}}}, 1)); });
    EXPECT_TRUE(Eventually([&] {
      const TierStats now = rig.Stats();
      return now.hits + now.misses > before.hits + before.misses;
    }));
  };
  rig.tier(kNarrow).Resize(kBudget / 4);
  adder.join();
  EXPECT_EQ(rig.Read({{kNarrow, {1}}}), Floats{2});
}

TEST(GpuBudgetConcurrencyTest, UpdatesFromManyThreadsAllApplyWhileMemoryMoves) {
  constexpr uint64_t kSmallBudget = 8 << 10;
  Rig rig({1, 1, 8}, {.capacity = kSmallBudget}, /*threads=*/1);
  std::deque<Traffic> traffic;
  std::vector<std::jthread> threads;
  for (const TableId table : {0, 1, 2}) {
    threads.emplace_back([&rig, table, &own = traffic.emplace_back(table)] {
      for (int step = 0; step < 300; ++step) {
        EXPECT_OK(rig.Add(own.Draw(table, 16, table == 2 ? 4 : 1000), 1));
        if (step % 100 == 0) {
          EXPECT_OK(rig.tier(table).Flush());
        }
      }
    });
  }
  threads.clear();
  EXPECT_GT(rig.tier(0).share(), kSmallBudget / 2);
  for (Traffic& each : traffic) ExpectEveryRow(rig, each);
}

}  // namespace
}  // namespace embertier::test
