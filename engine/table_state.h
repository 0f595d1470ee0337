// What is one table's own, whichever tiers hold its rows.
#ifndef EMBERTIER_ENGINE_TABLE_STATE_H_
#define EMBERTIER_ENGINE_TABLE_STATE_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <utility>
#include <vector>

#include "base/log.h"
#include "engine/checkpoint/change_log.h"
#include "engine/checkpoint/last_checkpoint.h"
#include "engine/checkpoint/notes.h"
#include "engine/checkpoint/versions.h"
#include "engine/exports.h"
#include "engine/row_count.h"
#include "kernels/row_spec.h"

namespace embertier {

// What a call needs of the rows. Readers may see a delta or a version half applied; calls that
// replace all rows, or look at none, take them in any state.
enum class Wholeness { kAny, kReadable, kWhole };

// Whether another process writes the home, as for a read-only table on Redis.
inline bool FollowsHome(const Config& config) {
  return config.read_only && config.redis && !config.ssd;
}

// Some tables of one size class.
struct TableGroup {
  size_t size_class = 0;
  size_t row_bytes = 0;
  std::vector<TableId> numbers;  // Rising.
};

// Where a table's rows end, for engine/expiry.h.
struct Horizon {
  static constexpr int64_t kNone = INT64_MIN;

  std::atomic<int64_t> oldest_kept{kNone};  // Older rows may still be stored, and are gone.
  std::atomic<int64_t> due{kNone};          // Takes its place after the next whole gradient call.
  std::atomic<int> sweeps{0};               // Above 0 until no call goes by `oldest_kept`.
  std::shared_mutex purges;
};

struct TableState {
  // `full_config` would open the table alone, and has its defaults. `among` counts the tables of
  // its collection, and is 0 for a plain table.
  explicit TableState(Config full_config, TableId own_number = 0, size_t among = 0)
      : config(std::move(full_config)),
        number(own_number),
        in_collection(among > 0),
        changes(count, among) {}

  TableGroup group() const { return {size_class, spec.layout.row_bytes(), {number}}; }
  // In a collection, puts the table's name before an error.
  absl::Status Named(absl::Status status) const;

  absl::Status Check(Wholeness needed) const;

  // What a commit stores beside the rows.
  HomeState Stored() const;
  // Takes that over, and gives its notes without their lists.
  absl::StatusOr<Notes> Adopt(const HomeState& stored);
  void TakeVersion(const Notes& notes);
  void WarnOfOrigin(const Notes& notes) const;

  template <typename... Pieces>
  void Warn(const Pieces&... pieces) const {
    LogWarning(absl::StrCat("table \"", config.name, "\" ", pieces...));
  }

  const Config config;
  const RowSpec spec{config};
  const TableId number;   // Its place in Core::tables.
  size_t index = number;  // In Config::tables, unless it is hidden.
  // With admission, the hidden table of its waiting keys; and the way back from that.
  TableState* waiting = nullptr;
  const TableState* counts_for = nullptr;
  const bool in_collection;
  size_t size_class = 0;  // From the narrowest rows up.
  RowCount count;
  ChangeLog changes;
  std::atomic<int64_t> step{0};
  // Accumulate calls so far. It varies their 16-bit rounding, so it is saved with the step.
  std::atomic<uint64_t> accumulations{0};
  std::atomic<uint64_t> nonfinite_gradients{0};
  std::atomic<uint64_t> keys_looked_up{0};
  std::atomic<uint64_t> store_reads{0};
  std::atomic<uint64_t> keys_admitted{0};
  std::atomic<uint64_t> keys_expired{0};
  std::mutex admitting;
  Horizon horizon;
  // Written with Core::maintenance, and kFreeze or kExclusive. Such a table is never committed.
  std::atomic<Unfinished> unfinished{Unfinished::kNothing};
  LastCheckpoint last_save;
  Versions versions;
  Exports exports;
};

// In the order of their numbers.
using Tables = std::span<TableState* const>;

// Tell the change logs of `all` tables.
inline void NoteWritten(Tables all, KeySpan keys) {
  keys.ForRuns([&](TableId table, std::span<const Key> run, size_t) {
    all[table]->changes.NoteWritten(run);
  });
}
inline void NoteErased(Tables all, KeySpan keys) {
  keys.ForRuns([&](TableId table, std::span<const Key> run, size_t) {
    all[table]->changes.NoteErased(run);
  });
}

// Each of `tables`, and after it the table of its waiting keys.
std::vector<TableState*> WithWaiting(Tables tables);

std::vector<TableGroup> BySizeClass(Tables tables);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_TABLE_STATE_H_
