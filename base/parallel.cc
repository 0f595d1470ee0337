#include "base/parallel.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/guarded.h"
#include "base/process_lock.h"
#include "base/torch_team.h"
#include "kernels/float_mode.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace embertier {
namespace {

using Clock = std::chrono::steady_clock;
using Task = absl::FunctionRef<absl::Status(size_t)>;

thread_local bool is_helper = false;
thread_local Clock::duration time_in_parallel{};

// One call of Parallel. A helper may come after that has returned, and then finds no task.
class Region {
 public:
  Region(size_t count, Task task) : count_(count), task_(task) {}

  void Work() {
    const DefaultFloatMode float_mode;
    uint32_t finished = 0;
    for (size_t i = next_++; i < count_; i = next_++, ++finished) {
      absl::Status status = Guarded([&] { return task_(i); });
      if (status.ok()) continue;
      const std::lock_guard lock(mutex_);
      if (i > first_failed_) continue;
      first_failed_ = i;
      error_ = std::move(status);
    }
    if (finished > 0 && done_.fetch_add(finished) + finished == count_) done_.notify_one();
  }

  void Help() {
    is_helper = true;
    Work();
    is_helper = false;
  }

  absl::Status Wait() {
    // The last tasks are mostly about to end, and waking up takes longer than that.
    const Clock::time_point until = Clock::now() + std::chrono::microseconds(200);
    for (uint32_t done = done_; done != count_; done = done_) {
      if (Clock::now() > until) done_.wait(done);
    }
    return std::move(error_);
  }

  void Hold() { ++holders_; }
  void Release() {
    if (--holders_ == 0) delete this;
  }

 private:
  const size_t count_;
  const Task task_;
  std::atomic<size_t> next_{0};
  std::atomic<uint32_t> done_{0};
  std::atomic<int> holders_{1};
  std::mutex mutex_;
  size_t first_failed_ = SIZE_MAX;
  absl::Status error_;
};

// oneTBB is prebuilt, so ThreadSanitizer has to be told that it hands the region over.
struct Helper {
  [[gnu::no_sanitize_thread]] void operator()() const {
#ifdef __SANITIZE_THREAD__
    __tsan_acquire(region);
#endif
    region->Help();
    region->Release();
  }

  Region* region;
};

// Null in a child that was forked after its first use: the threads are gone, and may have held
// locks.
tbb::task_arena* Arena() {
  static tbb::task_arena* arena = nullptr;
  static pid_t owner = 0;
  const ProcessLock lock;
  if (arena == nullptr) {
    using Control = tbb::global_control;
    arena = new tbb::task_arena(
        static_cast<int>(Control::active_value(Control::max_allowed_parallelism)));
    owner = getpid();
  }
  return owner == getpid() ? arena : nullptr;
}

// Not parallel_for, whose caller would run other callers' tasks, and wait for their disks.
void Summon(Region& region, size_t helpers) {
  tbb::task_arena* const arena = Arena();
  if (arena == nullptr) return;
#ifdef __SANITIZE_THREAD__
  __tsan_release(&region);
#endif
#ifdef __SANITIZE_ADDRESS__
  // At exit a helper may still be queued, in memory that the leak check cannot see.
  __lsan_ignore_object(&region);
#endif
  for (size_t i = 0; i < helpers && std::cmp_less(i + 1, arena->max_concurrency()); ++i) {
    region.Hold();
    arena->enqueue(Helper{&region});
  }
}

}  // namespace

absl::Status Parallel(int threads, size_t count, Task task) {
  if (count == 1) return Guarded([&] { return task(0); });
  const Clock::time_point start = Clock::now();
  Region* const region =
      threads > 1 && count > 1 ? new (std::nothrow) Region(count, task) : nullptr;
  absl::Status status;
  if (region == nullptr) {
    for (size_t i = 0; i < count; ++i) status.Update(Guarded([&] { return task(i); }));
  } else {
    Attempt([&] {
      const auto join = [&](int member) {
        if (member < threads) member == 0 ? region->Work() : region->Help();
      };
      if (!RunOnTorchTeam(threads, join)) Summon(*region, std::min<size_t>(threads, count) - 1);
    });
    region->Work();
    status = region->Wait();
    region->Release();
  }
  time_in_parallel += Clock::now() - start;
  return status;
}

bool IsHelper() { return is_helper; }

std::chrono::nanoseconds TimeInParallel() { return time_in_parallel; }

}  // namespace embertier
