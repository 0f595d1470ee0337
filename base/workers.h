// Background work on threads that all tables of the process share.
#ifndef EMBERTIER_BASE_WORKERS_H_
#define EMBERTIER_BASE_WORKERS_H_

#include <chrono>
#include <functional>
#include <memory>

namespace embertier {

// Runs `work` in the background after each Wake, never twice at once. The pool starts a thread
// when all are busy, so work may block; threads end with the process's last Job. An exception
// ends only that run.
class Job {
 public:
  explicit Job(std::function<void()> work);
  // Waits for a run in progress, and drops a pending one. Not to be called from `work`.
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Asks for one more run, which starts after this call.
  void Wake() { WakeAfter(std::chrono::milliseconds(0)); }
  // The same within about `delay`; of several pending requests the earliest counts.
  void WakeAfter(std::chrono::milliseconds delay);

 private:
  class Pool;
  struct Task;

  std::shared_ptr<Pool> pool_;
  std::unique_ptr<Task> task_;
};

}  // namespace embertier

#endif  // EMBERTIER_BASE_WORKERS_H_
