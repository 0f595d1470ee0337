#ifndef EMBERTIER_ENGINE_SNAPSHOT_BACKGROUND_H_
#define EMBERTIER_ENGINE_SNAPSHOT_BACKGROUND_H_

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "base/guarded.h"
#include "base/workers.h"

namespace embertier::snapshot {

// Runs file work beside the caller, one piece at a time. Destruction waits for a run in progress.
class Background {
 public:
  explicit Background(std::function<absl::Status()> work)
      : work_(std::move(work)), job_([this] { Run(); }) {}

  // Only after Wait.
  void Start() {
    {
      const std::lock_guard lock(mutex_);
      running_ = true;
    }
    job_.Wake();
  }

  // The first error stays.
  absl::Status Wait() {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [this] { return !running_; });
    return {code_, message_};
  }

 private:
  void Run() {
    const absl::Status status = Guarded(work_);
    const std::lock_guard lock(mutex_);
    if (code_ == absl::StatusCode::kOk) {
      code_ = status.code();
      message_ = std::string(status.message());
    }
    running_ = false;
    finished_.notify_all();
  }

  std::function<absl::Status()> work_;
  std::mutex mutex_;
  std::condition_variable finished_;
  bool running_ = false;
  absl::StatusCode code_ = absl::StatusCode::kOk;
  std::string message_;
  Job job_;
};

}  // namespace embertier::snapshot

#endif  // EMBERTIER_ENGINE_SNAPSHOT_BACKGROUND_H_
