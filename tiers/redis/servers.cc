#include "tiers/redis/servers.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "tiers/redis/keyspace.h"
#include "tiers/redis/redis.h"

namespace embertier {
namespace redis {
namespace {

absl::Status CheckServer(std::string_view info, Needs needs) {
  const std::string version = InfoField(info, "redis_version");
  const std::pair<std::string, std::string> parts = absl::StrSplit(version, '.');
  if (std::pair(NumberIn<int>(parts.first), NumberIn<int>(parts.second)) < std::pair(6, 2)) {
    return absl::FailedPreconditionError("the server is version " + version +
                                         "; use Redis 6.2 or later");
  }
  // Rows have no expiry, so the volatile-* policies leave them alone.
  const std::string policy = InfoField(info, "maxmemory_policy");
  if (needs.keeps_keys && policy.starts_with("allkeys") && InfoField(info, "maxmemory") != "0") {
    return absl::FailedPreconditionError(
        "the server has maxmemory-policy " + policy +
        ", so it may evict the only copy of a row; set it to noeviction, or add an [ssd] tier");
  }
  if (needs.keeps_keys && InfoField(info, "cache_mode") == "cache") {
    return absl::FailedPreconditionError(
        "the server is Dragonfly in cache_mode, so it may evict the only copy of a row; start it "
        "without that flag, or add an [ssd] tier");
  }
  if (needs.takes_writes && InfoField(info, "role") != "master") {
    return absl::FailedPreconditionError("the server is a replica; use its master");
  }
  return {};
}

}  // namespace

absl::StatusOr<std::string> CheckServers(Client& client, Needs needs, Duration timeout) {
  Commands infos;
  RETURN_IF_ERROR(Retry(timeout, [&] {
    infos.requests.clear();
    for (const int slot : client.SlotOfEachMaster()) infos.Add(slot, {"INFO"});
    return client.Run(infos, timeout);
  }));
  const size_t masters = infos.requests.size();
  if (masters == 0) return absl::UnavailableError("the cluster has no master");
  uint64_t used = 0;
  uint64_t limit = 0;
  for (size_t i = 0; i < masters; ++i) {
    const std::string& info = infos.reply(i)[0];
    RETURN_IF_ERROR(CheckServer(info, needs));
    used += NumberIn(InfoField(info, "used_memory"));
    limit += NumberIn(InfoField(info, "maxmemory"));
  }

  const std::string& info = infos.reply(0)[0];
  std::string text =
      absl::StrCat("Redis ", InfoField(info, "redis_version"), ", ", client.Detail());
  if (client.cluster()) absl::StrAppend(&text, ", masters: ", masters);
  if (InfoField(info, "role") != "master") text += ", a replica (for read-only tables)";
  absl::StrAppend(&text, ", ", used >> 20, " MiB used");
  if (limit != 0) {
    absl::StrAppend(&text, " of ", limit >> 20, " MiB, ", InfoField(info, "maxmemory_policy"));
  }
  return text;
}

uint64_t ServerBytesPerRow(size_t row_bytes) {
  // A string has a header of up to 10 bytes, and jemalloc has four sizes for each doubling.
  const uint64_t text = row_bytes + 10;
  const uint64_t step = std::max<uint64_t>(16, std::bit_floor(text) / 4);
  return (text + step - 1) / step * step + 64;
}

// Few buckets make the commands of a small batch long. But a cluster moves a hash in one piece.
uint32_t BucketsFor(const Client& client, const RedisConfig& config, size_t row_bytes) {
  if (!client.cluster()) return 16;
  const uint64_t bytes = RedisCapacityRows(config, row_bytes) * ServerBytesPerRow(row_bytes);
  return std::bit_ceil(std::clamp<uint64_t>(bytes >> 26, 256, 4096));
}

int SlotOfKey(std::string_view key) {
  const size_t open = key.find('{');
  if (open == std::string_view::npos) return SlotOf(key);
  return SlotOf(key.substr(open + 1, key.find('}', open) - open - 1));
}

absl::Status Unlink(Client& client, const Words& keys, Duration timeout) {
  Commands removals;
  for (const std::string& key : keys) removals.Add(SlotOfKey(key), {"UNLINK", key});
  return client.Run(removals, timeout);
}

absl::Status RemoveKeys(Client& client, const std::string& pattern, Duration timeout,
                        absl::FunctionRef<bool(const std::string&)> wanted,
                        absl::FunctionRef<bool()> go_on) {
  for (const int slot : client.SlotOfEachMaster()) {
    std::string cursor = "0";
    uint64_t source = 0;
    do {
      if (!go_on()) return absl::CancelledError("the sweep was stopped");
      Commands scan;
      scan.watched = true;
      scan.Add(slot, {"SCAN", cursor, "MATCH", pattern, "COUNT", "1000"});
      RETURN_IF_ERROR(client.Run(scan, timeout));
      // A cursor means nothing to another server process.
      if (cursor == "0") source = scan.requests[0].server;
      if (source == 0 || source != scan.requests[0].server) return Replaced();
      Words& page = scan.reply(0);
      cursor = page[0];
      page.erase(page.begin());
      std::erase_if(page, wanted);
      RETURN_IF_ERROR(Unlink(client, page, timeout));
    } while (cursor != "0");
  }
  return {};
}

}  // namespace redis

uint64_t RedisCapacityRows(const RedisConfig& config, size_t row_bytes) {
  if (config.capacity == 0) return config.rows;
  return std::max<uint64_t>(1, config.capacity / redis::ServerBytesPerRow(row_bytes));
}

absl::Status DestroyRedisTable(const RedisConfig& config, const StoreSpec& spec) {
  ASSIGN_OR_RETURN(const auto client, redis::Client::Get(config));
  const std::string pattern = redis::Keyspace(spec.name, spec.shard.rank).prefix() + "*";
  return client->Explain(redis::Retry(config.timeout, [&] {
    return redis::RemoveKeys(
        *client, pattern, config.timeout, [](const std::string&) { return false; },
        [] { return true; });
  }));
}

absl::StatusOr<std::string> ProbeRedis(const RedisConfig& config, bool as_home) {
  ASSIGN_OR_RETURN(const auto client, redis::Client::Get(config));
  // A home may be opened read-only, which a replica serves.
  absl::StatusOr<std::string> text = redis::CheckServers(
      *client, {.keeps_keys = as_home, .takes_writes = !as_home}, config.timeout);
  RETURN_IF_ERROR(client->Explain(text.status()));
  return text;
}

}  // namespace embertier
