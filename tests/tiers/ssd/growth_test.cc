// Work is counted, never timed: it must grow with the rows, and not with the age of a job.
#include <array>
#include <atomic>

#include "absl/strings/str_cat.h"
#include "engine/core.h"
#include "engine/probe.h"
#include "tests/support/allocations.h"
#include "tests/support/faulty_files.h"
#include "tests/support/layouts.h"
#include "tests/tiers/ssd/ssd_place.h"
#include "tiers/ssd/key_index.h"

namespace embertier::test {
namespace {

namespace fs = std::filesystem;

// By the operation and the kind of work, for each row.
using Costs = std::map<std::string, double>;

class SsdGrowthTest : public LayoutTest {
 protected:
  static constexpr size_t kDim = 4;

  Costs CostsOf(size_t rows) {
    Costs costs;
    const auto count = [&](const std::string& name, const std::function<void()>& work) {
      const auto before = WorkSoFar();
      work();
      for (const auto& [kind, total] : WorkSoFar()) {
        costs[absl::StrCat(name, ": ", kind)] =
            static_cast<double>(total - before.at(kind)) / static_cast<double>(rows);
      }
    };
    // The host tier holds every row, so that they all go down in its order.
    const auto config_of = [&](const std::string& name) {
      return MakeConfig(kDim, 2 * rows, name + std::to_string(rows));
    };
    const std::vector<Key> keys = Range(0, rows);
    const std::vector<float> weights(rows * kDim, 1);
    std::vector<int64_t> steps(rows);
    for (size_t i = 0; i < rows; ++i) steps[i] = static_cast<int64_t>(i % 4);

    // Small segments give a small table something to compact.
    const Config first = config_of("first");
    EXPECT_OK(ssd::OpenEngine(first.ssd.value_or(SsdConfig()), StoreSpecOf(first), {32768}));
    auto table = Open(first);
    count("commit", [&] {
      EXPECT_OK(table->Upsert(keys, weights, {.steps = steps}));
      EXPECT_OK(table->Commit());
    });
    count("save", [&] { EXPECT_OK(table->Save(folder() / "snapshot")); });
    EXPECT_OK(table->Close());
    count("reopen", [&] { table = Open(first); });
    count("load", [&] {
      const auto other = Open(config_of("loaded"));
      EXPECT_OK(other->Load(folder() / "snapshot"));
      EXPECT_OK(other->Close());
    });
    count("export into upsert", [&] {
      const auto other = Open(config_of("copied"));
      const auto exporter = Value(table->Export());
      for (ExportBatch batch; Value(exporter->Next(batch));) {
        EXPECT_OK(other->Upsert(batch.keys, batch.weights));
        EXPECT_OK(other->Flush());
      }
      EXPECT_EQ(Value(other->Size()), rows);
      EXPECT_OK(other->Close());
    });
    count("expiry", [&] {
      EXPECT_EQ(Value(table->EraseOlderThan(1)), rows / 4);
      EXPECT_OK(table->Commit());
    });
    count("compaction", [&] {
      for (int64_t step = 2; step <= 3; ++step) {
        EXPECT_EQ(Value(table->EraseOlderThan(step)), rows / 4);
        EXPECT_OK(table->Commit());
      }
      EXPECT_OK(static_cast<ssd::Engine*>(Internals::CoreOf(*table).home())->Settle());
    });
    EXPECT_GT(Value(table->GetStats()).tier("ssd")->compactions, 0);
    return costs;
  }

 private:
  std::map<std::string, uint64_t> WorkSoFar() const {
    const Allocations allocations = AllocationsSoFar();
    return {{"probes", ssd::KeyIndex::TotalProbes()},
            {"file bytes", file_bytes_},
            {"allocations", allocations.count},
            {"allocated bytes", allocations.bytes}};
  }

  std::atomic<uint64_t> file_bytes_ = 0;
  const FaultyFiles watch_{[this](const FileEvent& event) {
    if (event.op == FileOp::kRead || event.op == FileOp::kWrite) file_bytes_ += event.size;
    return 0;
  }};
};
INSTANTIATE_LAYOUTS(SsdGrowthTest, (Layouts{"host_ssd", "host_rocksdb"}));

TEST_P(SsdGrowthTest, EveryPathThatMovesAllRowsIsLinear) {
  const size_t rows = SlowTestsWanted() ? 400000 : has("rocksdb") ? 10000 : 40000;
  const Costs few = CostsOf(rows);
  // Work that went uncounted would pass for linear.
  EXPECT_GE(few.at("commit: file bytes"), kDim * sizeof(float));
  EXPECT_GT(few.at("commit: allocated bytes"), 0);
  EXPECT_EQ(few.at("commit: probes") > 0, !has("rocksdb"));
  for (const auto& [what, cost] : CostsOf(8 * rows)) {
    // A row takes 2 to 15 probes, by how full the index happens to be; a quadratic fill, thousands.
    EXPECT_LE(cost, what.ends_with("probes") ? 25 : 1.5 * few.at(what) + 0.1) << what;
  }
}

class SsdAgeTest : public EngineTest {};
INSTANTIATE_FORMATS(SsdAgeTest);

TEST_P(SsdAgeTest, TheDirectoryDoesNotGrowWithTheNumberOfCommits) {
  const auto home = OpenHome();
  const std::string notes(GetParam().engine == SsdEngine::kLog ? 100 : 10000, 'n');
  uint64_t turn = 0;
  // The most files and bytes over some commits.
  const auto peak_over = [&](int commits) {
    std::array<uint64_t, 2> peak = {};
    for (int commit = 0; commit < commits; ++commit) {
      EXPECT_OK(WriteVersion(*home, SomeKeys(200, 1000, ++turn), 1));
      EXPECT_OK(home->Erase(SomeKeys(50, 1000, ++turn)));
      EXPECT_OK(home->Commit({.notes = notes}, ""));
      EXPECT_OK(home->Settle());
      std::array<uint64_t, 2> now = {};
      for (const auto& entry : fs::recursive_directory_iterator(shard())) {
        std::error_code gone;
        const uint64_t size = entry.file_size(gone);
        if (!gone && entry.path().filename() != "RESERVE") now = {now[0] + 1, now[1] + size};
      }
      peak = {std::max(peak[0], now[0]), std::max(peak[1], now[1])};
    }
    return peak;
  };
  const auto young = peak_over(20);
  const auto old = peak_over(SlowTestsWanted() ? 2000 : 60);
  EXPECT_LE(old[0], young[0] * 3 / 2);
  EXPECT_LE(old[1], young[1] * 3 / 2);
}

}  // namespace
}  // namespace embertier::test
