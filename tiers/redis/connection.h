// One socket to one server: TCP, TLS or Unix. Nothing here raises SIGPIPE.
#ifndef EMBERTIER_TIERS_REDIS_CONNECTION_H_
#define EMBERTIER_TIERS_REDIS_CONNECTION_H_

#include <poll.h>

#include <array>
#include <chrono>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "tiers/redis/resp.h"
#include "tiers/redis/url.h"

struct ssl_ctx_st;
struct ssl_st;

namespace embertier::redis {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

struct Tls {
  std::shared_ptr<ssl_ctx_st> context;  // Null without TLS.
  // A certificate is for this name, or for the host dialled: clusters announce bare addresses.
  std::string name;
};

absl::StatusOr<Tls> MakeTls(const RedisConfig& config, const Url& url);

// Returns when one of `sockets` is ready, a signal came or `deadline` has passed.
void Wait(std::span<pollfd> sockets, Clock::time_point deadline);

absl::Status TimedOut(Duration timeout);

// For one thread at a time. After an error from the socket it is never reusable.
class Connection {
 public:
  // Connects and logs in.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const Address& address, const Tls& tls,
                                                          const Login& login, Duration timeout);
  // Sends nothing, so a forked child may run it.
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // The bytes that wait to be sent.
  std::string& output() { return output_; }

  // From now on, Step fails once no byte has moved for `timeout`.
  void AllowSilence(Duration timeout) { deadline_ = Clock::now() + (timeout_ = timeout); }
  // Without waiting, sends what it can, and passes on each reply that has arrived. True if any byte
  // moved.
  absl::StatusOr<bool> Step(absl::FunctionRef<void(const Reply&)> take);
  // What to wait for when Step moved nothing, and until when.
  pollfd Interest() const;
  Clock::time_point deadline() const { return deadline_; }

  // One command, and its reply. `timeout` bounds each silence.
  absl::StatusOr<Reply> Call(const Words& command, Duration timeout);

  // For a connection whose replies can no longer be matched with commands.
  void Spoil() { spoiled_ = true; }
  bool spoiled() const { return spoiled_; }
  // Whether a connection that awaits no reply is still open.
  bool Alive() const;
  void Trim();

 private:
  Connection() = default;

  absl::Status Dial(const Address& address, Duration timeout);
  absl::Status DialOne(const void* address, size_t size, int family, Duration timeout);
  absl::Status StartTls(const Address& address, const Tls& tls, Duration timeout);
  absl::Status LogIn(const Login& login, Duration timeout);
  absl::StatusOr<bool> Exchange(absl::FunctionRef<void(const Reply&)> take);
  // These give the number of bytes moved, and 0 if the socket is not ready.
  absl::StatusOr<size_t> Send(std::string_view bytes);
  absl::StatusOr<size_t> Receive(std::span<char> room);
  absl::StatusOr<size_t> TlsResult(int result);

  int socket_ = -1;
  ssl_st* tls_ = nullptr;
  bool tls_wants_write_ = false;
  bool spoiled_ = false;
  Duration timeout_{};
  Clock::time_point deadline_;
  std::string output_;
  size_t sent_ = 0;  // Of `output_`, which is emptied once all is sent.
  Reader reader_;
  std::array<char, size_t{128} << 10> input_;
};

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_CONNECTION_H_
