#include "tiers/ssd/rocksdb_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "base/guarded.h"
#include "base/pages.h"
#include "base/status.h"

namespace embertier::ssd {
namespace {

// For flushes and compactions, with the 64 MiB that malloc maps at a time for a thread.
constexpr size_t kHeadroomBytes = size_t{96} << 20;
// Its background jobs and its timer.
constexpr size_t kThreads = 5;

// The processes that first opened a database, and a writer. A child inherits them.
std::atomic<pid_t> first_user{0};
std::atomic<pid_t> first_writer{0};

absl::Status CheckNotForked(bool read_only) {
  // A reader needs no threads, but a writer's may have held a lock at the fork.
  const pid_t owner = read_only ? first_writer.load() : first_user.load();
  if (owner == 0 || owner == getpid()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "RocksDB cannot work in a child that was forked after its parent opened a \"rocksdb\" "
      "table; spawn the child instead, or use the \"log\" engine");
}

bool IsLimited(decltype(RLIMIT_AS) resource) {
  rlimit limit = {};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

}  // namespace

absl::Status CheckRocksDbHasMemory() {
  if (!IsLimited(RLIMIT_AS) && !IsLimited(RLIMIT_DATA)) return absl::OkStatus();
  if (Pages::Map(kHeadroomBytes).ok()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("RocksDB needs ", kHeadroomBytes >> 20,
                   " MiB more than the process's memory limit leaves; raise that (ulimit -v, -d)"));
}

absl::Status CheckRocksDbCanStart(bool read_only) {
  RETURN_IF_ERROR(CheckNotForked(read_only));
  RETURN_IF_ERROR(Guarded([] {
    // Its pool keeps its threads, so later it needs only the timer's.
    const size_t count = first_user.load() == 0 ? kThreads + 1 : 1;
    std::mutex running;
    std::vector<std::jthread> threads;
    const std::lock_guard lock(running);
    while (threads.size() < count) {
      threads.emplace_back([&] { const std::lock_guard wait(running); });
    }
    return CheckRocksDbHasMemory();
  }));
  pid_t none = 0;
  first_user.compare_exchange_strong(none, getpid());
  if (!read_only) first_writer = getpid();
  return absl::OkStatus();
}

}  // namespace embertier::ssd
