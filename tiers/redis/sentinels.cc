#include "tiers/redis/sentinels.h"

#include <utility>

#include "base/status.h"
#include "tiers/redis/errors.h"

namespace embertier::redis {
namespace {

constexpr Duration kPollEvery{100};
// Also how long closing the last table may wait for a sentinel that hangs.
constexpr Duration kPollTimeout{1000};

}  // namespace

Sentinels::Sentinels(const Url& url, const Tls& tls, std::function<void(const Address&)> follow)
    : url_(url), tls_(tls), follow_(std::move(follow)) {
  for (size_t i = 0; i < url_.seeds.size(); ++i) {
    watches_.push_back(std::make_unique<Watch>(*this, i));
  }
}

Sentinels::~Sentinels() {
  for (const auto& watch : watches_) watch->poller.Stop();
}

absl::Status Sentinels::Ask(Duration timeout) {
  for (const auto& watch : watches_) watch->poller.WakeAfter(kPollEvery);
  const size_t first = first_;
  absl::Status status;
  for (size_t i = 0; i < watches_.size(); ++i) {
    const size_t index = (first + i) % watches_.size();
    std::unique_ptr<Connection> connection;
    absl::StatusOr<Address> master = Query(index, connection, timeout);
    if (master.ok() && Hear(index, *master, /*asked=*/true)) return {};
    if (master.ok()) master = absl::UnavailableError("it still names an old master");
    // A refusal tells more than silence, and silence more than a closed port.
    if (status.ok() || absl::IsUnavailable(status) || !IsTransient(master.status())) {
      status = Within("sentinel " + url_.seeds[index].Text(), master.status());
    }
  }
  return status;
}

absl::StatusOr<Address> Sentinels::Query(size_t index, std::unique_ptr<Connection>& connection,
                                         Duration timeout) const {
  std::unique_ptr<Connection> used = std::move(connection);
  if (!used) {
    ASSIGN_OR_RETURN(used, Connection::Open(url_.seeds[index], tls_, url_.sentinel_login, timeout));
  }
  ASSIGN_OR_RETURN(const Reply reply,
                   used->Call({"SENTINEL", "get-master-addr-by-name", url_.master}, timeout));
  const Words master = reply.Flatten();
  if (master.size() != 2 || NumberIn<int>(master[1]) <= 0) {
    return absl::NotFoundError("it knows no master \"" + url_.master + "\"; check the URL");
  }
  connection = std::move(used);
  return Address{master[0], NumberIn<int>(master[1])};
}

bool Sentinels::Hear(size_t index, const Address& master, bool asked) {
  const std::lock_guard lock(mutex_);
  std::optional<Address>& last = watches_[index]->answer;
  const bool changed = last && *last != master;
  const bool overruled = last == master && believed_ && *believed_ != master;
  const bool believe = changed || (asked && !overruled);
  if (believe) {
    follow_(master);
    believed_ = master;
    first_ = index;
  }
  last = master;
  return believe;
}

void Sentinels::Doubt(const Address& master) {
  const std::lock_guard lock(mutex_);
  if (believed_ != master) return;
  believed_.reset();
  ++first_;
}

void Sentinels::Poll(size_t index) {
  Watch& watch = *watches_[index];
  const absl::StatusOr<Address> master = Query(index, watch.connection, kPollTimeout);
  if (master.ok()) Hear(index, *master, /*asked=*/false);
  watch.poller.WakeAfter(master.ok() ? kPollEvery : kPollTimeout);
}

}  // namespace embertier::redis
