// For stale_if_error: knows whether a reader's Redis is away. Meanwhile the caches keep serving old
// rows, and only a background probe waits for the server to answer.
#ifndef EMBERTIER_ENGINE_OUTAGE_H_
#define EMBERTIER_ENGINE_OUTAGE_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "base/workers.h"
#include "tiers/store.h"

namespace embertier {

class Outage {
 public:
  // `home` outlives this. With a `grace` of 0 no outage ever begins.
  Outage(Store& home, std::chrono::nanoseconds grace, std::string title)
      : home_(home), grace_(grace), title_(std::move(title)) {}
  ~Outage() { Forget(); }

  // Rises as an outage begins, and again as it ends.
  uint64_t changes() const { return changes_; }
  static bool IsAway(uint64_t changes) { return changes % 2 == 1; }
  // How much older than usual a cached row may be right now.
  std::chrono::nanoseconds grace() const { return IsAway(changes_) ? grace_ : grace_.zero(); }
  // How long it has lasted, or 0.
  double seconds();

  // A read of the home failed. If time may cure that, an outage lasts until these keys can be read.
  void NoteFailure(const absl::Status& status, KeySpan keys, size_t row_bytes);
  // Ends it, and leaves the home alone until the next failure. No read is in flight.
  void Forget();

 private:
  using Clock = std::chrono::steady_clock;

  void Probe();

  Store& home_;
  const std::chrono::nanoseconds grace_;
  const std::string title_;
  std::atomic<uint64_t> changes_{0};

  // These change only between outages, under the mutex.
  std::mutex mutex_;
  Clock::time_point began_;
  KeyList keys_;
  size_t row_bytes_ = 0;
  std::string unlogged_;  // But the probe takes this.
  std::optional<Job> probe_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_OUTAGE_H_
