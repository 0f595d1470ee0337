// Running library code from Python: the GIL, errors, Ctrl-C and log messages.
#ifndef EMBERTIER_API_PYTHON_NATIVE_CALL_H_
#define EMBERTIER_API_PYTHON_NATIVE_CALL_H_

#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace embertier::python {

// Runs `work` without the GIL, passes on what it logged, and raises its error.
void Run(absl::FunctionRef<absl::Status()> work);

// The same for work that gives an absl::StatusOr.
template <typename Work>
auto Get(Work work) {
  std::optional<typename decltype(work())::value_type> value;
  Run([&]() -> absl::Status {
    auto result = work();
    if (!result.ok()) return result.status();
    value.emplace(*std::move(result));
    return absl::OkStatus();
  });
  return *std::move(value);
}

// Runs `work` with the GIL, from inside the library and on any thread. It must not throw.
void WithGil(absl::FunctionRef<void()> work);

// For Config::interrupted: whether Ctrl-C is about to raise KeyboardInterrupt on this thread.
bool Interrupted();

// Called once, on import.
void InstallHooks();

// Messages logged outside Run go to this non-blocking pipe, each as a letter for its level, the
// text and a zero byte. With -1, warnings go to stderr.
void SetLogPipe(int descriptor);

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_CALL_H_
