#include "tests/tiers/ssd/ssd_place.h"

#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "kernels/hash.h"

namespace embertier::test {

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
