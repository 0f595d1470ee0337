// Runs prefetches in the background, in order.
#ifndef EMBERTIER_ENGINE_PREFETCHER_H_
#define EMBERTIER_ENGINE_PREFETCHER_H_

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

  std::shared_ptr<PendingPrefetch> Start(Keys keys);

 private:
  class Pending;

  void RunQueue();

  Fetch fetch_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Pending>> queue_;
  std::optional<Job> job_;  // Made at the first prefetch.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_PREFETCHER_H_
