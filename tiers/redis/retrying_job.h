#ifndef EMBERTIER_TIERS_REDIS_RETRYING_JOB_H_
#define EMBERTIER_TIERS_REDIS_RETRYING_JOB_H_

#include <unistd.h>

#include <chrono>
#include <functional>
#include <utility>

#include "base/guarded.h"
#include "base/workers.h"

namespace embertier::redis {

// A Job that is run again if it throws, that can be stopped before its owner's members go, and
// that a forked child leaves alone: the thread that it would wait for does not exist there.
class RetryingJob {
 public:
  explicit RetryingJob(std::function<void()> work)
      : work_(std::move(work)), job_(new Job([this] { Run(); })) {}
  ~RetryingJob() { Stop(); }
  RetryingJob(const RetryingJob&) = delete;
  RetryingJob& operator=(const RetryingJob&) = delete;

  // After Stop has begun, only the work itself may call this.
  void WakeAfter(std::chrono::milliseconds delay) {
    if (getpid() == owner_) job_->WakeAfter(delay);
  }

  // The pointer stays set while the job ends, because a run in progress may wake itself.
  void Stop() {
    if (getpid() == owner_) delete job_;
    job_ = nullptr;
  }

 private:
  static constexpr std::chrono::milliseconds kPause{100};

  void Run() {
    if (!Attempt(work_)) WakeAfter(kPause);
  }

  const pid_t owner_ = getpid();
  const std::function<void()> work_;
  Job* job_;
};

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_RETRYING_JOB_H_
