#include "tests/tiers/redis/helpers.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/str_split.h"
#include "tiers/redis/servers.h"

namespace embertier::test {
namespace {

template <typename Result>
Result Repeat(const std::function<Result()>& call) {
  Result result;
  Settled([&] {
    result = call();
    return result.status();
  }).IgnoreError();
  return result;
}

void Await(const char* what, const std::function<bool()>& condition) {
  if (!Eventually(condition)) throw std::runtime_error(std::string("never happened: ") + what);
}

bool Has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace

RedisConfig Patient(const std::string& url) {
  return {.url = url, .timeout = std::chrono::minutes(2)};
}

RedisConfig Hasty(const std::string& url) {
  return {.url = url, .timeout = std::chrono::milliseconds(250)};
}

std::unique_ptr<Home> OpenHome(const RedisConfig& config, const StoreSpec& spec) {
  return Value(
      Repeat<absl::StatusOr<std::unique_ptr<Home>>>([&] { return OpenRedisHome(config, spec); }));
}

std::unique_ptr<CopyStore> OpenCopies(const RedisConfig& config, const StoreSpec& spec) {
  return Value(Repeat<absl::StatusOr<std::unique_ptr<CopyStore>>>(
      [&] { return OpenRedisCopies(config, spec); }));
}

StoreSpec ReaderSpec() {
  StoreSpec spec = TestStoreSpec();
  spec.read_only = true;
  return spec;
}

StoreSpec Named(const std::string& name) {
  StoreSpec spec = TestStoreSpec();
  spec.name = name;
  return spec;
}

TierStats StatsOf(Store& store) {
  TierStats stats;
  store.Describe(stats);
  return stats;
}

absl::Status Settled(const std::function<absl::Status()>& call) {
  absl::Status status;
  Eventually([&] {
    status = call();
    return !absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status) &&
           !absl::IsAborted(status);
  });
  return status;
}

absl::StatusOr<Versions> SettledRead(Store& store, const std::vector<Key>& keys) {
  return Repeat<absl::StatusOr<Versions>>([&] { return ReadVersions(store, keys); });
}

absl::Status SettledWrite(Store& store, const std::vector<Key>& keys, uint64_t version) {
  return Settled([&] { return WriteVersion(store, keys, version); });
}

std::vector<Key> KeysInOneBucket(size_t count, uint32_t buckets) {
  std::vector<Key> keys;
  for (Key key = 0; keys.size() < count; ++key) {
    if (redis::BucketOf(key, buckets) == 0) keys.push_back(key);
  }
  return keys;
}

Versions TakeSome(RowScan& scan, size_t count, size_t row_bytes) {
  std::vector<Key> keys(count);
  std::vector<std::byte> rows(row_bytes);
  for (Key& key : keys) {
    EXPECT_EQ(Value(scan.Next({&key, 1}, rows.data())), 1);
    EXPECT_TRUE(rows == VersionedRows({key}, 1, row_bytes)) << key;
  }
  return AtVersion(keys, 1);
}

testing::AssertionResult TakesTheRest(RowScan& scan, Versions& seen, size_t row_bytes) {
  absl::StatusOr<Versions> rest = ScanVersions(scan, row_bytes);
  if (!rest.ok()) return IsOk(rest);
  seen.merge(*rest);
  if (rest->empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "key " << rest->begin()->first << " came twice";
}

bool InSync(const RedisServer& master, const RedisServer& replica) {
  // The offset stands still until a replica has attached, so it is read after that.
  if (replica.Info("master_link_status") != "up") return false;
  const int64_t sent = std::stoll(master.Info("master_repl_offset"));
  return std::stoll(replica.Info("master_repl_offset")) >= sent;
}

void AddDocumentedUser(const RedisServer& server, const std::string& user,
                       const std::string& role) {
  const std::string docs = ReadText(SourcePath("docs/redis.md"));
  const std::string label = "\n| " + role + " | `";
  const size_t line = docs.find(label);
  if (line == std::string::npos) throw std::runtime_error("docs/redis.md has no rules for " + role);
  const size_t start = line + label.size();
  std::string rules = docs.substr(start, docs.find('`', start) - start);
  std::erase(rules, '\\');
  std::vector<std::string> command = absl::StrSplit(rules, ' ');
  command.insert(command.begin(), {"ACL", "SETUSER", user, "on", ">p@ss"});
  server.Command(command);
}

std::set<std::string> SlotsInUse(const RedisServer& node) {
  std::set<std::string> slots;
  for (const std::string& key : node.List({"KEYS", "*"})) {
    slots.insert(std::to_string(redis::SlotOfKey(key)));
  }
  return slots;
}

void RedisReplicaTest::Sync() const {
  Await("the replica catches up", [&] { return InSync(master_, replica_); });
}

void RedisReplicaTest::Detach() const {
  Sync();
  replica_.Command({"REPLICAOF", "NO", "ONE"});
}

RedisCluster::RedisCluster(bool replica) {
  constexpr size_t kMasters = 3;
  for (size_t i = 0; i < kMasters + (replica ? 1 : 0); ++i) {
    // No node is ever thought dead, so only the test changes the cluster.
    const RedisServer& added = nodes_.emplace_back(
        std::vector<std::string>{"--cluster-enabled", "yes", "--cluster-node-timeout", "600000",
                                 "--repl-diskless-sync-delay", "0"});
    ids_.push_back(added.Command({"CLUSTER", "MYID"}));
    added.Command({"CLUSTER", "SET-CONFIG-EPOCH", std::to_string(i + 1)});
    if (i == kMasters) continue;
    std::vector<std::string> add = {"CLUSTER", "ADDSLOTS"};
    for (size_t slot = 16384 * i / kMasters; slot < 16384 * (i + 1) / kMasters; ++slot) {
      add.push_back(std::to_string(slot));
    }
    added.Command(add);
  }
  for (size_t i = 0; i < nodes_.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      nodes_[i].Command({"CLUSTER", "MEET", "127.0.0.1", std::to_string(nodes_[j].port())});
    }
  }
  for (const RedisServer& each : nodes_) {
    Await("the cluster forms", [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      const std::string known = each.Command({"CLUSTER", "NODES"});
      return Has(each.Command({"CLUSTER", "INFO"}), "cluster_state:ok") &&
             std::ranges::all_of(ids_, [&](const std::string& id) { return Has(known, id); });
    });
  }
  if (replica) nodes_.back().Command({"CLUSTER", "REPLICATE", ids_[0]});
}

void RedisCluster::BeginMigration(const std::string& slot, size_t from, size_t to) {
  nodes_[to].Command({"CLUSTER", "SETSLOT", slot, "IMPORTING", ids_[from]});
  nodes_[from].Command({"CLUSTER", "SETSLOT", slot, "MIGRATING", ids_[to]});
}

void RedisCluster::MoveKeys(const std::string& slot, size_t from, size_t to) {
  for (const std::string& key : nodes_[from].List({"CLUSTER", "GETKEYSINSLOT", slot, "1000"})) {
    nodes_[from].Command(
        {"MIGRATE", "127.0.0.1", std::to_string(nodes_[to].port()), key, "0", "120000"});
  }
}

void RedisCluster::EndMigration(const std::string& slot, size_t to) {
  for (size_t i = 0; i < 3; ++i) {
    nodes_[(to + i) % 3].Command({"CLUSTER", "SETSLOT", slot, "NODE", ids_[to]});
  }
}

void RedisCluster::FailOver() {
  Await("the replica catches up", [&] { return InSync(nodes_[0], nodes_[3]); });
  nodes_[0].Kill();
  nodes_[3].Command({"CLUSTER", "FAILOVER", "TAKEOVER"});
}

}  // namespace embertier::test
