// All four tiers under four threads, with commits, saves and Redis restarts along the way. It takes
// a few seconds, unless EMBERTIER_SOAK_SECONDS asks for more.
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <thread>

#include "tests/engine/model.h"
#include "tests/support/redis_server.h"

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
  }

  uint64_t memory = 0;
  uint64_t descriptors = 0;
  uint64_t disk = 0;
};

TEST(SoakTest, NoRowGoesWrongAndNothingGrows) {
  const char* const wanted = std::getenv("EMBERTIER_SOAK_SECONDS");
  const std::chrono::seconds duration(wanted != nullptr ? std::stoi(wanted) : 2);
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

  std::array<Usage, 3> thirds;
  const Clock::time_point start = Clock::now();
  int events = 0;
  for (; (Clock::now() < start + duration || events < 8) && !HasFailure(); ++events) {
    const uint64_t next = operations + (wanted != nullptr ? 2000 : 100);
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
    const int64_t third = std::min<int64_t>((Clock::now() - start) * 3 / duration, 2);
    thirds[third].RaiseTo(Usage::Now(config.ssd->path));
  }
  threads.clear();

  std::map<Key, std::vector<float>> all;
  for (const Model& model : models) all.insert(model.rows().begin(), model.rows().end());
  EXPECT_TRUE(WeightsOf(*table) == all);
  std::cout << operations << " operations, " << events << " events, "
            << Value(table->GetStats()).tier("redis")->hits << " hits in Redis\n";
  EXPECT_OK(table->Close());
  for (const Usage& peak : thirds) {
    std::cout << "peak: " << (peak.memory >> 10) << " KiB of memory, " << peak.descriptors
              << " descriptors, " << (peak.disk >> 10) << " KiB on disk\n";
  }
  if (duration < std::chrono::minutes(5)) return;  // The table is still filling.
  EXPECT_LE(thirds[2].memory, thirds[1].memory * 11 / 10);
  EXPECT_LE(thirds[2].descriptors, thirds[1].descriptors + 4);
  EXPECT_LE(thirds[2].disk, thirds[1].disk * 11 / 10 + (2 << 20));
}

}  // namespace
}  // namespace embertier::test
