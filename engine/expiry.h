// Erases old rows without stopping training.
//
// From Start on, a table's old rows are gone in meaning: each call first erases those among its own
// keys. A sweep of the home finds the rest, in the background, and whatever looks at the whole
// table finishes the sweep first. So nothing of this is stored, and a table with no sweep pays
// nothing.
#ifndef EMBERTIER_ENGINE_EXPIRY_H_
#define EMBERTIER_ENGINE_EXPIRY_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/pages.h"
#include "base/workers.h"
#include "engine/table_state.h"
#include "tiers/store.h"

namespace embertier {

class Core;

// Safe to call from many threads, each with a pass of the gate or Core::maintenance.
class Expiry {
 public:
  explicit Expiry(Core& core) : core_(core) {}
  ~Expiry() { stopping_ = true; }

  // The table's rows and counts that were last written before `oldest_kept` are gone.
  void Start(TableState& table, int64_t oldest_kept);
  // Whether any table has such rows left.
  bool pending() const { return pending_.load() != 0; }

  // Comes before any call on `keys`.
  absl::Status Purge(TableState& table, std::span<const Key> keys, Placement placement);
  // Returns when `tables` have none left. After an error they are still gone in meaning.
  absl::Status Finish(Tables tables, bool interruptible = false);
  // Leaves what is left of `tables` alone, and closes the sweep's scan, which starts again later.
  void Cancel(Tables tables);

 private:
  struct Sweep {
    TableGroup group;
    std::vector<std::pair<TableState*, int64_t>> tables;  // With their oldest_kept at its start.
    std::unique_ptr<RowScan> scan;
    Pages rows;
    KeyList keys;
  };

  void RunInBackground();
  // Takes the sweep a few MiB further, or begins one that has `wanted`.
  absl::Status Advance(TableState& wanted);
  absl::Status Begin(const TableState& wanted);
  absl::Status Continue(Sweep& sweep);
  void End(TableState& table, int64_t oldest_kept);

  Core& core_;
  std::atomic<int> pending_{0};
  std::mutex mutex_;
  std::optional<Sweep> sweep_;
  std::atomic<bool> stopping_{false};
  std::mutex job_mutex_;
  std::optional<Job> job_;  // Last, so that it stops first.
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_EXPIRY_H_
