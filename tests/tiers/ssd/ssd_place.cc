#include "tests/tiers/ssd/ssd_place.h"

#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "base/status.h"
#include "kernels/hash.h"

namespace embertier::test {

std::vector<SsdKind> SsdKinds(bool mixed_too) {
  std::vector<SsdKind> kinds;
  for (const SsdEngine engine : {SsdEngine::kLog, SsdEngine::kRocksDb}) {
    kinds.push_back({engine});
    if (mixed_too) kinds.push_back({engine, /*mixed=*/true});
  }
  return kinds;
}

absl::StatusOr<std::unique_ptr<ssd::Engine>> SsdPlace::TryOpen(bool read_only) const {
  StoreSpec own = spec;
  own.read_only = own.read_only || read_only;
  ASSIGN_OR_RETURN(auto home, ssd::OpenEngine(config, own, tuning));
  if (mixed) return MixTables(std::move(home));
  return home;
}

TierStats StatsOf(Store& store) {
  TierStats stats;
  store.Describe(stats);
  return stats;
}

std::vector<Key> SomeKeys(size_t count, size_t limit, uint64_t seed) {
  std::set<Key> keys;
  for (uint64_t draw = Mix64(seed); keys.size() < count; ++draw) keys.insert(Mix64(draw) % limit);
  return {keys.begin(), keys.end()};
}

void FlipBit(const std::filesystem::path& path, uint64_t offset) {
  std::string bytes = ReadText(path);
  bytes.at(offset) ^= 4;
  WriteText(path, bytes);
}

int InChild(const std::function<int()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    try {
      _exit(work());
    } catch (const std::exception&) {
      _exit(100);
    }
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) return -1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace embertier::test
