#include "api/cli/follow.h"

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "api/cli/command.h"
#include "api/cli/load_target.h"
#include "api/cli/terminal.h"
#include "engine/snapshot/manifest.h"
#include "engine/snapshot/root.h"

namespace embertier::cli {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// Between tries after a failure, and between two checks that Redis still has the rows.
constexpr milliseconds kLongPause{1000};

void Say(const std::string& line) { std::fprintf(stderr, "embertier load: %s\n", line.c_str()); }

void Pause(milliseconds length) {
  constexpr Clock::duration kNap = milliseconds(50);
  for (const auto end = Clock::now() + length; !Interrupted() && Clock::now() < end;)
    std::this_thread::sleep_for(std::min(kNap, end - Clock::now()));
}

class Follower {
 public:
  explicit Follower(Following following) : following_(std::move(following)) {}

  absl::StatusOr<std::optional<Stats>> Run() {
    std::string last_trouble;
    while (!Interrupted()) {
      absl::Status status = CatchUp();
      if (Interrupted()) break;
      // A row that the table cannot store is for the next version to correct.
      const bool reads_root = target_ && snapshot::IsRoot(following_.root);
      if (absl::IsFailedPrecondition(status) || (absl::IsInvalidArgument(status) && !reads_root)) {
        Close().IgnoreError();
        return status;
      }
      const std::string trouble(status.message());
      if (trouble != std::exchange(last_trouble, trouble))
        Say(status.ok() ? "going on" : trouble + "; trying again");
      const bool failed = !status.ok() && !absl::IsNotFound(status);
      // A Redis that lost the rows takes no more from this writer, and is filled by the next.
      if (failed) Close().IgnoreError();
      Pause(failed ? std::max(following_.every, kLongPause) : following_.every);
    }
    RETURN_IF_ERROR(Close());
    return last_;
  }

 private:
  absl::Status CatchUp() {
    if (!target_) {
      RETURN_IF_ERROR(following_.check_fit());
      ASSIGN_OR_RETURN(target_, LoadTarget::Open(following_.config, following_.member));
      fresh_ = true;
    }
    RETURN_IF_ERROR(target_->Load(following_.root));
    ASSIGN_OR_RETURN(Stats stats, target_->GetStats());
    const VersionStats version = stats.version.value_or(VersionStats());
    // A root that was made anew may repeat a number, but its version is then younger.
    const VersionStats before = last_ ? last_->version.value_or(VersionStats()) : VersionStats();
    const bool changed = std::exchange(fresh_, false) || version.number != before.number ||
                         version.age_seconds < before.age_seconds;
    if (changed || (!target_->commits() && Clock::now() - kept_at_ >= kLongPause)) {
      RETURN_IF_ERROR(target_->Keep(absl::StrCat("version-", version.number)));
      kept_at_ = Clock::now();
    }
    if (changed) {
      Say(absl::StrCat("at version ", version.number, " with ", Counted(stats.rows, "row"), ", ",
                       HumanSeconds(version.age_seconds), " after it was published"));
    }
    last_ = std::move(stats);
    return absl::OkStatus();
  }

  // Each version has its commit already, and half of one gets none.
  absl::Status Close() {
    std::optional<LoadTarget> target = std::exchange(target_, std::nullopt);
    return target ? target->Close({.commit = false}) : absl::OkStatus();
  }

  Following following_;
  std::optional<LoadTarget> target_;
  bool fresh_ = false;
  Clock::time_point kept_at_;
  std::optional<Stats> last_;
};

}  // namespace

absl::StatusOr<std::optional<Stats>> Follow(Following following) {
  if (snapshot::ReadManifest(following.root).ok())
    return UsageError(following.root + " is a snapshot, and --follow takes a root");
  CatchInterrupts();
  following.config.interrupted = Interrupted;
  return Follower(std::move(following)).Run();
}

}  // namespace embertier::cli
