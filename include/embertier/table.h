// A table maps 64-bit keys to rows of `dim` floats, over up to four tiers.
//
// Tiers change speed, never results. Every method is safe to call from any thread; each row changes
// atomically. Arguments are checked before anything changes. Arrays are row-major, and `n` is the
// number of keys.
#ifndef EMBERTIER_TABLE_H_
#define EMBERTIER_TABLE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "embertier/log.h"
#include "embertier/stats.h"
#include "embertier/types.h"

namespace embertier {

// An empty span in an option struct means "not given".

struct LookupOptions {
  std::span<const float> defaults = {};  // [dim] or [n, dim]: replaces an absent key's initial row.
  bool insert = false;                   // Stores what an absent key read as.
  std::span<uint8_t> found = {};         // [n] out: 1 if the key was there before the call.
  std::span<float> state = {};           // [n, state_dim] out.
  Placement placement = {};
};

struct UpsertOptions {
  std::span<const float> state = {};      // [n, state_dim]; by default rows keep theirs.
  std::span<const int64_t> steps = {};    // [n]; by default the table's step.
  std::span<const uint64_t> scores = {};  // [n]: under the "score" policy, low ones leave first.
  Placement placement = {};
};

// In a call of a Collection, replaces what GradientOptions says for one table.
struct TableSchedule {
  size_t table = 0;
  std::optional<double> lr = {};
  std::optional<int64_t> step = {};
};

struct GradientOptions {
  std::optional<double> lr = {};     // By default the config's.
  std::optional<int64_t> step = {};  // By default the table's step + 1. Becomes the table's step.
  // [n], in host memory: the AppliedMask of a failed call that this one completes.
  std::span<const uint8_t> skip = {};
  Placement placement = {};
  std::span<const TableSchedule> by_table = {};
};

// Bag b holds keys[offsets[b]] up to keys[offsets[b + 1]].
struct Bags {
  std::span<const Key> keys = {};
  std::span<const int64_t> offsets = {};  // [bags + 1], rising from 0 to n.
  Combiner combiner = Combiner::kSum;
  std::span<const float> weights = {};  // [n]
};

struct ExportOptions {
  bool state = true;
  size_t batch_rows = 0;  // At most; by default as many as fit in a few MiB.
};

struct ExportBatch {
  std::vector<Key> keys;
  std::vector<float> weights;  // [n, dim]
  std::vector<float> state;    // [n, state_dim], if asked for.
  std::vector<int64_t> steps;  // [n]: the step of each row's last write.
};

// Yields each key that stays in the table throughout exactly once. For one thread at a time.
class EMBERTIER_API Exporter {
 public:
  virtual ~Exporter() = default;

  // Fills `batch` with at least one row, or gives false at the end. Fails once the table has been
  // closed, cleared, loaded or rolled back.
  virtual absl::StatusOr<bool> Next(ExportBatch& batch) = 0;
};

// A prefetch in progress. Dropping it does not cancel the prefetch.
class EMBERTIER_API PendingPrefetch {
 public:
  virtual ~PendingPrefetch() = default;

  virtual absl::Status Wait() = 0;
};

struct SaveOptions {
  bool delta = false;  // Only what changed since the last Save or Load.
  // Names this run of a sharded job: the same on every shard, and new after each restart. Then
  // what a killed run left in the folder can never become part of this snapshot.
  std::string_view run_id = {};
};

struct LoadOptions {
  bool state = true;     // With false, takes the weights alone, so the optimizer may differ.
  uint64_t version = 0;  // Of a root; by default its newest.
};

struct PublishOptions {
  std::optional<DType> dtype = {};  // By default each table's own.
  int keep = 2;                     // Full versions that stay, each with its deltas.
  bool full = false;                // Even if a delta would do.
  std::string_view run_id = {};     // As in SaveOptions.
  // The rest of the model, in any form. It is stored in the version's file "dense.bin".
  std::string_view dense = {};
  // For a model with several Table or Collection objects: the names of all their tables. The
  // version appears once each object has published, with a `run_id` that is new for each version.
  std::span<const std::string> model_tables = {};
};

struct CloseOptions {
  bool commit = true;  // With false, an SSD tier reopens at its last commit.
};

class EMBERTIER_API Table {
 public:
  // An SSD tier opens at its newest commit.
  static absl::StatusOr<std::unique_ptr<Table>> Open(const Config& config);

  // Never commits, and warns if that loses writes.
  ~Table();
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;

  // `rows` is [n, dim]. An absent key reads as its initial row.
  absl::Status Lookup(std::span<const Key> keys, std::span<float> rows,
                      const LookupOptions& options = {});
  // `pooled` is [bags, dim].
  absl::Status LookupPooled(const Bags& bags, std::span<float> pooled, Placement placement = {});
  absl::Status Contains(std::span<const Key> keys, std::span<uint8_t> found,
                        Placement placement = {});

  // If a tier fails in the middle of one of these five writes, AppliedMask tells what was done.

  // Of duplicate keys, the last wins.
  absl::Status Upsert(std::span<const Key> keys, std::span<const float> rows,
                      const UpsertOptions& options = {});
  // Duplicates are summed, in an order that depends on the batch alone, and applied once.
  absl::Status Accumulate(std::span<const Key> keys, std::span<const float> deltas,
                          Placement placement = {});
  absl::Status ApplyGradients(std::span<const Key> keys, std::span<const float> grads,
                              const GradientOptions& options = {});
  // `grads` is [bags, dim].
  absl::Status ApplyPooledGradients(const Bags& bags, std::span<const float> grads,
                                    const GradientOptions& options = {});
  absl::Status Erase(std::span<const Key> keys, Placement placement = {});

  absl::Status Clear();
  // Erases the rows last written before `step`, and counts them.
  absl::StatusOr<uint64_t> EraseOlderThan(int64_t step);

  // Starts to bring the rows up to the fastest tier, where they stay until used, room allowing.
  // `keys` is copied before this returns, or in device memory before later work on the stream.
  absl::StatusOr<std::shared_ptr<PendingPrefetch>> Prefetch(std::span<const Key> keys);
  absl::StatusOr<std::shared_ptr<PendingPrefetch>> Prefetch(std::span<const Key> keys,
                                                            Placement placement);

  absl::StatusOr<std::unique_ptr<Exporter>> Export(const ExportOptions& options = {});
  absl::StatusOr<uint64_t> Size();
  absl::StatusOr<Stats> GetStats();

  int64_t step() const;
  absl::Status SetStep(int64_t step);

  // As opened, with the seed and the optimizer's defaults filled in.
  const Config& config() const;
  size_t dim() const;
  // The optimizer state of a row: `state_dim` floats, in these slots. None if read-only.
  const std::vector<Slot>& slots() const;
  size_t state_dim() const;

  // Returns when the home has every earlier write.
  absl::Status Flush();

  // Durable points in the SSD directory. FailedPrecondition without an SSD tier.
  absl::StatusOr<uint64_t> Commit(std::string_view tag = {});
  absl::StatusOr<std::vector<CommitInfo>> Commits();  // Oldest first.
  absl::Status Rollback(uint64_t commit_id);          // Forgets the later commits.

  // Portable snapshots. Loading a full one replaces the table's contents.
  absl::Status Save(const std::filesystem::path& folder, const SaveOptions& options = {});
  absl::Status Load(const std::filesystem::path& folder);
  absl::Status Load(const std::filesystem::path& folder, const LoadOptions& options);

  // Adds the weights to `root` as its next version, and gives that number. Load takes a root too,
  // and lookups go on meanwhile. All shards finish one Publish before any begins the next.
  absl::StatusOr<uint64_t> Publish(const std::filesystem::path& root,
                                   const PublishOptions& options = {});
  // The last one that was loaded whole, here or by the writer of a Redis home; or 0.
  absl::StatusOr<uint64_t> LoadedVersion();

  // After a failure the table stays open, so nothing is lost. Closing twice does nothing.
  absl::Status Close(const CloseOptions& options = {});

 private:
  friend class Internals;
  struct Impl;

  explicit Table(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// For a write that failed part-way, 1 for each key of the batch that was applied. A retry with the
// others, at the same step, gives what one good call would have. Nothing if no key was tried.
EMBERTIER_API std::optional<std::vector<uint8_t>> AppliedMask(const absl::Status& status);

// The owner of `key` among `shards` workers, for `shards` >= 1. The same in every release.
EMBERTIER_API int ShardOf(Key key, int shards);

EMBERTIER_API absl::StatusOr<Footprint> EstimateFootprint(const Config& config);

EMBERTIER_API std::string_view Version();

}  // namespace embertier

#endif  // EMBERTIER_TABLE_H_
