// One caller, with this process's share of the cores, against the same with `threads = 1`.
#include <array>
#include <numeric>

#include "api/cli/workload.h"
#include "base/cores.h"
#include "base/pages.h"
#include "base/parallel.h"
#include "bench/cases.h"
#include "bench/machine.h"
#include "embertier/collection.h"
#include "tests/support/files.h"

namespace embertier::bench {
namespace {

constexpr size_t kDim = 64;
constexpr size_t kRows = 2'000'000;
constexpr size_t kBatch = 65536;
constexpr int kRounds = 21;

// Aligned as a framework's tensors are.
class Floats {
 public:
  explicit Floats(size_t count) : memory_(Must(Pages::Map(count * sizeof(float)))) {
    std::ranges::fill(First(count), 0.01F);
  }
  std::span<float> First(size_t count) const {
    return {reinterpret_cast<float*>(memory_.data()), count};
  }

 private:
  Pages memory_;
};

// Side 0 has all the threads.
Config ConfigOf(size_t side, OptimizerKind optimizer = OptimizerKind::kAdagrad) {
  return {.dim = kDim,
          .optimizer = {.kind = optimizer},
          .host = {.capacity = uint64_t{4} << 30},
          .threads = side == 0 ? ShareOfCores() : 1};
}

void Fill(Table& table, size_t rows) {
  const Floats values(kBatch * kDim);
  std::vector<Key> keys;
  for (size_t done = 0; done < rows; done += keys.size()) {
    keys.resize(std::min(kBatch, rows - done));
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = KeyOfRank(done + i);
    Must(table.Upsert(keys, values.First(keys.size() * kDim)));
  }
}

Timings BothSides(State& state, const std::function<void(size_t)>& run,
                  const std::function<void(size_t)>& prepare, int warm_ups = 1) {
  return Interleave(
      state, {{[&] { run(0); }, [&] { prepare(0); }}, {[&] { run(1); }, [&] { prepare(1); }}},
      warm_ups);
}

Figures Speedup(const Timings& timings, size_t steps = 1) {
  return {{"threads", ShareOfCores()},
          {"ms", timings.Median(0) * 1e3 / static_cast<double>(steps)},
          {"one_thread_ms", timings.Median(1) * 1e3 / static_cast<double>(steps)},
          {"speedup", timings.Speedup(0, 1)}};
}

// A lookup and an Adagrad update. With `tiered`, a tenth of the rows are in memory.
Figures Step(State& state, double exponent, size_t batch, bool tiered) {
  const size_t steps = 4 * kBatch / batch;
  const test::TempDir dir;
  std::array<std::unique_ptr<Table>, 2> tables;
  for (size_t side = 0; side < 2; ++side) {
    Config config = ConfigOf(side);
    if (tiered) {
      config.host = {.rows = kRows / 10};
      config.ssd = {{.path = dir / std::to_string(side)}};
    }
    tables[side] = Must(Table::Open(config));
    Fill(*tables[side], kRows);
    if (tiered) Must(tables[side]->Commit());
  }
  std::array samplers = {KeySampler(kRows, exponent, 1), KeySampler(kRows, exponent, 1)};
  std::vector<Key> keys(steps * batch);
  const Floats rows(batch * kDim);
  const Floats grads(batch * kDim);
  const auto train = [&](size_t side) {
    for (size_t step = 0; step < steps; ++step) {
      const auto some = std::span(keys).subspan(step * batch, batch);
      Must(tables[side]->Lookup(some, rows.First(batch * kDim)));
      Must(tables[side]->ApplyGradients(some, grads.First(batch * kDim)));
    }
  };
  const auto prepare = [&](size_t side) {
    samplers[side].Fill(keys);
    if (!tiered) return;
    AwaitQuiet();
    WarmUp(dir / std::to_string(side));
  };
  // Until the log has stopped growing, as in a long job.
  const Timings timings = BothSides(state, train, prepare, tiered ? 120 : 1);
  for (const auto& table : tables) Must(table->Close({.commit = false}));
  return Speedup(timings, steps);
}

// The pooled lookup and the row-wise Adagrad update of Criteo's 26 tables.
Figures CollectionStep(State& state) {
  constexpr size_t kSamples = 4096;
  constexpr size_t kSteps = 4;
  constexpr size_t kMost = 1'000'000;
  constexpr auto kSizes = std::to_array<size_t>(
      {1460, 583,   kMost, kMost, 305,  24,   12517, 633,   3,  93145, 5683,   kMost, 3194,
       27,   14992, kMost, 10,    5652, 2173, 4,     kMost, 18, 15,    286181, 105,   142572});
  std::array<std::unique_ptr<Collection>, 2> groups;
  for (size_t side = 0; side < 2; ++side) {
    Config config = ConfigOf(side, OptimizerKind::kRowwiseAdagrad);
    for (size_t i = 0; i < kSizes.size(); ++i) config.tables.push_back({std::to_string(i)});
    groups[side] = Must(Collection::Open(config));
    for (size_t i = 0; i < kSizes.size(); ++i) Fill(groups[side]->table(i), kSizes[i]);
  }
  constexpr size_t kKeys = kSizes.size() * kSamples;
  std::vector<Key> keys(kSteps * kKeys);
  std::vector<int64_t> offsets(kKeys + 1);
  std::iota(offsets.begin(), offsets.end(), 0);
  const Floats pooled(kKeys * kDim);
  const Floats grads(kKeys * kDim);
  std::vector<double> serial;
  const auto train = [&](size_t side) {
    const std::chrono::nanoseconds before = TimeInParallel();
    const double seconds = Seconds([&] {
      for (size_t step = 0; step < kSteps; ++step) {
        const Bags bags{std::span(keys).subspan(step * kKeys, kKeys), offsets};
        Must(groups[side]->LookupPooled({}, bags, pooled.First(kKeys * kDim)));
        Must(groups[side]->ApplyPooledGradients({}, bags, grads.First(kKeys * kDim)));
      }
    });
    if (side == 0)
      serial.push_back(seconds - std::chrono::duration<double>(TimeInParallel() - before).count());
  };
  uint64_t seed = 0;
  const Timings timings = BothSides(state, train, [&](size_t) {
    for (size_t i = 0; i < kSteps * kSizes.size(); ++i)
      KeySampler(kSizes[i % kSizes.size()], 1.05, ++seed)
          .Fill(std::span(keys).subspan(i * kSamples, kSamples));
  });
  Figures figures = Speedup(timings, kSteps);
  figures["serial_share"] = Timings{{serial}}.Median(0) / timings.Median(1);
  return figures;
}

// Into an empty host tier.
Figures Load(State& state) {
  const test::TempDir dir;
  std::unique_ptr<Table> table = Must(Table::Open(ConfigOf(0)));
  Fill(*table, kRows);
  Must(table->Save(dir.path()));
  return Speedup(BothSides(
      state, [&](size_t) { Must(table->Load(dir.path())); },
      [&](size_t side) {
        table.reset();
        table = Must(Table::Open(ConfigOf(side)));
        WarmUp(dir.path());
      }));
}

// Of a table on SSD whose rows are all dirty, and then of its directory.
std::vector<Figures> CommitAndReopen(State& state) {
  const test::TempDir dir;
  std::unique_ptr<Table> table;
  const auto open = [&](size_t side) {
    Config config = ConfigOf(side);
    config.ssd = {{.path = dir / "table"}};
    table = Must(Table::Open(config));
  };
  const Timings commits = BothSides(
      state, [&](size_t) { Must(table->Commit()); },
      [&](size_t side) {
        table.reset();
        std::filesystem::remove_all(dir / "table");
        open(side);
        Fill(*table, kRows);
      });
  const auto close = [&] {
    table.reset();
    WarmUp(dir.path());
  };
  return {Speedup(commits),
          Speedup(Interleave(kRounds, {{[&] { open(0); }, close}, {[&] { open(1); }, close}}))};
}

}  // namespace

void AddCases() {
  AddCase("threads/step/uniform", kRounds,
          [](State& state) { return Step(state, 0, kBatch, false); });
  AddCase("threads/step/zipf", kRounds,
          [](State& state) { return Step(state, 1.05, kBatch, false); });
  AddCase("threads/step/256", kRounds, [](State& state) { return Step(state, 1.05, 256, false); });
  AddCase("threads/step/tiered", kRounds,
          [](State& state) { return Step(state, 1.05, kBatch, true); });
  AddCase("threads/collection", kRounds, CollectionStep);
  AddCase("threads/load", /*rounds=*/5, Load);
  AddJointCases({"threads/commit", "threads/reopen"}, /*rounds=*/3, CommitAndReopen);
}

}  // namespace embertier::bench
