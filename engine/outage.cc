#include "engine/outage.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/guarded.h"
#include "base/log.h"
#include "tiers/redis/errors.h"

namespace embertier {
namespace {

constexpr std::chrono::milliseconds kPause{100};
// Enough to meet every node of a cluster that the failed read did.
constexpr size_t kMostProbedKeys = 1024;

}  // namespace

double Outage::seconds() {
  const std::lock_guard lock(mutex_);
  return IsAway(changes_) ? std::chrono::duration<double>(Clock::now() - began_).count() : 0;
}

void Outage::NoteFailure(const absl::Status& status, KeySpan keys, size_t row_bytes) {
  if (grace_ == grace_.zero() || !redis::IsTransient(status)) return;
  const std::lock_guard lock(mutex_);
  if (IsAway(changes_)) return;
  keys_.clear();
  for (size_t i = 0; i < keys.size(); i += keys.size() / kMostProbedKeys + 1)
    keys_.push_back(keys[i], keys.table(i));
  row_bytes_ = row_bytes;
  began_ = Clock::now();
  unlogged_ = absl::StrCat(title_, " serves cached rows past max_staleness: ", status.message());
  if (!probe_) probe_.emplace([this] { Probe(); });
  probe_->Wake();
  ++changes_;
}

void Outage::Probe() {
  const absl::Status status = Guarded([&] {
    std::unique_lock lock(mutex_);
    const std::string warning = std::exchange(unlogged_, {});
    lock.unlock();
    if (!warning.empty()) LogWarning(warning);
    std::vector<std::byte> rows(keys_.size() * row_bytes_);
    std::vector<uint8_t> found(keys_.size());
    return home_.Read(keys_, rows.data(), found.data());
  });
  std::unique_lock lock(mutex_);
  if (!IsAway(changes_)) return;
  if (redis::IsTransient(status)) return probe_->WakeAfter(kPause);
  ++changes_;
  lock.unlock();
  LogInfo(title_ + " has an answer from Redis again");
}

void Outage::Forget() {
  if (const std::lock_guard lock(mutex_); IsAway(changes_)) ++changes_;
  probe_.reset();
}

}  // namespace embertier
