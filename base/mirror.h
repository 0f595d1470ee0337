// Lets a local folder stand for one in an object store, so that snapshots and roots have one
// protocol wherever they are. The calls of base/file.h keep the two in step. The Python package
// sets mirrors up; they are no part of the public API.
#ifndef EMBERTIER_BASE_MIRROR_H_
#define EMBERTIER_BASE_MIRROR_H_

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/types.h"

namespace embertier {

// Paths are local ones. Any thread may call.
class Mirror {
 public:
  enum class Event {
    kRead,     // The file is about to be opened, and must be current.
    kMade,     // The file was created, or got this name. It is complete by the next kSync.
    kMoved,    // The file lost this name. The store keeps it until it has the new one.
    kRemoved,  // A file, or an empty folder.
    kSync,     // Returns when the store has all that was made, in that order.
  };

  virtual ~Mirror() = default;

  virtual absl::Status Handle(Event event, const std::filesystem::path& path) = 0;
  virtual absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) = 0;
};

// For `folder` and all that is in it. Null ends that.
EMBERTIER_API void SetMirror(const std::string& folder, std::shared_ptr<Mirror> mirror);

// Null for an ordinary path.
std::shared_ptr<Mirror> MirrorOf(const std::filesystem::path& path);

}  // namespace embertier

#endif  // EMBERTIER_BASE_MIRROR_H_
