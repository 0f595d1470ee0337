// How rows of several sizes would share one cache, which gives each byte to the size whose misses
// it lowers the most.
#ifndef EMBERTIER_API_CLI_BUDGET_SPLIT_H_
#define EMBERTIER_API_CLI_BUDGET_SPLIT_H_

#include <cstdint>
#include <vector>

#include "embertier/config.h"

namespace embertier::cli {

// The lookups of the tables whose rows have one size.
struct ClassTrace {
  double row_cost = 0;  // The share of a widest row's memory that one of its rows takes.
  std::vector<Key> keys;
  uint64_t distinct = 0;
};

// Capacities count the widest rows.
class BudgetSplit {
 public:
  // With several classes, replays each at about 20 capacities.
  BudgetSplit(EvictionPolicy policy, std::vector<ClassTrace> classes);

  // The least capacity that holds every distinct key.
  uint64_t enough() const { return enough_; }
  // Replays the trace once, from an empty cache.
  uint64_t Misses(uint64_t capacity) const;

 private:
  // More rows for a class, and the misses that they save for each unit of capacity.
  struct Offer {
    size_t size_class = 0;
    uint64_t rows = 0;
    double worth = 0;
  };

  uint64_t MissesOf(const ClassTrace& trace, uint64_t rows) const;
  std::vector<Offer> OffersOf(size_t size_class) const;

  EvictionPolicy policy_;
  std::vector<ClassTrace> classes_;
  std::vector<Offer> offers_;  // The best first.
  uint64_t enough_ = 0;
};

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_BUDGET_SPLIT_H_
