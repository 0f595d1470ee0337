// A trace: the ids that a job looked up, in order.
#ifndef EMBERTIER_API_CLI_TRACE_H_
#define EMBERTIER_API_CLI_TRACE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "api/cli/command.h"
#include "embertier/types.h"

namespace embertier::cli {

// The flags that ReadTrace takes.
Parameter ColumnFlag();
Parameter LimitFlag();

// Reads at least one id from delimited text, or from a file whose name ends in ".npy".
absl::StatusOr<std::vector<Key>> ReadTrace(const std::string& path, const Arguments& arguments);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_TRACE_H_
