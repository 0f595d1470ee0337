// An open table's tiers and shared state. Table checks arguments and calls into this.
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
#include "embertier/table.h"
#include "engine/checkpoint/change_log.h"
#include "engine/checkpoint/last_checkpoint.h"
#include "engine/checkpoint/notes.h"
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

// Table calls SaveSnapshot and LoadSnapshot on an open table, with `snapshotting` and `maintenance`
// held, the floating-point mode set, and no pass of the gate.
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

  // Flushes, which brings `changes` up to date. False if the home takes no rows but still gives
  // them, as on a full disk. Needs a pass, or `maintenance`.
  absl::StatusOr<bool> TryFlush();
  // Needs `maintenance`, and no pass. Does the bulk of a flush, and with `sync` of a commit, while
  // writers go on, so that a freeze is left with only what they wrote meanwhile.
  absl::Status FlushAhead(bool sync);

  // These two need a pass, and a TryFlush, which gave `flushed`. Under kFreeze a scan shows one
  // instant, and if `flushed` and versioned() it still does once the pass is released. Give Next
  // rows aligned to 16 bytes.
  absl::StatusOr<std::unique_ptr<RowScan>> Scan(bool flushed);
  // Those of the distinct `keys` that exist, after a flush.
  absl::StatusOr<std::unique_ptr<RowScan>> ScanOnly(std::vector<Key> keys);

  // Needs `maintenance`, and no pass.
  absl::StatusOr<uint64_t> EraseOlderThan(int64_t oldest_kept);

  // These two need kExclusive. They empty every tier and end open exports; ClearRows, for a load,
  // leaves `changes` and `unfinished` to its caller.
  absl::Status Clear();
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

  // Needs kFreeze. If FollowsHome, takes all that its writer stored.
  absl::Status RefreshNotes();

  // What a call needs of the rows. Readers may see a delta half applied; calls that replace all
  // rows, or look at none, need nothing.
  enum class Need { kNothing, kReadable, kWhole };
  // Needs a pass, or `maintenance`.
  absl::Status Check(Need need) const;

  // Needs a pass.
  Stats Describe();

  // Cancelled if Config::interrupted says so.
  absl::Status CheckInterrupt() const;

  const Config config;
  const RowSpec spec;
  Stalls stalls;
  // Held throughout each save, load, rollback, clear and close; taken first.
  std::mutex snapshotting;
  // Held throughout those, a commit and an expiry, but not while a save streams from an SSD tier;
  // taken before the gate.
  std::mutex maintenance;
  Gate gate{stalls.barrier};
  RowCount count;
  ChangeLog changes{count};
  std::atomic<int64_t> step{0};
  // Accumulate calls so far. It varies their 16-bit rounding, so it is saved with the step.
  std::atomic<uint64_t> accumulations{0};
  // Whether a commit would differ from the last one. Table sets it for saves and loads too.
  std::atomic<bool> uncommitted{false};
  // Written with both `maintenance` and kExclusive; either one, or any pass, allows reading it.
  bool closed = false;
  // Written with `maintenance`, and kFreeze or kExclusive. Such a table is never committed.
  std::atomic<Unfinished> unfinished{Unfinished::kNothing};
  LastCheckpoint last_save;

 private:
  absl::Status OpenStores(const HomeWrapper& wrap);
  absl::Status OpenCaches();
  absl::StatusOr<Notes> AdoptHomeState();
  void WarnOfOrigin(const Notes& notes) const;

  LastCheckpoint last_commit_;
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
