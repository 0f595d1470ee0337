#include "tiers/redis/batch.h"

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
  Flow(Batch& batch, Lane& lane, Duration timeout)
      : batch_(batch), lane_(lane), timeout_(timeout), deadline_(Clock::now() + timeout) {}

  bool finished() const { return next_request_ == lane_.requests.size() && in_flight_.empty(); }
  Clock::time_point deadline() const { return deadline_; }
  pollfd Interest() const { return lane_.connection->Interest(); }

  // True if anything happened.
  bool Step() {
    if (lane_.connection->output().bytes().empty()) Fill();
    // Read before trying the socket, so that a pause of this process is no time-out.
    const bool late = Clock::now() >= deadline_;
    const absl::StatusOr<bool> moved =
        lane_.connection->Step([this](const Reply& reply) { Take(reply); });
    if (!moved.ok()) {
      Fail(moved.status());
    } else if (*moved) {
      deadline_ = Clock::now() + timeout_;
    } else if (late) {
      Fail(TimedOut(timeout_));
    } else {
      return false;
    }
    return true;
  }

 private:
  static constexpr size_t kAsking = SIZE_MAX;
  static constexpr size_t kWhichServer = SIZE_MAX - 1;

  struct Sent {
    size_t request;
    size_t command;
  };

  void Fill() {
    Buffer& output = lane_.connection->output();
    while (next_request_ < lane_.requests.size() && in_flight_.size() < kMostInFlight &&
           output.bytes().size() < kSendBytes) {
      const size_t index = lane_.requests[next_request_];
      Request& request = batch_.requests[index];
      if (next_command_ == 0) {
        asking_ = request.redirect && !request.redirect->permanent;
        request.redirect.reset();
        request.status = absl::OkStatus();
      }
      if (asking_) {
        output.AddCommand({"ASKING"});
        in_flight_.push_back({index, kAsking});
      }
      batch_.Encode(index, next_command_, output);
      in_flight_.push_back({index, next_command_});
      if (++next_command_ < request.commands) continue;
      next_command_ = 0;
      if (++next_request_ == lane_.requests.size() && batch_.watched) {
        output.AddCommand({"INFO", "server"});
        in_flight_.push_back({index, kWhichServer});
      }
    }
  }

  void Take(const Reply& reply) {
    if (in_flight_.empty()) return lane_.connection->Spoil();
    const auto [index, command] = in_flight_.front();
    in_flight_.pop_front();
    Request& request = batch_.requests[index];
    if (reply.type(0) == Reply::Type::kError) {
      if (request.status.ok()) request.redirect = RedirectIn(reply.text(0));
      request.status.Update(reply.ToStatus());
      // A demoted master: its name may lead to the new one by now.
      if (KindOfError(reply.text(0)) == "READONLY") lane_.connection->Spoil();
    } else if (command == kWhichServer) {
      lane_.server = ServerId(reply.text(0));
    } else if (command != kAsking) {
      request.status.Update(batch_.Decode(index, command, reply));
    }
  }

  void Fail(const absl::Status& status) {
    lane_.connection->Spoil();
    const auto fail = [&](size_t index) {
      batch_.requests[index].status = status;
      batch_.requests[index].redirect.reset();
    };
    for (const Sent& sent : in_flight_) {
      fail(sent.request);
      batch_.requests[sent.request].unanswered = true;
    }
    in_flight_.clear();
    while (next_request_ < lane_.requests.size()) fail(lane_.requests[next_request_++]);
  }

  Batch& batch_;
  Lane& lane_;
  Duration timeout_;
  Clock::time_point deadline_;
  size_t next_request_ = 0;
  size_t next_command_ = 0;
  bool asking_ = false;
  std::deque<Sent> in_flight_;
};

}  // namespace

void Commands::Add(int slot, Words command) {
  requests.push_back({.slot = slot});
  commands_.push_back(std::move(command));
  replies_.emplace_back();
}

void Commands::Encode(size_t request, size_t /*command*/, Buffer& output) {
  output.AddCommand(commands_[request]);
}

absl::Status Commands::Decode(size_t request, size_t /*command*/, const Reply& reply) {
  Words& words = replies_[request];
  words.clear();
  reply.Flatten(words);
  if (words.empty()) words.emplace_back();
  return {};
}

uint64_t ServerId(std::string_view info) {
  return std::hash<std::string>()(InfoField(info, "run_id")) | 1;
}

void Pump(Batch& batch, std::span<Lane> lanes, Duration timeout) {
  std::vector<Flow> flows;
  flows.reserve(lanes.size());
  for (Lane& lane : lanes) flows.emplace_back(batch, lane, timeout);

  std::vector<pollfd> sockets;
  while (true) {
    bool moved = false;
    Clock::time_point deadline = Clock::time_point::max();
    sockets.clear();
    for (Flow& flow : flows) {
      if (flow.finished()) continue;
      moved |= flow.Step();
      sockets.push_back(flow.Interest());
      deadline = std::min(deadline, flow.deadline());
    }
    if (sockets.empty()) return;
    if (!moved) Wait(sockets, deadline);
  }
}

}  // namespace embertier::redis
