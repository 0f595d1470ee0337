#ifndef EMBERTIER_BASE_PROCESS_LOCK_H_
#define EMBERTIER_BASE_PROCESS_LOCK_H_

namespace embertier {

// Guards the state that all tables of a process share. A fork waits for it, so that a child never
// finds it held by a thread that it does not have. Hold it briefly, and never twice.
class ProcessLock {
 public:
  ProcessLock();
  ~ProcessLock();
  ProcessLock(const ProcessLock&) = delete;
  ProcessLock& operator=(const ProcessLock&) = delete;
};

}  // namespace embertier

#endif  // EMBERTIER_BASE_PROCESS_LOCK_H_
