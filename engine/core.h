// What the tables of a collection share: the tiers with their budgets and threads, the gate, and
// commits. A plain table is a collection of one.
#ifndef EMBERTIER_ENGINE_CORE_H_
#define EMBERTIER_ENGINE_CORE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "base/timing.h"
#include "engine/checkpoint/roster.h"
#include "engine/expiry.h"
#include "engine/gate.h"
#include "engine/host/host_budget.h"
#include "engine/pipeline.h"
#include "engine/table_state.h"

namespace embertier {

class Calls;
class Collection;
class GpuBudget;

// Lets a test stand between the engine and its home.
using HomeWrapper = std::function<std::unique_ptr<Home>(std::unique_ptr<Home>)>;

class Core {
 public:
  // `valid_config` need not have its defaults.
  explicit Core(const Config& valid_config);
  ~Core();

  absl::Status Open(const HomeWrapper& wrap);

  // These two need no lock, and stay valid when a table is added. The second has those of the
  // config, and the first also the hidden ones of their waiting keys.
  Tables tables() const { return {tables_.data(), table_count_}; }
  Tables named_tables() const { return {named_.data(), named_count_}; }
  // `config` with every table that was added since.
  Config CurrentConfig() const;
  bool is_collection() const { return !config.tables.empty(); }
  // "table" or "collection", and the same with its name.
  const char* kind() const { return is_collection() ? "collection" : "table"; }
  std::string title() const { return absl::StrCat(kind(), " \"", config.name, "\""); }

  // A table, and perhaps that of its waiting keys.
  using NewTable = std::vector<std::unique_ptr<TableState>>;
  // Checks a table that is to be added next. Needs `maintenance`.
  absl::StatusOr<NewTable> Prepare(const TableConfig& table) const;

  // These need a pass of the gate, or `maintenance`.

  absl::Status Check(Tables some, Wholeness needed) const;
  // A size class's batches go here. A load writes with Upsert and Erase.
  Pipeline& pipeline(size_t size_class) { return *tops_[size_class].pipeline; }
  // From the top tier down.
  CacheStack& tiers(size_t size_class) { return *tops_[size_class].tiers; }
  HostCache& host_cache(size_t size_class) { return host_->size_class(size_class).cache(); }
  // Null without a GPU tier.
  GpuBudget* gpu() { return gpu_.get(); }
  // These two are null if the host tier is the home.
  Stores* stores() { return stores_.get(); }
  Home* home() { return stores_ ? &stores_->home() : nullptr; }
  // Whether the home is an SSD tier, whose scans show one instant.
  bool versioned() { return stores_ && stores_->home().versioned(); }
  // Finishes the expiry of rows, and brings the change logs up to date.
  absl::Status Flush();
  // False if the home takes no rows but still gives them, as on a full disk.
  absl::StatusOr<bool> TryFlush();
  // If FollowsHome, takes the steps and the sizes from the server, and perhaps the versions.
  absl::Status Refresh(bool versions = false);
  // The oldest among `some`.
  absl::StatusOr<uint64_t> LoadedVersion(Tables some);
  // The tiers, and the sums of `some`.
  Stats Describe(Tables some);

  // Needs `maintenance`, and no pass. Does the bulk of a flush, and with `sync` of a commit, while
  // writers go on, so that a freeze is left with only what they wrote meanwhile.
  absl::Status FlushAhead(bool sync);

  // These need kFreeze or kExclusive.

  absl::StatusOr<uint64_t> Commit(std::string_view tag);
  // With a writable Redis home, flushes and stores the tables' state there. Otherwise does nothing:
  // an SSD tier stores it at a commit.
  absl::Status PublishState();
  // If FollowsHome, takes all that its writer stored.
  absl::Status RefreshNotes();

  // These need kExclusive.

  // Takes the rows of `some` out of every tier, and ends their open exports.
  absl::Status ClearTiers(Tables some);
  // Takes over what Prepare gave, and ends all open exports. An error leaves `table` and all rows.
  absl::Status Add(NewTable& table);
  void ReopenGpu();
  // Removes a stored table that the config lacks.
  absl::Status Drop(std::string_view name);
  absl::Status Rollback(uint64_t commit_id);
  absl::Status Close(bool commit);

  const Config config;  // As opened.
  Stalls stalls;
  // Held throughout each save, load, rollback, clear and close; taken first.
  std::mutex snapshotting;
  // Held throughout those, a commit and an expiry, but not while a save streams from an SSD tier;
  // taken before the gate.
  std::mutex maintenance;
  Gate gate{stalls.barrier};
  // Whether a commit would differ from the last one. Saves and loads set it too.
  std::atomic<bool> uncommitted{false};
  // Written with both `maintenance` and kExclusive; either one, or any pass, allows reading it.
  bool closed = false;
  // Likewise. An Add has given up the GPU tier, and the next batch opens it: once for many adds.
  bool gpu_is_due = false;

 private:
  struct Top {
    CacheStack* tiers;
    Pipeline* pipeline;
  };

  NewTable MakeTable(Config own, size_t among) const;
  void Adopt(NewTable table);
  absl::Status DropStored(std::string_view name);
  absl::Status DropStaleCounts();
  absl::Status OpenStores(const HomeWrapper& wrap);
  absl::Status OpenCaches();
  absl::Status OpenGpuTier();
  // Gives each table its size class in `plan_` and its cost at home, and makes `host_` the top.
  void UseHost();
  void BoundRoom();
  absl::Status CheckFitsAtHome(const HostPlan& plan) const;
  uint64_t CostAtHome(size_t row_bytes);
  absl::Status AdoptHomeState(bool opening);
  absl::Status Recount();
  absl::Status DropCachedRows(Tables some);
  void CountOthers();

  Room room_;
  std::vector<std::unique_ptr<TableState>> states_;
  // A collection has a place for the most tables, so that none ever moves.
  std::vector<TableState*> tables_;
  std::atomic<size_t> table_count_{0};
  std::vector<TableState*> named_;
  std::atomic<size_t> named_count_{0};
  std::unique_ptr<Roster> roster_;
  uint64_t room_of_others_ = 0;  // What the stored tables that the config lacks use of `room_`.
  LastCheckpoint last_commit_;
  std::unique_ptr<Stores> stores_;
  HostPlan plan_;
  std::unique_ptr<HostBudget> host_;
  std::vector<std::unique_ptr<Pipeline>> host_pipelines_;
  std::unique_ptr<GpuBudget> gpu_;
  std::vector<Top> tops_;  // By size class.

 public:
  Expiry expiry{*this};  // Last, so that its sweep stops first.
};

// For tests and tools, and for a Collection to make its tables.
class Internals {
 public:
  static absl::StatusOr<std::unique_ptr<Table>> Open(const Config& config, const HomeWrapper& wrap);
  static absl::StatusOr<std::unique_ptr<Collection>> OpenCollection(const Config& config,
                                                                    const HomeWrapper& wrap);
  static std::unique_ptr<Table> Member(Calls& calls, TableState& table);
  static Core& CoreOf(Table& table);
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CORE_H_
