// One size class of the host tier: rows in slots, clean or dirty, under one lock for each stripe.
#ifndef EMBERTIER_TIERS_HOST_HOST_CACHE_H_
#define EMBERTIER_TIERS_HOST_HOST_CACHE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/pages.h"
#include "embertier/config.h"
#include "eviction/write_back.h"
#include "tiers/host/stripe.h"
#include "tiers/store.h"

namespace embertier {

class HostCache : public DirtySource {
 public:
  static constexpr size_t kMostStripes = 64;

  enum class Role {
    kCache,         // Above a store.
    kHome,          // Has every row, and refuses new ones when full.
    kDroppingHome,  // Forgets cold rows when full.
  };

  struct Options {
    Role role = Role::kCache;
    uint64_t rows = 0;
    size_t row_bytes = 0;
    EvictionPolicy policy = EvictionPolicy::kAdaptive;
    std::optional<std::chrono::nanoseconds> max_age;  // Older rows are read again.
    int threads = 1;                                  // That one call may use.
    // For one of several size classes: `rows` would take the whole budget. A cache then starts
    // with `least_rows`, and takes the bytes for more from `spare`.
    bool elastic = false;
    uint64_t least_rows = 0;
    std::atomic<uint64_t>* spare = nullptr;
    size_t size_classes = 1;
  };

  // While there is one, no row moves to another slot.
  class Cursor {
   public:
    explicit Cursor(HostCache& cache) : cursors_(cache.cursors_) { ++cursors_; }
    ~Cursor() { --cursors_; }
    Cursor(const Cursor&) = delete;
    Cursor& operator=(const Cursor&) = delete;

   private:
    std::atomic<int>& cursors_;
  };

  // All that a row costs: its slot, and its share of the index and the policy.
  static double BytesPerRow(const Options& options);
  // What the caches of all size classes take together, at most.
  static uint64_t MostBytes(std::span<const Options> all);

  static absl::StatusOr<std::unique_ptr<HostCache>> Create(const Options& options);

  const Options& options() const { return options_; }
  size_t stripe_count() const override { return stripes_.size(); }
  Stripe& stripe(size_t number) { return *stripes_[number]; }
  static size_t StripeOf(uint64_t hash, size_t stripe_count) {
    return (hash >> 58) & (stripe_count - 1);
  }
  // For a new row of a home: scans that began earlier leave it out, so no key comes twice.
  uint32_t scans_begun() const { return scans_begun_.load(std::memory_order_relaxed); }

  void TakeCold(uint32_t stripe, Outgoing& batch) override;
  bool TakeDirty(uint32_t stripe, uint32_t& cursor, Outgoing& batch) override;
  void Settle(const Outgoing& batch, bool written) override;

  // Rises whenever a busy slot may have become usable. Read it before trying, and wait on it after.
  uint64_t progress() const { return progress_.load(); }
  void NoteProgress();
  // False at the deadline.
  bool WaitForProgress(uint64_t seen, std::chrono::seconds patience);

  // As in Stripe.
  void BeginPrefetch(uint8_t under_way);

  // The rows that it can hold without taking from another size class.
  uint64_t room() const;

  // The rest of this block is for an elastic cache.
  Balance::Share Share();
  void Grow(uint64_t bytes);
  // Gives up `bytes` if it can, and says how many. write_down(stripe) cleans some victims, or is
  // false.
  uint64_t Shrink(uint64_t bytes, absl::FunctionRef<bool(uint32_t)> write_down,
                  absl::FunctionRef<WriteBack::Paused()> pause);
  // For a home: gives back the memory of erased rows. False if a Cursor stood in the way.
  bool Compact();

  // Appends the keys of the rows and tombstones that are dirty. No batch is on its way down.
  void ListDirty(KeyList& keys);
  // Whether the table has `key`, if this tier can tell; then it also copies the row.
  std::optional<bool> Peek(Key key, TableId table, std::byte* row);
  // For a cache: the home has no such keys any more. No batch is in flight, in either direction.
  void MarkAbsent(KeySpan keys);

  // For a home, under a Cursor. Reports the keys written since the last call, under their stripe's
  // lock.
  absl::Status DrainWritten(const std::function<void(KeySpan)>& report);
  std::unique_ptr<RowScan> Scan(std::vector<TableId> sorted_tables);

  // During these two no batch is in flight, in either direction.
  void Clear();
  void Drop(std::span<const TableId> sorted_tables);

  void AddTo(TierStats& stats);

 private:
  explicit HostCache(const Options& options)
      : options_(options), slot_cost_(static_cast<uint64_t>(BytesPerRow(options))) {}

  bool Compact(Stripe& stripe);

  Options options_;
  uint64_t slot_cost_;
  std::atomic<int> cursors_{0};
  Pages buckets_;
  std::vector<std::unique_ptr<Stripe>> stripes_;
  std::atomic<uint32_t> scans_begun_{0};
  std::atomic<uint64_t> progress_{0};
  std::mutex progress_mutex_;
  std::condition_variable progressed_;
};

}  // namespace embertier

#endif  // EMBERTIER_TIERS_HOST_HOST_CACHE_H_
