// A scratch SSD directory for the tests of this folder.
#ifndef EMBERTIER_TESTS_TIERS_SSD_SSD_PLACE_H_
#define EMBERTIER_TESTS_TIERS_SSD_SSD_PLACE_H_

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <ostream>

#include "base/names.h"
#include "tests/support/checks.h"
#include "tests/support/files.h"
#include "tests/support/store_conformance.h"
#include "tests/tiers/ssd/mixed_tables.h"
#include "tiers/ssd/engine.h"

// With a plain table on each engine; or also with kMixedTables.
#define INSTANTIATE_ENGINES(suite)                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(SsdKinds(false)), \
                           testing::PrintToStringParamName())
#define INSTANTIATE_FORMATS(suite)                                     \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(SsdKinds(true)), \
                           testing::PrintToStringParamName())

namespace embertier::test {

struct SsdKind {
  SsdEngine engine = SsdEngine::kLog;
  bool mixed = false;

  friend void PrintTo(const SsdKind& kind, std::ostream* out) {
    *out << NameOf(kind.engine) << (kind.mixed ? "_mixed" : "");
  }
};

std::vector<SsdKind> SsdKinds(bool mixed_too);

// The log's segments hold 127 of the usual rows, and it compacts only when it must.
struct SsdPlace {
  static constexpr uint64_t kSegmentBytes = 8192;

  explicit SsdPlace(SsdEngine engine = SsdEngine::kLog) : SsdPlace(SsdKind{engine}) {}
  explicit SsdPlace(SsdKind kind)
      : mixed(kind.mixed), config{.path = folder / "table", .engine = kind.engine} {}

  absl::StatusOr<std::unique_ptr<ssd::Engine>> TryOpen(bool read_only = false) const;
  std::unique_ptr<ssd::Engine> OpenHome() const { return Value(TryOpen()); }
  absl::StatusOr<std::unique_ptr<ssd::Engine>> TryOpenReader() const { return TryOpen(true); }
  std::filesystem::path shard() const { return ssd::Directory::PathFor(config, spec.shard); }

  bool mixed;
  TempDir folder;
  SsdConfig config;
  StoreSpec spec = mixed ? TestCollectionSpec(104) : TestStoreSpec();
  ssd::Tuning tuning = {.segment_bytes = kSegmentBytes, .background = false};
};

class EngineTest : public testing::TestWithParam<SsdKind>, public SsdPlace {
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
