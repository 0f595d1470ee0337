#include "tests/support/proxy.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"

namespace embertier::test {
namespace {

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(static_cast<uint16_t>(port)),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

void SendAtOnce(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

// -1 if nobody listens.
int Dial(int port) {
  const int server = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address = Loopback(port);
  SendAtOnce(server);
  if (connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    return server;
  }
  close(server);
  return -1;
}

// Empty at the end of the stream.
std::string Receive(int socket) {
  std::string bytes(size_t{64} << 10, '\0');
  ssize_t size = 0;
  do {
    size = recv(socket, bytes.data(), bytes.size(), 0);
  } while (size < 0 && errno == EINTR);
  bytes.resize(std::max<ssize_t>(size, 0));
  return bytes;
}

void SendAll(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    bytes.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

}  // namespace

Proxy::Proxy(int server_port)
    : listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)), server_port_(server_port) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof(address);
  if (bind(listener_, reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      getsockname(listener_, reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      listen(listener_, SOMAXCONN) != 0) {
    close(listener_);
    throw std::runtime_error("the proxy cannot listen");
  }
  port_ = ntohs(address.sin_port);
  acceptor_ = std::thread([this] { Accept(); });
}

Proxy::~Proxy() {
  shutdown(listener_, SHUT_RDWR);
  acceptor_.join();
  close(listener_);
  for (Link& link : links_) {
    std::unique_lock lock(mutex_);
    for (const int end : {link.client, link.server}) shutdown(end, SHUT_RDWR);
    lock.unlock();
    for (std::thread* thread : {&link.up, &link.down}) {
      if (thread->joinable()) thread->join();
    }
    for (const int end : {link.client, link.server}) close(end);
  }
}

void Proxy::Accept() {
  while (true) {
    const int client = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
    if (client < 0 && (errno == EINTR || errno == ECONNABORTED)) continue;
    if (client < 0) return;
    const std::lock_guard lock(mutex_);
    const int server = Dial(server_port_);
    if (server < 0) {
      close(client);
      continue;
    }
    SendAtOnce(client);
    Link* link =
        &links_.emplace_back(Link{.client = client, .server = server, .server_port = server_port_});
    link->up = std::thread([this, link] { CarryRequests(*link); });
    link->down = std::thread([this, link] { CarryReplies(*link); });
  }
}

void Proxy::CarryRequests(Link& link) {
  while (true) {
    const std::string bytes = Receive(link.client);
    std::unique_lock lock(mutex_);
    if (!hold_text_.empty() && bytes.find(hold_text_) != std::string::npos) {
      hold_text_.clear();
      link.holding = true;
    }
    const bool holding = link.holding;
    if (holding) link.held += bytes;
    lock.unlock();
    if (!holding && !bytes.empty()) Forward(link, bytes);
    if (!bytes.empty()) continue;
    if (!holding) shutdown(link.server, SHUT_WR);
    return;
  }
}

void Proxy::Forward(Link& link, std::string_view bytes) {
  std::unique_lock lock(mutex_);
  ++requests_;
  std::string_view before;
  if (const size_t at = failover_ ? bytes.find(failover_->first) : bytes.npos; at != bytes.npos) {
    before = bytes.substr(0, at);
    server_port_ = failover_->second;
    move_links_ = true;
    failover_.reset();
  }
  const int port = server_port_;
  const bool moving = link.moving = move_links_ && link.server_port != port;
  lock.unlock();
  SendAll(link.server, before);
  if (moving) {
    // The old server's last replies come first.
    shutdown(link.server, SHUT_WR);
    link.down.join();
    lock.lock();
    close(std::exchange(link.server, Dial(port)));
    link.server_port = port;
    link.moving = false;
    link.down = std::thread([this, &link] { CarryReplies(link); });
    lock.unlock();
  }
  SendAll(link.server, bytes.substr(before.size()));
}

void Proxy::CarryReplies(Link& link) {
  for (std::string bytes; !(bytes = Receive(link.server)).empty();) {
    std::unique_lock lock(mutex_);
    if (link.stalled) continue;
    if (!rewrite_.first.empty()) absl::StrReplaceAll({{rewrite_.first, rewrite_.second}}, &bytes);
    bool drop = false;
    if (faults_left_ > 0 && link.replied + bytes.size() > fault_bytes_) {
      --faults_left_;
      ++faults_;
      bytes.resize(fault_bytes_ - link.replied);
      drop = fault_ == Fault::kDrop;
      link.stalled = true;
    }
    link.replied += bytes.size();
    lock.unlock();
    SendAll(link.client, bytes);
    if (drop) break;
  }
  const std::lock_guard lock(mutex_);
  if (!link.moving) shutdown(link.client, SHUT_RDWR);
}

void Proxy::BreakReplies(Fault fault, size_t bytes, int times) {
  const std::lock_guard lock(mutex_);
  fault_ = fault;
  fault_bytes_ = bytes;
  faults_left_ = times;
  for (Link& link : links_) link.replied = 0;
}

int Proxy::faults() {
  const std::lock_guard lock(mutex_);
  return faults_;
}

size_t Proxy::requests() {
  const std::lock_guard lock(mutex_);
  return requests_;
}

void Proxy::HoldRequest(const std::string& text) {
  const std::lock_guard lock(mutex_);
  hold_text_ = text;
}

bool Proxy::holds() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(links_, &Link::holding);
}

bool Proxy::DeliverHeld() {
  std::unique_lock lock(mutex_);
  const auto link = std::ranges::find(links_, true, &Link::holding);
  if (link == links_.end()) return false;
  link->holding = false;
  const std::string held = std::move(link->held);
  lock.unlock();
  Forward(*link, held);
  // The server hangs up when it reads the end, after all that came before.
  shutdown(link->server, SHUT_WR);
  link->down.join();
  return true;
}

void Proxy::Retarget(int server_port) {
  const std::lock_guard lock(mutex_);
  server_port_ = server_port;
  move_links_ = false;
}

void Proxy::FailOver(int server_port, const std::string& text) {
  const std::lock_guard lock(mutex_);
  failover_ = {text, server_port};
}

void Proxy::RewriteReplies(const std::string& from, const std::string& to) {
  const std::lock_guard lock(mutex_);
  rewrite_ = {from, to};
}

}  // namespace embertier::test
