// Redis as the last tier.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "base/log.h"
#include "base/status.h"
#include "tiers/redis/chore.h"
#include "tiers/redis/home_buckets.h"
#include "tiers/redis/home_record.h"
#include "tiers/redis/redis.h"
#include "tiers/redis/servers.h"

namespace embertier {
namespace redis {
namespace {

class RedisHome final : public Home {
 public:
  RedisHome(std::shared_ptr<Client> client, const RedisConfig& config, const StoreSpec& spec)
      : client_(std::move(client)),
        config_(config),
        spec_(spec),
        record_(*client_, spec, config.timeout) {}

  ~RedisHome() override {
    renewal_.Stop();
    if (leased_) record_.Release().IgnoreError();
  }

  absl::Status Open() {
    const Needs needs{.keeps_keys = true, .takes_writes = !spec_.read_only};
    RETURN_IF_ERROR(CheckServers(*client_, needs, config_.timeout).status());
    if (spec_.read_only) {
      RETURN_IF_ERROR(record_.OpenToRead());
    } else {
      RETURN_IF_ERROR(record_.OpenToWrite(BucketsFor(*client_, config_, spec_.row_bytes)));
      leased_ = true;
      renewal_.WakeAfter(HomeRecord::kRenewEvery);
    }
    buckets_ = std::make_unique<HomeBuckets>(*client_, Keyspace(spec_.name, spec_.shard.rank),
                                             identity(), config_.timeout);
    RETURN_IF_ERROR(buckets_->Open());
    if (!identity().ready) {
      RETURN_IF_ERROR(Retry(config_.timeout, [&] { return record_.MarkReady(); }));
    }
    RETURN_IF_ERROR(Count().status());
    return spec_.read_only ? absl::OkStatus() : CheckLastStop();
  }

  absl::Status Explain(const absl::Status& status) const {
    if (status.ok()) return status;
    return client_->Explain(
        Within("table \"" + absl::Utf8SafeCHexEscape(spec_.name) + "\"", status));
  }

  absl::Status Read(std::span<const Key> keys, std::byte* rows, uint8_t* found) override {
    ReadBatch batch(keys, identity().buckets, identity().row_bytes, spec_.row_bytes, rows, found);
    return Explain(buckets_->Run(batch));
  }

  absl::Status Write(std::span<const Key> keys, const std::byte* rows) override {
    WriteBatch batch(keys, identity().buckets, spec_.row_bytes, rows);
    return Explain(Change(batch));
  }

  absl::Status Erase(std::span<const Key> keys) override {
    EraseBatch batch(keys, identity().buckets);
    return Explain(Change(batch));
  }

  absl::Status Clear() override {
    RETURN_IF_ERROR(Explain(MarkUnclean()));
    RETURN_IF_ERROR(Explain(buckets_->Clear()));
    rows_ = 0;
    return {};
  }

  void Describe(TierStats& stats) override {
    stats.detail = client_->Detail();
    stats.rows = std::max<int64_t>(0, rows_);
    stats.bytes = stats.rows * ServerBytesPerRow(identity().row_bytes);
    stats.capacity_rows = capacity_rows();
  }

  bool versioned() const override { return false; }

  uint64_t capacity_rows() const override {
    return RedisCapacityRows(config_, identity().row_bytes);
  }

  absl::StatusOr<std::unique_ptr<RowScan>> Scan(std::optional<std::vector<Key>> only) override;

  absl::StatusOr<HomeState> State() override { return ReadState(/*with_notes=*/true); }
  absl::StatusOr<HomeState> Poll() override { return ReadState(/*with_notes=*/false); }

  absl::StatusOr<uint64_t> Commit(const HomeState& state, std::string_view /*tag*/) override {
    RETURN_IF_ERROR(Explain(CheckWritable()));
    // This also proves that the servers still have every write.
    RETURN_IF_ERROR(Explain(Count().status()));
    marked_at_ = kUnmarked;
    const uint64_t digest = buckets_->Digest();
    RETURN_IF_ERROR(Explain(Retry(config_.timeout, [&] { return record_.Store(state, digest); })));
    return 0;
  }

  std::vector<CommitInfo> Commits() override { return {}; }

  absl::Status Rollback(uint64_t /*commit_id*/) override {
    return absl::FailedPreconditionError("Redis cannot roll back; commits need an [ssd] tier");
  }

  absl::Status Close() override {
    if (!leased_) return {};
    RETURN_IF_ERROR(Explain(Retry(config_.timeout, [&] { return record_.Release(); })));
    leased_ = false;
    return {};
  }

 private:
  absl::StatusOr<HomeState> ReadState(bool with_notes) {
    absl::StatusOr<HomeState> state;
    RETURN_IF_ERROR(Explain(Retry(config_.timeout, [&] {
      state = record_.State(with_notes);
      return state.status();
    })));
    if (!state->clean) {
      const absl::StatusOr<uint64_t> rows = Count();
      RETURN_IF_ERROR(Explain(rows.status()));
      state->rows = *rows;
    } else if (spec_.read_only) {
      rows_ = static_cast<int64_t>(state->rows);
    }
    return state;
  }

  static constexpr uint64_t kUnmarked = UINT64_MAX;

  class ListedScan;
  class FullScan;

  const HomeIdentity& identity() const { return record_.identity(); }

  // A failure here needs no handling: the next call meets the same one, or the fence.
  void Renew() {
    if (!leased_) return;
    record_.Renew().IgnoreError();
    renewal_.WakeAfter(HomeRecord::kRenewEvery);
  }

  absl::StatusOr<uint64_t> Count() {
    ASSIGN_OR_RETURN(const uint64_t rows, buckets_->Count());
    rows_ = static_cast<int64_t>(rows);
    return rows;
  }

  // The mark alone cannot be trusted: each node of a cluster goes back to a dump, or to a replica,
  // of its own age.
  absl::Status CheckLastStop() {
    absl::StatusOr<std::optional<uint64_t>> digest;
    RETURN_IF_ERROR(Retry(config_.timeout, [&] {
      digest = record_.CleanDigest();
      return digest.status();
    }));
    if (*digest == buckets_->Digest()) return {};
    const absl::Status warning = Explain(absl::DataLossError(absl::StrCat(
        digest->has_value() ? "a server has lost writes since the table was last flushed"
                            : "a writer stopped without closing it",
        ". Redis cannot roll back, so rows may be of different steps; load a snapshot to be "
        "exact")));
    LogWarning(std::string(warning.message()));
    return MarkUnclean();
  }

  absl::Status CheckWritable() const {
    if (leased_) return {};
    return absl::FailedPreconditionError(spec_.read_only ? "it is read-only" : "it is closed");
  }

  // Comes before the first change after each Commit, so that a crash leaves the mark. It is
  // made again after a failover, which may have lost it.
  absl::Status MarkUnclean() {
    RETURN_IF_ERROR(CheckWritable());
    const uint64_t incarnation = client_->incarnation();
    if (marked_at_ == incarnation) return {};
    RETURN_IF_ERROR(Retry(config_.timeout, [&] { return record_.MarkUnclean(); }));
    marked_at_ = incarnation;
    return {};
  }

  absl::Status Change(BucketBatch& batch) {
    if (batch.parts.empty()) return CheckWritable();
    RETURN_IF_ERROR(MarkUnclean());
    absl::Status status = buckets_->Run(batch);
    int64_t added = 0;
    for (const BucketBatch::Part& part : batch.parts) added += part.added;
    rows_ += added;
    return status;
  }

  const std::shared_ptr<Client> client_;
  const RedisConfig config_;
  const StoreSpec spec_;
  HomeRecord record_;
  std::unique_ptr<HomeBuckets> buckets_;
  std::atomic<bool> leased_{false};
  std::atomic<uint64_t> marked_at_{kUnmarked};  // The incarnation that has the unclean mark.
  std::atomic<int64_t> rows_{0};  // For the stats: a lost reply leaves it off until a Count.
  Chore renewal_{[this] { Renew(); }};
};

class RedisHome::ListedScan final : public RowScan {
 public:
  ListedScan(RedisHome& home, std::vector<Key> keys) : home_(home), keys_(std::move(keys)) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
    const size_t row_bytes = home_.spec_.row_bytes;
    size_t count = 0;
    while (count == 0 && next_ < keys_.size() && !keys.empty()) {
      const auto wanted =
          std::span(keys_).subspan(next_, std::min(keys.size(), keys_.size() - next_));
      std::vector<uint8_t> found(wanted.size());
      RETURN_IF_ERROR(home_.Read(wanted, rows, found.data()));
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (found[i] == 0) continue;
        std::memmove(rows + count * row_bytes, rows + i * row_bytes, row_bytes);
        keys[count++] = wanted[i];
      }
      next_ += wanted.size();
    }
    return count;
  }

 private:
  RedisHome& home_;
  const std::vector<Key> keys_;
  size_t next_ = 0;
};

// HSCAN repeats keys when a hash shrinks, so the scan remembers those of the bucket that it is in.
class RedisHome::FullScan final : public RowScan {
 public:
  explicit FullScan(RedisHome& home) : home_(home) {}

  absl::StatusOr<size_t> Next(std::span<Key> keys, std::byte* rows) override {
    const size_t row_bytes = home_.spec_.row_bytes;
    const size_t stored_bytes = home_.identity().row_bytes;
    size_t count = 0;
    while (count < keys.size()) {
      if (next_ + 1 >= page_.size()) {
        // Rows already taken go out first, so that an error loses none.
        if (count != 0 || bucket_ == home_.identity().buckets) break;
        RETURN_IF_ERROR(home_.Explain(FetchPage()));
        continue;
      }
      const std::string& field = page_[next_];
      const std::string& row = page_[next_ + 1];
      if (field.size() == sizeof(Key)) {
        const Key key = KeyOfField(field);
        if (row.size() != stored_bytes) {
          return home_.Explain(WrongRowSize(key, row.size(), stored_bytes));
        }
        if (seen_.insert(key).second) {
          std::memcpy(rows + count * row_bytes, row.data(), row_bytes);
          keys[count++] = key;
        }
      }
      next_ += 2;
    }
    return count;
  }

 private:
  static constexpr size_t kPageBytes = size_t{1} << 20;

  struct KeyHash {
    size_t operator()(Key key) const { return IndexHash(key); }
  };

  absl::Status FetchPage() {
    if (std::exchange(bucket_ended_, false)) seen_.clear();
    const size_t page_rows =
        std::clamp<size_t>(kPageBytes / (home_.identity().row_bytes + 1), 1, 4096);
    QueryBatch batch;
    batch.Add(bucket_, {"HSCAN", cursor_, "COUNT", std::to_string(page_rows)});
    const uint64_t incarnation = home_.client_->incarnation();
    RETURN_IF_ERROR(home_.buckets_->Run(batch));

    // A cursor means nothing to another server process: start the bucket again.
    const size_t node = batch.requests[0].node;
    if (cursor_ == "0") source_ = {node, incarnation};
    if (source_ != std::pair(node, home_.client_->incarnation())) {
      cursor_ = "0";
      return {};
    }
    page_ = std::move(batch.reply(0));
    cursor_ = page_[0];
    next_ = 1;
    bucket_ended_ = cursor_ == "0";
    if (bucket_ended_) ++bucket_;
    return {};
  }

  RedisHome& home_;
  uint32_t bucket_ = 0;
  bool bucket_ended_ = false;
  std::string cursor_ = "0";
  std::pair<size_t, uint64_t> source_;  // The node and the incarnation that gave the cursor.
  Words page_;                          // A cursor, then fields and rows in turn.
  size_t next_ = 0;
  absl::flat_hash_set<Key, KeyHash> seen_;
};

absl::StatusOr<std::unique_ptr<RowScan>> RedisHome::Scan(std::optional<std::vector<Key>> only) {
  if (only) return std::make_unique<ListedScan>(*this, *std::move(only));
  return std::make_unique<FullScan>(*this);
}

}  // namespace
}  // namespace redis

absl::StatusOr<std::unique_ptr<Home>> OpenRedisHome(const RedisConfig& config,
                                                    const StoreSpec& spec) {
  ASSIGN_OR_RETURN(auto client, redis::Client::Get(config));
  auto home = std::make_unique<redis::RedisHome>(std::move(client), config, spec);
  RETURN_IF_ERROR(home->Explain(home->Open()));
  return home;
}

}  // namespace embertier
