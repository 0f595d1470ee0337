// Learns from the sentinels which server is the master.
#ifndef EMBERTIER_TIERS_REDIS_SENTINELS_H_
#define EMBERTIER_TIERS_REDIS_SENTINELS_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "tiers/redis/connection.h"
#include "tiers/redis/retrying_job.h"
#include "tiers/redis/url.h"

namespace embertier::redis {

// After SENTINEL FAILOVER the old master takes writes for ten seconds more, and breaks no
// connection. So each sentinel is polled in the background, and one that changes its answer is
// believed; one that is cut off keeps its old answer, and so draws nobody back. Polling is sooner
// than the +switch-master event, which waits for all other replicas. Thread-safe.
class Sentinels {
 public:
  // For a sentinel that is down not to hold up the next one for long.
  static constexpr Duration kShortTimeout{500};

  // `follow` is told each master that is believed, from any thread but one at a time.
  Sentinels(const Url& url, const Tls& tls, std::function<void(const Address&)> follow);
  ~Sentinels();
  Sentinels(const Sentinels&) = delete;
  Sentinels& operator=(const Sentinels&) = delete;

  // Believes the first that answers, starting with the one that was believed last, but not one that
  // only repeats an answer which another has overruled. Polling begins with the first call.
  absl::Status Ask(Duration timeout);
  // `master` is none. If it is the one believed, the next Ask takes another sentinel's word.
  void Doubt(const Address& master);

 private:
  struct Watch {
    Watch(Sentinels& owner, size_t index) : poller([&owner, index] { owner.Poll(index); }) {}

    std::optional<Address> answer;           // The last one. Needs the mutex.
    std::unique_ptr<Connection> connection;  // The poller's own.
    RetryingJob poller;
  };

  // Opens `connection` if it is null, and leaves it null after an error.
  absl::StatusOr<Address> Query(size_t index, std::unique_ptr<Connection>& connection,
                                Duration timeout) const;
  // True if it believes the answer.
  bool Hear(size_t index, const Address& master, bool asked);
  void Poll(size_t index);

  const Url& url_;
  const Tls& tls_;
  const std::function<void(const Address&)> follow_;
  std::atomic<size_t> first_{0};
  std::mutex mutex_;
  std::optional<Address> believed_;              // Nothing at first, and when in doubt.
  std::vector<std::unique_ptr<Watch>> watches_;  // One for each seed of the URL.
};

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_SENTINELS_H_
