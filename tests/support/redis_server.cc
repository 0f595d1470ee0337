#include "tests/support/redis_server.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <hiredis.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "tests/support/checks.h"

namespace embertier::test {
namespace {

bool HasEnded(pid_t child, int options) {
  siginfo_t info{};
  while (waitid(P_PID, child, &info, WEXITED | WNOWAIT | options) != 0) {
    if (errno != EINTR) return true;
  }
  return info.si_pid == child;
}

void Flatten(const redisReply& reply, std::vector<std::string>& items) {
  if (reply.type == REDIS_REPLY_ERROR) throw std::runtime_error(std::string(reply.str, reply.len));
  if (reply.type == REDIS_REPLY_ARRAY) {
    for (size_t i = 0; i < reply.elements; ++i) Flatten(*reply.element[i], items);
  } else if (reply.type == REDIS_REPLY_INTEGER) {
    items.push_back(std::to_string(reply.integer));
  } else {
    items.push_back(reply.type == REDIS_REPLY_NIL ? "" : std::string(reply.str, reply.len));
  }
}

std::vector<std::string> Exchange(redisContext& context, const std::vector<std::string>& words) {
  std::vector<const char*> starts;
  std::vector<size_t> sizes;
  for (const std::string& word : words) {
    starts.push_back(word.data());
    sizes.push_back(word.size());
  }
  const std::unique_ptr<void, void (*)(void*)> reply(
      redisCommandArgv(&context, static_cast<int>(words.size()), starts.data(), sizes.data()),
      freeReplyObject);
  if (!reply) throw std::runtime_error(words[0] + ": " + context.errstr);
  std::vector<std::string> items;
  Flatten(*static_cast<redisReply*>(reply.get()), items);
  return items;
}

// A socket bound to `port`, or -1. A `port` of 0 becomes a free one.
int Reserve(int& port) {
  const int reserved = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_port = htons(static_cast<uint16_t>(port)),
                      .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  const int on = 1;
  if (port > UINT16_MAX || bind(reserved, reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      getsockname(reserved, reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      setsockopt(reserved, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
    close(reserved);
    return -1;
  }
  port = ntohs(address.sin_port);
  return reserved;
}

}  // namespace

ReservedPort::ReservedPort(bool with_bus) {
  for (int tries = 0; tries < 1000; ++tries) {
    number_ = 0;
    socket_ = Reserve(number_);
    if (socket_ < 0) break;
    int bus = number_ + 10000;
    if (with_bus) bus_socket_ = Reserve(bus);
    if (!with_bus || bus_socket_ >= 0) return;
    close(socket_);
  }
  throw std::runtime_error("no free loopback port");
}

ReservedPort::~ReservedPort() {
  close(socket_);
  if (bus_socket_ >= 0) close(bus_socket_);
}

RedisServer::RedisServer(std::vector<std::string> arguments) : arguments_(std::move(arguments)) {
  Start();
}

RedisServer::~RedisServer() {
  if (getpid() == owner_) {
    Kill();
  } else if (parent_.joinable()) {
    parent_.detach();
  }
}

void RedisServer::Start() {
  const char* binary = std::getenv("EMBERTIER_REDIS_SERVER");
  if (binary == nullptr || *binary == '\0') binary = "redis-server";
  const std::string settings = folder_ / "redis.conf";
  const std::string log = folder_ / "log";
  WriteText(settings, "bind 127.0.0.1\nsave \"\"\nport " + port_.text() + "\ndir \"" +
                          folder_.path().string() + "\"\n");
  WriteText(log, "");
  std::vector<const char*> words = {binary, settings.c_str()};
  for (const std::string& argument : arguments_) words.push_back(argument.c_str());
  words.push_back(nullptr);

  // The death signal comes when the forking thread ends, so that thread outlives the server.
  std::promise<pid_t> forked;
  std::future<pid_t> server = forked.get_future();
  parent_ = std::thread([&, forked = std::move(forked)]() mutable {
    const pid_t child = fork();
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      const int output = open(log.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
      dup2(output, STDOUT_FILENO);
      dup2(output, STDERR_FILENO);
      if (getppid() == owner_) execvp(binary, const_cast<char**>(words.data()));
      _exit(127);
    }
    forked.set_value(child);
    if (child > 0) HasEnded(child, 0);
  });
  server_ = server.get();

  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (server_ > 0 && !HasEnded(server_, WNOHANG) &&
         std::chrono::steady_clock::now() < deadline) {
    const std::string text = ReadText(log);
    for (const char* ready : {"eady to accept connections", "Sentinel ID is"}) {
      if (text.find(ready) != std::string::npos) return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  Kill();
  throw std::runtime_error(std::string(binary) + " did not start; is it installed?\n" +
                           ReadText(log));
}

void RedisServer::Dump() const {
  // The save for a replica's first sync counts as running for a while after that.
  Eventually([&] { return Info("rdb_bgsave_in_progress") == "0"; });
  Command({"SAVE"});
}

void RedisServer::Kill() {
  if (server_ > 0) kill(server_, SIGKILL);
  if (parent_.joinable()) parent_.join();
  if (server_ > 0) waitpid(server_, nullptr, 0);
  server_ = 0;
}

void RedisServer::Restart(Data data) {
  Kill();
  if (data == Data::kEmpty) std::filesystem::remove(folder_ / "dump.rdb");
  Start();
}

std::vector<std::string> RedisServer::List(const std::vector<std::string>& words) const {
  const std::unique_ptr<redisContext, void (*)(redisContext*)> context(
      redisConnect("127.0.0.1", port()), redisFree);
  if (!context || context->err != 0) throw std::runtime_error("cannot reach " + url());
  redisSetTimeout(context.get(), {.tv_sec = 120});
  const auto password = std::ranges::find(arguments_, "--requirepass");
  if (password != arguments_.end()) Exchange(*context, {"AUTH", password[1]});
  return Exchange(*context, words);
}

std::string RedisServer::Command(const std::vector<std::string>& words) const {
  const std::vector<std::string> items = List(words);
  return items.empty() ? "" : items[0];
}

void RedisServer::Replay(const std::filesystem::path& commands) const {
  const std::string text = ReadText(commands);
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    std::vector<std::string> words;
    for (const absl::string_view word : absl::StrSplit(line, '\t')) {
      if (!absl::CUnescape(word, &words.emplace_back())) {
        throw std::runtime_error("a bad escape in " + commands.string());
      }
    }
    Command(words);
  }
}

std::string RedisServer::Info(std::string_view field) const {
  const std::string text = Command({"INFO", "all"});
  const size_t line = text.find("\n" + std::string(field) + ":");
  if (line == std::string::npos) return "";
  const size_t start = line + field.size() + 2;
  return text.substr(start, text.find('\r', start) - start);
}

}  // namespace embertier::test
