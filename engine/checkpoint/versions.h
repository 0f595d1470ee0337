// Where a table stands with roots, and how its loads went.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_VERSIONS_H_
#define EMBERTIER_ENGINE_CHECKPOINT_VERSIONS_H_

#include <mutex>

#include "embertier/stats.h"
#include "engine/checkpoint/notes.h"

namespace embertier {

// Safe to call from many threads.
class Versions {
 public:
  struct State {
    VersionStamp loaded;
    VersionStamp published;
    LoadStats load;  // Only a reader of a Redis home sets `unfinished` here.
  };

  State Get() const {
    const std::lock_guard lock(mutex_);
    return state_;
  }
  VersionStamp loaded() const {
    const std::lock_guard lock(mutex_);
    return state_.loaded;
  }

  void SetLoaded(VersionStamp version, bool unfinished = false) {
    const std::lock_guard lock(mutex_);
    state_.loaded = version;
    state_.load.unfinished = unfinished;
  }
  void SetPublished(VersionStamp version) {
    const std::lock_guard lock(mutex_);
    state_.published = version;
  }
  void NoteLoad(const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    state_.load.failures += status.ok() ? 0 : 1;
    state_.load.error = std::string(status.message());
  }

 private:
  mutable std::mutex mutex_;
  State state_;
};

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_VERSIONS_H_
