// What other servers than the one that the tests run say.
#include "tiers/redis/errors.h"

#include "tests/support/proxy.h"
#include "tests/tiers/redis/helpers.h"

namespace embertier::test {
namespace {

TEST(RedisErrors, ARefusalMeansTheSameInsideAScriptOfAnyVersion) {
  struct Refusal {
    std::string words;
    std::string kind;
    Code code;
  };
  const std::vector<Refusal> refusals = {
      {"-READONLY You can't write against a read only replica.", "READONLY", Code::kUnavailable},
      {"-OOM command not allowed when used memory > 'maxmemory'.", "OOM", Code::kResourceExhausted},
      {"-MISCONF Errors writing to the AOF file: No space left on device", "MISCONF",
       Code::kUnavailable},
      {"-NOREPLICAS Not enough good replicas to write.", "NOREPLICAS", Code::kUnavailable},
      {"The user executing the script can't run this command or subcommand", "NOPERM",
       Code::kPermissionDenied},
      {"Lua script attempted to access a non local key in a cluster node", "TRYAGAIN",
       Code::kUnavailable},
      {"Attempted to access a non local key in a cluster node", "TRYAGAIN", Code::kUnavailable},
      {"Lua script attempted to execute a command while the cluster is down", "CLUSTERDOWN",
       Code::kUnavailable}};
  for (const auto& [words, kind, code] : refusals) {
    const std::string six =
        "ERR Error running script (call to f_9b53): @user_script:12: @user_script: 12: " + words;
    const std::string seven =
        (words[0] == '-' ? words.substr(1) : "ERR " + words) + " script: 9b53, on @user_script:12.";
    for (const std::string& error : {six, seven}) {
      EXPECT_EQ(redis::KindOfError(error), kind) << error;
      EXPECT_EQ(redis::StatusOfError(error).code(), code) << error;
    }
  }
  EXPECT_TRUE(redis::IsWrongType(redis::StatusOfError(
      "ERR Error running script (call to f_9b53): @user_script:1: WRONGTYPE Operation against a "
      "key holding the wrong kind of value")));
  for (const char* other : {"", "ERR", "ERR Error running script (call to f_1): @user_script:"}) {
    EXPECT_TRUE(Fails(redis::StatusOfError(other), Code::kFailedPrecondition, other));
  }
}

TEST(RedisErrors, DragonflyInCacheModeIsRefusedAsAHome) {
  const RedisServer server;
  Proxy dragonfly(server.port());
  const RedisConfig config = Patient(dragonfly.url());
  const std::string policy = "maxmemory_policy:noeviction";
  const auto run_as = [&](const std::string& mode) {
    std::string lines = "cache_mode:" + mode + "\r\n#";
    lines.resize(policy.size(), ' ');
    dragonfly.RewriteReplies(policy, lines);
  };
  run_as("cache");
  EXPECT_TRUE(
      Fails(OpenRedisHome(config, TestStoreSpec()), Code::kFailedPrecondition, "cache_mode"));
  EXPECT_TRUE(Fails(ProbeRedis(config, true), Code::kFailedPrecondition, "cache_mode"));
  EXPECT_OK(OpenRedisCopies(config, TestStoreSpec()));
  run_as("store");
  EXPECT_OK(OpenRedisHome(config, TestStoreSpec()));
}

}  // namespace
}  // namespace embertier::test
