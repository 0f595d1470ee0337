// A process that may start no more threads, as in a container at its limit.
#include <pthread.h>

#include <csignal>

#include "tests/support/layouts.h"

namespace embertier::test {
namespace {

// No thread can have a stack of this size. Unlike RLIMIT_NPROC, it binds root too.
class NoMoreThreads {
 public:
  NoMoreThreads() {
    pthread_getattr_default_np(&before_);
    pthread_attr_t huge;
    pthread_attr_init(&huge);
    pthread_attr_setstacksize(&huge, size_t{1} << 60);
    EXPECT_EQ(pthread_setattr_default_np(&huge), 0);
    pthread_attr_destroy(&huge);
  }
  ~NoMoreThreads() {
    pthread_setattr_default_np(&before_);
    pthread_attr_destroy(&before_);
  }

 private:
  pthread_attr_t before_;
};

bool InterruptIsBlocked() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return sigismember(&blocked, SIGINT) == 1;
}

class ThreadLimitTest : public LayoutTest {};
INSTANTIATE_LAYOUTS(ThreadLimitTest, (Layouts{"host_redis", "host_ssd", "host_redis_ssd"}));

TEST_P(ThreadLimitTest, OpeningNamesTheCause) {
  const Config config = MakeConfig(4);
  const bool blocked = InterruptIsBlocked();
  {
    const NoMoreThreads limit;
    EXPECT_TRUE(Fails(Table::Open(config), Code::kResourceExhausted, "cannot start a thread"));
  }
  EXPECT_EQ(InterruptIsBlocked(), blocked);
  EXPECT_OK(Open(config)->Close());
}

TEST_P(ThreadLimitTest, AnOpenTableTrainsAndSavesWithTheThreadsItHas) {
  Config config = MakeConfig(4, 8192);
  config.optimizer = {.kind = OptimizerKind::kAdagrad};
  config.eviction.threads = 2;
  const std::unique_ptr<Table> table = Open(config);
  const std::unique_ptr<Table> memory = Open(InMemory(config));
  const NoMoreThreads limit;
  for (Key step = 0; step < 6; ++step) {
    const auto prefetch = Value(table->Prefetch(Range(step * 3000, 3000)));
    TrainStep(*table, 30000, 6000);
    TrainStep(*memory, 30000, 6000);
    ASSERT_OK(prefetch->Wait());
  }
  ASSERT_OK(table->Save(folder() / "snapshot"));
  ASSERT_OK(table->Load(folder() / "snapshot"));
  EXPECT_TRUE(Same(ContentsOf(*table), ContentsOf(*memory)));
  EXPECT_OK(table->Close());
}

}  // namespace
}  // namespace embertier::test
