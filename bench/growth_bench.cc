// Fills, commits, saves and loads a table with the default config, at one size and at ten times
// that. EMBERTIER_BENCH_ROWS sets the smaller (4,000,000); the files go under TMPDIR.
#include <cstdlib>
#include <filesystem>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "api/cli/workload.h"
#include "bench/harness.h"
#include "embertier/table.h"
#include "tests/support/files.h"

namespace embertier::bench {
namespace {

constexpr size_t kDim = 16;
constexpr uint64_t kBatch = 65536;
constexpr uint64_t kFactor = 10;

// Nanoseconds for each row.
struct Costs {
  double fill = 0;
  double commit = 0;
  double save = 0;
  double load = 0;  // Into a new directory, with its commit.
};

void Fill(Table& table, uint64_t rows) {
  std::vector<float> values(kBatch * kDim);
  std::iota(values.begin(), values.end(), 0.0F);
  std::vector<Key> keys;
  for (uint64_t done = 0; done < rows; done += keys.size()) {
    keys.resize(std::min(kBatch, rows - done));
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = KeyOfRank(done + i);
    Must(table.Upsert(keys, std::span(values).first(keys.size() * kDim)));
  }
}

Costs Measure(uint64_t rows) {
  const test::TempDir dir;
  const Config config{.dim = kDim, .ssd = {{.path = dir / "table"}}};
  const auto time = [rows](const std::function<void()>& run) {
    return Interleave({{"", run}}, /*turns=*/1, /*warm_ups=*/0).Median(0) * 1e9 /
           static_cast<double>(rows);
  };
  Costs costs;
  std::unique_ptr<Table> table = Must(Table::Open(config));
  costs.fill = time([&] { Fill(*table, rows); });
  costs.commit = time([&] { Must(table->Commit()); });
  costs.save = time([&] { Must(table->Save(dir / "snapshot")); });
  Must(table->Close());
  std::filesystem::remove_all(config.ssd->path);

  table = Must(Table::Open(config));
  costs.load = time([&] {
    Must(table->Load(dir / "snapshot"));
    Must(table->Commit());
  });
  if (Must(table->Size()) != rows) Must(absl::InternalError("the load lost rows"));
  Must(table->Close());
  return costs;
}

void Growth(uint64_t rows) {
  const Costs small = Measure(rows);
  const Costs large = Measure(rows * kFactor);
  const auto report = [&](const char* phase, const auto& cost) {
    Report(absl::StrCat("growth/", phase),
           {{absl::StrCat("ns_per_row_at_", rows), std::invoke(cost, small)},
            {absl::StrCat("at_", rows * kFactor), std::invoke(cost, large)},
            {"growth", std::invoke(cost, large) / std::invoke(cost, small)}});
  };
  report("fill", &Costs::fill);
  report("commit", &Costs::commit);
  // A table that fits in the host tier reaches the disk in its commit, and a larger one in its
  // fill.
  report("fill_and_commit", [](const Costs& of) { return of.fill + of.commit; });
  report("save", &Costs::save);
  report("load", &Costs::load);
  report("all", [](const Costs& of) { return of.fill + of.commit + of.save + of.load; });
}

}  // namespace
}  // namespace embertier::bench

int main(int argc, char** argv) {
  namespace bench = embertier::bench;
  bench::Select(argc, argv);
  const char* const rows = std::getenv("EMBERTIER_BENCH_ROWS");
  if (bench::Selected("growth/fill growth/commit growth/save growth/load growth/all")) {
    bench::Growth(rows == nullptr ? 4'000'000 : std::max(1ULL, std::strtoull(rows, nullptr, 10)));
  }
}
