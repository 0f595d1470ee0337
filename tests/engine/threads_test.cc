// One call on many threads.
#include <oneapi/tbb/global_control.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cstring>
#include <latch>
#include <mutex>
#include <set>
#include <thread>

#include "api/cli/workload.h"
#include "base/cores.h"
#include "base/parallel.h"
#include "base/recycled.h"
#include "tests/engine/valves.h"
#include "tests/support/collections.h"

namespace embertier::test {
namespace {

// However few cores the machine has.
const tbb::global_control kManyThreads(tbb::global_control::max_allowed_parallelism, 64);

// Wide rows, of which some 600 are worth a task.
constexpr size_t kDim = 128;

Config Wide(Config config, int threads) {
  config.optimizer.kind = OptimizerKind::kAdam;
  config.threads = threads;
  return config;
}

std::vector<Key> Draw(size_t count, uint64_t seed, size_t distinct = 4000) {
  std::vector<Key> keys(count);
  KeySampler(distinct, 0.8, seed).Fill(keys);
  return keys;
}

// A short stretch of noise, repeated.
std::vector<float> Floats(size_t count) {
  std::vector<float> values = RandomFloats(4099, 1);
  while (values.size() < count) {
    values.resize(2 * values.size());
    std::copy_n(values.begin(), values.size() / 2, values.begin() + values.size() / 2);
  }
  values.resize(count);
  return values;
}

// Makes every kind of call with `count` keys, and gives a digest of each result.
std::vector<size_t> UseEveryCall(Table& table, size_t count) {
  std::vector<size_t> digests;
  const auto note = [&](const auto& array) {
    const auto bytes = std::as_bytes(std::span(array));
    digests.push_back(
        std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  };
  const std::vector<float> values = Floats(count * table.dim());
  std::vector<float> rows(values.size());
  std::vector<uint8_t> found(count);
  EXPECT_OK(table.Upsert(Draw(count, 1, 1500), values));
  EXPECT_OK(table.Lookup(Draw(count, 2, 2500), rows,
                         {.defaults = values, .insert = true, .found = found}));
  note(rows), note(found);
  EXPECT_OK(Value(table.Prefetch(Draw(count, 3)))->Wait());
  EXPECT_OK(table.ApplyGradients(Draw(count, 3), values));
  EXPECT_OK(table.Erase(Draw(count, 4, 500)));
  std::vector<float> state(count * table.state_dim());
  EXPECT_OK(table.Lookup(Draw(count, 5, 5000), rows,
                         {.defaults = values, .found = found, .state = state}));
  note(rows), note(found), note(state);

  // Empty bags at both ends and among the others, and one bag that spans several slices.
  const std::vector<Key> keys = Draw(count, 6);
  std::vector<int64_t> offsets = {0, 0, std::ssize(keys) / 3};
  while (offsets.back() < std::ssize(keys))
    offsets.push_back(std::min<int64_t>(offsets.back() + offsets.size() % 7, count));
  offsets.push_back(count);
  const Bags bags{keys, offsets, Combiner::kSqrtn, std::span(values).first(count)};
  rows.resize((offsets.size() - 1) * table.dim());
  EXPECT_OK(table.LookupPooled(bags, rows));
  note(rows);
  EXPECT_OK(table.ApplyPooledGradients(bags, rows));
  return digests;
}

class ThreadsIdentityTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(ThreadsIdentityTest, AllLayouts());

TEST_P(ThreadsIdentityTest, AnyNumberGivesTheBitsOfOne) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  const std::vector<int> numbers = {16};  // The others would show a sanitizer no other code.
#else
  const std::vector<int> numbers = {1, 2, 3, 16, 64};
#endif
  // A task for each thread. Under a GPU the host sees only the misses, so more would add nothing.
  const size_t count = has("gpu") ? 6000 : std::min(38000, 625 * numbers.back());
  const auto memory = Open(InMemory(Wide(MakeConfig(kDim), 1)));
  const std::vector<size_t> digests = UseEveryCall(*memory, count);
  const Contents contents = ContentsOf(*memory);
  for (const int threads : numbers) {
    SCOPED_TRACE(threads);
    const auto table = Open(Wide(MakeConfig(kDim, 3000, std::to_string(threads)), threads));
    std::fesetround(FE_UPWARD);  // New threads inherit it.
    EXPECT_OK(Parallel(threads, threads, [](size_t) { return absl::OkStatus(); }));
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(UseEveryCall(*table, count), digests);
    EXPECT_TRUE(Same(ContentsOf(*table), contents));
    ASSERT_OK(table->Close());
  }
}

// Each feature of `batch` that many times over.
RandomBatch Repeated(const RandomBatch& batch, size_t times, uint64_t seed) {
  RandomBatch longer = batch;
  size_t keys = 0;
  if (batch.pooled()) longer.offsets = {0};
  const size_t samples = batch.pooled() ? (batch.offsets.size() - 1) / batch.features.size() : 0;
  for (size_t feature = 0; feature < batch.features.size(); ++feature) {
    keys += longer.features[feature].keys *= times;
    for (size_t bag = 0; bag < samples * times; ++bag) {
      const int64_t* const offset = &batch.offsets[feature * samples + bag % samples];
      longer.offsets.push_back(longer.offsets.back() + offset[1] - offset[0]);
    }
  }
  longer.keys = Draw(keys, seed, 2000);
  longer.weights = Floats(batch.weights.empty() ? 0 : keys);
  for (float& weight : longer.weights) weight += 2;
  longer.grads = Floats(batch.grads.size() * times);
  return longer;
}

TEST(CollectionThreadsIdentityTest, SlicesMayEndAnywhereInAFeature) {
  for (const char* layout : {"host", "host_ssd"}) {
    Tiers tiers(layout);
    Config config = Wide(tiers.MakeConfig(kDim, 1500), 1);
    config.seed.reset();
    config.tables = {
        {"a"}, {"b"}, {.name = "c", .dim = 192, .optimizer = {{OptimizerKind::kAdagrad}}}};
    Alone alone(config);
    config.threads = 16;
    const auto group = OpenCollection(config);
    for (uint64_t seed = 0; seed < 6; ++seed) {
      const RandomBatch batch = Repeated({group->config(), seed}, 40, seed);
      ASSERT_TRUE(Value(Lookup(*group, batch)) == Value(Lookup(alone, batch))) << seed;
      ASSERT_OK(Apply(*group, batch));
      ASSERT_OK(Apply(alone, batch));
    }
    EXPECT_TRUE(Same(*group, alone));
    ASSERT_OK(group->Close());
  }
}

TEST(ThreadsOrderingTest, AFailureInSomeSharesSaysWhatAllDid) {
  Tiers tiers("host_ssd");
  const Config config = Wide(tiers.MakeConfig(kDim, 8000), 16);
  Valve reads;
  Valve writes;
  const auto table = Value(Internals::Open(config, WithValves(reads, writes)));
  const auto memory = Open(InMemory(config));
  const std::vector<Key> keys = Draw(10000, 1);
  const std::vector<float> grads = Floats(keys.size() * kDim);
  ASSERT_OK(memory->ApplyGradients(keys, grads));
  std::vector<uint8_t> applied;
  for (const int grace : {3, 4}) {
    reads.FailAfter(grace);
    const absl::Status status = table->ApplyGradients(keys, grads, {.step = 1, .skip = applied});
    ASSERT_TRUE(Fails(status, Code::kUnavailable, "injected"));
    const auto before = std::ranges::count(applied, 1);
    applied = AppliedMask(status).value_or(applied);
    EXPECT_GT(std::ranges::count(applied, 1), before);
  }
  reads.Release();
  ASSERT_OK(table->ApplyGradients(keys, grads, {.step = 1, .skip = applied}));
  EXPECT_TRUE(Same(ContentsOf(*table), ContentsOf(*memory)));
  ASSERT_OK(table->Close());
}

TEST(ThreadsOrderingTest, AFullTableTakesExactlyItsCapacity) {
  constexpr size_t kRows = 70001;
  const auto table = Open({.dim = 1, .host = {.rows = kRows}, .threads = 16});
  const std::vector<Key> keys = Range(0, 100000);
  const absl::Status status = table->Upsert(keys, std::vector<float>(keys.size(), 1));
  ASSERT_TRUE(Fails(status, Code::kResourceExhausted, "full"));
  std::vector<uint8_t> found(keys.size());
  ASSERT_OK(table->Contains(keys, found));
  EXPECT_TRUE(AppliedMask(status) == found);
  EXPECT_EQ(std::ranges::count(found, 1), kRows);
  EXPECT_EQ(Value(table->Size()), kRows);
}

TEST(ThreadsConcurrencyTest, CallersThatShareTheHelpersLoseNoUpdate) {
  Tiers tiers("host_ssd");
  Config config = tiers.MakeConfig(2, 65536);
  config.initializer = {};
  config.threads = 16;
  const auto table = Open(config);
  constexpr Key kKeys = 120000;
  constexpr Key kBatch = 30000;
  std::vector<std::thread> callers;
  for (const Key stride : {1, 3, 5}) {
    callers.emplace_back([&, stride] {
      for (Key batch = 0; batch < kKeys / kBatch; ++batch) {
        const std::vector<Key> keys = Range(batch * stride * kBatch % kKeys, kBatch);
        EXPECT_OK(table->Prefetch(keys));
        Rows(*table, keys);
        EXPECT_OK(table->Accumulate(keys, std::vector<float>(2 * kBatch, 1)));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_TRUE(Rows(*table, Range(0, kKeys)) == std::vector<float>(2 * kKeys, 3));
  EXPECT_EQ(Value(table->Size()), kKeys);
  ASSERT_OK(table->Close());
}

TEST(ParallelConcurrencyTest, UsesThatManyThreadsAndGivesTheFirstError) {
  std::latch all_begun(16);
  std::atomic<int> running = 0;
  std::atomic<int> helped = 0;
  const absl::Status status = Parallel(16, 200, [&](size_t task) {
    EXPECT_LE(++running, 16);
    if (task < 16) {
      all_begun.arrive_and_wait();
      helped += IsHelper() ? 1 : 0;
    }
    --running;
    if (task == 150) throw std::bad_alloc();
    return task % 70 == 69 ? absl::InternalError(std::to_string(task)) : absl::OkStatus();
  });
  EXPECT_EQ(helped, 15);
  EXPECT_TRUE(Fails(status, Code::kInternal, "69"));
}

TEST(ParallelConcurrencyTest, HelpersKeepOnlyAsMuchScratchAsTheyUseAtOnce) {
  static std::atomic<int> made = 0;
  struct Scratch {
    int number = ++made;
  };
  std::mutex mutex;
  std::set<std::thread::id> users;
  std::latch all_here(8);
  // Eight threads are there, and use scratch one at a time.
  EXPECT_OK(Parallel(8, 8, [&](size_t) {
    all_here.arrive_and_wait();
    const std::lock_guard lock(mutex);
    users.insert(std::this_thread::get_id());
    EXPECT_LE(Recycled<Scratch>()->number, 2);
    return absl::OkStatus();
  }));
  EXPECT_EQ(users.size(), 8);
}

TEST(ThreadsTest, AChildForkedAmidCallsOpensItsOwnTable) {
  const Config config = Wide(Tiers("host").MakeConfig(kDim), 4);
  const auto table = Open(config);
  const std::vector<size_t> digests = UseEveryCall(*table, 3000);
  for (int round = 0; round < 10; ++round) {
    Rows(*table, Draw(3000, round));  // Its helpers are still looking for work.
    const pid_t child = fork();
    if (child == 0) _exit(UseEveryCall(*Open(config), 3000) == digests ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

TEST(CoresTest, TheQuotaIsTheLeastOfTheGroupAndThoseAboveIt) {
  const auto quota = [](const std::map<std::string, std::string>& files) {
    const TempDir root;
    for (const auto& [name, text] : files) {
      create_directories((root / name).parent_path());
      WriteText(root / name, text);
    }
    return CpuQuota(root.path());
  };
  EXPECT_EQ(quota({}), std::nullopt);
  EXPECT_EQ(quota({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}),
            std::nullopt);
  EXPECT_EQ(quota({{"proc/self/cgroup", "0::/pods/a:b/job\n"},
                   {"sys/fs/cgroup/pods/cpu.max", "800000 100000\n"},
                   {"sys/fs/cgroup/pods/a:b/cpu.max", "250000 100000\n"},
                   {"sys/fs/cgroup/pods/a:b/job/cpu.max", "max 100000\n"}}),
            2.5);
  EXPECT_EQ(quota({{"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/unseen\n"},
                   {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000\n"},
                   {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n"}}),
            3);
}

TEST(CoresTest, RanksDivideThemAndAffinityBoundsThem) {
  const int all = ShareOfCores();
  EXPECT_LE(all, std::thread::hardware_concurrency());
  setenv("LOCAL_WORLD_SIZE", std::to_string(std::thread::hardware_concurrency()).c_str(), 1);
  EXPECT_EQ(ShareOfCores(), 1);
  unsetenv("LOCAL_WORLD_SIZE");
  std::thread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(ShareOfCores(), 1);
  }).join();
}

}  // namespace
}  // namespace embertier::test
