#ifndef EMBERTIER_TIERS_SSD_ROCKSDB_FILES_H_
#define EMBERTIER_TIERS_SSD_ROCKSDB_FILES_H_

#include <rocksdb/env.h>

#include <memory>

#include "tiers/ssd/rocksdb_mender.h"

namespace embertier::ssd {

// RocksDB's usual environment, except that its writes, syncs and table reads consult the file hook,
// and what it reads goes through `mender`, which outlives it.
std::unique_ptr<rocksdb::Env> HookedEnv(const Mender& mender);

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ROCKSDB_FILES_H_
