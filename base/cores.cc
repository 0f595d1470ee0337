#include "base/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>

namespace embertier {
namespace {

namespace fs = std::filesystem;

int CoresOf(pid_t process) {
  std::array<cpu_set_t, 8> allowed{};  // One holds 1,024.
  if (sched_getaffinity(process, sizeof(allowed), allowed.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof(allowed), allowed.data());
}

int RanksOnThisMachine() {
  for (const char* name : {"LOCAL_WORLD_SIZE", "HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                           "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"}) {
    const char* const text = std::getenv(name);
    // Slurm writes "4(x2)".
    const int64_t ranks = text != nullptr ? std::strtol(text, nullptr, 10) : 0;
    if (ranks > 0) return static_cast<int>(std::min<int64_t>(ranks, 1 << 20));
  }
  return 1;
}

// No limit is "max" in version 2, and -1 in version 1.
std::optional<double> QuotaOf(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::optional<double> CpuQuota(const fs::path& root) {
  std::optional<double> least;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // A container may see its own group as the top one.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<double> quota = QuotaOf(root / "sys/fs/cgroup" / controllers / group);
      if (quota) least = std::min(*quota, least.value_or(*quota));
      if (group.empty()) break;
    }
  }
  return least;
}

int ShareOfCores() {
  const int own = CoresOf(0);
  // A launcher that binds each rank to some cores may itself run on all.
  const int of_job = std::max(own, CoresOf(getppid()));
  const double usable = std::min<double>(of_job, std::ceil(CpuQuota().value_or(of_job)));
  return std::clamp(static_cast<int>(usable) / RanksOnThisMachine(), 1, own);
}

}  // namespace embertier
