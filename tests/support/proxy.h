// A loopback TCP proxy that drops, stalls, delays, redirects and rewrites traffic on demand.
#ifndef EMBERTIER_TESTS_SUPPORT_PROXY_H_
#define EMBERTIER_TESTS_SUPPORT_PROXY_H_

#include <cstddef>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

namespace embertier::test {

class Proxy {
 public:
  enum class Fault { kDrop, kStall };

  // Forwards to that port of 127.0.0.1.
  explicit Proxy(int server_port);
  ~Proxy();
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;

  int port() const { return port_; }
  std::string url() const { return "redis://127.0.0.1:" + std::to_string(port_); }

  // The next `times` connections to carry `bytes` of replies from now on meet `fault` right there.
  void BreakReplies(Fault fault, size_t bytes, int times);
  void Heal() { BreakReplies(Fault::kDrop, 0, 0); }
  int faults();
  // How often clients have sent something.
  size_t requests();

  // The next connection to send `text` has that, and all it sends later, kept from the server.
  void HoldRequest(const std::string& text);
  bool holds();
  // Sends what was held, though its client may be long gone, and returns once the server has run
  // it. False if nothing was held.
  bool DeliverHeld();

  // New connections go to `server_port`, as when a name comes to stand for another server.
  void Retarget(int server_port);
  // Open ones do too, with no break: from the next command that starts with `text` on, or at once.
  void FailOver(int server_port, const std::string& text = "");

  // Each `from` in a reply becomes `to`. Inside a bulk string, they must be of one length.
  void RewriteReplies(const std::string& from, const std::string& to);

 private:
  struct Link {
    int client = -1;
    int server = -1;
    int server_port = 0;
    bool moving = false;
    size_t replied = 0;
    bool stalled = false;
    bool holding = false;
    std::string held;
    std::thread up;
    std::thread down;
  };

  void Accept();
  void CarryRequests(Link& link);
  void CarryReplies(Link& link);
  void Forward(Link& link, std::string_view bytes);

  int listener_;
  int port_ = 0;

  std::mutex mutex_;
  std::list<Link> links_;
  int server_port_;
  bool move_links_ = false;
  std::optional<std::pair<std::string, int>> failover_;  // The text that it waits for, and a port.
  std::pair<std::string, std::string> rewrite_;
  Fault fault_ = Fault::kDrop;
  size_t fault_bytes_ = 0;
  int faults_left_ = 0;
  int faults_ = 0;
  size_t requests_ = 0;
  std::string hold_text_;
  std::thread acceptor_;
};

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_PROXY_H_
