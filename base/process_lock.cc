#include "base/process_lock.h"

#include <pthread.h>

#include <mutex>

namespace embertier {
namespace {

constinit std::mutex mutex;

void Lock() { mutex.lock(); }
void Unlock() { mutex.unlock(); }

[[maybe_unused]] const int kForkHandlers = pthread_atfork(Lock, Unlock, Unlock);

}  // namespace

ProcessLock::ProcessLock() { Lock(); }
ProcessLock::~ProcessLock() { Unlock(); }

}  // namespace embertier
