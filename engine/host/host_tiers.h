// Drives requests through the host tier to their end: reads the misses from the stores, and makes
// room by writing rows down.
#ifndef EMBERTIER_ENGINE_HOST_HOST_RUNNER_H_
#define EMBERTIER_ENGINE_HOST_HOST_RUNNER_H_

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/timing.h"
#include "engine/pipeline.h"
#include "engine/stores.h"
#include "eviction/write_back.h"
#include "tiers/host/batch_visit.h"
#include "tiers/host/host_cache.h"

namespace embertier {

class HostRunner {
 public:
  // What a calling thread keeps for the rows that it reads from the stores, at most.
  static constexpr size_t kReadBufferBytes = size_t{8} << 20;

  // `stores` is null if the host is the home.
  HostRunner(std::unique_ptr<HostCache> cache, Stores* stores, int threads, const RowCount& count,
             Stalls& stalls);

  HostCache& cache() { return *cache_; }
  // Null if the host is the home.
  WriteBack* write_back() { return write_back_ ? &*write_back_ : nullptr; }

  // After an error `handled`, if given, has 1 for each key that was handled. It stays empty if none
  // was tried, and lasts until the thread's next call.
  absl::Status Run(const Request& request, std::span<const uint8_t>* handled = nullptr);

  void Describe(std::vector<TierStats>& tiers);

 private:
  struct Scratch;

  // Leaves in `scratch` the positions that it did not handle.
  absl::Status RunChunk(const Request& request, Scratch& scratch);
  absl::Status RunRound(const Request& request, Scratch& scratch);
  absl::Status ReadPastTheCache(const Request& request, Scratch& scratch);
  size_t most_fills() const;

  std::unique_ptr<HostCache> cache_;
  Stores* stores_;
  const RowCount& count_;
  Stalls& stalls_;
  Histogram read_latency_;
  Histogram write_latency_;
  std::atomic<uint64_t> rows_read_{0};
  std::atomic<uint64_t> rows_written_{0};
  std::optional<WriteBack> write_back_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_HOST_HOST_RUNNER_H_
