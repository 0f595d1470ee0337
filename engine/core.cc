#include "engine/core.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/host/host_pipeline.h"
#include "engine/probe.h"
#include "engine/sizing.h"
#include "tiers/redis/redis.h"
#include "tiers/ssd/ssd.h"

namespace embertier {

Core::Core(TableState& table) : table_(table) {}
Core::~Core() = default;

absl::Status Core::Open(const HomeWrapper& wrap) {
  // What can be refused without touching a store comes first.
  RETURN_IF_ERROR(HostOptionsOf(config_).status());
  if (config_.gpu && !config_.gpu->optional) RETURN_IF_ERROR(ProbeGpu(*config_.gpu).status());
  RETURN_IF_ERROR(OpenStores(wrap));
  absl::Status status = OpenCaches();
  if (status.ok() && stores_) {
    const absl::StatusOr<Notes> notes = AdoptHomeState();
    status = notes.status();
    if (notes.ok()) table_.WarnOfOrigin(*notes);
  }
  if (!status.ok() && stores_) home()->Close().IgnoreError();
  return status;
}

absl::Status Core::OpenStores(const HomeWrapper& wrap) {
  const StoreSpec store_spec = StoreSpecOf(config_);
  std::unique_ptr<Home> last;
  std::unique_ptr<CopyStore> copies;
  if (config_.ssd) {
    // The directory's lock comes first: a refused writer must not disturb the other's copies.
    if (config_.redis) RETURN_IF_ERROR(ProbeRedis(*config_.redis, /*as_home=*/false).status());
    ASSIGN_OR_RETURN(last, OpenSsd(*config_.ssd, store_spec));
    if (config_.redis) {
      ASSIGN_OR_RETURN(copies, OpenRedisCopies(*config_.redis, store_spec));
    }
  } else if (config_.redis) {
    ASSIGN_OR_RETURN(last, OpenRedisHome(*config_.redis, store_spec));
  } else {
    return absl::OkStatus();
  }
  if (wrap) last = wrap(std::move(last));
  if (last->capacity_rows() != 0)
    table_.count.SetLimit(last->capacity_rows(), config_.ssd ? "ssd" : "redis");
  stores_ = std::make_unique<Stores>(std::move(copies), std::move(last), store_spec.row_bytes,
                                     table_.changes);
  return absl::OkStatus();
}

absl::Status Core::OpenCaches() {
  // A row ages in each of two caches in turn.
  Config caches = config_;
  if (config_.gpu) caches.max_staleness /= 2;

  ASSIGN_OR_RETURN(const HostCache::Options options, HostOptionsOf(caches));
  ASSIGN_OR_RETURN(std::unique_ptr<HostCache> cache, HostCache::Create(options));
  if (options.role == HostCache::Role::kHome) table_.count.SetLimit(options.rows, "host");
  host_ = std::make_unique<HostTiers>(std::move(cache), stores_.get(), config_.eviction.threads,
                                      table_, stalls);
  host_pipeline_ = MakeHostPipeline(*host_, table_);
  tiers_ = host_.get();
  pipeline_ = host_pipeline_.get();
  if (!config_.gpu) return absl::OkStatus();

  absl::StatusOr<std::unique_ptr<GpuTiers>> gpu = OpenGpuTiers(caches, table_, *host_, stalls);
  if (config_.gpu->optional && absl::IsUnavailable(gpu.status())) {
    LogWarning(absl::StrCat("going on without the optional GPU tier: ", gpu.status().message()));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(gpu_, std::move(gpu));
  tiers_ = gpu_.get();
  pipeline_ = gpu_.get();
  return absl::OkStatus();
}

absl::StatusOr<Notes> Core::AdoptHomeState() {
  ASSIGN_OR_RETURN(const HomeState state, home()->State());
  ASSIGN_OR_RETURN(Notes notes, table_.Adopt(state));
  uncommitted = false;
  if (versioned() && state.time) last_commit_.Set(state.step, *state.time);
  return notes;
}

absl::Status Core::RefreshNotes() {
  return FollowsHome(config_) ? AdoptHomeState().status() : absl::OkStatus();
}

absl::Status Core::Check(Wholeness needed) const {
  return closed ? absl::FailedPreconditionError("the table is closed") : table_.Check(needed);
}

Stats Core::Describe() {
  Refresh().IgnoreError();  // Stats are wanted most when Redis is away.
  Stats stats{.name = config_.name,
              .shard = config_.shard.rank,
              .rows = table_.count.rows(),
              .step = table_.step,
              .stall_seconds = {{"read", stalls.read.seconds()},
                                {"room", stalls.room.seconds()},
                                {"fill", stalls.fill.seconds()},
                                {"barrier", stalls.barrier.seconds()}},
              .last_commit = last_commit_.Describe(),
              .last_save = table_.last_save.Describe(),
              .nonfinite_gradients = table_.nonfinite_gradients};
  tiers_->Describe(stats.tiers);
  return stats;
}

absl::Status Core::Refresh() {
  if (!FollowsHome(config_)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const HomeState state, home()->Poll());
  table_.step = state.step;
  table_.count.Reset(state.rows);
  return absl::OkStatus();
}

absl::StatusOr<bool> Core::TryFlush() {
  const absl::Status status = tiers_->Flush();
  // Any other error of Redis says that it is away, or that it is no longer ours.
  if (!versioned() && !absl::IsResourceExhausted(status)) RETURN_IF_ERROR(status);
  return status.ok();
}

absl::Status Core::FlushAhead(bool sync) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kBriefPause{100};
  if (!versioned()) return absl::OkStatus();
  // Each round writes what was dirtied during the last, for as long as that gains on the writers.
  for (Clock::duration last = Clock::duration::max();;) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(tiers_->Flush());
    if (sync) RETURN_IF_ERROR(home()->Sync());
    const Clock::duration took = Clock::now() - start;
    if (took < kBriefPause || took > std::exchange(last, took) / 2) return absl::OkStatus();
  }
}

absl::Status Core::ClearTiers() {
  table_.exports.EndAll("cleared or loaded");
  uncommitted = true;
  RETURN_IF_ERROR(tiers_->Drop());
  if (stores_) {
    stores_->ForgetCopies();
    RETURN_IF_ERROR(home()->Clear());
  }
  table_.count.Reset(0);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Core::Commit(std::string_view tag) {
  RETURN_IF_ERROR(tiers_->Flush());
  const HomeState state = table_.Stored();
  ASSIGN_OR_RETURN(const uint64_t id, home()->Commit(state, tag));
  uncommitted = false;
  if (versioned()) last_commit_.Set(state.step);
  return id;
}

absl::Status Core::PublishState() {
  if (!stores_ || versioned() || config_.read_only) return absl::OkStatus();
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
  table_.exports.EndAll("rolled back");
  // Once the dirty rows are gone, what is left is no step of the training.
  table_.unfinished = Unfinished::kRollback;
  RETURN_IF_ERROR(tiers_->Drop());
  stores_->ForgetCopies();
  RETURN_IF_ERROR(home()->Rollback(commit_id));
  return AdoptHomeState().status();
}

absl::Status Core::Close(bool commit) {
  const bool pending = stores_ && !config_.read_only && uncommitted;
  if (versioned() && table_.unfinished != Unfinished::kNothing) {
    table_.Warn(
        "is not whole, because a load, clear or rollback stopped part-way; "
        "it will reopen at its last commit");
  } else if (pending && commit) {
    RETURN_IF_ERROR(Commit({}).status());
  } else if (pending && !versioned()) {
    // Redis cannot go back, so it had better have all of the writes than some.
    if (const absl::Status published = PublishState(); !published.ok()) {
      table_.Warn("was closed with writes that Redis does not have: ", published.message());
    }
  }
  table_.exports.EndAll("closed");
  gpu_.reset();
  host_pipeline_.reset();
  host_.reset();
  tiers_ = nullptr;
  pipeline_ = nullptr;
  closed = true;
  if (!stores_) return absl::OkStatus();
  // With writes missing, a Redis home must look like one that was not stopped in order.
  absl::Status stopped = versioned() || !uncommitted ? home()->Close() : absl::OkStatus();
  stores_.reset();
  // A failover may have lost the last flush. Any other failure here loses nothing.
  if (stopped.ok() || absl::IsDataLoss(stopped)) return stopped;
  LogWarning(absl::StrCat("table \"", config_.name, "\": ", stopped.message()));
  return absl::OkStatus();
}

}  // namespace embertier
