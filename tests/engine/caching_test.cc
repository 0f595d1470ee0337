// Which rows the host tier keeps, what that costs in memory, and what the stats say of it.
#include <algorithm>
#include <fstream>
#include <list>
#include <set>
#include <unordered_map>

#include "absl/strings/match.h"
#include "api/cli/simulator.h"
#include "api/cli/workload.h"
#include "engine/core.h"
#include "engine/host/host_pipeline.h"
#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

using Floats = std::vector<float>;

uint64_t ExactLruMisses(size_t capacity, const std::vector<Key>& trace, size_t warm_up) {
  std::list<Key> order;
  std::unordered_map<Key, std::list<Key>::iterator> places;
  uint64_t misses = 0;
  for (size_t i = 0; i < trace.size(); ++i) {
    if (const auto place = places.find(trace[i]); place != places.end()) {
      order.splice(order.begin(), order, place->second);
      continue;
    }
    misses += i >= warm_up ? 1 : 0;
    places[trace[i]] = order.insert(order.begin(), trace[i]);
    if (order.size() > capacity) {
      places.erase(order.back());
      order.pop_back();
    }
  }
  return misses;
}

class CachingTest : public testing::Test {
 protected:
  void Make(uint64_t rows, EvictionPolicy policy = EvictionPolicy::kAdaptive, size_t dim = 1) {
    Config config = tiers_.MakeConfig(dim, rows);
    config.optimizer.kind = OptimizerKind::kSgd;
    config.eviction = {.policy = policy, .threads = 0};
    table_ = Open(config);
  }
  void TearDown() override {
    if (!table_) return;
    EXPECT_OK(table_->Close({.commit = false}));
  }

  TierStats Host() { return *Value(table_->GetStats()).tier("host"); }
  uint64_t MissesOf(const std::vector<Key>& keys) {
    const uint64_t before = Host().misses;
    Rows(*table_, keys);
    return Host().misses - before;
  }
  // The policy's rank of a key, in a tier with one stripe.
  uint32_t RankOf(Key key) {
    Stripe& stripe = Internals::CoreOf(*table_).host_cache(0).stripe(0);
    return stripe.policy()->Rank(stripe.Find(key, 0, IndexHash(key)));
  }

  // Both the simulator and the table itself, which reads a key once however often a batch has it.
  void ExpectFewerMissesThanLru(size_t capacity, const std::vector<Key>& trace, size_t warm_up,
                                size_t batch) {
    const auto lru = static_cast<double>(ExactLruMisses(capacity, trace, warm_up));
    Make(capacity);
    uint64_t before = 0;
    for (size_t i = 0; i < trace.size(); i += batch) {
      if (i == warm_up) before = Host().misses;
      Rows(*table_, {&trace[i], &trace[i] + std::min(batch, trace.size() - i)});
    }
    const double table = static_cast<double>(Host().misses - before) / lru;
    const double simulated =
        static_cast<double>(CountMisses(EvictionPolicy::kAdaptive, capacity, trace, warm_up)) / lru;
    std::printf("misses over exact LRU's: table %.3f, simulator %.3f\n", table, simulated);
    EXPECT_LE(table, 0.88);
    EXPECT_NEAR(simulated, table, 0.02);
  }

  Tiers tiers_{"host_ssd"};
  std::unique_ptr<Table> table_;
};

TEST_F(CachingTest, TheDefaultPolicyBeatsLruOnZipf) {
  std::vector<Key> trace(3000000);
  KeySampler(1000000, 1.05, 1).Fill(trace);
  ExpectFewerMissesThanLru(100000, trace, 2000000, 1000);
}

TEST_F(CachingTest, TheDefaultPolicyBeatsLruOnMovieLens) {
  const auto path = RatingsPath();
  if (!path) GTEST_SKIP() << "EMBERTIER_TEST_DATA is not set";
  std::ifstream file(*path);
  std::vector<std::pair<int64_t, Key>> ratings;
  std::string header;
  std::getline(file, header);
  double rating = 0;
  char comma = 0;
  for (int64_t user = 0, movie = 0, time = 0;
       file >> user >> comma >> movie >> comma >> rating >> comma >> time;) {
    ratings.emplace_back(time, movie);
  }
  ASSERT_EQ(ratings.size(), 100836U);
  std::ranges::stable_sort(ratings, {}, &std::pair<int64_t, Key>::first);
  std::vector<Key> trace(ratings.size());
  std::ranges::transform(ratings, trace.begin(), &std::pair<int64_t, Key>::second);
  ExpectFewerMissesThanLru(1024, trace, 0, 1);
}

TEST_F(CachingTest, TrainingOnceOverColdKeysLeavesTheHotSet) {
  Make(1000);
  const std::vector<Key> hot = Range(0, 600);
  for (int round = 0; round < 3; ++round) Rows(*table_, hot);
  for (Key first = 1000; first < 21000; first += 20) {
    ASSERT_OK(Value(table_->Prefetch(Range(first, 20)))->Wait());
    ASSERT_OK(table_->ApplyGradients(Range(first, 20), Rows(*table_, Range(first, 20))));
  }
  EXPECT_EQ(MissesOf(hot), 0U);
}

TEST(GpuCachingTest, APrefetchedScanLeavesTheHostsHotSet) {
  Tiers tiers("gpu_host_ssd");
  Config config = tiers.MakeConfig(1, 1000);
  config.gpu = GpuConfig{.rows = 64, .device = GpuConfig::kEmulated};
  const auto table = Open(config);
  const auto read = [&](Key first, Key end) {
    for (; first < end; first += 20) {
      EXPECT_OK(Value(table->Prefetch(Range(first, 20)))->Wait());
      Rows(*table, Range(first, 20));
    }
  };
  const auto reads = [&] { return Value(table->GetStats()).tier("ssd")->misses; };
  for (int round = 0; round < 3; ++round) read(0, 600);
  read(1000, 9000);
  const uint64_t before = reads();
  read(0, 600);
  EXPECT_EQ(reads(), before);
}

TEST_F(CachingTest, LfuCountsEveryOccurrenceAndForgetsAnErasedKey) {
  Make(2, EvictionPolicy::kLfu);
  ASSERT_OK(table_->Upsert(std::vector<Key>{5, 5, 5, 9}, Floats(4, 1)));
  EXPECT_EQ(RankOf(5), 3U);
  EXPECT_EQ(RankOf(9), 1U);
  Rows(*table_, {9});
  ASSERT_OK(table_->Erase(Range(5, 1)));
  ASSERT_OK(table_->Upsert(Range(6, 1), Floats{1}));
  EXPECT_EQ(RankOf(6), 1U);
  EXPECT_EQ(MissesOf({6, 9}), 0U);
}

TEST_F(CachingTest, LruKeepsWhatWasUsedLast) {
  Make(8, EvictionPolicy::kLru);
  Rows(*table_, Range(0, 8));
  Rows(*table_, Range(0, 4));
  Rows(*table_, Range(100, 4));
  EXPECT_EQ(MissesOf(Range(0, 4)), 0U);
  EXPECT_EQ(MissesOf(Range(4, 4)), 4U);
}

TEST_F(CachingTest, ScoreKeepsTheHighest) {
  Make(8, EvictionPolicy::kScore);
  ASSERT_OK(table_->Upsert(Range(0, 4), Floats(4, 1), {.scores = std::vector<uint64_t>(4, 1000)}));
  for (Key key = 100; key < 200; ++key) {
    ASSERT_OK(table_->Upsert(Range(key, 1), Floats{1}, {.scores = std::vector<uint64_t>{5}}));
  }
  EXPECT_EQ(MissesOf(Range(0, 4)), 0U);
}

TEST_F(CachingTest, PrefetchedRowsStayUntilUsed) {
  Make(100);
  ASSERT_OK(table_->Upsert(Range(0, 1000), Floats(1000, 1)));
  ASSERT_OK(Value(table_->Prefetch(Range(0, 40)))->Wait());
  for (Key first = 100; first < 900; first += 20) Rows(*table_, Range(first, 20));
  EXPECT_EQ(MissesOf(Range(0, 40)), 0U);
}

TEST_F(CachingTest, PrefetchingIntoATightCacheAddsNoReads) {
  constexpr size_t kSteps = 20;
  std::vector<std::vector<Key>> batches(kSteps + 2, std::vector<Key>(1000));
  KeySampler sampler(30000, 1.05, 1);
  for (std::vector<Key>& batch : batches) sampler.Fill(batch);
  const size_t distinct = std::set<Key>(batches[0].begin(), batches[0].end()).size();

  enum class When { kNever, kBeforeLookup, kBeforeUpdate };
  const auto reads = [&](uint64_t rows, When when, size_t depth) {
    table_.reset();
    Make(rows);
    for (size_t step = 0; step < kSteps; ++step) {
      const auto prefetch = [&] {
        EXPECT_OK(Value(table_->Prefetch(batches[step + depth]))->Wait());
      };
      if (when == When::kBeforeLookup) prefetch();
      const Floats grads = Rows(*table_, batches[step]);
      if (when == When::kBeforeUpdate) prefetch();
      EXPECT_OK(table_->ApplyGradients(batches[step], grads));
    }
    const TierStats ssd = *Value(table_->GetStats()).tier("ssd");
    EXPECT_OK(table_->Close({.commit = false}));
    return ssd.hits + ssd.misses;
  };
  for (const uint64_t rows : {distinct * 4 / 5, distinct * 6 / 5, distinct * 3 / 2, distinct * 2}) {
    const uint64_t without = reads(rows, When::kNever, 0);
    for (const size_t depth : {1, 2}) {
      EXPECT_LE(reads(rows, When::kBeforeLookup, depth), without) << rows << " " << depth;
      EXPECT_LE(reads(rows, When::kBeforeUpdate, depth), without) << rows << " " << depth;
    }
  }
}

TEST_F(CachingTest, PrefetchingDeeperAddsNoReads) {
  constexpr size_t kRows = 400'000;
  std::vector<std::vector<Key>> batches(600, std::vector<Key>(1024));
  KeySampler sampler(kRows, 1.05, 1);
  for (std::vector<Key>& batch : batches) sampler.Fill(batch);
  const auto reads = [&](size_t depth) {
    table_.reset();
    Make(kRows / 10);
    for (size_t step = 0, ahead = 0; step < batches.size(); ++step) {
      for (; depth > 0 && ahead < std::min(step + depth + 1, batches.size()); ++ahead)
        EXPECT_OK(Value(table_->Prefetch(batches[ahead]))->Wait());
      Rows(*table_, batches[step]);
    }
    const TierStats ssd = *Value(table_->GetStats()).tier("ssd");
    EXPECT_OK(table_->Close({.commit = false}));
    return ssd.hits + ssd.misses;
  };
  EXPECT_LE(reads(1), reads(0));
  EXPECT_LE(reads(8), reads(1));
}

TEST_F(CachingTest, ExportLeavesTheCacheAlone) {
  Make(100);
  ASSERT_OK(table_->Upsert(Range(0, 1000), Floats(1000, 1)));
  const TierStats before = Host();
  EXPECT_EQ(ContentsOf(*table_).rows.size(), 1000U);
  EXPECT_EQ(Host().evictions, before.evictions);
  EXPECT_EQ(Host().misses, before.misses);
}

TEST_F(CachingTest, StatsExplainWhereRowsCameFrom) {
  Make(10);
  ASSERT_OK(table_->Upsert(Range(0, 100), Floats(100, 1)));
  Rows(*table_, Range(0, 20));
  Stats stats = Value(table_->GetStats());
  EXPECT_EQ(stats.tier("host")->misses, 120U);
  EXPECT_EQ(stats.tier("host")->rows, 10U);
  EXPECT_EQ(stats.tier("ssd")->hits, 20U);
  EXPECT_EQ(stats.tier("ssd")->misses, 100U);
  EXPECT_EQ(stats.tier("ssd")->bytes_read, 20U * 32);
  EXPECT_GT(stats.tier("ssd")->read_latency.p99, 0);
  EXPECT_GT(stats.stall_seconds.at("room"), 0);

  stats.name = "a\"b\\c\nd\xff";
  EXPECT_TRUE(absl::StrContains(ToJson(stats), "\"name\":\"a\\\"b\\\\c\\nd\xef\xbf\xbd\""));
  const std::string text = ToPrometheus({&stats, 1});
  EXPECT_TRUE(absl::StrContains(text,
                                "\nembertier_tier_hits_total{table=\"a\\\"b\\\\c\\nd\xef\xbf\xbd\","
                                "shard=\"0\",tier=\"ssd\"} 20\n"))
      << text;
}

uint64_t PeakMemory() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

class MemoryTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(MemoryTest, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(MemoryTest, ATableTenTimesTheHostTierStaysWithinTheFootprint) {
  Config config = MakeConfig(64);
  config.host = {.capacity = 24 << 20};
  config.optimizer.kind = OptimizerKind::kAdagrad;
  const Footprint footprint = Value(EstimateFootprint(config));
  const uint64_t rows = footprint.tiers[0].rows * 10;
  EXPECT_GT(footprint.tiers[0].rows * footprint.row_bytes, config.host.capacity * 9 / 10);
  const Floats grads(8192 * 64, 1);
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
  const uint64_t before = PeakMemory();

  const std::unique_ptr<Table> table = Open(config);
  for (uint64_t first = 0; first < rows; first += 8192) {
    ASSERT_OK(table->ApplyGradients(Range(static_cast<Key>(first), 8192), grads));
  }
  uint64_t exported = 0;
  const std::unique_ptr<Exporter> exporter = Value(table->Export());
  for (ExportBatch batch; Value(exporter->Next(batch));) exported += batch.keys.size();
  EXPECT_GE(exported, rows);

  const uint64_t grown = PeakMemory() - before;
  const Footprint::Tier& ssd = footprint.tiers[1];
  std::printf("peak memory grew by %.1f MiB\n", static_cast<double>(grown) / (1 << 20));
  const uint64_t for_keys = ssd.host_bytes_per_key * rows;
  const uint64_t for_batches = 16 << 20;
  EXPECT_LE(grown, footprint.tiers[0].host_bytes + ssd.host_bytes + for_keys + for_batches);
  // RocksDB has memtables and a block cache of its own, which only the footprint shows.
  if (!has("rocksdb")) {
    EXPECT_LE(grown, config.host.capacity * 11 / 10 + (64 << 20) + for_keys);
  }
  ASSERT_OK(table->Close({.commit = false}));
}

}  // namespace
}  // namespace embertier::test
