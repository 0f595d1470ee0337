// How many cores are this process's to use.
#ifndef EMBERTIER_BASE_CORES_H_
#define EMBERTIER_BASE_CORES_H_

#include <filesystem>
#include <optional>

namespace embertier {

// The cores that the job may run on, at most the container's quota, divided among the ranks that a
// launcher started on this machine; and no more than the process itself may run on.
int ShareOfCores();

// The least CPU quota of the process's control group and those above it, in cores, if any has one.
// `root` is where /proc and /sys are.
std::optional<double> CpuQuota(const std::filesystem::path& root = "/");

}  // namespace embertier

#endif  // EMBERTIER_BASE_CORES_H_
