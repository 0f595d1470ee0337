// Watches and fails operator new, which a program that uses this has replaced.
#ifndef EMBERTIER_TESTS_SUPPORT_ALLOCATIONS_H_
#define EMBERTIER_TESTS_SUPPORT_ALLOCATIONS_H_

#include <cstdint>

namespace embertier::test {

struct Allocations {
  uint64_t count = 0;
  uint64_t bytes = 0;
};

// By all threads since the process began, freed or not.
Allocations AllocationsSoFar();

// Lets this thread make `grace` allocations, and fails the next. One is alive at a time.
class FailingAllocation {
 public:
  explicit FailingAllocation(uint64_t grace);
  ~FailingAllocation();
  FailingAllocation(const FailingAllocation&) = delete;
  FailingAllocation& operator=(const FailingAllocation&) = delete;

  bool happened() const;
};

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_ALLOCATIONS_H_
