// The Redis tier. docs/redis.md describes its behaviour and the stored layout.
#ifndef EMBERTIER_TIERS_REDIS_REDIS_H_
#define EMBERTIER_TIERS_REDIS_REDIS_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "tiers/store.h"

namespace embertier {

// Redis as the last tier: one writer, and any number of read-only opens.
absl::StatusOr<std::unique_ptr<Home>> OpenRedisHome(const RedisConfig& config,
                                                    const StoreSpec& spec);

// Redis above an SSD tier. It starts empty. The server must be reachable now; later, calls fail
// fast while it is away, and work again once it is back.
absl::StatusOr<std::unique_ptr<CopyStore>> OpenRedisCopies(const RedisConfig& config,
                                                           const StoreSpec& spec);

// The most rows that `config` allows, counting the server's overhead; 0 if it sets no bound.
uint64_t RedisCapacityRows(const RedisConfig& config, size_t row_bytes);

// Safe to print, even if `url` is malformed.
std::string WithoutPassword(std::string_view url);

// Removes every key of that name and shard. For scratch tables, once they are closed.
absl::Status DestroyRedisTable(const RedisConfig& config, const StoreSpec& spec);

// Describes the server, and refuses one that an open would. Changes nothing.
absl::StatusOr<std::string> ProbeRedis(const RedisConfig& config, bool as_home);

}  // namespace embertier

#endif  // EMBERTIER_TIERS_REDIS_REDIS_H_
