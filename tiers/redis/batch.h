// Commands that are pipelined to several servers at once.
#ifndef EMBERTIER_TIERS_REDIS_BATCH_H_
#define EMBERTIER_TIERS_REDIS_BATCH_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "tiers/redis/connection.h"
#include "tiers/redis/resp.h"

namespace embertier::redis {

// Commands for one hash slot. They run in order on one connection, and are repeated as a whole.
struct Request {
  struct Redirect {
    Address to;      // An empty host is that of the node that sent it.
    bool permanent;  // MOVED, not ASK.
  };

  int slot = 0;
  size_t commands = 1;
  bool done = false;  // Set by the owner of the batch, to leave it out of the next run.

  // What became of it in the last run.
  absl::Status status;
  bool unanswered = false;  // It was sent, so it may have run, or may run yet.
  size_t node = 0;
  // In a watched batch, the ServerId of the process that ran it; 0 if that changed on the way.
  uint64_t server = 0;
  std::optional<Redirect> redirect;
};

// Commands are encoded only as the socket takes them, while the server works on earlier ones.
class Batch {
 public:
  virtual ~Batch() = default;

  virtual void Encode(size_t request, size_t command, Buffer& output) = 0;
  // Called for the replies that are not errors.
  virtual absl::Status Decode(size_t request, size_t command, const Reply& reply) = 0;

  std::vector<Request> requests;
  // A proxy may keep a connection open while it turns to another server. A watched batch ends by
  // asking each connection which server it has reached.
  bool watched = false;
};

// Requests of one command each, with their replies as text.
class Commands : public Batch {
 public:
  void Add(int slot, Words command);
  // Has at least one word, once the request has succeeded.
  const Words& reply(size_t request) const { return replies_[request]; }

  void Encode(size_t request, size_t command, Buffer& output) override;
  absl::Status Decode(size_t request, size_t command, const Reply& reply) override;

 private:
  std::vector<Words> commands_;
  std::vector<Words> replies_;
};

// Tells server processes apart, by their reply to INFO.
uint64_t ServerId(std::string_view info);

// The requests that go to one server.
struct Lane {
  Connection* connection = nullptr;
  std::vector<size_t> requests;
  uint64_t server = 0;  // The one that answered last in a watched batch, if it got that far.
};

// Drives all lanes together until each request has its status. A lane fails after `timeout` of
// silence. A request that carries a redirect that is not permanent is sent with ASKING.
void Pump(Batch& batch, std::span<Lane> lanes, Duration timeout);

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_BATCH_H_
