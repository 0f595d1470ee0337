// Fills, commits, saves and loads a table with the default config, at one size and at ten times
// that. EMBERTIER_BENCH_ROWS sets the smaller (4,000,000); the files go under TMPDIR.
#include <cstdlib>
#include <filesystem>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "api/cli/workload.h"
#include "bench/cases.h"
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

  double All() const { return fill + commit + save + load; }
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
    return Seconds(run) * 1e9 / static_cast<double>(rows);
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

std::vector<Figures> Growth(State& state, uint64_t rows) {
  Costs small;
  Costs large;
  Interleave(state, {{[&] { small = Measure(rows); }}, {[&] { large = Measure(rows * kFactor); }}},
             /*warm_ups=*/0);
  const auto figures = [&](double at_small, double at_large) {
    return Figures{{absl::StrCat("ns_per_row_at_", rows), at_small},
                   {absl::StrCat("at_", rows * kFactor), at_large},
                   {"growth", at_large / at_small}};
  };
  // A table that fits in the host tier reaches the disk in its commit, and a larger one in its
  // fill, so only the sum of the two compares like with like.
  return {figures(small.fill, large.fill),
          figures(small.commit, large.commit),
          figures(small.fill + small.commit, large.fill + large.commit),
          figures(small.save, large.save),
          figures(small.load, large.load),
          figures(small.All(), large.All())};
}

}  // namespace

void AddCases() {
  const char* const set = std::getenv("EMBERTIER_BENCH_ROWS");
  const uint64_t rows =
      set == nullptr ? 4'000'000 : std::max(1ULL, std::strtoull(set, nullptr, 10));
  AddJointCases({"growth/fill", "growth/commit", "growth/fill_and_commit", "growth/save",
                 "growth/load", "growth/all"},
                /*rounds=*/1, [rows](State& state) { return Growth(state, rows); });
}

}  // namespace embertier::bench
