// What the two SSD engines share, and what tests and benchmarks may reach beyond ssd.h.
#ifndef EMBERTIER_TIERS_SSD_ENGINE_H_
#define EMBERTIER_TIERS_SSD_ENGINE_H_

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "tiers/ssd/directory.h"
#include "tiers/store.h"

namespace embertier::ssd {

struct Tuning {
  uint64_t segment_bytes = 0;  // For a new log directory; 0 picks it. A multiple of 4,096.
  bool io_uring = true;
  // Multiplies RocksDB's memtables, block cache and level sizes, for when memory is no concern.
  uint64_t rocksdb_scale = 1;
  bool background = true;  // With false the log compacts only when a write must, or in Settle.
};

struct EngineOptions {
  size_t row_bytes = 0;  // As in StoreSpec.
  bool read_only = false;
  bool direct_io = false;
  uint64_t capacity_rows = 0;
  size_t row_overhead = 0;  // What a row counts for beyond its bytes.
  Tuning tuning;
  int threads = 1;
};

class Engine : public Home {
 public:
  explicit Engine(const EngineOptions& options) : options_(options) {}

  bool versioned() const final { return true; }
  uint64_t capacity_rows() const final { return options_.capacity_rows; }
  uint64_t CostOfRow(size_t row_bytes) const final { return row_bytes + options_.row_overhead; }

  // Returns when no background work is due.
  virtual absl::Status Settle() = 0;

 protected:
  const EngineOptions options_;
};

absl::StatusOr<std::unique_ptr<Engine>> OpenEngine(const SsdConfig& config, const StoreSpec& spec,
                                                   const Tuning& tuning = {});

absl::StatusOr<std::unique_ptr<Engine>> OpenLog(std::unique_ptr<Directory> directory,
                                                const EngineOptions& options);
absl::StatusOr<std::unique_ptr<Engine>> OpenRocksDb(std::unique_ptr<Directory> directory,
                                                    const EngineOptions& options);

// The errors that opening would meet in the engine's own files. `directory` is a reader's.
absl::Status CheckLog(const Directory& directory, const EngineOptions& options);
absl::Status CheckRocksDb(const Directory& directory, const EngineOptions& options);

// `directory` is open to rescue commit `id`.
absl::StatusOr<std::unique_ptr<StoredCommit>> RescueLog(std::unique_ptr<Directory> directory,
                                                        uint64_t id);
absl::StatusOr<std::unique_ptr<StoredCommit>> RescueRocksDb(std::unique_ptr<Directory> directory,
                                                            uint64_t id);

// Host memory, apart from what the log needs for each key. The arguments are SsdFootprint's.
uint64_t LogFixedBytes(size_t row_bytes, std::span<const size_t> tables);
uint64_t RocksDbFixedBytes();

// Warns once in each process, however many tables meet the same limit.
class OneWarning {
 public:
  void Say(std::string_view message);

 private:
  std::atomic<pid_t> said_by_{0};
};

}  // namespace embertier::ssd

#endif  // EMBERTIER_TIERS_SSD_ENGINE_H_
