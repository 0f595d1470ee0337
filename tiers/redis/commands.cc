#include "tiers/redis/commands.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>

#include "tiers/redis/errors.h"

namespace embertier::redis {
namespace {

constexpr size_t kSendBytes = size_t{64} << 10;
// Bounds the replies that a server must hold for us, while keeping a long link full.
constexpr size_t kMostInFlight = 256;

// From "MOVED 3999 127.0.0.1:6381", or the same with ASK.
std::optional<Request::Redirect> RedirectIn(std::string_view error) {
  const bool permanent = error.starts_with("MOVED ");
  if (!permanent && !error.starts_with("ASK ")) return std::nullopt;
  const std::string_view address = error.substr(error.rfind(' ') + 1);
  const size_t colon = address.rfind(':');
  const int port = NumberIn<int>(address.substr(colon + 1));
  if (colon == std::string_view::npos || port <= 0) return std::nullopt;
  return Request::Redirect{{std::string(address.substr(0, colon)), port}, permanent};
}

class Flow {
 public:
  Flow(Commands& commands, Target& target) : commands_(commands), target_(target) {}

  bool finished() const { return next_request_ == target_.requests.size() && in_flight_.empty(); }
  Connection& connection() const { return *target_.connection; }

  // True if anything happened.
  bool Step() {
    if (connection().output().empty()) Fill();
    const absl::StatusOr<bool> moved =
        connection().Step([this](const Reply& reply) { Take(reply); });
    if (!moved.ok()) Fail(moved.status());
    return moved.value_or(true);
  }

 private:
  static constexpr size_t kAsking = SIZE_MAX;
  static constexpr size_t kWhichServer = SIZE_MAX - 1;

  struct Sent {
    size_t request;
    size_t command;
  };

  void Fill() {
    std::string& output = connection().output();
    while (next_request_ < target_.requests.size() && in_flight_.size() < kMostInFlight &&
           output.size() < kSendBytes) {
      const size_t index = target_.requests[next_request_];
      Request& request = commands_.requests[index];
      if (next_command_ == 0) {
        asking_ = request.redirect && !request.redirect->permanent;
        request.redirect.reset();
        request.status = absl::OkStatus();
      }
      if (asking_) {
        AppendCommand(output, {"ASKING"});
        in_flight_.push_back({index, kAsking});
      }
      commands_.Encode(index, next_command_, output);
      in_flight_.push_back({index, next_command_});
      if (++next_command_ < request.commands) continue;
      next_command_ = 0;
      if (++next_request_ == target_.requests.size() && commands_.watched) {
        AppendCommand(output, {"INFO", "server"});
        in_flight_.push_back({index, kWhichServer});
      }
    }
  }

  void Take(const Reply& reply) {
    if (in_flight_.empty()) return connection().Spoil();
    const auto [index, command] = in_flight_.front();
    in_flight_.pop_front();
    Request& request = commands_.requests[index];
    if (reply.type(0) == Reply::Type::kError) {
      if (request.status.ok()) request.redirect = RedirectIn(reply.text(0));
      request.status.Update(reply.ToStatus());
      // A demoted master: its name may lead to the new one by now.
      if (KindOfError(reply.text(0)) == "READONLY") connection().Spoil();
    } else if (command == kWhichServer) {
      target_.server = ServerId(reply.text(0));
    } else if (command != kAsking) {
      request.status.Update(commands_.Decode(index, command, reply));
    }
  }

  void Fail(const absl::Status& status) {
    for (const Sent& sent : in_flight_) {
      commands_.requests[sent.request].Fail(status);
      commands_.requests[sent.request].unanswered = true;
    }
    in_flight_.clear();
    while (next_request_ < target_.requests.size()) {
      commands_.requests[target_.requests[next_request_++]].Fail(status);
    }
  }

  Commands& commands_;
  Target& target_;
  size_t next_request_ = 0;
  size_t next_command_ = 0;
  bool asking_ = false;
  std::deque<Sent> in_flight_;
};

}  // namespace

void Commands::Encode(size_t request, size_t /*command*/, std::string& output) {
  AppendCommand(output, requests[request].words);
}

absl::Status Commands::Decode(size_t request, size_t /*command*/, const Reply& reply) {
  requests[request].reply = reply.Flatten();
  return {};
}

uint64_t ServerId(std::string_view info) {
  return std::hash<std::string>()(InfoField(info, "run_id")) | 1;
}

void Pump(Commands& commands, std::span<Target> targets, Duration timeout) {
  std::vector<Flow> flows;
  flows.reserve(targets.size());
  for (Target& target : targets) {
    target.connection->AllowSilence(timeout);
    flows.emplace_back(commands, target);
  }

  std::vector<pollfd> sockets;
  while (true) {
    bool moved = false;
    Clock::time_point deadline = Clock::time_point::max();
    sockets.clear();
    for (Flow& flow : flows) {
      if (flow.finished()) continue;
      moved |= flow.Step();
      sockets.push_back(flow.connection().Interest());
      deadline = std::min(deadline, flow.connection().deadline());
    }
    if (sockets.empty()) return;
    if (!moved) Wait(sockets, deadline);
  }
}

}  // namespace embertier::redis
