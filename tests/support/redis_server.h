// Real Redis servers for tests and benchmarks. Failures throw, which fails the test.
#ifndef EMBERTIER_TESTS_SUPPORT_REDIS_SERVER_H_
#define EMBERTIER_TESTS_SUPPORT_REDIS_SERVER_H_

#include <sys/types.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "tests/support/files.h"

namespace embertier::test {

// A loopback port that the kernel hands to nobody else. It refuses connections until a server
// listens on it with SO_REUSEADDR.
class ReservedPort {
 public:
  // `with_bus` also reserves the port 10,000 above, on which a cluster's node listens too.
  explicit ReservedPort(bool with_bus = false);
  ~ReservedPort();
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;

  int number() const { return number_; }
  std::string text() const { return std::to_string(number_); }

 private:
  int socket_ = -1;
  int bus_socket_ = -1;
  int number_ = 0;
};

// A private server that dies with this object, or with the process. EMBERTIER_REDIS_SERVER names
// another binary than redis-server, such as valkey-server.
class RedisServer {
 public:
  enum class Data { kEmpty, kLastDump };

  // `arguments` are as on the server's command line: {"--maxclients", "64"}.
  explicit RedisServer(std::vector<std::string> arguments = {});
  ~RedisServer();
  RedisServer(const RedisServer&) = delete;
  RedisServer& operator=(const RedisServer&) = delete;

  int port() const { return port_.number(); }
  std::string url() const { return "redis://127.0.0.1:" + port_.text(); }

  // Writes the dump that Restart(Data::kLastDump) starts from.
  void Dump() const;
  // As in a crash. Returns once the server is gone.
  void Kill();
  // Kills the server if it runs, and starts it on the same port.
  void Restart(Data data = Data::kEmpty);

  // Runs one command on a new connection. Numbers come as text, and nil as "". An error throws.
  std::string Command(const std::vector<std::string>& words) const;
  // The same, for a reply that is an array; nested ones are flattened.
  std::vector<std::string> List(const std::vector<std::string>& words) const;
  // Runs a file with a command on each line. Tabs separate the words, which are escaped as in C.
  void Replay(const std::filesystem::path& commands) const;
  // One field of INFO, such as "connected_clients"; "" if there is none.
  std::string Info(std::string_view field) const;

 private:
  void Start();

  std::vector<std::string> arguments_;
  TempDir folder_;
  ReservedPort port_{/*with_bus=*/true};
  pid_t owner_ = getpid();
  pid_t server_ = 0;
  std::thread parent_;
};

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_REDIS_SERVER_H_
