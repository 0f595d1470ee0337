// Runs prefetches in the background, in order.
#ifndef EMBERTIER_ENGINE_PREFETCHER_H_
#define EMBERTIER_ENGINE_PREFETCHER_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "base/workers.h"
#include "embertier/table.h"

namespace embertier {

class Prefetcher {
 public:
  using Fetch = std::function<absl::Status()>;

  // Drops the prefetches that have not begun.
  ~Prefetcher();

  // `fetch` may be empty. `mark` tells the batch from others; a wrong match costs only speed.
  std::shared_ptr<PendingPrefetch> Start(Fetch fetch, uint64_t mark);

  // Whether any prefetch has yet to finish.
  bool busy() const { return unfinished_.load(std::memory_order_relaxed) != 0; }
  // Comes before a batch's lookup: drops its prefetch, or waits if that has begun. One that ran
  // late would read rows again, and count their use twice.
  void Settle(uint64_t mark);

 private:
  class Pending;

  using Queue = std::deque<std::shared_ptr<Pending>>;

  void Drop(const Queue::iterator& pending);
  void RunQueue();

  std::mutex mutex_;
  Queue queue_;
  std::shared_ptr<Pending> running_;
  std::atomic<size_t> unfinished_{0};
  std::optional<Job> job_;  // Made at the first prefetch.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_PREFETCHER_H_
