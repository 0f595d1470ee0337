#include "base/log.h"

#include <cstdio>
#include <memory>
#include <utility>

#include "base/process_lock.h"
#include "embertier/log.h"

namespace embertier {
namespace {

// Needs the ProcessLock. Never destroyed: background threads may log while the process exits.
std::shared_ptr<const LogSink>& Sink() {
  static auto* const sink = new std::shared_ptr<const LogSink>;
  return *sink;
}

void Log(LogLevel level, std::string_view message) {
  std::shared_ptr<const LogSink> sink;
  {
    const ProcessLock lock;
    sink = Sink();
  }
  if (sink) {
    (*sink)(level, message);
  } else if (level == LogLevel::kWarning) {
    std::fprintf(stderr, "embertier: %.*s\n", static_cast<int>(message.size()), message.data());
  }
}

}  // namespace

void SetLogSink(LogSink sink) {
  auto shared = sink ? std::make_shared<const LogSink>(std::move(sink)) : nullptr;
  const ProcessLock lock;
  Sink().swap(shared);
}

void LogInfo(std::string_view message) { Log(LogLevel::kInfo, message); }
void LogWarning(std::string_view message) { Log(LogLevel::kWarning, message); }

}  // namespace embertier
