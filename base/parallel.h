// Spreads one call's work over the cores, on oneTBB's threads or PyTorch's.
#ifndef EMBERTIER_BASE_PARALLEL_H_
#define EMBERTIER_BASE_PARALLEL_H_

#include <chrono>
#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace embertier {

// Runs task(i) for every i below `count`, on the caller and up to `threads` - 1 helpers, in the
// default floating-point mode. Gives the error of the first task that failed or threw. The caller
// takes whatever no helper has begun, so busy cores delay nothing, and a task must not wait for
// one that has yet to begin.
absl::Status Parallel(int threads, size_t count, absl::FunctionRef<absl::Status(size_t)> task);

// Whether this thread is working for another.
bool IsHelper();

// This thread's time so far inside Parallel, whatever the `threads`, where there were several
// tasks.
std::chrono::nanoseconds TimeInParallel();

}  // namespace embertier

#endif  // EMBERTIER_BASE_PARALLEL_H_
