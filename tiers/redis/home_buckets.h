// The hashes that hold a home's rows, and what keeps them trustworthy.
//
// A hash's name ends in a generation, and a pointer key beside it holds the current one. To fence a
// bucket is to rename its hash to the next generation. Whatever was sent under the old name, by a
// superseded writer or by a call that timed out, then misses the rows whenever it arrives. So rows
// move with plain HSET and HMGET, and no script checks a lease on the way.
#ifndef EMBERTIER_TIERS_REDIS_HOME_BUCKETS_H_
#define EMBERTIER_TIERS_REDIS_HOME_BUCKETS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tiers/redis/client.h"
#include "tiers/redis/home_record.h"
#include "tiers/redis/keyspace.h"
#include "tiers/redis/row_commands.h"

namespace embertier::redis {

// Thread-safe. Each call retries transient errors.
class HomeBuckets {
 public:
  HomeBuckets(Client& client, Keyspace keyspace, HomeIdentity identity, Duration timeout);

  // Finds the hashes. A writer creates those of a new table, and fences all. With `quiet`, no
  // earlier writer can change a row any more, so a bucket whose slot is moving may go unfenced.
  absl::Status Open(bool quiet);

  uint32_t size() const { return identity_.buckets; }

  // Succeeds only if every request met the bucket's current hash, with all acknowledged writes.
  absl::Status Run(BucketCommands& commands);

  // Counts the rows. In a writer, no earlier call can change them afterwards.
  absl::StatusOr<uint64_t> Count();
  // Of the counts of writes, as a writer's Count has just found them. 0 for a new table.
  uint64_t Digest();
  absl::Status Clear();

 private:
  struct Generation {
    int64_t term = 0;  // 0: the bucket does not exist yet.
    int64_t fences = 0;

    auto operator<=>(const Generation&) const = default;
  };

  struct Bucket {
    int slot = 0;
    Generation generation;
    std::string hash;
    int64_t writes = 0;     // The highest count acknowledged.
    bool in_doubt = false;  // Something sent to `hash` may still arrive.
    bool moving = false;    // The last fence found its slot on the move.
    // Counts that changes were acknowledged with, each at its remainder. One that is given twice
    // shows a loss, though the second change was sent before the first was acknowledged.
    std::array<int64_t, 16> given = {};
  };

  // A bucket, and the generation that the caller last knew it to have.
  struct Sighting {
    uint32_t bucket;
    Generation generation;
  };

  bool writer() const { return identity_.term != 0; }
  std::string TextOf(Generation generation) const;
  std::string HashOf(int slot, Generation generation) const;
  std::vector<uint32_t> All() const;

  absl::Status Try(BucketCommands& commands);
  absl::StatusOr<uint64_t> TryToCount();
  absl::Status PrepareToChange(const BucketCommands& commands, uint64_t incarnation);
  // Reads the pointers of buckets whose hashes were not where `sightings` had them.
  absl::Status Locate(const std::vector<Sighting>& sightings);
  absl::Status Follow(const Sighting& sighting, const std::string& pointer);
  // Removes from `buckets` those that it has fenced.
  absl::Status Fence(std::vector<uint32_t>& buckets, bool drop_rows);
  absl::Status FenceThoseInDoubt(std::vector<uint32_t> buckets);
  // Notes the count that a request brought back. Only a change has an `incarnation`.
  absl::Status Acknowledge(const Request& request, const BucketCommands::Part& part,
                           std::optional<uint64_t> incarnation);
  void Doubt(std::span<const Sighting> sightings);

  Client& client_;
  const Keyspace keyspace_;
  const HomeIdentity identity_;
  const Duration timeout_;
  std::atomic<uint64_t> checked_incarnation_;
  // A write met a hash that was set back, and its count no longer shows that.
  std::atomic<bool> set_back_{false};

  std::mutex mutex_;
  std::vector<Bucket> buckets_;
};

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_HOME_BUCKETS_H_
