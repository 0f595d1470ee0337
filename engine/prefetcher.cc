#include "engine/prefetcher.h"

#include <condition_variable>
#include <string>
#include <utility>
#include <vector>

#include "base/guarded.h"
#include "base/status.h"
#include "engine/owner.h"

namespace embertier {

class Prefetcher::Pending : public PendingPrefetch {
 public:
  explicit Pending(Keys keys) : keys_(std::move(keys)) {}

  absl::Status Wait() override {
    RETURN_IF_ERROR(owner_.Check());
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return done_; });
    return {code_, message_};
  }

  Keys TakeKeys() { return std::move(keys_); }

  void Finish(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    done_ = true;
    code_ = status.code();
    Attempt([&] { message_ = std::string(status.message()); });
    finished_.notify_all();
  }

 private:
  Owner owner_;
  Keys keys_;
  std::mutex mutex_;
  std::condition_variable finished_;
  bool done_ = false;
  absl::StatusCode code_ = absl::StatusCode::kOk;
  std::string message_;
};

Prefetcher::~Prefetcher() {
  {
    const std::lock_guard lock(mutex_);
    for (const auto& pending : queue_) pending->Finish(absl::OkStatus());
    queue_.clear();
  }
  job_.reset();
}

std::shared_ptr<PendingPrefetch> Prefetcher::Start(Keys keys) {
  constexpr size_t kMostQueued = 64;
  const bool empty = keys.empty();
  auto pending = std::make_shared<Pending>(std::move(keys));
  if (empty) {
    pending->Finish(absl::OkStatus());
    return pending;
  }
  const std::lock_guard lock(mutex_);
  if (queue_.size() == kMostQueued) {
    // The caller has long since passed that batch, and a prefetch is only a hint.
    queue_.front()->Finish(absl::OkStatus());
    queue_.pop_front();
  }
  queue_.push_back(pending);
  if (!job_) job_.emplace([this] { RunQueue(); });
  job_->Wake();
  return pending;
}

void Prefetcher::RunQueue() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    const std::shared_ptr<Pending> pending = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    pending->Finish(fetch_(pending->TakeKeys()));
    lock.lock();
  }
}

}  // namespace embertier
