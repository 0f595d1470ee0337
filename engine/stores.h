// The tiers below the host: a home, and perhaps Redis above it with clean copies. Callers name
// tables by their numbers, and the stores by their lasting ids.
#ifndef EMBERTIER_ENGINE_STORES_H_
#define EMBERTIER_ENGINE_STORES_H_

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "base/timing.h"
#include "engine/outage.h"
#include "engine/table_state.h"
#include "eviction/write_back.h"
#include "tiers/store.h"

namespace embertier {

class Stores {
 public:
  // `copies` may be null. `tables` are all, and outlive this. The rest is as in Outage.
  Stores(std::unique_ptr<CopyStore> copies, std::unique_ptr<Home> home, Tables tables,
         std::chrono::nanoseconds grace, std::string title);

  Home& home() { return *home_; }
  Outage& outage() { return outage_; }

  // For a collection, as Store::SetTables. `stored` has `tables` first, in their order.
  // They outlive this, unless it fails.
  absl::Status SetTables(Tables tables, std::span<const StoredTable> stored);

  // With `promote`, rows from the home are also copied to Redis. That is safe only while the caller
  // has their slots reserved, so that no write of those keys can be under way.
  absl::Status Read(KeySpan keys, std::byte* rows, uint8_t* found, bool promote);
  // As CacheStack::Peek, for the keys at `positions`.
  absl::Status Peek(KeySpan keys, std::span<const size_t> positions, std::byte* rows,
                    uint8_t* found);
  absl::Status Write(Outgoing& batch);
  absl::Status Erase(KeySpan keys);

  // As in Home.
  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::span<const TableId> tables);
  absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(KeyList keys);
  absl::Status Clear(Tables tables);
  // For when the home's rows change by another way than Write.
  void ForgetCopies();

  void Describe(std::vector<TierStats>& tiers);

 private:
  // Counts and times the calls of one store.
  class Meter {
   public:
    explicit Meter(Store* store) : store_(store) {}

    absl::Status Read(KeySpan keys, std::byte* rows, size_t row_bytes, uint8_t* found);
    absl::Status Write(KeySpan keys, const std::byte* rows, size_t row_bytes);
    absl::Status Erase(KeySpan keys);
    TierStats Describe(const char* name);

   private:
    absl::Status Counted(absl::Status status);

    Store* store_;
    std::atomic<uint64_t> hits_{0};
    std::atomic<uint64_t> misses_{0};
    std::atomic<uint64_t> bytes_read_{0};
    std::atomic<uint64_t> bytes_written_{0};
    std::atomic<uint64_t> errors_{0};
    Histogram read_latency_;
    Histogram write_latency_;
  };

  size_t RowBytes(KeySpan keys) const {
    return tables_[keys.empty() ? 0 : keys.table(0)]->spec.layout.row_bytes();
  }
  // The result may point into `ids`.
  KeySpan ByIds(KeySpan keys, std::vector<TableId>& ids) const;
  absl::StatusOr<std::unique_ptr<RowScan>> ByNumbers(
      absl::StatusOr<std::unique_ptr<RowScan>> scan) const;

  std::unique_ptr<CopyStore> copies_;
  std::unique_ptr<Home> home_;
  Tables tables_;
  std::vector<TableId> ids_;      // By number; empty for a plain table.
  std::vector<TableId> numbers_;  // By id.
  bool has_others_ = false;       // Stored tables that the config lacks.
  Meter metered_copies_{copies_.get()};
  Meter metered_home_{home_.get()};
  Outage outage_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_STORES_H_
