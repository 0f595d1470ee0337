#include "engine/prefetcher.h"

#include <algorithm>
#include <condition_variable>
#include <string>
#include <utility>

#include "base/guarded.h"
#include "base/status.h"
#include "engine/owner.h"

namespace embertier {

class Prefetcher::Pending : public PendingPrefetch {
 public:
  Pending(Fetch fetch, uint64_t mark) : fetch_(std::move(fetch)), mark_(mark) {}

  uint64_t mark() const { return mark_; }

  absl::Status Wait() override {
    RETURN_IF_ERROR(owner_.Check());
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return done_; });
    return {code_, message_};
  }

  // It holds the keys, which should not last as long as the handle.
  Fetch TakeFetch() { return std::exchange(fetch_, nullptr); }

  void Finish(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    done_ = true;
    code_ = status.code();
    Attempt([&] { message_ = std::string(status.message()); });
    finished_.notify_all();
  }

 private:
  Owner owner_;
  Fetch fetch_;
  uint64_t mark_;
  std::mutex mutex_;
  std::condition_variable finished_;
  bool done_ = false;
  absl::StatusCode code_ = absl::StatusCode::kOk;
  std::string message_;
};

Prefetcher::~Prefetcher() {
  {
    const std::lock_guard lock(mutex_);
    while (!queue_.empty()) Drop(queue_.begin());
  }
  job_.reset();
}

std::shared_ptr<PendingPrefetch> Prefetcher::Start(Fetch fetch, uint64_t mark) {
  constexpr size_t kMostQueued = 64;
  const bool empty = !fetch;
  auto pending = std::make_shared<Pending>(std::move(fetch), mark);
  if (empty) {
    pending->Finish(absl::OkStatus());
    return pending;
  }
  const std::lock_guard lock(mutex_);
  // The caller has long since passed that batch, and a prefetch is only a hint.
  if (queue_.size() == kMostQueued) Drop(queue_.begin());
  queue_.push_back(pending);
  ++unfinished_;
  if (!job_) job_.emplace([this] { RunQueue(); });
  job_->Wake();
  return pending;
}

void Prefetcher::Drop(const Queue::iterator& pending) {
  (*pending)->TakeFetch();
  (*pending)->Finish(absl::OkStatus());
  queue_.erase(pending);
  --unfinished_;
}

void Prefetcher::Settle(uint64_t mark) {
  std::unique_lock lock(mutex_);
  if (const std::shared_ptr<Pending> running = running_; running && running->mark() == mark) {
    lock.unlock();
    // The lookup will meet the same error, if it lasts.
    return running->Wait().IgnoreError();
  }
  const auto queued = std::ranges::find(queue_, mark, &Pending::mark);
  if (queued != queue_.end()) Drop(queued);
}

void Prefetcher::RunQueue() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    running_ = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    const absl::Status status = running_->TakeFetch()();
    running_->Finish(status);
    lock.lock();
    running_.reset();
    --unfinished_;
  }
}

}  // namespace embertier
