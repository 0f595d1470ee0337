#include "engine/gpu/gpu_balancer.h"

#include <algorithm>
#include <optional>

#include "base/guarded.h"

namespace embertier {
namespace {

// Between two moves. It takes at least as many calls, and the eviction of a whole budget.
constexpr uint64_t kFewestPlans = 64;
// All idle classes together keep this part of the budget, so that one that wakes has some slots.
constexpr uint64_t kFloorsInBudget = 64;

}  // namespace

GpuBalancer::GpuBalancer(uint64_t budget, std::span<Member* const> members)
    : budget_(budget),
      shadow_bytes_(budget / kShadowsInBudget + 1),
      balance_(budget, members.size()) {
  accounts_.reserve(members.size());
  for (Member* member : members) {
    accounts_.push_back({member, Shadow(ShadowSlots(*member)), member->share(), member->share()});
  }
}

uint64_t GpuBalancer::ShadowSlots(const Member& member) const {
  return shadow_bytes_ / member.slot_bytes() + 1;
}

// The shadows tell only of small changes, so a class that uses its slots gives a quarter at most.
uint64_t GpuBalancer::Least(const Member& member, uint64_t slots_a_row) const {
  return std::min(member.share() / 4 * 3, member.filled() * slots_a_row * member.slot_bytes());
}

void GpuBalancer::Missed(size_t size_class, KeySpan keys, const uint64_t* left) {
  Account& account = accounts_[size_class];
  // The shadow wants few of the keys, and the threads of a call pick those out side by side.
  const uint64_t slots = ShadowSlots(*account.member);
  std::vector<uint64_t> missed;
  std::vector<uint64_t> evicted;
  uint64_t evictions = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint64_t hash = IndexHash(keys[i], keys.table(i));
    if (Shadow::Samples(hash, slots)) missed.push_back(hash);
    if (left[i] == 0) continue;
    ++evictions;
    if (Shadow::Samples(left[i], slots)) evicted.push_back(left[i]);
  }
  const std::lock_guard lock(mutex_);
  if (moving_) return;
  for (const uint64_t hash : missed) account.shadow.Missed(hash);
  for (const uint64_t hash : evicted) account.shadow.Evicted(hash);
  evicted_bytes_ += evictions * account.member->slot_bytes();
  if (evicted_bytes_ < balance_.step()) return;
  evicted_bytes_ = 0;
  Attempt([&] { due_ = moving_ = Plan(); });
}

bool GpuBalancer::Plan() {
  // A class has filled the room that it was to give away.
  if (std::ranges::any_of(accounts_, [&](const Account& account) {
        return account.wanted < std::min(account.agreed, Least(*account.member, 1));
      })) {
    for (Account& account : accounts_) account.wanted = account.agreed;
    regret_ = 0;
  }

  const uint64_t floor = budget_ / kFloorsInBudget / accounts_.size();
  std::vector<Balance::Share> shares;
  shares.reserve(accounts_.size());
  double cost = 0;
  for (Account& account : accounts_) {
    const Member& member = *account.member;
    const double saved = account.shadow.TakeSaved();
    shares.push_back({account.wanted, std::max(floor, Least(member, 2)), saved,
                      /*roomy=*/Least(member, 2) < member.share() / 4 * 3});
    const double change = static_cast<double>(account.wanted) - static_cast<double>(member.share());
    regret_ += saved * change / static_cast<double>(shadow_bytes_);
    if (change != 0) cost += static_cast<double>(member.filled());
  }
  regret_ = std::max(regret_, 0.0);  // Old traffic is no reason to resist the new.
  if (++plans_ >= kFewestPlans && regret_ > cost) return true;

  const std::optional<Balance::Plan> plan = balance_.Next(shares);
  if (!plan) return false;
  Account& taker = accounts_[plan->taker];
  const uint64_t share = taker.member->share();
  if (taker.wanted >= share + std::max(share, shadow_bytes_)) return false;
  for (size_t i = 0; i < accounts_.size(); ++i) {
    accounts_[i].wanted -= plan->given[i];
    taker.wanted += plan->given[i];
  }
  return false;
}

void GpuBalancer::Rebalance() {
  if (!due_.load(std::memory_order_relaxed) || !due_.exchange(false)) return;
  Attempt([&] { Move(); });
  const std::lock_guard lock(mutex_);
  moving_ = false;
  plans_ = 0;
  regret_ = 0;
}

// The givers go first, and the takers get only what was really freed.
void GpuBalancer::Move() {
  const auto resize = [&](Account& account, uint64_t share) {
    account.member->Resize(share);
    account.shadow = Shadow(ShadowSlots(*account.member));
  };
  uint64_t spare = budget_;
  for (Account& account : accounts_) {
    account.agreed = account.wanted;
    if (account.wanted < account.member->share()) resize(account, account.wanted);
    spare -= account.member->share();
  }
  for (Account& account : accounts_) {
    const uint64_t before = account.member->share();
    if (account.wanted <= before || spare == 0) continue;
    resize(account, std::min(account.wanted, before + spare));
    spare = spare + before - account.member->share();
  }
}

}  // namespace embertier
