#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "base/log.h"
#include "base/workers.h"
#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

TEST(ForkTest, AChildOpensItsOwnTableWhateverTheParentsThreadsAreDoing) {
  Tiers tiers("gpu_host_ssd");
  const Config config = tiers.MakeConfig(1);
  const Job keeps_the_pool([] {});
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const Job job([] {});
      LogInfo("");
    }
  });
  for (int forks = 0; forks < 50; ++forks) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      LogInfo("");
      _exit(Table::Open(config).ok() ? 0 : 1);
    }
    int status = 0;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace embertier::test
