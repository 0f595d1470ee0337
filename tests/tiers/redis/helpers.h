#ifndef EMBERTIER_TESTS_TIERS_REDIS_HELPERS_H_
#define EMBERTIER_TESTS_TIERS_REDIS_HELPERS_H_

#include <chrono>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "tests/support/checks.h"
#include "tests/support/redis_server.h"
#include "tests/support/store_conformance.h"
#include "tiers/redis/redis.h"

namespace embertier::test {

// No stall of the test machine reaches this timeout.
RedisConfig Patient(const std::string& url);
// For tests that wait for a time-out. Any call may then fail, so they repeat those that must not.
RedisConfig Hasty(const std::string& url);

// These repeat an open that times out, and throw on any other error.
std::unique_ptr<Home> OpenHome(const RedisConfig& config, const StoreSpec& spec = TestStoreSpec());
std::unique_ptr<CopyStore> OpenCopies(const RedisConfig& config,
                                      const StoreSpec& spec = TestStoreSpec());
StoreSpec ReaderSpec();
StoreSpec Named(const std::string& name);

TierStats StatsOf(Store& store);

// These repeat a call that times out or finds the server away, and give its last result.
absl::Status Settled(const std::function<absl::Status()>& call);
absl::StatusOr<Versions> SettledRead(Store& store, const std::vector<Key>& keys);
absl::Status SettledWrite(Store& store, const std::vector<Key>& keys, uint64_t version);

// The first `count` keys of bucket 0.
std::vector<Key> KeysInOneBucket(size_t count, uint32_t buckets);
// The next `count` rows of a scan, at version 1.
Versions TakeSome(RowScan& scan, size_t count, size_t row_bytes);
// Adds the rest of the scan to `seen`. Fails on an error, and on a key that comes again.
testing::AssertionResult TakesTheRest(RowScan& scan, Versions& seen, size_t row_bytes);

// Whether `replica` has all that `master` has been sent.
bool InSync(const RedisServer& master, const RedisServer& replica);

// Adds `user`, with the password "p@ss" and the ACL rules that docs/redis.md lists for `role`.
void AddDocumentedUser(const RedisServer& server, const std::string& user, const std::string& role);

// The slots in which `node` has keys.
std::set<std::string> SlotsInUse(const RedisServer& node);

// A master, and a replica that has attached to it.
class RedisReplicaTest : public testing::Test {
 protected:
  RedisReplicaTest() { Sync(); }

  // Waits until the replica has all that the master has been sent.
  void Sync() const;
  // The replica becomes a master too, with all that the old one has now.
  void Detach() const;

  RedisServer master_{{"--repl-diskless-sync-delay", "0"}};
  RedisServer replica_{{"--replicaof", "127.0.0.1", std::to_string(master_.port())}};
  std::vector<Key> keys_ = KeysFrom(0, 500);
};

// Three masters, and with `replica` a fourth node that replicates the first.
class RedisCluster {
 public:
  explicit RedisCluster(bool replica = false);

  RedisServer& node(size_t i) { return nodes_[i]; }
  std::string url() const { return nodes_[0].url(); }

  // The node that has `slot` at first.
  static int NodeOf(int slot) { return (3 * slot + 2) / 16384; }

  // The steps by which a slot moves.
  void BeginMigration(const std::string& slot, size_t from, size_t to);
  void MoveKeys(const std::string& slot, size_t from, size_t to);
  void EndMigration(const std::string& slot, size_t to);

  // Kills the first master, and has its replica take over.
  void FailOver();

 private:
  std::deque<RedisServer> nodes_;
  std::vector<std::string> ids_;
};

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_TIERS_REDIS_HELPERS_H_
