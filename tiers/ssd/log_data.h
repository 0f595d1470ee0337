// The log's data file is changed in place, so a writer must have it to itself.
#ifndef EMBERTIER_TIERS_SSD_LOG_DATA_H_
#define EMBERTIER_TIERS_SSD_LOG_DATA_H_

#include "base/file.h"
#include "tiers/ssd/engine.h"

namespace embertier::ssd {

inline constexpr char kDataName[] = "data";

// A writer makes the file if there is no commit, and takes a copy if another directory links to it.
absl::StatusOr<File> OpenData(const Directory& directory, const EngineOptions& options);

// Fails if the file has lost its name or gained another since it was opened.
absl::Status CheckDataIsOwn(const File& data);
absl::Status CheckDataSize(const File& data, uint64_t least_bytes);

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_LOG_DATA_H_
