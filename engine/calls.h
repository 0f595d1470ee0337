// What a call of a Table or a Collection goes through: the gate, the state that the tables must be
// in, and the split of a batch by size class.
#ifndef EMBERTIER_ENGINE_CALLS_H_
#define EMBERTIER_ENGINE_CALLS_H_

#include <filesystem>
#include <memory>
#include <mutex>

#include "base/guarded.h"
#include "base/status.h"
#include "engine/core.h"
#include "engine/owner.h"
#include "engine/prefetcher.h"
#include "kernels/float_mode.h"

namespace embertier {

inline constexpr size_t kMostKeys = size_t{1} << 30;
inline constexpr int64_t kLastStep = int64_t{1} << 62;

absl::Status CheckLength(const char* name, size_t length, size_t count, size_t width = 1);
absl::Status CheckBags(const Bags& bags, Placement placement);
// The same, unless it is empty.
inline absl::Status CheckOptional(const char* name, size_t length, size_t count, size_t width = 1) {
  return length == 0 ? absl::OkStatus() : CheckLength(name, length, count, width);
}

// What every call into the engine runs inside.
template <typename Call>
auto InEngine(const Call& call) -> decltype(call()) {
  const DefaultFloatMode float_mode;
  return Guarded(call);
}

class Calls {
 public:
  using Mode = Gate::Mode;

  static absl::StatusOr<std::unique_ptr<Calls>> Open(const Config& config, const HomeWrapper& wrap);
  // Closes without a commit. In a forked child it leaves all alone.
  static void Destroy(std::unique_ptr<Calls> calls);

  // Runs `call` beside other batches.
  template <typename Call>
  auto Run(Mode mode, Tables tables, Wholeness needed, size_t keys, Placement placement, Call call)
      -> decltype(call()) {
    RETURN_IF_ERROR(owner.Check());
    const Gate::Pass pass = Enter(mode);
    RETURN_IF_ERROR(core.Check(tables, needed));
    RETURN_IF_ERROR(Begin(mode, keys, placement));
    return InEngine(call);
  }

  // Runs `call` while no other commit, load or the like does. A save may be streaming.
  template <typename Call>
  auto Maintain(Tables tables, Wholeness needed, Call call) -> decltype(call()) {
    RETURN_IF_ERROR(owner.Check());
    const std::lock_guard lock(core.maintenance);
    RETURN_IF_ERROR(core.Check(tables, needed));
    return InEngine(call);
  }

  // The same with no save either. `call` gets the lock on `maintenance`, and checks the tables.
  template <typename Call>
  auto MaintainAlone(Call call) -> std::invoke_result_t<Call, std::unique_lock<std::mutex>&> {
    RETURN_IF_ERROR(owner.Check());
    const std::lock_guard alone(core.snapshotting);
    std::unique_lock maintenance(core.maintenance);
    return InEngine([&] { return call(maintenance); });
  }

  absl::Status CheckWritable() const;

  // The lengths of a batch have been checked, and its parts are in the order of the call. These
  // reorder them. With offsets in device memory, only a single part need know its keys.
  absl::Status Lookup(Batch batch, std::span<float> rows, const LookupOptions& options);
  absl::Status ApplyGradients(Batch batch, std::span<const float> grads,
                              const GradientOptions& options);
  absl::StatusOr<std::shared_ptr<PendingPrefetch>> Prefetch(Batch batch);

  absl::Status Flush(Tables tables);
  absl::StatusOr<uint64_t> Commit(std::string_view tag);
  absl::StatusOr<std::vector<CommitInfo>> Commits();
  absl::Status Rollback(uint64_t commit_id);
  absl::Status Close(bool commit);

  Owner owner;
  Core core;

 private:
  explicit Calls(const Config& config) : core(config) {}

  Gate::Pass Enter(Mode mode);
  absl::Status Begin(Mode mode, size_t keys, Placement placement);
  absl::Status CheckVersioned() const;
  // Run, for the tables of a batch, whose parts it puts in the order that pipelines want.
  template <typename Call>
  auto RunBatch(Mode mode, Batch& batch, Call call) -> decltype(call());
  absl::Status RunPrefetch(Batch batch, std::span<const uint32_t> asked_at);
  absl::Status FindKeysOnDevice(Batch& batch);
  absl::Status Update(const Batch& batch, std::span<const float> grads,
                      std::span<const uint8_t> skip);

  Prefetcher prefetcher_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CALLS_H_
