#include "tiers/ssd/rocksdb_options.h"

#include <rocksdb/cache.h>
#include <rocksdb/env.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>

namespace embertier::ssd {
namespace {

constexpr uint64_t kMemtableBytes = uint64_t{48} << 20;
constexpr int kMemtables = 3;
constexpr uint64_t kCacheBytes = uint64_t{64} << 20;  // Data blocks, indexes and filters.
constexpr uint64_t kWorkBytes = uint64_t{48} << 20;   // Flushes, compactions and open files.

// Keeps RocksDB's diary out of the directory.
class NoLogger final : public rocksdb::Logger {
 public:
  NoLogger() : rocksdb::Logger(rocksdb::InfoLogLevel::HEADER_LEVEL) {}
  using rocksdb::Logger::Logv;
  void Logv(const char*, va_list) override {}
};

}  // namespace

uint64_t RocksDbFixedBytes() { return kMemtables * kMemtableBytes + kCacheBytes + kWorkBytes; }

rocksdb::Options RocksDbOptions(const EngineOptions& engine) {
  const uint64_t scale = engine.tuning.rocksdb_scale;
  rocksdb::BlockBasedTableOptions table;
  table.format_version = 5;         // Newer releases would write what older ones cannot read.
  table.checksum = rocksdb::kXXH3;  // The one that Mender knows.
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  table.block_cache = rocksdb::NewLRUCache(kCacheBytes * scale, /*num_shard_bits=*/3);
  // Partitioned and cached, so that memory does not grow with the keys.
  table.cache_index_and_filter_blocks = true;
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.partition_filters = true;
  table.pin_l0_filter_and_index_blocks_in_cache = true;

  rocksdb::Options options;
  options.info_log = std::make_shared<NoLogger>();
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;
  options.write_buffer_size = kMemtableBytes * scale;
  options.max_bytes_for_level_base *= scale;
  options.max_write_buffer_number = kMemtables;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.level_compaction_dynamic_level_bytes = true;
  options.max_background_jobs = 4;
  options.compaction_readahead_size = size_t{2} << 20;
  options.max_open_files = 256;
  options.max_file_opening_threads = 1;  // With more, one that cannot start aborts the process.
  // Each checkpoint copies it, and only a small one can be mended.
  options.max_manifest_file_size = uint64_t{32} << 10;
  options.max_bgerror_resume_count = 0;
  options.allow_fallocate = false;
  options.avoid_flush_during_shutdown = true;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.use_direct_reads = engine.direct_io;
  options.use_direct_io_for_flush_and_compaction = engine.direct_io;
  return options;
}

}  // namespace embertier::ssd
