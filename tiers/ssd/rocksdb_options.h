// How RocksDB is tuned for rows, within the memory that RocksDbFixedBytes gives.
#ifndef EMBERTIER_TIERS_SSD_ROCKSDB_OPTIONS_H_
#define EMBERTIER_TIERS_SSD_ROCKSDB_OPTIONS_H_

#include <rocksdb/options.h>

#include "tiers/ssd/engine.h"

namespace embertier::ssd {

rocksdb::Options RocksDbOptions(const EngineOptions& engine);

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ROCKSDB_OPTIONS_H_
