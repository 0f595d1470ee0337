// Routes requests to a standalone server, a cluster or the master that sentinels name.
#ifndef EMBERTIER_TIERS_REDIS_CLIENT_H_
#define EMBERTIER_TIERS_REDIS_CLIENT_H_

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "tiers/redis/commands.h"
#include "tiers/redis/connection.h"
#include "tiers/redis/errors.h"
#include "tiers/redis/keyspace.h"
#include "tiers/redis/sentinels.h"
#include "tiers/redis/url.h"

namespace embertier::redis {

// The error of a request whose incarnation has passed.
absl::Status Replaced();

// Repeats `attempt`, with back-off, while it fails in a way that is transient, for up to `timeout`
// after its first failure. Aborted means that it has learnt something, and is worth a try at once.
absl::Status Retry(Duration timeout, absl::FunctionRef<absl::Status()> attempt);

// The same for an `attempt` that gives a StatusOr.
auto RetryForValue(Duration timeout, const auto& attempt) {
  decltype(attempt()) result;
  Retry(timeout, [&] { return (result = attempt()).status(); }).IgnoreError();
  return result;
}

// Thread-safe. All tables of a process that have the same URL share one, and its connections.
class Client {
 public:
  static absl::StatusOr<std::shared_ptr<Client>> Get(const RedisConfig& config);

  // One try at the requests that are not done, following redirects. Gives the first error.
  // With `incarnation`, nothing is sent once that has passed; the status is then Replaced.
  absl::Status Run(Commands& commands, Duration timeout, std::optional<uint64_t> incarnation = {});
  // One try at one command. The reply has at least one word.
  absl::StatusOr<Words> Call(int slot, Words command, Duration timeout);

  // Rises when a server has restarted or a slot has another owner: writes may have been lost.
  uint64_t incarnation() const { return incarnation_.load(); }

  // One slot of each master, to reach it with a command that has no key.
  std::vector<int> SlotOfEachMaster();

  bool cluster() const { return cluster_; }
  // As in "cluster, TLS".
  std::string Detail() const;
  // Names the server in an error.
  absl::Status Explain(const absl::Status& status) const;
  // True in a forked child, where this client belongs to the parent.
  bool inherited() const;

 private:
  static constexpr uint16_t kNoOwner = UINT16_MAX;

  struct Node {
    Address address;
    uint64_t server = 0;                            // The ServerId last met at that address.
    std::vector<std::unique_ptr<Connection>> idle;  // Has room for all, so that a Loan can end.
    size_t lent = 0;
    uint64_t answers = 0;  // Connections that came back in good order.
    bool failed = false;   // Asked last about the cluster.
  };
  class Loan;

  Client(Url url, Tls tls);

  absl::Status Discover(Duration timeout);
  void FollowMaster(const Address& master);
  absl::Status AskCluster(Duration timeout);
  absl::Status TakeSlots(const Reply& reply, const Address& source);
  void SetOwners(std::vector<uint16_t> owners);
  // With the mutex held. Adds the node if it is new.
  size_t NodeAt(const Address& address);
  Address AddressOf(size_t node);

  absl::StatusOr<std::unique_ptr<Loan>> Borrow(size_t node, Duration timeout);
  absl::Status Connect(size_t node, Loan& loan, Duration timeout, uint64_t only_server = 0);
  absl::Status ConnectToMaster(size_t node, Loan& loan, Duration timeout);
  void Route(Commands& commands, const std::vector<size_t>& requests);
  void Round(Commands& commands, const std::vector<size_t>& requests, Duration timeout,
             std::optional<uint64_t> incarnation);

  const Url url_;
  const Tls tls_;
  const pid_t owner_;
  std::atomic<bool> discovered_{false};
  std::atomic<bool> cluster_{false};
  std::atomic<bool> stale_{false};  // The cluster's owners are worth asking for again.
  std::atomic<uint64_t> incarnation_{0};

  std::mutex mutex_;
  std::condition_variable returned_;
  std::deque<Node> nodes_;
  std::vector<uint16_t> owners_;  // The node of each slot.

  std::optional<Sentinels> sentinels_;  // Last, since its polling uses the rest.
};

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_CLIENT_H_
