// An open table's tiers and shared state. Table checks arguments and calls into this.
#ifndef EMBERTIER_ENGINE_CORE_H_
#define EMBERTIER_ENGINE_CORE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/timing.h"
#include "embertier/table.h"
#include "engine/change_log.h"
#include "engine/gate.h"
#include "engine/pipeline.h"
#include "kernels/row_spec.h"
#include "tiers/store.h"

namespace embertier {

class Exports;
class HostPipeline;
class Stores;

// Lets a test stand between the engine and its home.
using HomeWrapper = std::function<std::unique_ptr<Home>(std::unique_ptr<Home>)>;

// Table calls SaveSnapshot and LoadSnapshot on an open table, with `maintenance` held, the
// floating-point mode set, and no pass of the gate.
class Core {
 public:
  // `config` is valid and has its defaults.
  explicit Core(Config full_config);
  ~Core();

  absl::Status Open(const HomeWrapper& wrap);

  // Batches go here, with a pass of the gate. A load writes with Upsert and Erase.
  Pipeline& top() { return *top_; }
  HostPipeline& host() { return *host_; }
  Exports& exports() { return *exports_; }
  bool has_gpu() const { return gpu_ != nullptr; }
  // Null if the host tier is the home.
  Home* home();
  // Whether the home is an SSD tier, whose scans show one instant.
  bool versioned();

  // Needs a pass. Flushes, which brings `changes` up to date, and then scans the home: all rows, or
  // those of the distinct `only` that exist. Under kFreeze the scan shows one instant, and if
  // versioned() it still does once the pass is released. Give Next rows aligned to 16 bytes.
  absl::StatusOr<std::unique_ptr<RowScan>> Scan(
      std::optional<std::vector<Key>> only = std::nullopt);

  // Needs kExclusive. Empties every tier, ends open exports and calls changes.NoteCleared().
  absl::Status ClearRows();

  // Needs kFreeze or kExclusive. With a writable Redis home, flushes and stores the step, the
  // counts and `changes` there. Otherwise does nothing: an SSD tier stores them at a commit.
  absl::Status PublishState();

  // These need kFreeze or kExclusive, and Rollback and Close the latter.
  absl::StatusOr<uint64_t> Commit(std::string_view tag);
  absl::Status Rollback(uint64_t commit_id);
  absl::Status Close(bool commit);

  // Needs a pass. If FollowsHome, takes the step and the size from the server.
  absl::Status Refresh();

  // Cancelled if Config::interrupted says so.
  absl::Status CheckInterrupt() const;

  const Config config;
  const RowSpec spec;
  Stalls stalls;
  // Held throughout each save, load, commit, rollback, clear and close; taken before the gate.
  std::mutex maintenance;
  Gate gate{stalls.barrier};
  RowCount count;
  ChangeLog changes;
  std::atomic<int64_t> step{0};
  // Accumulate calls so far. It varies their 16-bit rounding, so it is saved with the step.
  std::atomic<uint64_t> accumulations{0};
  // Whether a commit would differ from the last one. Table sets it for saves and loads too.
  std::atomic<bool> uncommitted{false};
  // Written with both `maintenance` and kExclusive; either one, or any pass, allows reading them.
  bool closed = false;
  bool half_rolled_back = false;

 private:
  absl::Status OpenStores(const HomeWrapper& wrap);
  absl::Status OpenCaches();
  absl::Status AdoptHomeState();
  absl::Status Recount();

  std::unique_ptr<Stores> stores_;
  std::unique_ptr<HostPipeline> host_;
  std::unique_ptr<Pipeline> gpu_;
  Pipeline* top_ = nullptr;
  std::unique_ptr<Exports> exports_;
};

// For tests and tools.
class TableInternals {
 public:
  static absl::StatusOr<std::unique_ptr<Table>> Open(const Config& config, const HomeWrapper& wrap);
  static Core& CoreOf(Table& table);
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CORE_H_
