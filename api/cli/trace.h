// A trace: the ids that a job looked up, in order.
#ifndef EMBERTIER_API_CLI_TRACE_H_
#define EMBERTIER_API_CLI_TRACE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "api/cli/command.h"
#include "embertier/config.h"

namespace embertier::cli {

struct Trace {
  size_t TableOf(size_t index) const { return tables.empty() ? 0 : tables[index]; }

  std::vector<Key> ids;
  std::vector<uint16_t> tables;  // Of each id, as an index into Config::tables, if there are any.
};

// The flags that ReadTrace takes.
Parameter ColumnFlag();
Parameter LimitFlag();
Parameter TextIdsFlag();

// Reads at least one id from delimited text, or from a file whose name ends in ".npy". A collection
// has a column for each table.
absl::StatusOr<Trace> ReadTrace(const std::string& path, const Config& config,
                                const Arguments& arguments);

}  // namespace embertier::cli

#endif  // EMBERTIER_API_CLI_TRACE_H_
