#include "tests/support/allocations.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace embertier::test {
namespace {

std::atomic<uint64_t> total_count{0};
std::atomic<uint64_t> total_bytes{0};
thread_local uint64_t until_failure = 0;  // 0: none is to come.

void* TryAllocate(size_t bytes, std::align_val_t alignment = {}) {
  if (until_failure != 0) {
    if (--until_failure == 0) return nullptr;
  }
  total_count.fetch_add(1, std::memory_order_relaxed);
  total_bytes.fetch_add(bytes, std::memory_order_relaxed);
  void* memory = nullptr;
  const size_t aligned_to = std::max(static_cast<size_t>(alignment), alignof(std::max_align_t));
  return posix_memalign(&memory, aligned_to, std::max<size_t>(bytes, 1)) == 0 ? memory : nullptr;
}

void* Allocate(size_t bytes, std::align_val_t alignment = {}) {
  void* const memory = TryAllocate(bytes, alignment);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

Allocations AllocationsSoFar() { return {total_count.load(), total_bytes.load()}; }

FailingAllocation::FailingAllocation(uint64_t grace) { until_failure = grace + 1; }
FailingAllocation::~FailingAllocation() { until_failure = 0; }
bool FailingAllocation::happened() const { return until_failure == 0; }

}  // namespace embertier::test

// Every form, because the sanitizers' own do not call the basic ones, and match only each other.
using embertier::test::Allocate;
using embertier::test::TryAllocate;
using std::align_val_t;
using std::nothrow_t;

void* operator new(size_t n) { return Allocate(n); }
void* operator new[](size_t n) { return Allocate(n); }
void* operator new(size_t n, align_val_t to) { return Allocate(n, to); }
void* operator new[](size_t n, align_val_t to) { return Allocate(n, to); }
void* operator new(size_t n, const nothrow_t&) noexcept { return TryAllocate(n); }
void* operator new[](size_t n, const nothrow_t&) noexcept { return TryAllocate(n); }
void* operator new(size_t n, align_val_t to, const nothrow_t&) noexcept {
  return TryAllocate(n, to);
}
void* operator new[](size_t n, align_val_t to, const nothrow_t&) noexcept {
  return TryAllocate(n, to);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, align_val_t) noexcept { std::free(memory); }
void operator delete[](void* memory, align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, align_val_t) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t, align_val_t) noexcept { std::free(memory); }
