// What [admission] and [expiry] add to a call. The counts of a table's waiting keys are the rows of
// a narrow hidden table, so they are tiered, committed, resharded and expired like any others.
#ifndef EMBERTIER_ENGINE_RULES_H_
#define EMBERTIER_ENGINE_RULES_H_

#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "engine/core.h"

namespace embertier {

// Lives as long as the call, inside its pass of the gate. Calls that write a table with admission
// take turns. One of the three methods comes before the call's own work, and a failure of the first
// two has no AppliedMask.
class Rules {
 public:
  // The parts are by table, unless the batch is uncut.
  Rules(Core& core, const Batch& batch) : core_(core), batch_(batch) {}

  // Whether they may need to know each part's keys.
  static bool Apply(const Core& core, const Batch& batch);

  absl::Status BeforeReading();
  // For a call that stores or erases its keys whatever their counts. `steps` are as in
  // UpsertOptions.
  absl::Status BeforeStoring(std::span<const int64_t> steps = {});

  using Update = absl::FunctionRef<absl::Status(std::span<const uint8_t> skip)>;
  // Counts the absent keys, and has `update` skip those that go on waiting.
  absl::Status AroundGradients(std::span<const uint8_t> skip, Update update);
  // After a gradient call that changed the step, and perhaps rows.
  static void NoteStep(Core& core, TableState& table, int64_t before, int64_t after, bool whole);

 private:
  // The keys that one table admits in this call, and a position of each.
  struct Admitted {
    TableState* table;
    std::vector<Key> keys = {};
    std::vector<size_t> positions = {};
  };

  absl::Status BeforeWriting(absl::FunctionRef<int64_t(const Part&)> oldest_step);
  absl::Status Count(std::span<const Part> parts);
  absl::Status DropCounts(const absl::Status& updated);

  Core& core_;
  const Batch& batch_;
  std::vector<std::unique_lock<std::mutex>> turns_;
  std::span<const Key> keys_;  // The call's, in host memory, if there are turns.
  std::vector<Key> fetched_;
  std::vector<uint8_t> skip_;
  bool counted_ = false;  // Any count has changed.
  std::vector<Admitted> admitted_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_RULES_H_
