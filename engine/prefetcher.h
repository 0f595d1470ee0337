// Runs prefetches in the background, in order.
#ifndef EMBERTIER_ENGINE_PREFETCHER_H_
#define EMBERTIER_ENGINE_PREFETCHER_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/workers.h"
#include "embertier/table.h"
#include "kernels/keys.h"

namespace embertier {

class Prefetcher {
 public:
  // The keys of each size class.
  using Keys = std::vector<KeyList>;
  using Fetch = std::function<absl::Status(const Keys&)>;

  explicit Prefetcher(Fetch fetch) : fetch_(std::move(fetch)) {}
  // Drops the prefetches that have not begun.
  ~Prefetcher();

  // `mark` tells the batch from others. A wrong match costs only speed.
  std::shared_ptr<PendingPrefetch> Start(Keys keys, uint64_t mark);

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

  Fetch fetch_;
  std::mutex mutex_;
  Queue queue_;
  std::shared_ptr<Pending> running_;
  std::atomic<size_t> unfinished_{0};
  std::optional<Job> job_;  // Made at the first prefetch.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_PREFETCHER_H_
