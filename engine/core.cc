#include "engine/core.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "base/guarded.h"
#include "base/log.h"
#include "base/status.h"
#include "engine/config/tables.h"
#include "engine/gpu/gpu_pipeline.h"
#include "engine/host/host_pipeline.h"
#include "engine/probe.h"
#include "engine/sizing.h"
#include "engine/whole_table.h"
#include "tiers/redis/redis.h"
#include "tiers/scans.h"
#include "tiers/ssd/ssd.h"

namespace embertier {
namespace {

// A row ages in each of two caches in turn.
Config ForCaches(Config config) {
  if (config.gpu) config.max_staleness /= 2;
  return config;
}

// Whether a home refused because it is laid out for one table and the config for several, or the
// other way round.
bool HasOtherFormat(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) &&
         (absl::StrContains(status.message(), "holds a collection, but") ||
          absl::StrContains(status.message(), "holds one table"));
}

// The number of size classes if it has none for the table.
size_t SizeClassIn(const HostPlan& plan, const TableState& table) {
  return std::ranges::find(plan.size_classes, table.spec.layout.row_bytes(),
                           &HostCache::Options::row_bytes) -
         plan.size_classes.begin();
}

// A collection is only as fresh as its oldest table.
void DescribeVersions(Tables some, Stats& stats) {
  VersionStamp loaded{UINT64_MAX};
  VersionStamp published{UINT64_MAX};
  for (const TableState* table : some) {
    Versions::State own = table->versions.Get();
    loaded = std::ranges::min(loaded, own.loaded, {}, &VersionStamp::number);
    published = std::ranges::min(published, own.published, {}, &VersionStamp::number);
    stats.load.failures = std::max(stats.load.failures, own.load.failures);
    if (stats.load.error.empty()) stats.load.error = std::move(own.load.error);
    stats.load.unfinished |= own.load.unfinished || table->unfinished != Unfinished::kNothing;
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const auto describe = [&](VersionStamp version) -> std::optional<VersionStats> {
    if (version.number == 0) return std::nullopt;
    return {
        {version.number, std::max(now.count() - static_cast<double>(version.time_ms) / 1e3, 0.0)}};
  };
  stats.version = describe(loaded);
  stats.published = describe(published);
}

}  // namespace

Core::Core(const Config& valid_config) : config(Completed(valid_config)) {
  named_.resize(is_collection() ? kMostTables : 1);
  tables_.resize(is_collection() ? kMostTables : 2);
  for (Config& own : ConfigsOfTables(config))
    Adopt(MakeTable(std::move(own), config.tables.size()));
  roster_ = std::make_unique<Roster>(config, tables(), NeedsCatalog(config));
}

Core::NewTable Core::MakeTable(Config own, size_t among) const {
  std::optional<Config> waiting = WaitingConfigOf(own);
  NewTable made;
  TableState& table =
      *made.emplace_back(std::make_unique<TableState>(std::move(own), table_count_, among));
  table.index = named_count_;
  if (!waiting) return made;
  made.push_back(std::make_unique<TableState>(*std::move(waiting), table.number + 1,
                                              std::max<size_t>(among, 1)));
  table.waiting = made.back().get();
  table.waiting->counts_for = &table;
  return made;
}

void Core::Adopt(NewTable table) {
  named_[named_count_] = table[0].get();
  for (std::unique_ptr<TableState>& state : table) {
    tables_[table_count_] = states_.emplace_back(std::move(state)).get();
    ++table_count_;
  }
  ++named_count_;
}

// An export's scan must not outlive the tier that it reads.
Core::~Core() {
  for (TableState* table : tables()) table->exports.EndAll("closed");
}

absl::Status Core::Open(const HomeWrapper& wrap) {
  // What can be refused without touching a store comes first.
  RETURN_IF_ERROR(HostPlanOf(config).status());
  if (config.gpu && !config.gpu->optional) RETURN_IF_ERROR(ProbeGpu(*config.gpu).status());
  RETURN_IF_ERROR(OpenStores(wrap));
  absl::Status status = OpenCaches();
  if (status.ok() && stores_) status = AdoptHomeState(/*opening=*/true);
  if (status.ok() && stores_ && !config.read_only) status = DropStaleCounts();
  if (!status.ok() && stores_) home()->Close().IgnoreError();
  return status;
}

absl::Status Core::OpenStores(const HomeWrapper& wrap) {
  if (!config.ssd && !config.redis) return absl::OkStatus();
  // The directory's lock comes first: a refused writer must not disturb the other's copies.
  if (config.ssd && config.redis)
    RETURN_IF_ERROR(ProbeRedis(*config.redis, /*as_home=*/false).status());
  StoreSpec store_spec;
  const auto open = [&](StoreSpec spec) {
    store_spec = std::move(spec);
    store_spec.threads = ThreadsOf(config);
    return config.ssd ? OpenSsd(*config.ssd, store_spec) : OpenRedisHome(*config.redis, store_spec);
  };
  absl::StatusOr<std::unique_ptr<Home>> opened = open(StoreSpecOf(config));
  // A table that counts no keys can use a home with or without room for counts.
  if (!is_collection() && tables().size() == 1 && HasOtherFormat(opened.status())) {
    auto other = open(store_spec.collection ? PlainSpecOf(config) : CatalogSpecOf(config));
    if (!HasOtherFormat(other.status())) opened = std::move(other);
    roster_ = std::make_unique<Roster>(config, tables(), store_spec.collection);
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Home> last, std::move(opened));
  std::unique_ptr<CopyStore> copies;
  if (config.ssd && config.redis) {
    ASSIGN_OR_RETURN(copies, OpenRedisCopies(*config.redis, store_spec));
  }
  if (wrap) last = wrap(std::move(last));
  stores_ = std::make_unique<Stores>(
      std::move(copies), std::move(last), tables(),
      FollowsHome(config) ? config.stale_if_error : std::chrono::milliseconds(0), title());
  room_.limit = home()->capacity_rows() * CostAtHome(store_spec.row_bytes);
  room_.section = config.ssd ? "ssd" : "redis";
  return absl::OkStatus();
}

uint64_t Core::CostAtHome(size_t row_bytes) {
  return roster_->has_catalog() ? home()->CostOfRow(row_bytes) : 1;
}

absl::Status Core::OpenCaches() {
  ASSIGN_OR_RETURN(plan_, HostPlanOf(ForCaches(config)));
  ASSIGN_OR_RETURN(
      host_, HostBudget::Open(plan_, tables(), stores_.get(), config.eviction.threads, stalls));
  UseHost();
  absl::Status status = config.gpu ? OpenGpuTier() : absl::OkStatus();
  if (!absl::IsUnavailable(status) || !config.gpu->optional) return status;
  LogWarning(absl::StrCat("going on without the optional GPU tier: ", status.message()));
  return absl::OkStatus();
}

void Core::UseHost() {
  for (TableState* table : tables()) table->size_class = SizeClassIn(plan_, *table);
  BoundRoom();
  tops_.clear();
  host_pipelines_.clear();
  for (size_t i = 0; i < plan_.size_classes.size(); ++i) {
    host_pipelines_.push_back(MakeHostPipeline(host_->size_class(i)));
    tops_.push_back({&host_->size_class(i), host_pipelines_.back().get()});
  }
}

void Core::BoundRoom() {
  if (plan_.size_classes[0].role == HostCache::Role::kHome) {
    room_.limit = plan_.room;
    room_.section = "host";
  } else if (stores_ && roster_->has_catalog()) {
    // These count the widest rows, which an added table may have.
    const uint64_t rows = config.ssd ? config.ssd->rows : config.redis->rows;
    if (rows != 0) room_.limit = rows * CostAtHome(plan_.size_classes.back().row_bytes);
  }
  if (room_.limit == 0) return;
  room_.used = room_of_others_;
  for (TableState* table : tables()) {
    table->count.Bound(room_, stores_ ? CostAtHome(table->spec.layout.row_bytes())
                                      : plan_.CostOfRow(table->size_class));
    room_.used += table->count.rows() * table->count.cost();
  }
}

absl::Status Core::OpenGpuTier() {
  std::vector<LowerTiers*> lower(tops_.size());
  for (size_t i = 0; i < lower.size(); ++i) lower[i] = &host_->size_class(i);
  ASSIGN_OR_RETURN(gpu_, OpenGpu(ForCaches(CurrentConfig()), tables(), lower, stalls));
  for (size_t i = 0; i < tops_.size(); ++i) tops_[i] = {&gpu_->size_class(i), &gpu_->size_class(i)};
  return absl::OkStatus();
}

Config Core::CurrentConfig() const {
  Config current = config;
  if (!is_collection()) return current;
  for (const TableState* table : named_tables().subspan(config.tables.size()))
    current.tables.push_back(TableConfigOf(table->config));
  return current;
}

absl::StatusOr<Core::NewTable> Core::Prepare(const TableConfig& table) const {
  const size_t count = named_tables().size();
  const auto name = [](const TableState* each) -> const std::string& { return each->config.name; };
  if (std::ranges::count(named_tables(), table.name, name) != 0) {
    return absl::AlreadyExistsError(
        absl::StrCat(title(), " already has a table \"", table.name, "\""));
  }
  // The first table stands for the rest, in the rules between tables.
  Config pair = config;
  pair.tables = {config.tables[0], table};
  RETURN_IF_ERROR(ValidateConfig(pair));
  NewTable made = MakeTable(ConfigsOfTables(pair)[1], count + 1);
  if (made.back()->number < kMostTables) return made;
  return absl::ResourceExhaustedError(absl::StrCat(
      "a collection has at most ", kMostTables, " tables, and one with [admission] counts twice"));
}

absl::Status Core::CheckFitsAtHome(const HostPlan& plan) const {
  uint64_t used = 0;
  for (const TableState* table : tables())
    used += table->count.rows() * plan.CostOfRow(SizeClassIn(plan, *table));
  if (stores_ || used <= plan.room) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "[host] is too full for rows of another size, which make each row cost a few bytes more; "
      "raise its capacity, or erase rows");
}

absl::Status Core::Add(NewTable& table) {
  for (const auto& state : table) tables_[state->number] = state.get();
  const Tables grown(tables_.data(), table_count_ + table.size());
  states_.reserve(grown.size());
  auto roster = std::make_unique<Roster>(*roster_);
  if (stores_) RETURN_IF_ERROR(roster->Add(grown));

  const bool new_size = std::ranges::any_of(table, [&](const auto& state) {
    return SizeClassIn(plan_, *state) == plan_.size_classes.size();
  });
  HostPlan plan = plan_;
  if (new_size) {
    Config all = ForCaches(CurrentConfig());
    all.tables.push_back(TableConfigOf(table[0]->config));
    ASSIGN_OR_RETURN(plan, HostPlanOf(all));
    RETURN_IF_ERROR(CheckFitsAtHome(plan));
    if (gpu_ || gpu_is_due)
      RETURN_IF_ERROR(GpuFootprint(*config.gpu, SizeClassesOf(all), grown.size()).status());
  }
  // Redis keeps rows without a commit, so it must know their table first.
  const bool publish = stores_ && !versioned() && roster->has_new_tables();
  if (new_size || gpu_ || publish || expiry.pending()) RETURN_IF_ERROR(Flush());
  if (publish) RETURN_IF_ERROR(home()->Commit(roster->Stored(), {}).status());
  std::unique_ptr<HostBudget> host;
  if (new_size) {
    ASSIGN_OR_RETURN(host, HostBudget::Open(plan, grown, stores_.get(), config.eviction.threads,
                                            stalls, host_.get()));
  }
  for (TableState* each : tables()) each->exports.EndAll("joined by another");
  if (stores_) {
    RETURN_IF_ERROR(
        host_->WhilePaused([&] { return stores_->SetTables(grown, roster->stored_tables()); }));
  }

  Adopt(std::exchange(table, {}));
  roster_ = std::move(roster);
  gpu_is_due |= std::exchange(gpu_, nullptr) != nullptr;
  if (host) host_ = std::move(host);
  host_->SetTables(grown);
  plan_ = std::move(plan);
  if (stores_) CountOthers();
  UseHost();
  return absl::OkStatus();
}

void Core::ReopenGpu() {
  if (!std::exchange(gpu_is_due, false) || closed) return;
  const absl::Status status = Guarded([&] { return OpenGpuTier(); });
  if (status.ok()) return;
  LogWarning(absl::StrCat(title(), " goes on without its GPU tier: ", status.message()));
}

absl::Status Core::AdoptHomeState(bool opening) {
  ASSIGN_OR_RETURN(const HomeState state, home()->State());
  RETURN_IF_ERROR(roster_->Adopt(state, opening));
  uncommitted = false;
  if (versioned() && state.time) last_commit_.Set(state.step, *state.time);
  if (!roster_->has_catalog()) return absl::OkStatus();

  RETURN_IF_ERROR(stores_->SetTables(tables(), roster_->stored_tables()));
  if (!state.clean && !config.read_only) RETURN_IF_ERROR(Recount());
  CountOthers();
  // Redis keeps rows without a commit, so it must know their table first.
  return roster_->has_new_tables() ? PublishState() : absl::OkStatus();
}

void Core::CountOthers() {
  uint64_t used = 0;
  for (const Catalog::Entry& other : roster_->others())
    used += other.state.rows * CostAtHome(other.row_bytes);
  room_.used += used - std::exchange(room_of_others_, used);
}

// After an unclean stop a Redis home knows only the sum of its tables' sizes.
absl::Status Core::Recount() {
  const std::vector<StoredTable> stored = roster_->stored_tables();
  std::map<size_t, std::vector<TableId>> by_size;
  for (const StoredTable& table : stored) by_size[table.row_bytes].push_back(table.id);
  std::vector<uint64_t> rows(kLastingIds);
  for (auto& [row_bytes, ids] : by_size) {
    std::ranges::sort(ids);
    ASSIGN_OR_RETURN(const std::unique_ptr<RowScan> scan, home()->Scan(ids));
    absl::Status status = VisitRows(*scan, row_bytes, [&](ScannedRows some) {
      for (size_t i = 0; i < some.size(); ++i) ++rows[some.tables[i]];
      return CheckInterrupt(config);
    });
    if (!absl::IsDataLoss(status)) {
      RETURN_IF_ERROR(status);
      continue;
    }
    // The collection must open, for the damaged rows to be erased.
    LogWarning(absl::StrCat(title(), " keeps the sizes of its last flush: ", status.message()));
    return absl::OkStatus();
  }
  for (TableState* table : tables())
    table->count.Reset(rows[stored[table->number].id], table->count.most());
  for (Catalog::Entry& other : roster_->others()) other.state.rows = rows[other.id];
  return absl::OkStatus();
}

absl::Status Core::RefreshNotes() {
  if (!FollowsHome(config)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const HomeState state, home()->State());
  return roster_->Follow(state, /*notes=*/true);
}

absl::Status Core::Refresh(bool versions) {
  if (!FollowsHome(config)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const HomeState state,
                   versions || roster_->has_catalog() ? home()->State() : home()->Poll());
  return roster_->Follow(state, /*notes=*/false);
}

absl::StatusOr<uint64_t> Core::LoadedVersion(Tables some) {
  RETURN_IF_ERROR(Refresh(/*versions=*/true));
  uint64_t oldest = UINT64_MAX;
  for (const TableState* table : some) oldest = std::min(oldest, table->versions.loaded().number);
  return oldest;
}

absl::Status Core::Check(Tables some, Wholeness needed) const {
  if (closed) return absl::FailedPreconditionError(absl::StrCat("the ", kind(), " is closed"));
  for (const TableState* table : some) RETURN_IF_ERROR(table->Check(needed));
  return absl::OkStatus();
}

Stats Core::Describe(Tables some) {
  Refresh(/*versions=*/true).IgnoreError();  // Stats are wanted most when Redis is away.
  Stats stats{.name = config.name,
              .shard = config.shard.rank,
              .stall_seconds = {{"read", stalls.read.seconds()},
                                {"room", stalls.room.seconds()},
                                {"fill", stalls.fill.seconds()},
                                {"barrier", stalls.barrier.seconds()}},
              .last_commit = last_commit_.Describe(),
              .last_save = CheckpointStats()};
  for (const TableState* table : some) {
    stats.rows += table->count.rows();
    stats.step = std::max<int64_t>(stats.step, table->step);
    stats.nonfinite_gradients += table->nonfinite_gradients;
    stats.keys_waiting += table->waiting != nullptr ? table->waiting->count.rows() : 0;
    stats.keys_admitted += table->keys_admitted;
    stats.keys_expired += table->keys_expired;
    // Only as fresh as the oldest.
    const std::optional<CheckpointStats> save = table->last_save.Describe();
    if (!save) stats.last_save.reset();
    if (!stats.last_save) continue;
    stats.last_save = {std::max(stats.last_save->step, save->step),
                       std::max(stats.last_save->age_seconds, save->age_seconds)};
  }
  DescribeVersions(some, stats);
  if (gpu_) stats.tiers.push_back(gpu_->Describe());
  stats.tiers.push_back(host_->Describe());
  if (stores_) {
    stores_->Describe(stats.tiers);
    stats.outage_seconds = stores_->outage().seconds();
  }
  // Redis counts its rows, and only the tables know how wide those are.
  if (roster_->has_catalog() && stores_ && !versioned()) {
    uint64_t& bytes = stats.tiers.back().bytes = room_of_others_;
    for (const TableState* table : tables())
      bytes += table->count.rows() * CostAtHome(table->spec.layout.row_bytes());
  }
  return stats;
}

absl::Status Core::Flush() {
  RETURN_IF_ERROR(expiry.Finish(tables()));
  for (const Top& top : tops_) RETURN_IF_ERROR(top.tiers->Flush());
  return absl::OkStatus();
}

absl::StatusOr<bool> Core::TryFlush() {
  const absl::Status status = Flush();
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
    RETURN_IF_ERROR(Flush());
    if (sync) RETURN_IF_ERROR(home()->Sync());
    const Clock::duration took = Clock::now() - start;
    if (took < kBriefPause || took > std::exchange(last, took) / 2) return absl::OkStatus();
  }
}

absl::Status Core::DropCachedRows(Tables some) {
  expiry.Cancel(some);
  for (const TableGroup& group : BySizeClass(some))
    RETURN_IF_ERROR(tiers(group.size_class).Drop(group.numbers));
  return absl::OkStatus();
}

absl::Status Core::ClearTiers(Tables some) {
  for (TableState* table : some) {
    table->exports.EndAll("cleared or loaded");
    table->changes.ForgetRoots();
    table->versions.SetLoaded({});
  }
  uncommitted = true;
  RETURN_IF_ERROR(DropCachedRows(some));
  if (stores_) RETURN_IF_ERROR(host_->WhilePaused([&] { return stores_->Clear(some); }));
  for (TableState* table : some) table->count.Reset(0);
  return absl::OkStatus();
}

absl::Status Core::Drop(std::string_view name) {
  const std::vector<Catalog::Entry>& others = roster_->others();
  const std::string waiting = absl::StrCat(Absl(name), Absl(kWaitingSuffix));
  if (std::ranges::count(others, waiting, &Catalog::Entry::name) != 0)
    RETURN_IF_ERROR(DropStored(waiting));
  return DropStored(name);
}

// Training without admission would leave them wrong.
absl::Status Core::DropStaleCounts() {
  std::vector<std::string> stale;
  for (const Catalog::Entry& other : roster_->others()) {
    if (!other.name.ends_with(kWaitingSuffix)) continue;
    for (const TableState* table : named_tables()) {
      if (StoredName(config, table->config).append(kWaitingSuffix) != other.name) continue;
      table->Warn("has no [admission] now, and forgets the counts of ", other.state.rows, " keys");
      stale.push_back(other.name);
    }
  }
  for (const std::string& name : stale) RETURN_IF_ERROR(DropStored(name));
  return absl::OkStatus();
}

absl::Status Core::DropStored(std::string_view name) {
  std::vector<Catalog::Entry>& others = roster_->others();
  const auto table = std::ranges::find(others, name, &Catalog::Entry::name);
  if (table == others.end()) {
    return absl::NotFoundError(absl::StrCat(title(), " stores no table \"", Absl(name), "\""));
  }
  // If this stops part-way, a config that has the table again must not find it whole.
  ASSIGN_OR_RETURN(Notes notes, ReadNotes(table->state.notes));
  notes.unfinished = Unfinished::kClear;
  table->state.notes = WriteNotes(notes);
  if (absl::Status reached = PublishState(); !reached.ok() && !absl::IsResourceExhausted(reached))
    return reached;
  uncommitted = true;
  RETURN_IF_ERROR(host_->WhilePaused([&] { return home()->ClearTables({&table->id, 1}); }));
  others.erase(table);
  CountOthers();
  return PublishState();
}

absl::StatusOr<uint64_t> Core::Commit(std::string_view tag) {
  RETURN_IF_ERROR(Flush());
  const HomeState state = roster_->Stored();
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
    return absl::NotFoundError(absl::StrCat("there is no commit ", commit_id, "; the ", kind(),
                                            " has", kept.empty() ? " none" : ids));
  }
  for (TableState* table : tables()) {
    table->exports.EndAll("rolled back");
    // Once the dirty rows are gone, what is left is no step of the training.
    table->unfinished = Unfinished::kRollback;
  }
  RETURN_IF_ERROR(DropCachedRows(tables()));
  stores_->ForgetCopies();
  RETURN_IF_ERROR(home()->Rollback(commit_id));
  absl::Status status = Guarded([&] { return AdoptHomeState(/*opening=*/false); });
  for (TableState* table : tables()) {
    if (!status.ok()) table->unfinished = Unfinished::kRollback;
  }
  return status;
}

absl::Status Core::Close(bool commit) {
  if (stores_) stores_->outage().Forget();
  const bool pending = stores_ && !config.read_only && uncommitted;
  if (versioned() && !Check(tables(), Wholeness::kWhole).ok()) {
    LogWarning(absl::StrCat(title(),
                            " is not whole, because a load, clear or rollback stopped part-way; "
                            "it will reopen at its last commit"));
  } else if (pending && commit) {
    RETURN_IF_ERROR(Commit({}).status());
  } else if (pending && !versioned()) {
    // Redis cannot go back, so it had better have all of the writes than some.
    if (const absl::Status published = PublishState(); !published.ok()) {
      LogWarning(absl::StrCat(
          title(), " was closed with writes that Redis does not have: ", published.message()));
    }
  }
  for (TableState* table : tables()) table->exports.EndAll("closed");
  expiry.Cancel(tables());
  tops_.clear();
  gpu_.reset();
  host_pipelines_.clear();
  host_.reset();
  closed = true;
  if (!stores_) return absl::OkStatus();
  // With writes missing, a Redis home must look like one that was not stopped in order.
  absl::Status stopped = versioned() || !uncommitted ? home()->Close() : absl::OkStatus();
  stores_.reset();
  // A failover may have lost the last flush. Any other failure here loses nothing.
  if (stopped.ok() || absl::IsDataLoss(stopped)) return stopped;
  LogWarning(absl::StrCat(title(), ": ", stopped.message()));
  return absl::OkStatus();
}

}  // namespace embertier
