// What a training step asks of the device and of the link, over the real host tier.
#include <dlfcn.h>

#include <array>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "api/cli/workload.h"
#include "tests/engine/gpu/devices.h"
#include "tests/engine/gpu/watched_device.h"
#include "tests/support/collections.h"
#include "tests/support/streams.h"

namespace embertier::test {
namespace {

constexpr size_t kDim = 64;
constexpr size_t kRowBytes = 16 + 2 * kDim * sizeof(float);
constexpr size_t kLargeCopy = 256 << 10;

// Pooled steps in device memory, with one key in each bag, on a collection and on its twin.
class GpuStreamingTest : public LayoutTest {
 protected:
  void Start(size_t tables, size_t batch, uint64_t gpu_rows, int threads = 16, bool ruled = false) {
    group_.reset();
    Config config = MakeConfig(kDim, gpu_rows);
    config.seed.reset();
    config.optimizer.kind = OptimizerKind::kAdagrad;
    if (ruled) config = WithRules(config);
    config.threads = threads;
    config.eviction.threads = 0;  // So that all of a call's work is done when it is counted.
    for (size_t i = 0; i < tables; ++i) config.tables.push_back({absl::StrCat("t", i)});
    group_ = Watching(watch_, [&] { return OpenCollection(config); });
    twin_ = OpenCollection(InMemory(config));
    device_ = Value(gpu::OpenDevice(config.gpu.value_or(GpuConfig{}).device));
    stream_ = Value(device_->NewStream());
    features_.clear();
    for (size_t i = 0; i < tables; ++i) features_.push_back({i, batch / tables});
    offsets_.resize(batch + 1);
    std::iota(offsets_.begin(), offsets_.end(), 0);
    grads_ = RandomFloats(batch * kDim, 1);
    device_offsets_ = Put(offsets_);
    device_grads_ = Put(grads_);
    device_rows_ = Put(grads_);
  }
  void TearDown() override { group_.reset(); }

  template <typename T>
  std::span<T> Put(const std::vector<T>& values) {
    const size_t bytes = values.size() * sizeof(T);
    T* const data = reinterpret_cast<T*>(
        memory_.emplace_back(Value(device_->Allocate(gpu::Space::kDevice, bytes))).get());
    EXPECT_OK(stream_->Upload(data, values.data(), bytes));
    EXPECT_OK(stream_->Finish());
    return {data, values.size()};
  }
  Placement placement() { return {true, stream_->handle()}; }
  std::vector<Key> Draw(KeySampler& sampler) {
    std::vector<Key> keys(offsets_.size() - 1);
    sampler.Fill(keys);
    return keys;
  }

  absl::Status Lookup(std::span<const Key> keys) {
    return group_->LookupPooled({}, {keys, device_offsets_}, device_rows_, placement());
  }
  absl::Status Update(std::span<const Key> keys) {
    return group_->ApplyPooledGradients({}, {keys, device_offsets_}, device_grads_,
                                        {.placement = placement()});
  }
  void Step(const std::vector<Key>& keys) {
    const std::span<const Key> on_device = Put(keys);
    ASSERT_OK(Lookup(on_device));
    ASSERT_OK(Update(on_device));
    ASSERT_OK(twin_->ApplyPooledGradients({}, {keys, offsets_}, grads_));
  }
  // Gives each table the keys of so many ranks, which end up below the GPU.
  void Fill(size_t ranks) {
    std::vector<Key> keys(ranks);
    for (size_t rank = 0; rank < ranks; ++rank) keys[rank] = KeyOfRank(rank);
    const std::vector<float> rows = RandomFloats(ranks * kDim, 2);
    for (const Feature& feature : features_) {
      for (Collection* each : {group_.get(), twin_.get()})
        ASSERT_OK(each->table(feature.table).Upsert(keys, rows));
    }
  }

  TierStats Tier(size_t number) { return Value(group_->GetStats()).tiers[number]; }
  uint64_t RowsReadBelow() { return Tier(1).bytes_read / kRowBytes; }
  bool EqualsTheTwin() { return Same(ContentsOfAll(*group_), ContentsOfAll(*twin_)); }

  DeviceWatch watch_;
  std::unique_ptr<gpu::Device> device_;
  std::vector<gpu::Memory> memory_;
  std::unique_ptr<gpu::Stream> stream_;
  std::unique_ptr<Collection> group_;
  std::unique_ptr<Collection> twin_;
  std::vector<Feature> features_;
  std::vector<int64_t> offsets_;
  std::vector<float> grads_;
  std::span<const int64_t> device_offsets_;
  std::span<const float> device_grads_;
  std::span<float> device_rows_;
};
INSTANTIATE_DEVICES(GpuStreamingTest);

TEST_P(GpuStreamingTest, TwentySixAndTwoHundredTablesTakeTheSameLaunchesCopiesAndWaits) {
  const auto count_work = [&](size_t tables) {
    constexpr size_t kBatch = 2600;
    Start(tables, kBatch, 4 * kBatch);
    for (Key step = 0; step < 8; ++step) Step(Range(step * kBatch, kBatch));
    watch_.launches = watch_.copies = watch_.waits = 0;
    const uint64_t before = watch_.bytes_up;
    Step(Range(0, kBatch));
    const std::array<int, 3> work = {watch_.launches, watch_.copies, watch_.waits};
    EXPECT_GT(watch_.bytes_up - before, kBatch * kRowBytes * 9 / 10);
    const Stats stats = Value(group_->GetStats());
    for (const TableStats& table : stats.tables)
      EXPECT_EQ(table.keys_looked_up, 9 * kBatch / tables);
    EXPECT_TRUE(EqualsTheTwin());
    return work;
  };
  EXPECT_EQ(count_work(26), count_work(200));
}

TEST_P(GpuStreamingTest, PrefetchedStepWaitsOnceForEachCallAndMovesNoRow) {
  Start(26, 26 * 64, 8192);
  Fill(1000);
  KeySampler sampler(1500, 0.8, 1);  // A third of the keys are new.
  std::vector<Key> next = Draw(sampler);
  ASSERT_OK(Value(group_->Prefetch(features_, Put(next), placement()))->Wait());
  for (int step = 0; step < 30; ++step) {
    const std::vector<Key> keys = std::exchange(next, Draw(sampler));
    const std::span<const Key> on_device = Put(keys);
    // The prefetch may come at any point of the step before its own.
    const auto prefetch_at = [&](int point) {
      if (step % 3 != point) return;
      EXPECT_OK(Value(group_->Prefetch(features_, Put(next), placement()))->Wait());
    };
    const auto expect_one_wait = [&](const std::function<absl::Status()>& call) {
      const uint64_t misses = Tier(0).misses;
      watch_.waits = 0;
      watch_.bytes_up = watch_.bytes_down = 0;
      EXPECT_OK(call());
      EXPECT_EQ(watch_.waits, 1);
      EXPECT_LT(watch_.bytes_down, kRowBytes);
      EXPECT_LE(watch_.bytes_up, 26 * sizeof(gpu::Feature));
      EXPECT_EQ(Tier(0).misses, misses);
    };
    prefetch_at(0);
    expect_one_wait([&] { return Lookup(on_device); });
    prefetch_at(1);
    expect_one_wait([&] { return Update(on_device); });
    prefetch_at(2);
    ASSERT_OK(twin_->ApplyPooledGradients({}, {keys, offsets_}, grads_));
  }
  EXPECT_GT(Tier(0).evictions, 8192);
  EXPECT_TRUE(EqualsTheTwin());
}

TEST_P(GpuStreamingTest, PrefetchReadsEachMissOnceAndTheCallerMayReuseItsKeys) {
  Start(2, 1000, 4096);
  std::vector<Key> keys = Range(0, 1000);
  for (Key& key : keys) key /= 2;
  const std::span<Key> reused = Put(keys);
  const auto pending = Value(group_->Prefetch(features_, reused, placement()));
  ASSERT_OK(stream_->Fill(reused.data(), 0xff, reused.size_bytes()));
  ASSERT_OK(stream_->Finish());
  ASSERT_OK(pending->Wait());
  Step(keys);
  EXPECT_EQ(RowsReadBelow(), 500);
  EXPECT_EQ(Tier(0).misses, 0);
}

TEST_P(GpuStreamingTest, InSteadyStateAMissCrossesTheLinkOnceEachWayInLargeCopies) {
  Start(1, 12288, 40000);
  Fill(100000);
  KeySampler sampler(100000, 0.6, 1);
  for (int step = 0; step < 8; ++step) Step(Draw(sampler));

  std::mutex mutex;
  std::array<size_t, 2> bytes{};
  std::array<std::set<void*>, 2> streams;
  const auto note = [&](size_t way) {
    return [&, way](size_t size, void* stream) {
      const std::lock_guard lock(mutex);
      if (size < kLargeCopy) return;
      bytes[way] += size;
      streams[way].insert(stream);
    };
  };
  for (int step = 0; step < 3; ++step) {
    const uint64_t before = RowsReadBelow();
    bytes = {};
    streams = {};
    watch_.on_upload = note(0);
    watch_.on_download = note(1);
    watch_.copies = 0;
    watch_.bytes_up = watch_.bytes_down = 0;
    const std::vector<Key> keys = Draw(sampler);
    Step(keys);
    watch_.on_upload = watch_.on_download = nullptr;
    const size_t moved = watch_.bytes_up + watch_.bytes_down;
    EXPECT_GE(moved / watch_.copies, kLargeCopy);
    const uint64_t missed = RowsReadBelow() - before;
    EXPECT_GT(missed, 4000);
    EXPECT_EQ(bytes[0], missed * kRowBytes);
    EXPECT_LE(bytes[1], missed * kRowBytes);
    EXPECT_GT(bytes[1], missed * kRowBytes / 2);
    EXPECT_LT(moved - bytes[0] - bytes[1], missed * 20);  // Keys and flags.
    EXPECT_NE(streams[0], streams[1]);
  }
  // No row came up a second time for the update.
  const std::span<const Key> keys = Put(Draw(sampler));
  ASSERT_OK(Lookup(keys));
  const uint64_t misses = Tier(0).misses;
  ASSERT_OK(Update(keys));
  EXPECT_EQ(Tier(0).misses, misses);
}

TEST_P(GpuStreamingTest, FirstPieceIsQueuedBeforeTheLastIsGathered) {
  constexpr size_t kBatch = 8192;
  Start(1, kBatch, 64, /*threads=*/1);
  Fill(kBatch);
  std::vector<Key> keys(kBatch);
  for (size_t rank = 0; rank < kBatch; ++rank) keys[rank] = KeyOfRank(rank);
  const uint64_t before = Tier(1).hits;
  std::vector<uint64_t> gathered;
  watch_.on_upload = [&](size_t bytes, void*) {
    if (bytes >= kLargeCopy) std::thread([&] { gathered.push_back(Tier(1).hits - before); }).join();
  };
  ASSERT_OK(Lookup(Put(keys)));
  ASSERT_GE(gathered.size(), 4);
  EXPECT_LE(gathered.front(), kBatch / 4);
  EXPECT_GE(gathered.back(), kBatch - 64);
}

TEST_P(GpuStreamingTest, AdmissionAndExpiryTakeBatchesInDeviceMemory) {
  for (const size_t tables : {1, 3}) {
    Start(tables, 300, 256, /*threads=*/2, /*ruled=*/true);
    KeySampler sampler(2000, 0.9, 1);
    for (int step = 0; step < 17; ++step) Step(Draw(sampler));
    EXPECT_TRUE(EqualsTheTwin());
    EXPECT_GT(Value(group_->GetStats()).keys_expired, 0);
  }
}

TEST_P(GpuStreamingTest, ScratchShrinksAfterALargeBatch) {
  Start(1, 8192, 64);
  const size_t before = watch_.bytes;
  Step(Range(0, 8192));
  ASSERT_GT(watch_.bytes - before, 8192 * kRowBytes);
  for (int call = 0; call < 1100; ++call) Rows(group_->table(0), {1});
  EXPECT_LT(watch_.bytes - before, 16 << 10);
}

TEST_P(GpuStreamingTest, CallOnAStreamThatIsBeingCapturedIsRefusedAndChangesNothing) {
  Start(2, 8, 64);
  const std::span<const Key> keys = Put(Range(0, 8));
  watch_.capturing = true;
  watch_.launches = 0;
  for (const absl::Status& status :
       {Lookup(keys), Update(keys), group_->table(0).Erase(keys, placement()),
        group_->Prefetch(features_, keys, placement()).status()}) {
    EXPECT_TRUE(Fails(status, Code::kFailedPrecondition, "CUDA graph"));
  }
  EXPECT_EQ(watch_.launches, 0);
  EXPECT_TRUE(EqualsTheTwin());
}

class CudaContextTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(CudaContextTest, Layouts{"cuda_host"});

TEST_P(CudaContextTest, ThreadThatHadNoContextHasNoneAfterACall) {
  const auto table = Open(MakeConfig(4));
  const auto current =
      reinterpret_cast<int (*)(void**)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent"));
  std::thread([&] {
    TrainStep(*table);
    void* context = table.get();
    EXPECT_EQ(current(&context), 0);
    EXPECT_EQ(context, nullptr);
  }).join();
}

}  // namespace
}  // namespace embertier::test
