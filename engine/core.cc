#include "engine/core.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "engine/exports.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/host/host_pipeline.h"
#include "engine/probe.h"
#include "engine/rescue.h"
#include "engine/sizing.h"
#include "engine/stores.h"
#include "engine/unflushed_scan.h"
#include "tiers/redis/redis.h"
#include "tiers/scans.h"
#include "tiers/ssd/ssd.h"

namespace embertier {
namespace {

uint64_t DigestOf(const Initializer& init) {
  const bool seeded = init.shape != Initializer::Shape::kConstant;
  const uint64_t numbers =
      uint64_t{BitCast<uint32_t>(init.offset)} << 32 | BitCast<uint32_t>(init.scale);
  return Mix64(Mix64(Mix64(seeded ? init.seed : 0) + static_cast<uint64_t>(init.shape)) + numbers);
}

const char* WayOutOf(Unfinished unfinished) {
  switch (unfinished) {
    case Unfinished::kDeltaLoad:
      return "the load of a delta stopped part-way; load it again, load a full snapshot, or roll "
             "back to a commit";
    case Unfinished::kFullLoad:
      return "a load stopped part-way, so rows are missing; load a full snapshot, clear the table, "
             "or roll back to a commit";
    case Unfinished::kClear:
      return "a clear failed part-way; repeat it, load a full snapshot, or roll back to a commit";
    default:
      return "a rollback failed part-way; repeat it, or reopen the table";
  }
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
  if (status.ok() && stores_) {
    const absl::StatusOr<Notes> notes = AdoptHomeState();
    status = notes.status();
    if (notes.ok()) WarnOfOrigin(*notes);
  }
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

// Gives the notes without their lists.
absl::StatusOr<Notes> Core::AdoptHomeState() {
  ASSIGN_OR_RETURN(const HomeState state, home()->State());
  ASSIGN_OR_RETURN(Notes notes, ReadNotes(state.notes));
  if (!state.clean) notes.changes.gap = Gap::kUncleanStop;
  step = state.step;
  accumulations = notes.accumulations;
  count.Reset(state.rows, notes.most_rows);
  changes.Restore(std::exchange(notes.changes, {}));
  uncommitted = false;
  // The writer may finish what it has begun, so a reader's home checks that for itself.
  if (!FollowsHome(config)) unfinished = notes.unfinished;
  if (versioned() && state.time) last_commit_.Set(state.step, *state.time);
  return notes;
}

void Core::WarnOfOrigin(const Notes& notes) const {
  const auto warn = [&](const auto&... pieces) {
    LogWarning(absl::StrCat("table \"", config.name, "\" ", pieces...));
  };
  const uint64_t seed = config.seed.value_or(0);
  const bool same_initial_rows =
      !notes.initial_rows || notes.initial_rows == DigestOf(spec.initializer);
  if (notes.origin && notes.origin->name != config.name && config.ssd) {
    warn("(seed ", seed, ") opened ", config.ssd->path.native(), ", which table \"",
         notes.origin->name, "\" (seed ", notes.origin->seed,
         ") wrote; unless it was renamed, give each table an [ssd] path of its own");
  }
  if (!same_initial_rows) {
    warn(
        "was stored with another seed or initializer, so keys that are absent now read "
        "differently");
  }
  if (!changes.lineage().half_loaded.empty()) {
    warn("was stored in the middle of a load, and may lack rows; load that snapshot again");
  }
}

absl::Status Core::RefreshNotes() {
  return FollowsHome(config) ? AdoptHomeState().status() : absl::OkStatus();
}

absl::Status Core::Check(Need need) const {
  if (closed) return absl::FailedPreconditionError("the table is closed");
  const Unfinished left = unfinished;
  const Need met = left == Unfinished::kNothing     ? Need::kWhole
                   : left == Unfinished::kDeltaLoad ? Need::kReadable
                                                    : Need::kNothing;
  if (need <= met && left != Unfinished::kRollback) return absl::OkStatus();
  return absl::FailedPreconditionError(WayOutOf(left));
}

Stats Core::Describe() {
  Refresh().IgnoreError();  // Stats are wanted most when Redis is away.
  Stats stats{.name = config.name,
              .shard = config.shard.rank,
              .rows = count.rows(),
              .step = step,
              .stall_seconds = {{"read", stalls.read.seconds()},
                                {"room", stalls.room.seconds()},
                                {"fill", stalls.fill.seconds()},
                                {"barrier", stalls.barrier.seconds()}},
              .last_commit = last_commit_.Describe(),
              .last_save = last_save.Describe(),
              .nonfinite_gradients = top_->nonfinite_gradients()};
  top_->Describe(stats.tiers);
  return stats;
}

absl::Status Core::Refresh() {
  if (!FollowsHome(config)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const HomeState state, home()->Poll());
  step = state.step;
  count.Reset(state.rows);
  return absl::OkStatus();
}

absl::StatusOr<bool> Core::TryFlush() {
  const absl::Status status = top_->Flush();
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
    RETURN_IF_ERROR(top_->Flush());
    if (sync) RETURN_IF_ERROR(home()->Sync());
    const Clock::duration took = Clock::now() - start;
    if (took < kBriefPause || took > std::exchange(last, took) / 2) return absl::OkStatus();
  }
}

absl::StatusOr<std::unique_ptr<RowScan>> Core::Scan(bool flushed) {
  if (!stores_) return host_->runner().cache().Scan();
  if (flushed) return home()->Scan();
  return ScanUnflushed(*top_, *home(), spec.layout.row_bytes());
}

absl::StatusOr<std::unique_ptr<RowScan>> Core::ScanOnly(std::vector<Key> keys) {
  if (stores_) return home()->Scan(std::move(keys));
  return ScanListed(std::move(keys), spec.layout.row_bytes(),
                    std::bind_front(&CacheStack::Peek, top_));
}

absl::StatusOr<uint64_t> Core::EraseOlderThan(int64_t oldest_kept) {
  FlushAhead(/*sync=*/false).IgnoreError();
  std::optional<Gate::Pass> pass(gate.Enter(Gate::Mode::kFreeze));
  ASSIGN_OR_RETURN(const bool flushed, TryFlush());
  if (!flushed) {
    pass.reset();
    pass.emplace(gate.Enter(Gate::Mode::kExclusive));
  }
  const size_t row_bytes = spec.layout.row_bytes();
  ASSIGN_OR_RETURN(const std::unique_ptr<RowScan> scan, Scan(flushed));
  uint64_t erased = 0;
  const auto erase_old = [&](std::span<Key> keys, std::byte* rows) {
    RETURN_IF_ERROR(CheckInterrupt());
    size_t old = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (RowLayout::Meta(rows + i * row_bytes).step < oldest_kept) keys[old++] = keys[i];
    }
    if (old == 0) return absl::OkStatus();
    uncommitted = true;
    erased += old;
    if (!flushed) return EraseInHome(*this, keys.first(old), Erasing::kAll);
    const absl::Status status = top_->Erase(keys.first(old), {});
    // Without the mask, which is about keys that the caller never saw.
    return absl::Status(status.code(), status.message());
  };
  RETURN_IF_ERROR(VisitRows(*scan, row_bytes, erase_old));
  return erased;
}

absl::Status Core::Clear() {
  // A Redis that is away shows it here, before anything has changed. A full one can still clear.
  if (const absl::Status reached = PublishState(); !absl::IsResourceExhausted(reached)) {
    RETURN_IF_ERROR(reached);
  }
  unfinished = Unfinished::kClear;
  RETURN_IF_ERROR(ClearRows());
  changes.NoteCleared();
  unfinished = Unfinished::kNothing;
  return absl::OkStatus();
}

absl::Status Core::ClearRows() {
  exports_->EndAll("cleared or loaded");
  uncommitted = true;
  RETURN_IF_ERROR(top_->Drop());
  if (stores_) {
    stores_->ForgetCopies();
    RETURN_IF_ERROR(home()->Clear());
  }
  count.Reset(0);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Core::Commit(std::string_view tag) {
  RETURN_IF_ERROR(top_->Flush());
  HomeState state{
      .step = step, .rows = count.rows(), .filling = unfinished == Unfinished::kFullLoad};
  state.notes = WriteNotes({.accumulations = accumulations,
                            .initial_rows = DigestOf(spec.initializer),
                            .changes = changes.Store(),
                            .unfinished = unfinished,
                            .most_rows = count.most(),
                            .origin = {{config.name, config.seed.value_or(0)}}});
  ASSIGN_OR_RETURN(const uint64_t id, home()->Commit(state, tag));
  uncommitted = false;
  if (versioned()) last_commit_.Set(state.step);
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
  // Once the dirty rows are gone, what is left is no step of the training.
  unfinished = Unfinished::kRollback;
  RETURN_IF_ERROR(top_->Drop());
  stores_->ForgetCopies();
  RETURN_IF_ERROR(home()->Rollback(commit_id));
  return AdoptHomeState().status();
}

absl::Status Core::Close(bool commit) {
  const bool pending = stores_ && !config.read_only && uncommitted;
  if (versioned() && unfinished != Unfinished::kNothing) {
    LogWarning(absl::StrCat("table \"", config.name,
                            "\" is not whole, because a load, clear or rollback stopped part-way; "
                            "it will reopen at its last commit"));
  } else if (pending && commit) {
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
  absl::Status stopped = versioned() || !uncommitted ? home()->Close() : absl::OkStatus();
  stores_.reset();
  // A failover may have lost the last flush. Any other failure here loses nothing.
  if (stopped.ok() || absl::IsDataLoss(stopped)) return stopped;
  LogWarning(absl::StrCat("table \"", config.name, "\": ", stopped.message()));
  return absl::OkStatus();
}

absl::Status Core::CheckInterrupt() const {
  if (config.interrupted && config.interrupted()) return absl::CancelledError("interrupted");
  return absl::OkStatus();
}

}  // namespace embertier
