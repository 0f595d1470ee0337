// Puts the machine in the same state before each contender's turn.
#ifndef EMBERTIER_BENCH_MACHINE_H_
#define EMBERTIER_BENCH_MACHINE_H_

#include <fcntl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <functional>
#include <thread>

#include "base/file.h"
#include "bench/cases.h"

namespace embertier::bench {

inline void ForEachFile(const std::filesystem::path& folder,
                        const std::function<void(const File&)>& visit) {
  // RocksDB may delete files meanwhile.
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    if (const auto file = File::Open(entry->path(), File::Mode::kRead); file.ok()) visit(*file);
  }
}

// Some machines take idle pages back, so this comes before every warm turn.
inline void WarmUp(const std::filesystem::path& folder) {
  const int sink = open("/dev/null", O_WRONLY | O_CLOEXEC);
  ForEachFile(folder, [&](const File& file) {
    while (sendfile(sink, file.fd(), nullptr, size_t{1} << 30) > 0) continue;
  });
  close(sink);
}

inline void SyncAll(const std::filesystem::path& folder) {
  ForEachFile(folder, [](const File& file) { Must(file.Sync()); });
}

// So that one contender's background work does not run in the next one's turn.
inline void AwaitQuiet() {
  for (std::clock_t before = 0; std::clock() - before > CLOCKS_PER_SEC / 500;) {
    before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
  }
}

}  // namespace embertier::bench

#endif  // EMBERTIER_BENCH_MACHINE_H_
