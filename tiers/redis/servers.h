// What a home and copies both ask of the servers as a whole.
#ifndef EMBERTIER_TIERS_REDIS_SERVERS_H_
#define EMBERTIER_TIERS_REDIS_SERVERS_H_

#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "tiers/redis/client.h"

namespace embertier::redis {

struct Needs {
  bool keeps_keys = false;
  bool takes_writes = false;
};

// Describes the masters, or refuses one that does not meet `needs`.
absl::StatusOr<std::string> CheckServers(Client& client, Needs needs, Duration timeout);

// About what a row costs the server, with its allocator's rounding and its hash table's entry.
uint64_t ServerBytesPerRow(size_t row_bytes);

// How many buckets a new table gets.
uint32_t BucketsFor(const Client& client, const RedisConfig& config, size_t row_bytes);

absl::Status Unlink(Client& client, const Words& keys, Duration timeout);

// Removes from all masters the keys that match the glob `pattern` and are not `wanted`.
// `go_on` is asked before each step.
absl::Status RemoveKeys(Client& client, const std::string& pattern, Duration timeout,
                        absl::FunctionRef<bool(const std::string&)> wanted,
                        absl::FunctionRef<bool()> go_on);

// The slot of any key that a Keyspace made.
int SlotOfKey(std::string_view key);

}  // namespace embertier::redis

#endif  // EMBERTIER_TIERS_REDIS_SERVERS_H_
