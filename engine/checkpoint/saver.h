// A view of some tables at one instant, and its way into snapshots.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_SAVER_H_
#define EMBERTIER_ENGINE_CHECKPOINT_SAVER_H_

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "engine/core.h"
#include "engine/snapshot/collection.h"

namespace embertier {

class Saver {
 public:
  // What to save of one table.
  struct Order {
    TableState* table = nullptr;
    std::filesystem::path folder;
    std::optional<ChangeLog::Changes> changes = {};  // For a delta, with its `parent`.
    snapshot::Identity parent = {};
    std::optional<DType> weights_as = {};  // Then all else is left out.
    // As in Share.
    uint64_t save = 0;
    int64_t time_ms = 0;
  };

  // Flushes, and holds writers off from then on. Needs `maintenance`, and no pass.
  static absl::StatusOr<Saver> Freeze(Core& core);
  // Whether the home has every row, which a delta needs.
  bool flushed() const { return flushed_; }

  absl::Status Begin(std::vector<Order> orders, std::string_view run_id);
  // Lets writers in, and `maintenance` go, as soon as it can. It has that again when it returns.
  absl::StatusOr<std::map<TableId, snapshot::Identity>> Write(
      std::unique_lock<std::mutex>& maintenance);

 private:
  struct Source {
    uint32_t since = 0;  // Rows of earlier epochs are left out.
    RowLayout saved;
  };

  Saver(Core& core, Gate::Pass pass, bool flushed)
      : core_(core), pass_(std::move(pass)), flushed_(flushed), sources_(core.tables().size()) {}

  // Gives the keys to save, unless it takes a scan to find them.
  std::optional<std::vector<Key>> AddTarget(Order& order, std::string_view run_id);
  absl::Status Copy(snapshot::Writers& writers);
  absl::Status Append(snapshot::Writers& writers, const TableState& table,
                      std::span<const Key> keys, const std::byte* rows);

  Core& core_;
  Gate::Pass pass_;
  bool flushed_;
  std::vector<Source> sources_;  // By table.
  std::vector<snapshot::Writers::Target> targets_;
  std::vector<std::pair<std::unique_ptr<RowScan>, size_t>> scans_;  // With their row_bytes.
  std::vector<std::byte> converted_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_SAVER_H_
