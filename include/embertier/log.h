// Where the library's warnings go.
#ifndef EMBERTIER_LOG_H_
#define EMBERTIER_LOG_H_

#include <functional>
#include <string_view>

#include "embertier/types.h"

namespace embertier {

enum class LogLevel { kInfo, kWarning };

// Called from any thread, background ones included. Must not call into a table.
using LogSink = std::function<void(LogLevel, std::string_view)>;

// Replaces the process's sink. An empty one restores the default: warnings go to stderr.
EMBERTIER_API void SetLogSink(LogSink sink);

}  // namespace embertier

#endif  // EMBERTIER_LOG_H_
