// The hash that describes a home: its format and layout, its state, and the writer's lease.
#ifndef EMBERTIER_TIERS_REDIS_HOME_RECORD_H_
#define EMBERTIER_TIERS_REDIS_HOME_RECORD_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tiers/redis/client.h"
#include "tiers/store.h"

namespace embertier::redis {

// What does not change while a home is open.
struct HomeIdentity {
  std::string id;  // Tells a table from a later one of the same name.
  uint32_t buckets = 0;
  size_t row_bytes = 0;  // 0 for a collection.
  int64_t term = 0;      // Rises with each writer; 0 for a reader.
  bool ready = false;    // Every bucket has been created.
};

absl::Status Emptied();
absl::Status SetBack();
absl::Status Superseded();

// The lease only keeps a second writer from opening. What keeps rows safe from a writer that has
// lost it is the fence in HomeBuckets.
class HomeRecord {
 public:
  static constexpr Duration kRenewEvery{1000};

  HomeRecord(Client& client, const StoreSpec& spec, Duration timeout);

  absl::Status OpenToRead();
  // Creates the record if there is none, and takes the lease. If its holder has stopped renewing
  // it, waits for it to run out.
  absl::Status OpenToWrite(uint32_t new_buckets);

  const HomeIdentity& identity() const { return identity_; }

  // The calls below are thread-safe, and make one try each.

  absl::StatusOr<HomeState> State(bool with_notes);
  // A number that each full load changes, or nothing while one has not ended.
  absl::StatusOr<std::optional<uint64_t>> LastLoad();
  // What Store was last given, or nothing if the record has been marked unclean since.
  absl::StatusOr<std::optional<uint64_t>> CleanDigest();

  // These are for the writer. One that arrives after a later one is ignored.
  absl::Status MarkReady() { return Update({"ready", "1"}); }
  absl::Status MarkUnclean() { return Update({"clean", "0"}); }
  absl::Status Store(const HomeState& state, uint64_t digest);
  absl::Status Renew() { return Update({}); }
  absl::Status Release() { return Update({"holder", ""}); }

 private:
  struct Stored;

  absl::StatusOr<Stored> Fetch(int rank);
  absl::Status Check(const Stored& stored) const;
  // The values of `fields`, if the record is still this table's.
  absl::StatusOr<Words> Get(const Words& fields);
  absl::Status Update(const Words& fields, const std::string& notes_id = "");

  Client& client_;
  const StoreSpec spec_;
  const Duration timeout_;
  const std::string key_;
  HomeIdentity identity_;
  std::atomic<int64_t> updates_{0};
};

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_HOME_RECORD_H_
