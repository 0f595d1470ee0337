// A scratch SSD directory for the tests of this folder.
#ifndef EMBERTIER_TESTS_TIERS_SSD_SSD_PLACE_H_
#define EMBERTIER_TESTS_TIERS_SSD_SSD_PLACE_H_

#include <gtest/gtest.h>

#include <functional>
#include <memory>

#include "base/names.h"
#include "tests/support/checks.h"
#include "tests/support/files.h"
#include "tests/support/store_conformance.h"
#include "tiers/ssd/engine.h"

#define INSTANTIATE_ENGINES(suite)                                                         \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(SsdEngine::kLog, SsdEngine::kRocksDb), \
                           [](const auto& engine) { return std::string(NameOf(engine.param)); })

namespace embertier::test {

// The log's segments hold 127 of the usual rows, and it compacts only when it must.
struct SsdPlace {
  static constexpr uint64_t kSegmentBytes = 8192;

  explicit SsdPlace(SsdEngine engine = SsdEngine::kLog)
      : config{.path = folder / "table", .engine = engine} {}

  absl::StatusOr<std::unique_ptr<ssd::Engine>> TryOpen() const {
    return ssd::OpenEngine(config, spec, tuning);
  }
  std::unique_ptr<ssd::Engine> OpenHome() const { return Value(TryOpen()); }
  absl::StatusOr<std::unique_ptr<ssd::Engine>> TryOpenReader() const {
    StoreSpec reading = spec;
    reading.read_only = true;
    return ssd::OpenEngine(config, reading, tuning);
  }
  std::filesystem::path shard() const { return ssd::Directory::PathFor(config, spec.shard); }

  TempDir folder;
  SsdConfig config;
  StoreSpec spec = TestStoreSpec();
  ssd::Tuning tuning = {.segment_bytes = kSegmentBytes, .background = false};
};

class EngineTest : public testing::TestWithParam<SsdEngine>, public SsdPlace {
 protected:
  EngineTest() : SsdPlace(GetParam()) {}
};

TierStats StatsOf(Store& store);
// `count` distinct keys below `limit`.
std::vector<Key> SomeKeys(size_t count, size_t limit, uint64_t seed);
void FlipBit(const std::filesystem::path& path, uint64_t offset);
// Runs `work` in a forked child, and gives its exit code: what `work` returned.
int InChild(const std::function<int()>& work);

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_TIERS_SSD_SSD_PLACE_H_
