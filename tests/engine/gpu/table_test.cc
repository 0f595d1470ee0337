// The GPU tier through Table, against the same calls on the host tier.
#include <algorithm>
#include <cstdlib>
#include <random>
#include <thread>

#include "base/names.h"
#include "engine/gpu/gpu_pipeline.h"
#include "tests/engine/gpu/devices.h"
#include "tests/support/warnings.h"
#include "tiers/gpu/device.h"

namespace embertier::test {
namespace {

std::vector<Key> RandomKeys(size_t count, uint64_t distinct, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Key> keys(count);
  for (Key& key : keys) key = static_cast<Key>(random() % distinct) - 3;
  return keys;
}

std::vector<OptimizerConfig> EveryRule() {
  using Kind = OptimizerKind;
  return {{.kind = Kind::kSgd, .lr = 0.1, .weight_decay = 0.01},
          {.kind = Kind::kSgd, .lr = 0.1, .momentum = 0.9},
          {.kind = Kind::kAdagrad},
          {.kind = Kind::kAdagrad, .initial_accumulator = 0.1, .eps_inside_sqrt = true},
          {.kind = Kind::kRowwiseAdagrad},
          {.kind = Kind::kAdam},
          {.kind = Kind::kAdamW},
          {.kind = Kind::kFtrl, .lr = 0.1, .l1 = 0.01, .l2 = 0.01}};
}

// Makes each kind of call, and gives all that they read.
std::vector<float> Exercise(Table& table) {
  const size_t dim = table.dim();
  const std::vector<int64_t> offsets = {0, 0, 1, 9, 9, 24};
  std::vector<float> seen;
  for (const Combiner combiner : {Combiner::kSum, Combiner::kMean, Combiner::kSqrtn}) {
    const auto seed = static_cast<uint64_t>(combiner) * 10;
    const std::vector<float> values = RandomFloats(24 * dim, seed);
    const std::vector<float> weights = RandomFloats(seed == 0 ? 0 : 24, seed + 1);
    const std::vector<Key> keys = RandomKeys(24, 30, seed);
    const Bags bags{keys, offsets, combiner, weights};
    std::vector<float> pooled(5 * dim);
    std::vector<float> rows(24 * dim);
    std::vector<float> state(24 * table.state_dim());
    EXPECT_OK(table.LookupPooled(bags, pooled));
    EXPECT_OK(table.ApplyPooledGradients(bags, std::span(values).first(5 * dim)));
    EXPECT_OK(table.ApplyGradients(RandomKeys(24, 30, seed + 2), values));
    EXPECT_OK(table.Accumulate(RandomKeys(24, 30, seed + 3), values));
    EXPECT_OK(table.Upsert(RandomKeys(6, 30, seed + 4), std::span(values).first(6 * dim)));
    EXPECT_OK(table.Erase(RandomKeys(4, 30, seed + 5)));
    EXPECT_OK(table.Lookup(RandomKeys(24, 50, seed + 6), rows,
                           {.defaults = values, .insert = seed == 10, .state = state}));
    for (const auto* part : {&pooled, &rows, &state}) {
      seen.insert(seen.end(), part->begin(), part->end());
    }
  }
  return seen;
}

void ExpectSameAsHost(const Config& config) {
  const auto gpu = Open(config);
  const auto host = Open(InMemory(config));
  EXPECT_TRUE(SameBits(Exercise(*gpu), Exercise(*host)));
  EXPECT_TRUE(Same(ContentsOf(*gpu), ContentsOf(*host)));
}

TierStats GpuStats(Table& table) { return Value(table.GetStats()).tiers.at(0); }

class GpuIdentityTest : public LayoutTest {
 protected:
  Config SmallConfig(size_t dim, uint64_t gpu_rows) {
    Config config = MakeConfig(dim, gpu_rows);
    config.host.rows = 256;
    return config;
  }
};
INSTANTIATE_DEVICES(GpuIdentityTest);

TEST_P(GpuIdentityTest, EveryRuleAndTypeEqualsTheHost) {
  // Odd, wide, wide only in float32, and more than one pass of a warp.
  const size_t dims[] = {1, 3, 8, 12, 17, 136};
  for (const OptimizerConfig& optimizer : EveryRule()) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const size_t dim : dims) {
        SCOPED_TRACE(testing::Message()
                     << NameOf(optimizer.kind) << " " << NameOf(dtype) << " dim " << dim);
        Config config = SmallConfig(dim, 16);
        config.optimizer = optimizer;
        config.dtype = dtype;
        ExpectSameAsHost(config);
      }
    }
  }
}

TEST_P(GpuIdentityTest, EveryPolicyAndCapacityEqualsTheHost) {
  for (const char* policy : kNames<EvictionPolicy>) {
    for (const uint64_t rows : {1, 31, 33, 200}) {
      SCOPED_TRACE(testing::Message() << policy << " rows " << rows);
      Config config = SmallConfig(4, rows);
      config.optimizer.kind = OptimizerKind::kAdam;
      config.initializer.kind =
          rows % 2 == 0 ? InitializerKind::kUniform : InitializerKind::kTruncatedNormal;
      config.eviction = {FromName<EvictionPolicy>(policy).value_or(EvictionPolicy{}),
                         rows == 31 ? 0 : 1};
      ExpectSameAsHost(config);
    }
  }
}

TEST_P(GpuIdentityTest, RunsOfEveryLengthAreSummedAsOnTheHost) {
  std::vector<Key> keys;
  for (const int length : {128, 129, 1, 127, 256, 257, 300, 2, 1000, 384, 130, 131, 5000}) {
    keys.insert(keys.end(), length, length);
  }
  for (const bool shuffled : {false, true}) {
    if (shuffled) std::ranges::shuffle(keys, std::mt19937(1));
    Config config = SmallConfig(shuffled ? 4 : 3, 8);
    config.optimizer.kind = shuffled ? OptimizerKind::kRowwiseAdagrad : OptimizerKind::kAdagrad;
    const auto gpu = Open(config);
    const auto host = Open(InMemory(config));
    const std::vector<float> grads = RandomFloats(keys.size() * config.dim, 2);
    ASSERT_OK(gpu->ApplyGradients(keys, grads));
    ASSERT_OK(host->ApplyGradients(keys, grads));
    EXPECT_TRUE(Same(ContentsOf(*gpu), ContentsOf(*host)));
  }
}

class GpuConcurrencyTest : public GpuIdentityTest {};
INSTANTIATE_DEVICES(GpuConcurrencyTest);

TEST_P(GpuConcurrencyTest, UpdatesFromManyThreadsAllApplyWhileRowsMove) {
  Config config = SmallConfig(1, 24);
  config.initializer = {};
  config.eviction.policy = EvictionPolicy::kLru;
  const auto table = Open(config);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      const std::vector<float> ones(8, 1);
      for (int round = 0; round < 80; ++round) {
        const std::vector<Key> keys = Range((round + t) % 8 * 8, 8);
        if (t == 0) {
          EXPECT_OK(table->Prefetch(keys));
        }
        if (t == 1 && round % 16 == 0) {
          EXPECT_OK(table->Flush());
        }
        EXPECT_OK(table->Accumulate(keys, ones));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(Rows(*table, Range(0, 64)), std::vector<float>(64, 40));
  EXPECT_EQ(Value(table->Size()), 64);
}

class GpuTableTest : public LayoutTest {
 protected:
  // A table of `count` rows, none of them on the GPU to begin with but by chance.
  std::unique_ptr<Table> Filled(size_t count, uint64_t gpu_rows, EvictionPolicy policy) {
    Config config = MakeConfig(4, gpu_rows);
    config.eviction = {policy, 0};
    auto table = Open(config);
    EXPECT_OK(table->Upsert(Range(0, count), RandomFloats(count * 4, 1)));
    EXPECT_OK(table->Flush());
    return table;
  }

  static uint64_t MissesOf(Table& table, const std::vector<Key>& keys) {
    const uint64_t before = GpuStats(table).misses;
    Rows(table, keys);
    return GpuStats(table).misses - before;
  }
};
INSTANTIATE_DEVICES(GpuTableTest);

TEST_P(GpuTableTest, KeyRepeated100000TimesEqualsTheHost) {
  Config config = MakeConfig(4);
  config.optimizer.kind = OptimizerKind::kAdagrad;
  const auto gpu = Open(config);
  const auto host = Open(InMemory(config));
  const std::vector<Key> keys(100000, 7);
  const std::vector<float> values = RandomFloats(keys.size() * 4, 3);
  ASSERT_OK(gpu->Upsert(keys, values));
  EXPECT_TRUE(SameBits(Rows(*gpu, {7}), std::span(values).last(4)));
  ASSERT_OK(gpu->ApplyGradients(keys, values));
  ASSERT_OK(host->Upsert(keys, values));
  ASSERT_OK(host->ApplyGradients(keys, values));
  EXPECT_TRUE(Same(ContentsOf(*gpu), ContentsOf(*host)));
}

TEST_P(GpuTableTest, WidestRowsEqualTheHost) {
  for (const size_t dim : {1025, 65536}) {
    Config config = MakeConfig(dim, 2);
    config.host.rows = 64;
    config.optimizer.kind = OptimizerKind::kRowwiseAdagrad;
    const auto gpu = Open(config);
    const auto host = Open(InMemory(config));
    TrainStep(*gpu, 5, 8);
    TrainStep(*host, 5, 8);
    EXPECT_TRUE(Same(ContentsOf(*gpu), ContentsOf(*host)));
  }
}

TEST_P(GpuTableTest, HotRowsMoveUpUnderEveryPolicy) {
  for (const char* policy : kNames<EvictionPolicy>) {
    SCOPED_TRACE(policy);
    const auto table =
        Filled(5000, 1024, FromName<EvictionPolicy>(policy).value_or(EvictionPolicy{}));
    const std::vector<Key> hot = Range(2000, 200);
    EXPECT_GT(MissesOf(*table, hot), 0);
    EXPECT_EQ(MissesOf(*table, hot), 0);
    EXPECT_GT(GpuStats(*table).evictions, 0);
  }
}

TEST_P(GpuTableTest, ScanDoesNotPushHotRowsOut) {
  for (const auto policy :
       {EvictionPolicy::kAdaptive, EvictionPolicy::kLfu, EvictionPolicy::kLru}) {
    SCOPED_TRACE(NameOf(policy));
    const auto table = Filled(6000, 1024, policy);
    const std::vector<Key> hot = Range(0, 300);
    for (int i = 0; i < 4; ++i) Rows(*table, hot);
    for (Key first = 1000; first < 6000; first += 250) Rows(*table, Range(first, 250));
    EXPECT_EQ(MissesOf(*table, hot), policy == EvictionPolicy::kLru ? hot.size() : 0);
  }
}

TEST_P(GpuTableTest, LfuCountsEveryOccurrence) {
  const auto table = Filled(0, 2, EvictionPolicy::kLfu);
  Rows(*table, {5, 5, 5, 9});
  Rows(*table, {9});
  Rows(*table, {6});
  EXPECT_EQ(MissesOf(*table, {5}), 0);
  EXPECT_EQ(MissesOf(*table, {9}), 1);
}

TEST_P(GpuTableTest, LowScoresLeaveFirst) {
  const auto table = Filled(0, 2, EvictionPolicy::kScore);
  const std::vector<uint64_t> scores = {1000, 10};
  ASSERT_OK(table->Upsert(Range(1, 2), RandomFloats(8, 1), {.scores = scores}));
  ASSERT_OK(table->Flush());
  Rows(*table, {2});
  Rows(*table, {3});
  EXPECT_EQ(MissesOf(*table, {1}), 0);
  EXPECT_EQ(MissesOf(*table, {2}), 1);
}

TEST_P(GpuTableTest, PrefetchedRowsStayUntilUsed) {
  const auto table = Filled(6000, 1024, EvictionPolicy::kLru);
  const std::vector<Key> next = Range(5000, 200);
  ASSERT_OK(Value(table->Prefetch(next))->Wait());
  for (Key first = 0; first < 5000; first += 250) Rows(*table, Range(first, 250));
  EXPECT_EQ(MissesOf(*table, next), 0);
}

TEST_P(GpuTableTest, NineTenthsOfTheSlotsCanBeUsed) {
  const auto table = Filled(18000, 20000, EvictionPolicy::kAdaptive);
  // With one bucket for each key, hundreds would find theirs full.
  EXPECT_LE(MissesOf(*table, Range(0, 18000)), 18);
}

TEST_P(GpuTableTest, StatsNameTheDeviceAndCountDirtyRows) {
  const auto table = Filled(0, 1024, EvictionPolicy::kAdaptive);
  ASSERT_OK(table->Upsert(Range(0, 10), RandomFloats(40, 1)));
  const TierStats stats = GpuStats(*table);
  EXPECT_EQ(stats.name, "gpu");
  EXPECT_EQ(stats.detail == "emulated", GetParam() == "gpu_host");
  EXPECT_EQ(stats.capacity_rows, 1024);
  EXPECT_EQ(stats.rows, 10);
  EXPECT_EQ(stats.dirty_rows, 10);
  ASSERT_OK(table->Flush());
  EXPECT_EQ(GpuStats(*table).dirty_rows, 0);
}

class DeviceBatchTest : public LayoutTest {
 protected:
  void SetUp() override {
    LayoutTest::SetUp();
    if (IsSkipped()) return;
    Config config = MakeConfig(kDim, 16);
    config.optimizer.kind = OptimizerKind::kAdagrad;
    device_ = Value(gpu::OpenDevice(config.gpu.value_or(GpuConfig{}).device));
    stream_ = Value(device_->NewStream());
    placement_ = {true, stream_->handle()};
    table_ = Open(config);
    host_ = Open(InMemory(config));
  }

  // Only queued, so a table that does not follow the stream reads poison. `values` must last.
  template <typename T>
  std::span<T> Put(const std::vector<T>& values, size_t misalign = 0) {
    memory_.push_back(
        Value(device_->Allocate(gpu::Space::kDevice, (values.size() + 1) * sizeof(T))));
    T* data = reinterpret_cast<T*>(memory_.back().get()) + misalign;
    EXPECT_OK(stream_->Upload(data, values.data(), values.size() * sizeof(T)));
    return {data, values.size()};
  }

  template <typename T>
  std::vector<T> Get(std::span<T> array) {
    std::vector<T> values(array.size());
    EXPECT_OK(stream_->Download(values.data(), array.data(), array.size_bytes()));
    EXPECT_OK(stream_->Finish());
    return values;
  }

  static constexpr size_t kDim = 8;
  std::unique_ptr<gpu::Device> device_;
  std::unique_ptr<gpu::Stream> stream_;
  std::vector<gpu::Memory> memory_;
  Placement placement_;
  std::unique_ptr<Table> table_;
  std::unique_ptr<Table> host_;
};
INSTANTIATE_DEVICES(DeviceBatchTest);

TEST_P(DeviceBatchTest, EveryCallEqualsTheHostAtAnyAlignment) {
  const std::vector<int64_t> offsets = {0, 7, 7, 40};
  const std::vector<int64_t> steps = Range(100, 40);
  for (const size_t misalign : {0, 1}) {
    const std::vector<Key> keys = RandomKeys(40, 60, misalign);
    const std::vector<Key> others = RandomKeys(40, 60, misalign + 2);
    const std::vector<Key> doomed = RandomKeys(10, 60, misalign + 4);
    const std::vector<float> values = RandomFloats(40 * kDim, misalign);
    const std::vector<float> weights = RandomFloats(40, 7);
    const std::vector<float> bag_grads = RandomFloats(3 * kDim, 8);
    const auto put = [&](const auto& array) { return Put(array, misalign); };

    ASSERT_OK(
        table_->Upsert(put(keys), put(values), {.steps = put(steps), .placement = placement_}));
    ASSERT_OK(host_->Upsert(keys, values, {.steps = steps}));
    ASSERT_OK(table_->ApplyGradients(put(others), put(values), {.placement = placement_}));
    ASSERT_OK(host_->ApplyGradients(others, values));
    ASSERT_OK(table_->Accumulate(put(others), put(values), placement_));
    ASSERT_OK(host_->Accumulate(others, values));
    const Bags bags{others, offsets, Combiner::kSqrtn, weights};
    const Bags device_bags{put(others), put(offsets), Combiner::kSqrtn, put(weights)};
    ASSERT_OK(table_->ApplyPooledGradients(device_bags, put(bag_grads), {.placement = placement_}));
    ASSERT_OK(host_->ApplyPooledGradients(bags, bag_grads));
    ASSERT_OK(table_->Erase(put(doomed), placement_));
    ASSERT_OK(host_->Erase(doomed));

    std::vector<float> pooled(3 * kDim);
    const std::span device_pooled = put(pooled);
    ASSERT_OK(table_->LookupPooled(device_bags, device_pooled, placement_));
    ASSERT_OK(host_->LookupPooled(bags, pooled));
    EXPECT_TRUE(SameBits(Get(device_pooled), pooled));

    std::vector<float> rows(40 * kDim);
    std::vector<float> state(40 * kDim);
    std::vector<uint8_t> found(40);
    const std::span device_rows = put(rows);
    const std::span contained = put(found);
    const LookupOptions options{put(values), true, put(found), put(state), placement_};
    ASSERT_OK(table_->Contains(put(keys), contained, placement_));
    ASSERT_OK(table_->Lookup(put(keys), device_rows, options));
    ASSERT_OK(host_->Lookup(keys, rows, {values, true, found, state}));
    EXPECT_TRUE(SameBits(Get(device_rows), rows));
    EXPECT_TRUE(SameBits(Get(options.state), state));
    EXPECT_EQ(Get(options.found), found);
    EXPECT_EQ(Get(contained), found);
    EXPECT_TRUE(Same(ContentsOf(*table_), ContentsOf(*host_)));
  }
}

TEST_P(DeviceBatchTest, EmptyBagsAreZeros) {
  const std::vector<int64_t> offsets = {0, 0, 0};
  const std::vector<float> ones(2 * kDim, 1);
  const std::span pooled = Put(ones);
  ASSERT_OK(table_->LookupPooled({.offsets = Put(offsets)}, pooled, placement_));
  EXPECT_EQ(Get(pooled), std::vector<float>(2 * kDim));
}

TEST_P(DeviceBatchTest, BadOffsetsAreRefusedAndChangeNothing) {
  const std::vector<Key> keys = {1, 2, 3};
  const std::vector<float> grads = RandomFloats(2 * kDim, 1);
  ASSERT_OK(table_->Upsert(keys, RandomFloats(3 * kDim, 2)));
  const Contents before = ContentsOf(*table_);
  for (const std::vector<int64_t>& offsets : std::vector<std::vector<int64_t>>{
           {1, 2, 3}, {0, 2, 2}, {0, 2, 4}, {0, -1, 3}, {0, INT64_MAX, 3}}) {
    const Bags bags{Put(keys), Put(offsets), Combiner::kMean};
    EXPECT_TRUE(Fails(table_->LookupPooled(bags, Put(grads), placement_), Code::kInvalidArgument,
                      "offsets"));
    EXPECT_TRUE(Fails(table_->ApplyPooledGradients(bags, Put(grads), {.placement = placement_}),
                      Code::kInvalidArgument, "offsets"));
  }
  EXPECT_TRUE(Same(ContentsOf(*table_), before));
}

TEST_P(DeviceBatchTest, HostArrayInADeviceBatchIsRefusedByName) {
  const std::vector<Key> keys = {1, 2};
  const std::vector<float> rows = RandomFloats(2 * kDim, 1);
  const UpsertOptions options{.placement = placement_};
  EXPECT_TRUE(Fails(table_->Upsert(keys, Put(rows), options), Code::kInvalidArgument, "`keys`"));
  EXPECT_TRUE(Fails(table_->Upsert(Put(keys), rows, options), Code::kInvalidArgument, "`rows`"));
  EXPECT_EQ(Value(table_->Size()), 0);
  EXPECT_OK(table_->Upsert(Put(keys), Put(rows), options));
}

// No machine has this many, so the test is the same with a driver or without.
constexpr int kNoSuchDevice = 999;

TEST(GpuOpenTest, UnusableDeviceIsAnErrorThatNamesTheFix) {
  const Config config{.dim = 4, .gpu = GpuConfig{.rows = 8, .device = kNoSuchDevice}};
  EXPECT_TRUE(Fails(Table::Open(config), Code::kUnavailable, "optional = true"));
  EXPECT_TRUE(Fails(ProbeGpu({.device = kNoSuchDevice}), Code::kUnavailable, "no GPU"));
  EXPECT_EQ(Value(ProbeGpu({.device = GpuConfig::kEmulated})), "emulated");
}

TEST(GpuOpenTest, OptionalDeviceWarnsAndGoesOnWithoutEmulating) {
  const Warnings warnings;
  const auto table = Table::Open(
      {.dim = 1, .gpu = GpuConfig{.rows = 8, .device = kNoSuchDevice, .optional = true}});
  ASSERT_OK(table);
  EXPECT_TRUE(warnings.Has("no GPU") && !warnings.Has("optional = true")) << warnings.text();
  EXPECT_EQ(Value((*table)->GetStats()).tier("gpu"), nullptr);
  EXPECT_EQ(Rows(**table, {1}), std::vector<float>{0});
}

TEST(GpuOpenTest, LocalRankIsReadFromTheEnvironment) {
  setenv("LOCAL_RANK", "first", 1);
  EXPECT_TRUE(Fails(ProbeGpu({.device = GpuConfig::kLocalRank}), Code::kInvalidArgument, "first"));
  setenv("LOCAL_RANK", "999", 1);
  EXPECT_TRUE(Fails(ProbeGpu({.device = GpuConfig::kLocalRank}), Code::kUnavailable, "no GPU"));
  unsetenv("LOCAL_RANK");
}

TEST(GpuOpenTest, CapacityIsABudgetOfWhichNineTenthsHoldRows) {
  const RowLayout layout{.dim = 64, .state_dim = 64};
  const size_t row_bytes[] = {layout.row_bytes()};
  for (const uint64_t capacity : {uint64_t{1} << 28, uint64_t{80} << 30}) {
    const Footprint::Tier tier = Value(GpuFootprint({.capacity = capacity}, row_bytes, 1));
    EXPECT_LE(tier.device_bytes, capacity);
    EXPECT_GE(tier.rows * layout.row_bytes(), capacity / 10 * 9);
  }
  EXPECT_TRUE(
      Fails(GpuFootprint({.capacity = 100}, row_bytes, 1), Code::kInvalidArgument, "at least"));
  EXPECT_TRUE(
      Fails(GpuFootprint({.rows = UINT64_MAX}, row_bytes, 1), Code::kInvalidArgument, "rows"));
}

}  // namespace
}  // namespace embertier::test
