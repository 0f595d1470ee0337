// What RocksDB needs of its process. It aborts or hangs without it, so we look first.
#ifndef EMBERTIER_TIERS_SSD_ROCKSDB_LIMITS_H_
#define EMBERTIER_TIERS_SSD_ROCKSDB_LIMITS_H_

#include "absl/status/status.h"

namespace embertier::ssd {

// Comes before a database opens.
absl::Status CheckRocksDbCanStart(bool read_only);
// Comes before whatever gives its threads work.
absl::Status CheckRocksDbHasMemory();

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ROCKSDB_LIMITS_H_
