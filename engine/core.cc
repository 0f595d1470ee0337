#include "engine/core.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "engine/exports.h"
#include "engine/gpu_pipeline.h"
#include "engine/host_pipeline.h"
#include "engine/probe.h"
#include "engine/scans.h"
#include "engine/sizing.h"
#include "engine/stores.h"
#include "tiers/redis/redis.h"
#include "tiers/ssd/ssd.h"

namespace embertier {
namespace {

// HomeState::notes is this, little-endian, and then the change log.
struct Notes {
  uint64_t accumulations;
  uint64_t initial_rows;  // A digest of the seed and the initializer.
};

uint64_t DigestOf(const Initializer& init) {
  const bool seeded = init.shape != Initializer::Shape::kConstant;
  const uint64_t numbers =
      uint64_t{BitCast<uint32_t>(init.offset)} << 32 | BitCast<uint32_t>(init.scale);
  return Mix64(Mix64(Mix64(seeded ? init.seed : 0) + static_cast<uint64_t>(init.shape)) + numbers);
}

}  // namespace

Core::Core(Config full_config)
    : config(std::move(full_config)), spec(config), exports_(std::make_unique<Exports>()) {}

Core::~Core() = default;

Home* Core::home() { return stores_ ? &stores_->home() : nullptr; }
bool Core::versioned() { return stores_ && stores_->home().versioned(); }

absl::Status Core::Open(const HomeWrapper& wrap) {
  // What can be refused without touching a store comes first.
  RETURN_IF_ERROR(HostOptionsOf(config).status());
  if (config.gpu && !config.gpu->optional) RETURN_IF_ERROR(ProbeGpu(*config.gpu).status());
  RETURN_IF_ERROR(OpenStores(wrap));
  absl::Status status = OpenCaches();
  if (status.ok() && stores_) status = AdoptHomeState();
  if (!status.ok() && stores_) home()->Close().IgnoreError();
  return status;
}

absl::Status Core::OpenStores(const HomeWrapper& wrap) {
  const StoreSpec store_spec = StoreSpecOf(config);
  std::unique_ptr<Home> last;
  std::unique_ptr<CopyStore> copies;
  if (config.ssd) {
    // The directory's lock comes first: a refused writer must not disturb the other's copies.
    if (config.redis) RETURN_IF_ERROR(ProbeRedis(*config.redis, /*as_home=*/false).status());
    ASSIGN_OR_RETURN(last, OpenSsd(*config.ssd, store_spec));
    if (config.redis) {
      ASSIGN_OR_RETURN(copies, OpenRedisCopies(*config.redis, store_spec));
    }
  } else if (config.redis) {
    ASSIGN_OR_RETURN(last, OpenRedisHome(*config.redis, store_spec));
  } else {
    return absl::OkStatus();
  }
  if (wrap) last = wrap(std::move(last));
  if (last->capacity_rows() != 0)
    count.SetLimit(last->capacity_rows(), config.ssd ? "ssd" : "redis");
  stores_ =
      std::make_unique<Stores>(std::move(copies), std::move(last), store_spec.row_bytes, changes);
  return absl::OkStatus();
}

absl::Status Core::OpenCaches() {
  // A row ages in each of two caches in turn.
  Config caches = config;
  if (config.gpu) caches.max_staleness /= 2;

  ASSIGN_OR_RETURN(const HostCache::Options options, HostOptionsOf(caches));
  ASSIGN_OR_RETURN(std::unique_ptr<HostCache> cache, HostCache::Create(options));
  if (options.role == HostCache::Role::kHome) count.SetLimit(options.rows, "host");
  host_ = std::make_unique<HostPipeline>(spec, std::move(cache), stores_.get(),
                                         config.eviction.threads, count, changes, stalls);
  top_ = host_.get();
  if (!config.gpu) return absl::OkStatus();

  absl::StatusOr<std::unique_ptr<Pipeline>> gpu =
      OpenGpuPipeline(caches, spec, *host_, count, stalls);
  if (config.gpu->optional && absl::IsUnavailable(gpu.status())) {
    LogWarning(absl::StrCat("going on without the optional GPU tier: ", gpu.status().message()));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(gpu_, std::move(gpu));
  top_ = gpu_.get();
  return absl::OkStatus();
}

absl::Status Core::AdoptHomeState() {
  ASSIGN_OR_RETURN(const HomeState state, home()->State());
  Notes notes{0, DigestOf(spec.initializer)};
  std::string_view change_log = state.notes;
  if (!change_log.empty()) {
    if (change_log.size() < sizeof(notes))
      return absl::DataLossError("the home's notes are cut short");
    std::memcpy(&notes, change_log.data(), sizeof(notes));
    change_log.remove_prefix(sizeof(notes));
  }
  if (notes.initial_rows != DigestOf(spec.initializer)) {
    LogWarning(
        absl::StrCat("table \"", config.name,
                     "\" was stored with another seed or initializer, so keys that are absent "
                     "now read differently"));
  }
  step = state.step;
  accumulations = notes.accumulations;
  count.Reset(state.rows);
  uncommitted = false;
  return changes.Restore(change_log, state.clean);
}

absl::Status Core::Refresh() {
  if (!FollowsHome(config)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const HomeState state, home()->Poll());
  step = state.step;
  count.Reset(state.rows);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<RowScan>> Core::Scan(std::optional<std::vector<Key>> only) {
  RETURN_IF_ERROR(top_->Flush());
  if (stores_) return home()->Scan(std::move(only));
  return host_->Scan(std::move(only));
}

absl::Status Core::ClearRows() {
  exports_->EndAll("cleared or loaded");
  uncommitted = true;
  // A home that is failing shows it here, while the dirty rows are still safe.
  if (stores_) RETURN_IF_ERROR(top_->Flush());
  RETURN_IF_ERROR(top_->Drop());
  changes.NoteCleared();
  if (stores_) {
    stores_->ForgetCopies();
    if (absl::Status cleared = home()->Clear(); !cleared.ok()) {
      Recount().IgnoreError();
      return cleared;
    }
  }
  count.Reset(0);
  return absl::OkStatus();
}

absl::Status Core::Recount() {
  ASSIGN_OR_RETURN(const std::unique_ptr<RowScan> scan, home()->Scan());
  uint64_t total = 0;
  RETURN_IF_ERROR(VisitRows(*scan, spec.layout.row_bytes(), [&](std::span<Key> keys, std::byte*) {
    total += keys.size();
    return absl::OkStatus();
  }));
  count.Reset(total);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Core::Commit(std::string_view tag) {
  RETURN_IF_ERROR(top_->Flush());
  const Notes notes{accumulations, DigestOf(spec.initializer)};
  HomeState state{.step = step, .rows = count.rows()};
  state.notes.assign(reinterpret_cast<const char*>(&notes), sizeof(notes));
  state.notes += changes.Serialize();
  ASSIGN_OR_RETURN(const uint64_t id, home()->Commit(state, tag));
  uncommitted = false;
  return id;
}

absl::Status Core::PublishState() {
  if (!stores_ || versioned() || config.read_only) return absl::OkStatus();
  return Commit({}).status();
}

absl::Status Core::Rollback(uint64_t commit_id) {
  const std::vector<CommitInfo> kept = home()->Commits();
  if (std::ranges::find(kept, commit_id, &CommitInfo::id) == kept.end()) {
    std::string ids;
    for (const CommitInfo& commit : kept) absl::StrAppend(&ids, " ", commit.id);
    return absl::NotFoundError(absl::StrCat("there is no commit ", commit_id, "; the table has",
                                            kept.empty() ? " none" : ids));
  }
  exports_->EndAll("rolled back");
  RETURN_IF_ERROR(top_->Drop());
  stores_->ForgetCopies();
  absl::Status status = home()->Rollback(commit_id);
  if (status.ok()) status = AdoptHomeState();
  // The dirty rows are gone, so what is left is no step of the training and must not be committed.
  half_rolled_back = !status.ok();
  return status;
}

absl::Status Core::Close(bool commit) {
  const bool pending = stores_ && !config.read_only && uncommitted && !half_rolled_back;
  if (pending && commit) {
    RETURN_IF_ERROR(Commit({}).status());
  } else if (pending && !versioned()) {
    // Redis cannot go back, so it had better have all of the writes than some.
    if (const absl::Status published = PublishState(); !published.ok()) {
      LogWarning(absl::StrCat(
          "table \"", config.name,
          "\" was closed with writes that Redis does not have: ", published.message()));
    }
  }
  exports_->EndAll("closed");
  gpu_.reset();
  host_.reset();
  top_ = nullptr;
  closed = true;
  if (!stores_) return absl::OkStatus();
  // With writes missing, a Redis home must look like one that was not stopped in order.
  if (versioned() || !uncommitted) {
    if (const absl::Status stopped = home()->Close(); !stopped.ok()) {
      LogWarning(absl::StrCat("table \"", config.name, "\": ", stopped.message()));
    }
  }
  stores_.reset();
  return absl::OkStatus();
}

absl::Status Core::CheckInterrupt() const {
  if (config.interrupted && config.interrupted()) return absl::CancelledError("interrupted");
  return absl::OkStatus();
}

}  // namespace embertier
