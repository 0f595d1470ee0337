#include "tiers/redis/client.h"

#include <unistd.h>

#include <algorithm>
#include <exception>
#include <map>
#include <thread>
#include <utility>

#include "base/process_lock.h"
#include "base/status.h"

namespace embertier::redis {
namespace {

// A server has one thread, which a few pipelines keep busy.
constexpr size_t kConnectionsPerNode = 16;
constexpr int kMostRedirects = 5;
constexpr int kMostQuickRetries = 8;

// The client that this process has for `config`; if there is none, `made` becomes it.
std::shared_ptr<Client> Share(const RedisConfig& config, const std::shared_ptr<Client>& made) {
  // A forked child finds none of its parent's.
  const Words key = {std::to_string(getpid()), config.url, config.tls_ca, config.tls_cert,
                     config.tls_key};
  const ProcessLock lock;
  static auto* const clients = new std::map<Words, std::weak_ptr<Client>>;
  std::erase_if(*clients, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Client>& entry = (*clients)[key];
  if (std::shared_ptr<Client> known = entry.lock()) return known;
  entry = made;
  return made;
}

}  // namespace

absl::Status Replaced() { return absl::AbortedError("a server was restarted or replaced"); }

absl::Status Retry(Duration timeout, absl::FunctionRef<absl::Status()> attempt) {
  absl::Status status = attempt();
  const Clock::time_point deadline = Clock::now() + timeout;
  Duration pause(0);
  for (int quick = 0; IsTransient(status) || absl::IsAborted(status); status = attempt()) {
    if (absl::IsAborted(status) && ++quick <= kMostQuickRetries) continue;
    if (Clock::now() + pause > deadline) break;
    std::this_thread::sleep_for(pause);
    pause = std::clamp(2 * pause, Duration(5), Duration(250));
  }
  return status;
}

// One of a node's connections, or the right to open it.
class Client::Loan {
 public:
  Loan(Client& client, Node& node) : client_(client), node_(node) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  ~Loan() {
    // An exception may have left commands unsent, or replies unread.
    const bool good =
        connection && !connection->spoiled() && std::uncaught_exceptions() == exceptions_;
    if (good) connection->Trim();
    if (!good) client_.stale_ = true;
    const std::lock_guard lock(client_.mutex_);
    --node_.lent;
    node_.failed = !good;
    if (good) {
      ++node_.answers;
      // The address may have led to another server meanwhile.
      if (server == node_.server) node_.idle.push_back(std::move(connection));
    } else {
      // The others would most likely each cost a time-out of their own.
      node_.idle.clear();
    }
    client_.returned_.notify_all();
  }

  // Notes which server is at the connection's other end.
  void Meet(uint64_t met) {
    server = met;
    const std::lock_guard lock(client_.mutex_);
    if (node_.server != 0 && node_.server != met) {
      ++client_.incarnation_;
      node_.idle.clear();
    }
    node_.server = met;
  }

  std::unique_ptr<Connection> connection;
  uint64_t server = 0;

 private:
  Client& client_;
  Node& node_;
  const int exceptions_ = std::uncaught_exceptions();
};

Client::Client(Url url, Tls tls)
    : url_(std::move(url)), tls_(std::move(tls)), owner_(getpid()), owners_(kSlots, kNoOwner) {
  if (url_.master.empty()) return;
  sentinels_.emplace(url_, tls_, [this](const Address& master) { FollowMaster(master); });
}

absl::StatusOr<std::shared_ptr<Client>> Client::Get(const RedisConfig& config) {
  ASSIGN_OR_RETURN(Url url, ParseUrl(config.url));
  if (config.timeout <= Duration(0) || config.timeout > std::chrono::hours(24 * 365)) {
    return absl::InvalidArgumentError("the Redis timeout must be between 1 ms and a year");
  }
  std::shared_ptr<Client> client = Share(config, nullptr);
  if (!client) {
    ASSIGN_OR_RETURN(Tls tls, MakeTls(config, url));
    const std::shared_ptr<Client> made(new Client(std::move(url), std::move(tls)));
    client = Share(config, made);
  }
  if (!client->discovered_) RETURN_IF_ERROR(client->Explain(client->Discover(config.timeout)));
  client->discovered_ = true;
  return client;
}

bool Client::inherited() const { return getpid() != owner_; }

std::string Client::Detail() const {
  const char* kind = cluster_ ? "cluster" : sentinels_ ? "sentinel" : "standalone";
  return absl::StrCat(kind, url_.tls ? ", TLS" : "");
}

absl::Status Client::Explain(const absl::Status& status) const {
  return status.ok() ? status : Within("Redis at " + url_.printable, status);
}

size_t Client::NodeAt(const Address& address) {
  const auto node = std::ranges::find(nodes_, address, &Node::address);
  if (node != nodes_.end()) return node - nodes_.begin();
  Node added{.address = address};
  added.idle.reserve(kConnectionsPerNode);
  nodes_.push_back(std::move(added));
  return nodes_.size() - 1;
}

Address Client::AddressOf(size_t node) {
  const std::lock_guard lock(mutex_);
  return nodes_[node].address;
}

void Client::SetOwners(std::vector<uint16_t> owners) {
  const std::lock_guard lock(mutex_);
  bool changed = false;
  std::vector<bool> serves(nodes_.size());
  for (int slot = 0; slot < kSlots; ++slot) {
    if (owners[slot] == kNoOwner) owners[slot] = owners_[slot];
    if (owners[slot] != kNoOwner) serves[owners[slot]] = true;
    changed |= owners_[slot] != kNoOwner && owners_[slot] != owners[slot];
  }
  if (changed) ++incarnation_;
  owners_ = std::move(owners);
  for (size_t node = 0; node < nodes_.size(); ++node) {
    if (!serves[node]) nodes_[node].idle.clear();
  }
}

void Client::FollowMaster(const Address& master) {
  std::unique_lock lock(mutex_);
  const size_t node = NodeAt(master);
  lock.unlock();
  SetOwners(std::vector<uint16_t>(kSlots, node));
}

std::vector<int> Client::SlotOfEachMaster() {
  const std::lock_guard lock(mutex_);
  std::vector<bool> seen(nodes_.size());
  std::vector<int> slots;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (owners_[slot] == kNoOwner || seen[owners_[slot]]) continue;
    seen[owners_[slot]] = true;
    slots.push_back(slot);
  }
  return slots;
}

absl::Status Client::Discover(Duration timeout) {
  absl::Status status;
  if (sentinels_) {
    status = sentinels_->Ask(std::min(timeout, Sentinels::kShortTimeout));
    return absl::IsDeadlineExceeded(status) ? sentinels_->Ask(timeout) : status;
  }
  std::unique_lock lock(mutex_);
  for (const Address& seed : url_.seeds) NodeAt(seed);
  for (const Address& seed : url_.seeds) {
    const size_t node = NodeAt(seed);
    lock.unlock();
    status = Borrow(node, timeout).status();
    if (status.ok()) break;
    lock.lock();
  }
  RETURN_IF_ERROR(status);
  if (cluster_) return AskCluster(timeout);
  if (url_.seeds.size() > 1) {
    return absl::InvalidArgumentError("the URL has several hosts, but they are not a cluster");
  }
  SetOwners(std::vector<uint16_t>(kSlots, 0));
  return {};
}

absl::Status Client::AskCluster(Duration timeout) {
  std::vector<size_t> order;
  {
    const std::lock_guard lock(mutex_);
    for (const bool failed : {false, true}) {
      for (size_t node = 0; node < nodes_.size(); ++node) {
        if (nodes_[node].failed == failed) order.push_back(node);
      }
    }
  }
  const auto ask = [&](size_t node) -> absl::Status {
    ASSIGN_OR_RETURN(const auto loan, Borrow(node, timeout));
    ASSIGN_OR_RETURN(const Reply slots, loan->connection->Call({"CLUSTER", "SLOTS"}, timeout));
    return TakeSlots(slots, AddressOf(node));
  };
  const Clock::time_point deadline = Clock::now() + timeout;
  absl::Status status;
  for (const size_t node : order) {
    status = ask(node);
    if (status.ok() || Clock::now() >= deadline) break;
  }
  return status;
}

// Each range is [first slot, last slot, master, replicas...], and each node [host, port, ...].
absl::Status Client::TakeSlots(const Reply& reply, const Address& source) {
  const auto is_array = [&](size_t i, int64_t least) {
    return reply.type(i) == Reply::Type::kArray && reply.number(i) >= least;
  };
  if (!is_array(0, 1)) return absl::UnavailableError("the cluster has no slots assigned");
  std::vector<uint16_t> owners(kSlots, kNoOwner);
  for (size_t range = 1; range < reply.size(); range = reply.After(range)) {
    if (!is_array(range, 3)) return UnexpectedReply("CLUSTER SLOTS");
    const int64_t first = reply.number(range + 1);
    const int64_t last = reply.number(range + 2);
    if (first < 0 || first > last || last >= kSlots) return UnexpectedReply("CLUSTER SLOTS");
    const std::lock_guard lock(mutex_);
    // Replicas are noted too: one of them will know more once its master is gone.
    for (size_t i = range + 3, end = reply.After(range); i < end; i = reply.After(i)) {
      if (!is_array(i, 2) || reply.number(i + 2) <= 0) continue;
      const std::string host(reply.text(i + 1));
      const size_t node =
          NodeAt({host.empty() ? source.host : host, static_cast<int>(reply.number(i + 2))});
      if (i == range + 3) std::fill(owners.begin() + first, owners.begin() + last + 1, node);
    }
  }
  SetOwners(std::move(owners));
  return {};
}

absl::StatusOr<std::unique_ptr<Client::Loan>> Client::Borrow(size_t node, Duration timeout) {
  std::unique_lock lock(mutex_);
  Node& lender = nodes_[node];
  // Waiting in line is no time-out as long as the server answers others.
  while (lender.lent == kConnectionsPerNode) {
    const uint64_t answers = lender.answers;
    if (!returned_.wait_for(lock, timeout, [&] { return lender.lent < kConnectionsPerNode; }) &&
        lender.answers == answers) {
      return TimedOut(timeout);
    }
  }
  auto loan = std::make_unique<Loan>(*this, lender);
  ++lender.lent;
  while (!lender.idle.empty()) {
    loan->connection = std::move(lender.idle.back());
    lender.idle.pop_back();
    loan->server = lender.server;
    lock.unlock();
    if (loan->connection->Alive()) return loan;
    loan->connection.reset();
    lock.lock();
  }
  lock.unlock();
  RETURN_IF_ERROR(sentinels_ ? ConnectToMaster(node, *loan, timeout)
                             : Connect(node, *loan, timeout));
  return loan;
}

absl::Status Client::Connect(size_t node, Loan& loan, Duration timeout, uint64_t only_server) {
  ASSIGN_OR_RETURN(auto connection, Connection::Open(AddressOf(node), tls_, url_.login, timeout));
  ASSIGN_OR_RETURN(const Reply reply, connection->Call({"INFO"}, timeout));
  const std::string_view info = reply.text(0);
  // Valkey has a name of its own for this field.
  if (InfoField(info, "redis_mode") == "sentinel" || InfoField(info, "server_mode") == "sentinel") {
    return absl::InvalidArgumentError(
        "this is a sentinel; write the URL as in redis+sentinel://host:26379/mymaster");
  }
  // ROLE would say the same, but counts as @dangerous.
  if (sentinels_ && InfoField(info, "role") != "master") {
    return absl::UnavailableError("the server that the sentinels name is not a master yet");
  }
  if (only_server != 0 && only_server != ServerId(info)) return Replaced();
  if (InfoField(info, "cluster_enabled") == "1") cluster_ = true;

  loan.connection = std::move(connection);
  loan.Meet(ServerId(info));
  return {};
}

// Each new connection starts with the sentinels: an old master that has restarted says that it is
// a master, until they tell it otherwise.
absl::Status Client::ConnectToMaster(size_t node, Loan& loan, Duration timeout) {
  absl::Status asked = sentinels_->Ask(std::min(timeout, Sentinels::kShortTimeout));
  std::unique_lock lock(mutex_);
  if (owners_[0] != node) return Replaced();
  const uint64_t known = nodes_[node].server;
  lock.unlock();
  // With no word from them, only the very process that they last named will do.
  const absl::Status status = Connect(node, loan, timeout, asked.ok() ? 0 : known);
  if (status.ok()) return {};
  sentinels_->Doubt(AddressOf(node));
  return asked.ok() ? status : absl::UnavailableError(asked.message());
}

void Client::Route(Commands& commands, const std::vector<size_t>& requests) {
  const std::lock_guard lock(mutex_);
  for (const size_t index : requests) {
    Request& request = commands.requests[index];
    if (!request.redirect) {
      request.node = owners_[request.slot];
      continue;
    }
    Address to = request.redirect->to;
    if (to.host.empty()) to.host = nodes_[request.node].address.host;
    request.node = NodeAt(to);
    if (request.redirect->permanent && owners_[request.slot] != request.node) {
      owners_[request.slot] = request.node;
      ++incarnation_;
      stale_ = true;
    }
  }
}

void Client::Round(Commands& commands, const std::vector<size_t>& requests, Duration timeout,
                   std::optional<uint64_t> incarnation) {
  Route(commands, requests);
  // All callers borrow in the order of the nodes, so none waits for another in a circle.
  std::map<size_t, std::vector<size_t>> by_node;
  for (const size_t index : requests) by_node[commands.requests[index].node].push_back(index);
  const auto fail = [&](const std::vector<size_t>& failed, const absl::Status& status) {
    for (const size_t index : failed) commands.requests[index].Fail(status);
  };

  std::vector<std::unique_ptr<Loan>> loans;
  std::vector<Target> targets;
  for (auto& [node, its_requests] : by_node) {
    if (node == kNoOwner) {
      fail(its_requests, absl::UnavailableError("no node of the cluster serves the slot"));
    } else if (auto loan = Borrow(node, timeout); !loan.ok()) {
      fail(its_requests, loan.status());
    } else {
      loans.push_back(*std::move(loan));
      targets.push_back({loans.back()->connection.get(), std::move(its_requests)});
    }
  }
  if (incarnation && *incarnation != incarnation_) {
    for (const Target& target : targets) fail(target.requests, Replaced());
    return;
  }
  Pump(commands, targets, timeout);
  if (!commands.watched) return;
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto& [connection, sent, server] = targets[i];
    const bool same = server == loans[i]->server;
    for (const size_t index : sent) commands.requests[index].server = same ? server : 0;
    if (!same && server != 0) loans[i]->Meet(server);
  }
}

absl::Status Client::Run(Commands& commands, Duration timeout,
                         std::optional<uint64_t> incarnation) {
  std::vector<size_t> pending;
  for (size_t index = 0; index < commands.requests.size(); ++index) {
    Request& request = commands.requests[index];
    if (request.done) continue;
    request.unanswered = false;
    request.redirect.reset();
    pending.push_back(index);
  }
  if (inherited()) {
    absl::Status status = absl::FailedPreconditionError(
        "the table was opened before a fork; open it again in this process");
    for (const size_t index : pending) commands.requests[index].status = status;
    return status;
  }
  // If this fails, the requests themselves will show whether it matters.
  if (cluster_ && stale_.exchange(false)) AskCluster(timeout).IgnoreError();

  for (int round = 0; round <= kMostRedirects && !pending.empty(); ++round) {
    Round(commands, pending, timeout, incarnation);
    std::erase_if(pending, [&](size_t index) { return !commands.requests[index].redirect; });
  }
  absl::Status first;
  for (Request& request : commands.requests) {
    if (request.done || request.status.ok()) continue;
    if (IsTransient(request.status)) stale_ = true;
    if ((cluster_ || sentinels_) && request.node != kNoOwner) {
      request.status = Within("node " + AddressOf(request.node).Text(), request.status);
    }
    first.Update(request.status);
  }
  return first;
}

absl::StatusOr<Words> Client::Call(int slot, Words command, Duration timeout) {
  Commands commands;
  commands.Add(slot, std::move(command));
  RETURN_IF_ERROR(Run(commands, timeout));
  return commands.reply(0);
}

}  // namespace embertier::redis
