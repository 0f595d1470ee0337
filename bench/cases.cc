#include "bench/cases.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>

namespace embertier::bench {
namespace {

double MedianOf(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Adds a round to `timings`, and gives the sum of its turns.
double Round(const std::vector<Contender>& contenders, Timings& timings) {
  timings.seconds.resize(contenders.size());
  double sum = 0;
  for (size_t i = 0; i < contenders.size(); ++i) {
    if (contenders[i].prepare) contenders[i].prepare();
    sum += timings.seconds[i].emplace_back(Seconds(contenders[i].run));
  }
  return sum;
}

}  // namespace

void AddCase(const std::string& name, int rounds, std::function<Figures(State&)> measure) {
  const auto run = [measure = std::move(measure)](State& state) {
    state.counters = measure(state);
  };
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->Iterations(rounds)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
}

void AddJointCases(const std::vector<std::string>& names, int rounds,
                   const std::function<std::vector<Figures>(State&)>& measure) {
  // Queues, so that each repetition of a case has a measurement of its own.
  const auto unreported = std::make_shared<std::vector<std::deque<Figures>>>(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    AddCase(names[i], rounds, [=](State& state) {
      std::deque<Figures>& own = (*unreported)[i];
      if (own.empty()) {
        const std::vector<Figures> all = measure(state);
        for (size_t j = 0; j < all.size(); ++j) (*unreported)[j].push_back(all[j]);
      } else {
        while (state.KeepRunning()) continue;
      }
      Figures figures = std::move(own.front());
      own.pop_front();
      return figures;
    });
  }
}

std::shared_ptr<void>& KeepOnly(const std::string& name) {
  static std::string kept_name;
  static std::shared_ptr<void> kept;
  if (std::exchange(kept_name, name) != name) kept.reset();
  return kept;
}

double Timings::Median(size_t contender) const { return MedianOf(seconds[contender]); }

double Timings::Total(size_t contender) const {
  return std::accumulate(seconds[contender].begin(), seconds[contender].end(), 0.0);
}

double Timings::Speedup(size_t contender, size_t peer) const {
  std::vector<double> ratios = seconds[peer];
  for (size_t round = 0; round < ratios.size(); ++round) ratios[round] /= seconds[contender][round];
  return MedianOf(ratios);
}

Timings Interleave(State& state, const std::vector<Contender>& contenders, int warm_ups) {
  Interleave(/*rounds=*/0, contenders, warm_ups);
  Timings timings;
  while (state.KeepRunning()) state.SetIterationTime(Round(contenders, timings));
  return timings;
}

Timings Interleave(int rounds, const std::vector<Contender>& contenders, int warm_ups) {
  Timings timings;
  Timings ignored;
  for (int round = -warm_ups; round < rounds; ++round) {
    Round(contenders, round < 0 ? ignored : timings);
  }
  return timings;
}

double Seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Must(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::_Exit(1);
}

}  // namespace embertier::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  embertier::bench::AddCases();
  benchmark::RunSpecifiedBenchmarks();
  embertier::bench::FreeShared();
  benchmark::ClearRegisteredBenchmarks();
  benchmark::Shutdown();
}
