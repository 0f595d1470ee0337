#ifndef EMBERTIER_ENGINE_CHECKPOINT_LAST_CHECKPOINT_H_
#define EMBERTIER_ENGINE_CHECKPOINT_LAST_CHECKPOINT_H_

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>

#include "embertier/stats.h"

namespace embertier {

// The newest commit or save, for the stats. Safe to call from many threads.
class LastCheckpoint {
 public:
  using Clock = std::chrono::system_clock;

  void Set(int64_t step, Clock::time_point time = Clock::now()) {
    const std::lock_guard lock(mutex_);
    step_ = step;
    time_ = time;
  }

  std::optional<CheckpointStats> Describe() const {
    const std::lock_guard lock(mutex_);
    if (!step_) return std::nullopt;
    const std::chrono::duration<double> age = Clock::now() - time_;
    return CheckpointStats{*step_, std::max(age.count(), 0.0)};
  }

 private:
  mutable std::mutex mutex_;
  std::optional<int64_t> step_;
  Clock::time_point time_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_LAST_CHECKPOINT_H_
