// [admission] and [expiry], at dim 64 with Adagrad. SSD tiers go under TMPDIR.
#include <algorithm>
#include <cstdlib>

#include "api/cli/workload.h"
#include "bench/cases.h"
#include "engine/core.h"
#include "tests/support/files.h"

namespace embertier::bench {
namespace {

constexpr size_t kDim = 64;
constexpr size_t kBatch = 65536;

Config Trained() {
  return {.dim = kDim,
          .initializer = {.kind = InitializerKind::kNormal},
          .optimizer = {.kind = OptimizerKind::kAdagrad}};
}

// A lookup and its gradient.
class Stepper {
 public:
  void Step(Table& table, std::span<const Key> keys) {
    Must(table.Lookup(keys, rows_));
    Must(table.ApplyGradients(keys, grads_));
  }

 private:
  std::vector<float> rows_ = std::vector<float>(kBatch * kDim);
  const std::vector<float> grads_ = std::vector<float>(kBatch * kDim, 0.01F);
};

// Zipf 1.05 over 100M ids, of which a run of this length sees about three quarters once.
Figures Admission(State& state, int earlier_steps) {
  Config config = Trained();
  config.host.capacity = uint64_t{8} << 30;
  const auto plain = Must(Table::Open(config));
  config.admission.min_count = 2;
  const auto ruled = Must(Table::Open(config));
  KeySampler sampler(100'000'000, 1.05, 1);
  std::vector<Key> keys(kBatch);
  Stepper stepper;
  const Timings timings =
      Interleave(state, {{[&] { stepper.Step(*ruled, keys); }, [&] { sampler.Fill(keys); }}, {[&] {
                           stepper.Step(*plain, keys);
                         }}},
                 earlier_steps);
  const Stats all = Must(plain->GetStats());
  const Stats kept = Must(ruled->GetStats());
  const auto share = [](uint64_t part, uint64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  return {{"seen_once", share(kept.keys_waiting, all.rows)},
          {"bytes", share(kept.tiers[0].bytes, all.tiers[0].bytes)},
          {"speedup", timings.Speedup(0, 1)},
          {"step_ms", timings.Median(0) * 1e3}};
}

// 20M rows on SSD and a tenth of them in memory. Another tenth, which no step asks for, expire.
Figures ExpiryOnSsd(State& state) {
  const char* const scale = std::getenv("EMBERTIER_BENCH_SCALE");
  const auto rows = static_cast<size_t>(20e6 * (scale != nullptr ? std::stod(scale) : 1));
  constexpr int64_t kExpiring = 1000;
  const test::TempDir folder;
  Config config = Trained();
  config.host.rows = rows / 10;
  config.ssd = SsdConfig{.path = folder.path()};
  config.expiry = {.after_steps = kExpiring / 2, .every_steps = kExpiring};
  const auto table = Must(Table::Open(config));
  std::vector<Key> keys(kBatch);
  std::vector<int64_t> steps(kBatch);
  const std::vector<float> values(kBatch * kDim);
  for (size_t rank = rows / kBatch * kBatch; rank > 0;) {
    for (size_t i = 0; i < kBatch; ++i) {
      keys[i] = KeyOfRank(--rank);
      steps[i] = rank % 10 == 9 ? 0 : kExpiring / 2;
    }
    Must(table->Upsert(keys, values, {.steps = steps}));
  }
  Must(table->Commit());

  KeySampler sampler(rows / 10 * 9, 1.05, 1);
  Stepper stepper;
  const auto draw = [&] {
    for (Key& key : keys) {
      const uint64_t rank = sampler.NextRank();
      key = KeyOfRank(rank + rank / 9);
    }
  };
  const Contender step{[&] { stepper.Step(*table, keys); }, draw};
  Must(table->SetStep(kExpiring / 2));
  const Timings before = Interleave(state, {step}, /*warm_ups=*/100);
  const double usual = before.Median(0);
  Must(table->SetStep(kExpiring - 1));
  const double expiring = Interleave(/*rounds=*/1, {step}, /*warm_ups=*/0).Median(0);
  Timings sweeping{{{}}};
  const double sweep = Seconds([&] {
    do {
      Must(table->SetStep(kExpiring));
      sweeping.seconds[0].push_back(Interleave(/*rounds=*/1, {step}, /*warm_ups=*/0).Median(0));
    } while (Internals::CoreOf(*table).expiry.pending());
  });
  const auto expired = static_cast<double>(Must(table->GetStats()).keys_expired);
  Must(table->Close({.commit = false}));
  return {{"median_ms", usual * 1e3},
          {"expiring_step", expiring / usual},
          {"median_in_sweep", sweeping.Median(0) / usual},
          {"worst_in_sweep", std::ranges::max(sweeping.seconds[0]) / usual},
          {"worst_before", std::ranges::max(before.seconds[0]) / usual},
          {"sweep_s", sweep},
          {"expired", expired / static_cast<double>(rows)}};
}

}  // namespace

void AddCases() {
  for (const int steps : {0, 400}) {
    AddCase(absl::StrCat("stream/admission/after", steps), 100,
            [=](State& state) { return Admission(state, steps); });
  }
  AddCase("stream/expiry/ssd", 101, ExpiryOnSsd);
}

}  // namespace embertier::bench
