// Writes a cache's cold dirty rows down ahead of need, and leaves them clean in place.
#ifndef EMBERTIER_EVICTION_WRITE_BACK_H_
#define EMBERTIER_EVICTION_WRITE_BACK_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "base/pages.h"
#include "base/workers.h"
#include "kernels/keys.h"

namespace embertier {

// Copies of dirty rows on their way down.
struct Outgoing {
  struct Source {
    uint32_t stripe;
    uint32_t slot;
  };

  bool full() const { return sources.size() >= limit; }

  size_t limit = 0;
  KeyList keys;
  std::byte* rows = nullptr;  // [limit, row_bytes]; one for each of `keys`.
  KeyList erased;
  std::vector<Source> sources;  // Of both kinds, grouped by stripe.
};

// A cache. A row that was taken stays in its slot, readable and writable, until Settle.
class DirtySource {
 public:
  virtual ~DirtySource() = default;

  virtual size_t stripe_count() const = 0;
  // `batch` has the memory for its limit.
  // Adds the dirty rows that are next to be evicted.
  virtual void TakeCold(uint32_t stripe, Outgoing& batch) = 0;
  // Adds the dirty rows from slot `cursor` on, which it advances. True at the stripe's end.
  virtual bool TakeDirty(uint32_t stripe, uint32_t& cursor, Outgoing& batch) = 0;
  // A row is clean afterwards only if it was `written` and has not changed since it was taken.
  virtual void Settle(const Outgoing& batch, bool written) = 0;
};

// Each stripe belongs to one outlet, and an outlet writes one batch at a time. So the stores see
// each key's writes in order.
class WriteBack {
 public:
  using Sink = std::function<absl::Status(Outgoing&)>;

  struct Options {
    size_t row_bytes = 0;
    int background_threads = 0;  // With none, only callers write.
    int call_threads = 1;        // That a flush, or any other one call, may use.
  };

  WriteBack(DirtySource& source, Sink sink, const Options& options);

  // The most memory that its buffers take.
  static uint64_t BufferBytes(const Options& options);

  // Has the threads look for cold rows.
  void Wake();
  // Writes one batch of cold rows from the outlet of `stripe`, that stripe's first, and counts
  // them.
  absl::StatusOr<size_t> RunOnce(uint32_t stripe);
  // Writes every row that was dirty before the call.
  absl::Status Flush();
  // No batch is on its way while this is held.
  using Paused = std::vector<std::unique_lock<std::mutex>>;
  [[nodiscard]] Paused Pause();

 private:
  struct Outlet {
    // Held while waiting for the next, so that a long flush lets those who need room in between.
    std::mutex turnstile;
    std::mutex mutex;
    Pages memory;
    Outgoing batch;
    // Only its job uses these two.
    uint32_t next_stripe = 0;
    bool failing = false;
  };

  absl::StatusOr<size_t> WriteBatch(Outlet& outlet, const std::function<void(Outgoing&)>& take);
  // Whether more may be waiting.
  bool RunInBackground(Outlet& outlet);

  DirtySource& source_;
  Sink sink_;
  const Options options_;
  const size_t row_bytes_ = options_.row_bytes;
  std::vector<Outlet> outlets_;
  std::vector<std::unique_ptr<Job>> jobs_;
};

}  // namespace embertier

#endif  // EMBERTIER_EVICTION_WRITE_BACK_H_
