// What tables can share: the tiers with their budgets and threads, the gate, and commits.
#ifndef EMBERTIER_ENGINE_CORE_H_
#define EMBERTIER_ENGINE_CORE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "base/timing.h"
#include "engine/gate.h"
#include "engine/host/host_tiers.h"
#include "engine/pipeline.h"
#include "engine/table_state.h"

namespace embertier {

class GpuTiers;

// Lets a test stand between the engine and its home.
using HomeWrapper = std::function<std::unique_ptr<Home>(std::unique_ptr<Home>)>;

class Core {
 public:
  // `table` outlives the core, and its config names the tiers.
  explicit Core(TableState& table);
  ~Core();

  absl::Status Open(const HomeWrapper& wrap);

  // These need a pass of the gate, or `maintenance`.

  absl::Status Check(Wholeness needed) const;
  // The table's batches go here. A load writes with Upsert and Erase.
  Pipeline& pipeline() { return *pipeline_; }
  // From the top tier down.
  CacheStack& tiers() { return *tiers_; }
  HostCache& host_cache() { return host_->cache(); }
  bool has_gpu() const { return gpu_ != nullptr; }
  // Null if the host tier is the home.
  Home* home() { return stores_ ? &stores_->home() : nullptr; }
  // Whether the home is an SSD tier, whose scans show one instant.
  bool versioned() { return stores_ && stores_->home().versioned(); }
  // Flushes, which brings the change log up to date. False if the home takes no rows but still
  // gives them, as on a full disk.
  absl::StatusOr<bool> TryFlush();
  // If FollowsHome, takes the step and the size from the server.
  absl::Status Refresh();
  Stats Describe();

  // Needs `maintenance`, and no pass. Does the bulk of a flush, and with `sync` of a commit, while
  // writers go on, so that a freeze is left with only what they wrote meanwhile.
  absl::Status FlushAhead(bool sync);

  // These need kFreeze or kExclusive.

  absl::StatusOr<uint64_t> Commit(std::string_view tag);
  // With a writable Redis home, flushes and stores the table's state there. Otherwise does nothing:
  // an SSD tier stores it at a commit.
  absl::Status PublishState();
  // If FollowsHome, takes all that its writer stored.
  absl::Status RefreshNotes();

  // These need kExclusive.

  // Empties every tier, and ends open exports.
  absl::Status ClearTiers();
  absl::Status Rollback(uint64_t commit_id);
  absl::Status Close(bool commit);

  Stalls stalls;
  // Held throughout each save, load, rollback, clear and close; taken first.
  std::mutex snapshotting;
  // Held throughout those, a commit and an expiry, but not while a save streams from an SSD tier;
  // taken before the gate.
  std::mutex maintenance;
  Gate gate{stalls.barrier};
  // Whether a commit would differ from the last one. Table sets it for saves and loads too.
  std::atomic<bool> uncommitted{false};
  // Written with both `maintenance` and kExclusive; either one, or any pass, allows reading it.
  bool closed = false;

 private:
  absl::Status OpenStores(const HomeWrapper& wrap);
  absl::Status OpenCaches();
  absl::StatusOr<Notes> AdoptHomeState();

  TableState& table_;
  const Config& config_ = table_.config;
  LastCheckpoint last_commit_;
  std::unique_ptr<Stores> stores_;
  std::unique_ptr<HostTiers> host_;
  std::unique_ptr<Pipeline> host_pipeline_;
  std::unique_ptr<GpuTiers> gpu_;
  CacheStack* tiers_ = nullptr;
  Pipeline* pipeline_ = nullptr;
};

// For tests and tools.
class Internals {
 public:
  static absl::StatusOr<std::unique_ptr<Table>> Open(const Config& config, const HomeWrapper& wrap);
  static Core& CoreOf(Table& table);
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CORE_H_
