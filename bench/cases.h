// A case is a benchmark whose iteration is a round: one turn of each contender. Only ratios of
// adjacent turns survive a noisy machine, so the figures are counters, and the time is a round's.
#ifndef EMBERTIER_BENCH_CASES_H_
#define EMBERTIER_BENCH_CASES_H_

#include <benchmark/benchmark.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace embertier::bench {

using benchmark::State;
using Figures = benchmark::UserCounters;

// Each program defines this. It sets nothing up: a case does, when it runs.
void AddCases();

void AddCase(const std::string& name, int rounds, std::function<Figures(State&)> measure);
// Cases that are measured in the same rounds, so the first to run shows the time of all.
void AddJointCases(const std::vector<std::string>& names, int rounds,
                   const std::function<std::vector<Figures>(State&)>& measure);

// One set-up may outlive its case. This frees it unless it is called `name`, and gives its place.
std::shared_ptr<void>& KeepOnly(const std::string& name);
inline void FreeShared() { KeepOnly(""); }

// A set-up for consecutive cases that ask for the same `name`. The first of them makes it.
template <typename T, typename... Args>
T& Shared(const std::string& name, Args&&... args) {
  std::shared_ptr<void>& kept = KeepOnly(name);
  if (!kept) kept = std::make_shared<T>(std::forward<Args>(args)...);
  return *static_cast<T*>(kept.get());
}

struct Contender {
  std::function<void()> run;           // One turn; timed.
  std::function<void()> prepare = {};  // Before each turn; not timed.
};

struct Timings {
  std::vector<std::vector<double>> seconds;  // [contender][round]

  double Median(size_t contender) const;
  double Total(size_t contender) const;
  // The median over rounds of how many times faster `contender` was than `peer`.
  double Speedup(size_t contender, size_t peer) const;
};

// The case's own rounds, after `warm_ups` that do not count.
Timings Interleave(State& state, const std::vector<Contender>& contenders, int warm_ups = 1);
// Rounds beside those.
Timings Interleave(int rounds, const std::vector<Contender>& contenders, int warm_ups = 1);
double Seconds(const std::function<void()>& work);

// Ends the program on an error.
void Must(const absl::Status& status);

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace embertier::bench

#endif  // EMBERTIER_BENCH_CASES_H_
