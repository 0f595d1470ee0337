// What a table has done since it was opened, and what it will use.
#ifndef EMBERTIER_STATS_H_
#define EMBERTIER_STATS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "embertier/types.h"

namespace embertier {

// Seconds that one batch spent in a tier.
struct Latency {
  uint64_t count = 0;
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
};

struct TierStats {
  std::string name;    // "gpu", "host", "redis" or "ssd".
  std::string detail;  // Such as "emulated", "cluster" or "log, io_uring, direct".
  uint64_t hits = 0;
  uint64_t misses = 0;
  uint64_t rows = 0;
  uint64_t bytes = 0;
  uint64_t capacity_rows = 0;  // 0: unbounded.
  uint64_t dirty_rows = 0;
  uint64_t evictions = 0;
  uint64_t bytes_read = 0;     // Moved up, out of this tier.
  uint64_t bytes_written = 0;  // Moved down, into this tier.
  uint64_t errors = 0;
  uint64_t compactions = 0;
  uint64_t compaction_bytes = 0;
  Latency read_latency;
  Latency write_latency;
};

// A commit or a save that succeeded.
struct CheckpointStats {
  int64_t step = 0;
  double age_seconds = 0;
};

// A version of a root.
struct VersionStats {
  uint64_t number = 0;
  double age_seconds = 0;  // Since it was published.
};

struct LoadStats {
  uint64_t failures = 0;
  std::string error;        // Of the last load, if that failed.
  bool unfinished = false;  // A load has changed rows, and is still running or has stopped.
};

// One table of a collection.
struct TableStats {
  std::string name;
  uint64_t rows = 0;
  int64_t step = 0;
  uint64_t keys_looked_up = 0;
  uint64_t store_reads = 0;  // Keys that no cache had.
  uint64_t nonfinite_gradients = 0;
  uint64_t keys_waiting = 0;
  uint64_t keys_admitted = 0;
  uint64_t keys_expired = 0;
};

struct Stats {
  std::string name;
  int shard = 0;
  uint64_t rows = 0;
  int64_t step = 0;
  std::vector<TierStats> tiers;  // Fastest first.
  // Time that callers waited, by cause: "read", "room", "fill" and "barrier".
  std::map<std::string, double> stall_seconds;
  // Unset while there is none. Only commits are remembered across a reopen.
  std::optional<CheckpointStats> last_commit;
  std::optional<CheckpointStats> last_save;
  // Rows that a gradient with a NaN or an infinity was applied to, once for each call.
  uint64_t nonfinite_gradients = 0;
  std::vector<TableStats> tables;  // Of a collection.
  uint64_t keys_waiting = 0;       // For admission: they have a count, and no row yet.
  uint64_t keys_admitted = 0;
  uint64_t keys_expired = 0;  // Rows, by [expiry] or EraseOlderThan.
  double outage_seconds = 0;  // How long `stale_if_error` has been in use; 0 while Redis answers.
  std::optional<VersionStats> version;    // The last that was loaded whole.
  std::optional<VersionStats> published;  // The last since the table was opened.
  LoadStats load;

  // Null if the table has no such tier.
  const TierStats* tier(std::string_view tier_name) const {
    for (const TierStats& each : tiers) {
      if (each.name == tier_name) return &each;
    }
    return nullptr;
  }
};

EMBERTIER_API std::string ToJson(const Stats& stats);

// The Prometheus text format, with the labels `table`, `shard` and `tier`. A collection counts as
// one table. Its own tables are in the metrics embertier_table_*, which add the label `collection`.
EMBERTIER_API std::string ToPrometheus(std::span<const Stats> tables);

// The memory that a table needs, apart from scratch in proportion to a batch.
struct Footprint {
  struct Tier {
    std::string name;
    uint64_t rows = 0;  // 0: unbounded.
    uint64_t device_bytes = 0;
    uint64_t host_bytes = 0;
    uint64_t host_bytes_per_key = 0;  // For each key of the table.
  };

  uint64_t row_bytes = 0;
  std::vector<Tier> tiers;
};

}  // namespace embertier

#endif  // EMBERTIER_STATS_H_
