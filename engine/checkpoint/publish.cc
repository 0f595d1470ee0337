// Adds a version to a root. Shards never talk: each takes the number, and whether to write a delta,
// from the newest whole version, and whoever sees all the manifests writes the record.
#include <xxhash.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "base/file.h"
#include "base/names.h"
#include "base/status.h"
#include "engine/checkpoint/deltas.h"
#include "engine/checkpoint/saver.h"
#include "engine/checkpoint/snapshots.h"
#include "engine/snapshot/root.h"

namespace embertier {
namespace {

namespace fs = std::filesystem;
using snapshot::Identity;
using snapshot::Manifest;
using snapshot::Version;
using Identities = std::map<TableId, Identity>;

// However small they are, a new replica must open each.
constexpr uint64_t kMostDeltas = 1000;

uint64_t BytesOf(const Manifest& manifest) {
  const size_t row = sizeof(Key) + sizeof(int64_t) + manifest.schema.layout().weight_bytes();
  return manifest.rows() * row + manifest.erased() * sizeof(Key);
}

int64_t NowInMilliseconds() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

class Publisher {
 public:
  Publisher(Core& core, const SnapshotPlace& place, const PublishOptions& options)
      : core_(core),
        tables_(place.tables),
        root_(place.folder),
        options_(options),
        names_(options.model_tables.begin(), options.model_tables.end()),
        next_{.folder_each = place.folder_each || !names_.empty()} {
    if (names_.empty()) {
      for (const TableState* table : tables_) names_.push_back(table->config.name);
    }
    std::ranges::sort(names_);
  }

  absl::StatusOr<uint64_t> Publish(std::unique_lock<std::mutex>& maintenance) {
    RETURN_IF_ERROR(CheckOptions());
    RETURN_IF_ERROR(ReadNewest());
    RETURN_IF_ERROR(snapshot::BeginVersion(root_, next_.number));
    RETURN_IF_ERROR(WriteDense());
    const absl::StatusOr<Identities> shares = WriteShares(maintenance);
    if (absl::IsFailedPrecondition(shares.status()) && HasPeers() && newest_ &&
        absl::StrContains(shares.status().message(), "full snapshot")) {
      return Disagreement();
    }
    RETURN_IF_ERROR(shares.status());
    maintenance.unlock();
    RETURN_IF_ERROR(FinishIfWhole(*shares));
    for (TableState* table : tables_)
      table->versions.SetPublished({next_.number, NowInMilliseconds()});
    return next_.number;
  }

 private:
  bool HasPeers() const { return core_.config.shard.count > 1 || names_.size() > tables_.size(); }
  DType DTypeOf(const TableState& table) const {
    return options_.dtype.value_or(table.config.dtype);
  }
  // Empty if the root has none.
  Identity NewestOf(const TableState& table) const {
    if (!newest_) return {};
    const auto found = newest_->tables.find(table.config.name);
    return found != newest_->tables.end() ? found->second : Identity();
  }

  absl::Status CheckOptions() const {
    const auto refuse = [](const auto&... pieces) {
      return absl::InvalidArgumentError(absl::StrCat(pieces...));
    };
    if (root_.empty()) return refuse("the root's path is empty");
    if (options_.keep < 1) return refuse("keep must be 1 or more, not ", options_.keep);
    if (static_cast<size_t>(DTypeOf(*tables_[0])) >= kNames<DType>.size())
      return refuse("dtype is no value of DType");
    if (options_.model_tables.empty()) return absl::OkStatus();
    if (options_.run_id.empty()) return refuse("model_tables needs a run_id");
    if (names_[0].empty() || std::ranges::adjacent_find(names_) != names_.end())
      return refuse("tables that are published together need names, and each its own");
    for (const TableState* table : tables_) {
      if (!std::ranges::binary_search(names_, table->config.name))
        return refuse("model_tables lacks \"", table->config.name, "\"");
    }
    return absl::OkStatus();
  }

  absl::Status ReadNewest() {
    ASSIGN_OR_RETURN(const uint64_t number, snapshot::NewestNumber(root_));
    next_.number = next_.base = number + 1;
    if (number == 0) return absl::OkStatus();
    absl::StatusOr<Version> newest = snapshot::ReadVersion(root_, number);
    if (absl::IsDataLoss(newest.status())) {
      LogWarning(absl::StrCat(newest.status().message(), "; the next version is a full one"));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(newest_, std::move(newest));
    const auto known = [&](const std::string& name) { return newest_->tables.contains(name); };
    if (std::ranges::any_of(names_, known)) return absl::OkStatus();
    return Refuse(root_.native(), " has the versions of other tables, such as \"",
                  newest_->tables.begin()->first, "\"; give each model a root of its own");
  }

  absl::Status WriteDense() const {
    const fs::path file = snapshot::VersionFolder(root_, next_.number) / snapshot::kDenseFile;
    if (!options_.dense.empty())
      return snapshot::OrElsewhere(WriteFileAtomically(file, options_.dense));
    // An attempt that did not end may have left one.
    return HasPeers() ? absl::OkStatus() : RemoveFile(file);
  }

  // All peers give the same answer, unless one of them has just demanded a full version.
  bool RootTakesDelta() const {
    return newest_ && newest_->folder_each == next_.folder_each &&
           newest_->tables.size() == names_.size() && newest_->delta_bytes <= newest_->base_bytes &&
           newest_->number - newest_->base < kMostDeltas &&
           snapshot::ReadVersion(root_, newest_->base).ok() &&
           !snapshot::IsFullDemanded(root_, next_.number);
  }

  // Gives each order its changes, or none of them.
  bool MakeDeltas(std::vector<Saver::Order>& orders) const {
    for (Saver::Order& order : orders) {
      order.parent = NewestOf(*order.table);
      order.changes = order.table->changes.ChangesSince(order.parent, *order.weights_as);
      if (order.changes) continue;
      for (Saver::Order& each : orders) each.changes.reset();
      return false;
    }
    return true;
  }

  absl::StatusOr<std::vector<Saver::Order>> MakeOrders(bool try_deltas, bool flushed) const {
    // Then a manifest shows whether it is of this attempt.
    const std::string_view run = options_.run_id;
    const uint64_t save = !options_.model_tables.empty() ? XXH3_64bits(run.data(), run.size()) | 1
                          : next_.folder_each            ? snapshot::NewShareId({}, 0)
                                                         : 0;
    std::vector<Saver::Order> orders;
    for (TableState* table : tables_) {
      const ChangeLog::Lineage lineage = table->changes.lineage();
      if (!lineage.half_loaded.empty()) return table->Named(HalfLoaded(lineage));
      orders.push_back({.table = table,
                        .folder = next_.FolderOf(root_, next_.number, table->config.name),
                        .weights_as = DTypeOf(*table),
                        .save = save,
                        .time_ms = NowInMilliseconds()});
    }
    if (try_deltas && !(flushed && !options_.full && MakeDeltas(orders)) && HasPeers())
      RETURN_IF_ERROR(snapshot::DemandFull(root_, next_.number));
    return orders;
  }

  absl::StatusOr<Identities> WriteShares(std::unique_lock<std::mutex>& maintenance) {
    const bool try_deltas = RootTakesDelta();
    ASSIGN_OR_RETURN(Saver saver, Saver::Freeze(core_));
    ASSIGN_OR_RETURN(std::vector<Saver::Order> orders, MakeOrders(try_deltas, saver.flushed()));
    RETURN_IF_ERROR(saver.Begin(std::move(orders), options_.run_id));
    std::vector<Identity> offers(tables_.size());
    size_t begun = 0;
    const absl::Cleanup end = [&] {
      for (size_t i = 0; i < begun; ++i) tables_[i]->changes.EndPublish(std::move(offers[i]));
    };
    for (TableState* table : tables_) {
      table->changes.BeginPublish(NewestOf(*table), DTypeOf(*table), KeyLimit(core_, *table));
      ++begun;
    }
    ASSIGN_OR_RETURN(Identities shares, saver.Write(maintenance));
    for (size_t i = 0; i < begun; ++i) offers[i] = shares.at(tables_[i]->number);
    return shares;
  }

  absl::Status Disagreement() const {
    RETURN_IF_ERROR(snapshot::DemandFull(root_, next_.number));
    return absl::AbortedError(
        absl::StrCat("version ", next_.number, " of ", root_.native(),
                     " did not appear, because only some shards or tables could make a delta; "
                     "publish again on all of them, which makes a full one"));
  }

  absl::StatusOr<std::vector<Manifest>> ReadManifests() const {
    const fs::path folder = snapshot::VersionFolder(root_, next_.number);
    if (next_.folder_each) return snapshot::ReadManifests(folder, names_);
    ASSIGN_OR_RETURN(Manifest manifest, snapshot::ReadManifest(folder));
    return std::vector{std::move(manifest)};
  }

  absl::Status FinishIfWhole(const Identities& shares) {
    const absl::StatusOr<std::vector<Manifest>> manifests = ReadManifests();
    // Some are missing, or of an earlier attempt: a peer has yet to finish, and will come here.
    if (HasPeers() &&
        (absl::IsNotFound(manifests.status()) || absl::IsFailedPrecondition(manifests.status()))) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(manifests.status());
    uint64_t bytes = 0;
    size_t deltas = 0;
    for (size_t i = 0; i < names_.size(); ++i) {
      const Manifest& manifest = (*manifests)[i];
      next_.tables[names_[i]] = manifest.identity();
      // Not from the clock, so that shards which both get here write the same bytes.
      for (const snapshot::Share& share : manifest.shares)
        next_.time_ms = std::max(next_.time_ms, share.time_ms);
      bytes += BytesOf(manifest);
      deltas += manifest.schema.delta ? 1 : 0;
    }
    for (const TableState* table : tables_) {
      if (snapshot::Matches(shares.at(table->number), next_.tables[table->config.name])) continue;
      if (HasPeers()) return absl::OkStatus();
      return Refuse("another process also publishes to ", root_.native(), "; stop one of the two");
    }
    if (deltas != 0 && deltas != names_.size()) return Disagreement();
    next_.base_bytes = deltas == 0 ? bytes : newest_->base_bytes;
    next_.delta_bytes = deltas == 0 ? 0 : newest_->delta_bytes + bytes;
    if (deltas != 0) next_.base = newest_->base;
    RETURN_IF_ERROR(snapshot::OrElsewhere(snapshot::FinishVersion(root_, next_)));
    for (TableState* table : tables_) table->changes.NoteVersion(next_.tables[table->config.name]);
    // A peer may be removing the same ones.
    const absl::Status pruned = snapshot::Prune(root_, next_, options_.keep);
    if (!pruned.ok() && !absl::IsNotFound(pruned))
      LogWarning(absl::StrCat("old versions stay until the next publish: ", pruned.message()));
    return absl::OkStatus();
  }

  Core& core_;
  const Tables tables_;
  const fs::path& root_;
  const PublishOptions& options_;
  std::vector<std::string> names_;  // Of all the version's tables, sorted.
  std::optional<Version> newest_;
  Version next_;
};

}  // namespace

absl::StatusOr<uint64_t> PublishVersion(Core& core, const SnapshotPlace& place,
                                        const PublishOptions& options,
                                        std::unique_lock<std::mutex>& maintenance) {
  RETURN_IF_ERROR(core.Check(place.tables, Wholeness::kWhole));
  return Publisher(core, place, options).Publish(maintenance);
}

}  // namespace embertier
