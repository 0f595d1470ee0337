// Long runs, with commits, saves and Redis restarts along the way. Each takes a few seconds, unless
// EMBERTIER_SOAK_SECONDS asks for more.
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <thread>

#include "tests/engine/model.h"
#include "tests/support/redis_server.h"
#include "tests/support/streams.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

struct Usage {
  static Usage Now(const fs::path& directory) {
    Usage usage;
    uint64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    usage.memory = pages * getpagesize();
    usage.descriptors = std::distance(fs::directory_iterator("/proc/self/fd"), {});
    if (directory.empty()) return usage;
    for (const auto& entry : fs::recursive_directory_iterator(directory)) {
      struct stat info = {};
      if (stat(entry.path().c_str(), &info) == 0) usage.disk += info.st_blocks * 512;
    }
    return usage;
  }

  void RaiseTo(const Usage& other) {
    memory = std::max(memory, other.memory);
    descriptors = std::max(descriptors, other.descriptors);
    disk = std::max(disk, other.disk);
    redis = std::max(redis, other.redis);
  }

  uint64_t memory = 0;
  uint64_t descriptors = 0;
  uint64_t disk = 0;
  uint64_t redis = 0;
};

class SoakTest : public testing::Test {
 protected:
  bool GoesOn() const { return Clock::now() < start_ + duration_ && !HasFailure(); }
  void Note(const Usage& usage) {
    thirds_[std::min<int64_t>((Clock::now() - start_) * 3 / duration_, 2)].RaiseTo(usage);
  }
  // False if the run was too short for the tables to fill.
  bool ExpectLevel() const {
    for (const Usage& peak : thirds_) {
      std::cout << "peak: " << (peak.memory >> 10) << " KiB of memory, " << peak.descriptors
                << " descriptors, " << (peak.disk >> 10) << " KiB on disk, " << (peak.redis >> 10)
                << " KiB in Redis\n";
    }
    if (duration_ < std::chrono::minutes(5)) return false;
    EXPECT_LE(thirds_[2].memory, thirds_[1].memory * 11 / 10);
    EXPECT_LE(thirds_[2].descriptors, thirds_[1].descriptors + 4);
    EXPECT_LE(thirds_[2].disk, thirds_[1].disk * 11 / 10 + (2 << 20));
    EXPECT_LE(thirds_[2].redis, thirds_[1].redis * 11 / 10);
    return true;
  }

  const char* const wanted_ = std::getenv("EMBERTIER_SOAK_SECONDS");
  const std::chrono::seconds duration_{wanted_ != nullptr ? std::stoi(wanted_) : 2};
  const Clock::time_point start_ = Clock::now();
  std::array<Usage, 3> thirds_;
};

TEST_F(SoakTest, NoRowGoesWrongAndNothingGrows) {
  constexpr Key kSpan = 5000;
  Tiers tiers("gpu_host_redis_ssd");
  const Config config = ModelConfig(tiers.MakeConfig(kDim, 500), 4);
  const std::unique_ptr<Table> table = Open(config);

  std::vector<Model> models;
  models.reserve(4);
  for (int i = 0; i < 4; ++i) models.emplace_back(i * kSpan, i, kSpan);
  std::atomic<uint64_t> operations = 0;
  std::vector<std::jthread> threads;
  threads.reserve(models.size());
  for (Model& model : models) {
    threads.emplace_back([&](const std::stop_token& stop) {
      for (; !stop.stop_requested() && !HasFailure(); ++operations) model.Step(*table);
    });
  }

  int events = 0;
  for (; GoesOn() || (events < 8 && !HasFailure()); ++events) {
    const uint64_t next = operations + (wanted_ != nullptr ? 2000 : 100);
    ASSERT_TRUE(Eventually([&] { return operations >= next || HasFailure(); }));
    const fs::path snapshot = tiers.folder() / "snapshot";
    if (events % 2 == 0) {
      EXPECT_OK(table->Commit());
    } else if (events % 4 == 1) {
      EXPECT_OK(table->Save(snapshot, {.delta = events % 8 == 5}));
      fs::remove_all(snapshot);
    } else if (events % 8 == 3) {
      tiers.redis().Dump();
    } else {
      tiers.redis().Restart(events % 16 == 7 ? RedisServer::Data::kLastDump
                                             : RedisServer::Data::kEmpty);
    }
    Note(Usage::Now(config.ssd->path));
  }
  threads.clear();

  std::map<Key, std::vector<float>> all;
  for (const Model& model : models) all.insert(model.rows().begin(), model.rows().end());
  EXPECT_TRUE(WeightsOf(*table) == all);
  std::cout << operations << " operations, " << events << " events, "
            << Value(table->GetStats()).tier("redis")->hits << " hits in Redis\n";
  EXPECT_OK(table->Close());
  ExpectLevel();
}

// One table has its home on SSD and one in Redis. A replica follows the deltas of each.
TEST_F(SoakTest, StreamOfEverNewIdsLevelsOff) {
  const size_t batch = wanted_ != nullptr ? 4000 : 100;
  const uint64_t memory_before = Usage::Now({}).memory;
  std::array<Tiers, 2> tiers = {Tiers("host_ssd"), Tiers("host_redis")};
  std::vector<std::unique_ptr<Table>> tables;  // A writer, then its replica.
  for (Tiers& each : tiers) {
    Config config = WithRules(each.MakeConfig(/*dim=*/32, /*cache_rows=*/5000));
    config.expiry = {.after_steps = 100, .every_steps = 20};
    tables.push_back(Open(config));
    tables.push_back(Open({.dim = 32,
                           .seed = config.seed,
                           .read_only = true,
                           .initializer = config.initializer,
                           .host = {.rows = 100'000}}));
  }
  uint64_t most_keys = 0;
  int rounds = 0;
  for (; GoesOn() || (rounds < 6 && !HasFailure()); ++rounds) {
    for (size_t i = 0; i < tiers.size(); ++i) {
      Table& table = *tables[2 * i];
      for (int step = 0; step < 25; ++step) StreamStep(table, batch);
      const fs::path snapshot = tiers[i].folder() / "snapshot";
      EXPECT_OK(table.Save(snapshot, {.delta = rounds > 0}));
      EXPECT_OK(tables[2 * i + 1]->Load(snapshot));
      fs::remove_all(snapshot);
      EXPECT_OK(tiers[i].has("ssd") ? table.Commit().status() : table.Flush());
      most_keys = std::max(most_keys, Value(table.Size()) + KeysWaiting(table));
    }
    for (const auto& table : tables) EXPECT_EQ(Value(table->Size()), Value(tables[0]->Size()));
    Usage usage = Usage::Now(tiers[0].folder().path());
    usage.redis = std::stoull(tiers[1].redis().Info("used_memory"));
    Note(usage);
  }
  EXPECT_TRUE(Same(ContentsOf(*tables[0]), ContentsOf(*tables[2])));
  uint64_t allowed = memory_before;
  for (const auto& table : tables) {
    for (const Footprint::Tier& tier : Value(EstimateFootprint(table->config())).tiers)
      allowed += tier.host_bytes + tier.host_bytes_per_key * most_keys;
  }
  const Stats stats = Value(tables[0]->GetStats());
  EXPECT_GT(stats.keys_expired, 0);
  std::cout << stats.step << " steps, " << stats.keys_admitted << " keys admitted, " << most_keys
            << " kept at most, " << (allowed >> 10) << " KiB of memory allowed\n";
  for (const auto& table : tables) EXPECT_OK(table->Close());
  if (!ExpectLevel()) return;
  EXPECT_LE(std::max(thirds_[1].memory, thirds_[2].memory), allowed);
}

}  // namespace
}  // namespace embertier::test
