#include "base/workers.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/guarded.h"
#include "base/process_lock.h"

namespace embertier {

using Clock = std::chrono::steady_clock;

struct Job::Task {
  std::function<void()> work;
  Clock::time_point due = Clock::time_point::max();  // max: no run is asked for.
  bool running = false;
  bool stopped = false;
};

class Job::Pool {
 public:
  // A forked child gets a pool of its own: the parent's threads do not exist there.
  static std::shared_ptr<Pool> Get() {
    struct Current {
      std::weak_ptr<Pool> pool;
      pid_t owner = 0;
    };
    const ProcessLock lock;
    static auto* const current = new Current;
    std::shared_ptr<Pool> pool = current->owner == getpid() ? current->pool.lock() : nullptr;
    if (!pool) {
      current->pool = pool = std::make_shared<Pool>();
      current->owner = getpid();
    }
    return pool;
  }

  // Throws if no thread can be started. With one, every task gets its turn.
  Pool() {
    const std::lock_guard lock(mutex_);
    StartThread();
  }

  ~Pool() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  // Takes the memory now, so that waking a task cannot fail.
  void Add() {
    const std::lock_guard lock(mutex_);
    pending_.reserve(std::bit_ceil(tasks_ + 1));
    ++tasks_;
  }

  void Schedule(Task& task, Clock::time_point due) {
    const std::lock_guard lock(mutex_);
    if (task.stopped || due >= task.due) return;
    if (task.due == Clock::time_point::max()) pending_.push_back(&task);
    task.due = due;
    if (!task.running) Summon();
  }

  void Stop(Task& task) {
    std::unique_lock lock(mutex_);
    task.stopped = true;
    --tasks_;
    std::erase(pending_, &task);
    finished_.wait(lock, [&] { return !task.running; });
  }

 private:
  static constexpr size_t kMaxThreads = 256;

  // Makes sure that some thread looks at the pending tasks.
  void Summon() {
    if (idle_ > 0 || threads_.size() == kMaxThreads) return wake_.notify_one();
    // At the process's limit, the task waits for a thread that we have.
    Attempt([this] { StartThread(); });
  }

  void StartThread() {
    // Signals belong to the application's threads.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    const absl::Cleanup unblock = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
    threads_.emplace_back([this] { Work(); });
    ++idle_;
  }

  Task* Earliest() const {
    Task* earliest = nullptr;
    for (Task* task : pending_) {
      if (!task->running && (earliest == nullptr || task->due < earliest->due)) earliest = task;
    }
    return earliest;
  }

  void Work() {
    pthread_setname_np(pthread_self(), "embertier");
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      Task* task = Earliest();
      if (task == nullptr) {
        wake_.wait(lock);
      } else if (const Clock::time_point due = task->due; due > Clock::now()) {
        wake_.wait_until(lock, due);
      } else {
        std::erase(pending_, task);
        task->due = Clock::time_point::max();
        task->running = true;
        --idle_;
        if (Earliest() != nullptr) Summon();
        lock.unlock();
        Attempt(task->work);
        lock.lock();
        ++idle_;
        task->running = false;
        finished_.notify_all();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable finished_;
  std::vector<Task*> pending_;
  std::vector<std::thread> threads_;
  size_t tasks_ = 0;
  size_t idle_ = 0;
  bool stopping_ = false;
};

Job::Job(std::function<void()> work)
    : pool_(Pool::Get()), task_(std::make_unique<Task>(Task{.work = std::move(work)})) {
  pool_->Add();
}

Job::~Job() { pool_->Stop(*task_); }

void Job::WakeAfter(std::chrono::milliseconds delay) {
  pool_->Schedule(*task_, Clock::now() + delay);
}

}  // namespace embertier
