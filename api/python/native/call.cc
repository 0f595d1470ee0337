#include "api/python/native/call.h"

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

#include "embertier/table.h"

namespace embertier::python {
namespace {

namespace nb = nanobind;

// Taking the GIL can wait for another thread's whole time slice.
constexpr std::chrono::milliseconds kSignalPollInterval{50};

std::atomic<int> log_pipe{-1};
nb::handle signal_module;

void TakeGil(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    // Python ends a daemon thread that wakes during shutdown by unwinding its stack, which would
    // abort the process at the first noexcept frame.
    for (;;) pause();
  }
}

// A thread's stay in the library, without the GIL.
class Call {
 public:
  explicit Call(std::vector<std::string>& messages)
      : messages_(messages), thread_(PyEval_SaveThread()) {
    current_ = this;
  }
  ~Call() {
    current_ = nullptr;
    TakeGil(thread_);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  static Call* Current() { return current_; }

  void Keep(std::string message) { messages_.push_back(std::move(message)); }

  // No signal handler runs here: one that used the table would wait for this very call.
  bool Interrupted() {
    thread_local std::chrono::steady_clock::time_point next_poll;
    const auto now = std::chrono::steady_clock::now();
    if (interrupted_ || now < next_poll) return interrupted_;
    next_poll = now + kSignalPollInterval;
    TakeGil(thread_);
    if (PyOS_InterruptOccurred() != 0) {
      interrupted_ =
          signal_module.attr("getsignal")(SIGINT).is(signal_module.attr("default_int_handler"));
      PyErr_SetInterrupt();  // Asking cleared it.
    }
    thread_ = PyEval_SaveThread();
    return interrupted_;
  }

 private:
  static inline thread_local Call* current_ = nullptr;

  std::vector<std::string>& messages_;
  PyThreadState* thread_;
  bool interrupted_ = false;
};

// Never takes the GIL, so a background thread neither waits for Python nor outlives it.
void Log(LogLevel level, std::string_view text) {
  std::string message = level == LogLevel::kWarning ? "W" : "I";
  message += text;
  if (Call* call = Call::Current()) return call->Keep(std::move(message));

  std::replace(message.begin(), message.end(), '\0', ' ');
  message.resize(std::min<size_t>(message.size(), PIPE_BUF - 1));  // Such a write is atomic.
  const int descriptor = log_pipe.load();
  if (descriptor >= 0 && write(descriptor, message.c_str(), message.size() + 1) > 0) return;
  if (level == LogLevel::kWarning) std::fprintf(stderr, "embertier: %s\n", message.c_str() + 1);
}

[[noreturn]] void Raise(const absl::Status& status) {
  if (absl::IsCancelled(status) && PyErr_CheckSignals() != 0) throw nb::python_error();
  nb::object applied = nb::none();
  if (const auto mask = AppliedMask(status)) applied = nb::bytes(mask->data(), mask->size());
  const nb::object error =
      nb::module_::import_("embertier._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()).c_str(),
                               nb::bytes(status.message().data(), status.message().size()),
                               applied);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace

void Run(absl::FunctionRef<absl::Status()> work) {
  std::vector<std::string> messages;
  absl::Status status;
  {
    Call call(messages);
    status = work();
  }
  for (const std::string& message : messages) {
    nb::module_::import_("embertier._log").attr("emit")(nb::bytes(message.data(), message.size()));
  }
  if (!status.ok()) Raise(status);
}

void WithGil(absl::FunctionRef<void()> work) {
  try {
    const nb::gil_scoped_acquire gil;
    work();
  } catch (...) {
    for (;;) pause();  // As in TakeGil.
  }
}

bool Interrupted() {
  Call* call = Call::Current();
  return call != nullptr && call->Interrupted();
}

void InstallHooks() {
  // Unlike `signal`, this module runs no bytecode, and so no handlers.
  signal_module = nb::module_::import_("_signal").release();
  SetLogSink(Log);
}

void SetLogPipe(int descriptor) { log_pipe.store(descriptor); }

}  // namespace embertier::python
