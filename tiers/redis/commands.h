// Commands that are pipelined to several servers at once.
#ifndef EMBERTIER_TIERS_REDIS_COMMANDS_H_
#define EMBERTIER_TIERS_REDIS_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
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

  void Fail(const absl::Status& cause) {
    status = cause;
    redirect.reset();
  }

  int slot = 0;
  size_t commands = 1;
  Words words;
  bool done = false;  // Set by its owner, to leave it out of the next run.

  // What became of it in the last run.
  absl::Status status;
  Words reply;
  bool unanswered = false;  // It was sent, so it may have run, or may run yet.
  size_t node = 0;
  // In a watched run, the ServerId of the process that ran it; 0 if that changed on the way.
  uint64_t server = 0;
  std::optional<Redirect> redirect;
};

// Commands are encoded only as the socket takes them, while the server works on earlier ones. They
// and their replies are text, unless a subclass does the encoding and decoding.
class Commands {
 public:
  virtual ~Commands() = default;

  void Add(int slot, Words words) { requests.push_back({.slot = slot, .words = std::move(words)}); }
  // Has at least one word, once the request has succeeded.
  Words& reply(size_t request) { return requests[request].reply; }

  virtual void Encode(size_t request, size_t command, std::string& output);
  // Called for the replies that are not errors.
  virtual absl::Status Decode(size_t request, size_t command, const Reply& reply);

  std::vector<Request> requests;
  // A proxy may keep a connection open while it turns to another server. A watched run ends by
  // asking each connection which server it has reached.
  bool watched = false;
};

// Tells server processes apart, by their reply to INFO.
uint64_t ServerId(std::string_view info);

// The requests that go to one server.
struct Target {
  Connection* connection = nullptr;
  std::vector<size_t> requests;
  uint64_t server = 0;  // The one that answered last in a watched run, if it got that far.
};

// Drives all connections together until each request has its status. One fails after `timeout` of
// silence. A request that carries a redirect that is not permanent is sent with ASKING.
void Pump(Commands& commands, std::span<Target> targets, Duration timeout);

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_COMMANDS_H_
