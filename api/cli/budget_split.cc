#include "api/cli/budget_split.h"

#include <algorithm>
#include <cmath>

#include "api/cli/simulator.h"
#include "api/cli/terminal.h"

namespace embertier::cli {

BudgetSplit::BudgetSplit(EvictionPolicy policy, std::vector<ClassTrace> classes)
    : policy_(policy), classes_(std::move(classes)) {
  Progress progress("weighing the sizes of rows");
  double needed = 0;
  for (size_t i = 0; i < classes_.size(); ++i) {
    progress.Update(i, classes_.size());
    needed += static_cast<double>(classes_[i].distinct) * classes_[i].row_cost;
    for (const Offer& offer : OffersOf(i)) offers_.push_back(offer);
  }
  enough_ = static_cast<uint64_t>(std::ceil(needed));
  std::ranges::stable_sort(offers_, std::greater(), &Offer::worth);
}

uint64_t BudgetSplit::MissesOf(const ClassTrace& trace, uint64_t rows) const {
  if (rows >= trace.distinct) return trace.distinct;
  return rows == 0 ? trace.keys.size() : CountMisses(policy_, rows, trace.keys);
}

std::vector<BudgetSplit::Offer> BudgetSplit::OffersOf(size_t size_class) const {
  const ClassTrace& trace = classes_[size_class];
  std::vector<uint64_t> sizes = {trace.distinct};
  while (classes_.size() > 1 && sizes.back() > std::max<uint64_t>(trace.distinct / 3000, 1)) {
    sizes.push_back(sizes.back() * 2 / 3);
  }
  std::vector<Offer> offers;
  uint64_t rows = 0;
  auto misses = static_cast<double>(trace.keys.size());
  for (auto size = sizes.rbegin(); size != sizes.rend(); rows = *size++) {
    const double before = std::exchange(misses, static_cast<double>(MissesOf(trace, *size)));
    double saved = before - misses;
    Offer offer{size_class, *size - rows};
    const auto cost = [&](const Offer& each) {
      return static_cast<double>(each.rows) * trace.row_cost;
    };
    // Later rows come only with the earlier ones, so if they are worth more, both make one offer.
    for (; !offers.empty() && offers.back().worth * cost(offer) < saved; offers.pop_back()) {
      saved += offers.back().worth * cost(offers.back());
      offer.rows += offers.back().rows;
    }
    offer.worth = saved / cost(offer);
    offers.push_back(offer);
  }
  return offers;
}

uint64_t BudgetSplit::Misses(uint64_t capacity) const {
  std::vector<uint64_t> rows(classes_.size());
  auto left = static_cast<double>(capacity);
  for (const Offer& offer : offers_) {
    const double row_cost = classes_[offer.size_class].row_cost;
    const double affordable = std::max(std::floor(left / row_cost), 0.0);
    const uint64_t taken =
        capacity >= enough_ ? offer.rows : std::min(offer.rows, static_cast<uint64_t>(affordable));
    rows[offer.size_class] += taken;
    left -= static_cast<double>(taken) * row_cost;
  }
  uint64_t misses = 0;
  for (size_t i = 0; i < classes_.size(); ++i) misses += MissesOf(classes_[i], rows[i]);
  return misses;
}

}  // namespace embertier::cli
