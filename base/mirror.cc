#include "base/mirror.h"

#include <atomic>
#include <map>
#include <utility>

#include "base/process_lock.h"

namespace embertier {
namespace {

using Mirrors = std::map<std::string, std::shared_ptr<Mirror>>;

std::atomic<bool> any_mirror{false};

// Needs the ProcessLock. Never destroyed: background threads may use it while the process exits.
Mirrors& AllMirrors() {
  static auto* const mirrors = new Mirrors;
  return *mirrors;
}

}  // namespace

void SetMirror(const std::string& folder, std::shared_ptr<Mirror> mirror) {
  const ProcessLock lock;
  Mirrors& mirrors = AllMirrors();
  const bool ends = mirror == nullptr;
  mirrors[folder].swap(mirror);  // So that the old one dies outside the lock.
  if (ends) mirrors.erase(folder);
  any_mirror = !mirrors.empty();
}

std::shared_ptr<Mirror> MirrorOf(const std::filesystem::path& path) {
  if (!any_mirror) return nullptr;
  const std::string& text = path.native();
  const ProcessLock lock;
  for (const auto& [folder, mirror] : AllMirrors()) {
    if (text.starts_with(folder) && (text.size() == folder.size() || text[folder.size()] == '/'))
      return mirror;
  }
  return nullptr;
}

}  // namespace embertier
