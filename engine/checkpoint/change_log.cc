#include "engine/checkpoint/change_log.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/guarded.h"

namespace embertier {
namespace {

using KeySet = absl::flat_hash_set<Key>;

// False without the memory. A set that runs out while it grows by itself is left corrupt, and it
// never grows while a quarter is free.
bool MakeRoom(KeySet& set, size_t more) {
  const size_t cells = (set.size() + more) * 4 / 3 + 32;
  return cells <= set.capacity() || Attempt([&] {
           KeySet larger(cells);
           for (const Key key : set) larger.insert(key);
           set.swap(larger);
         });
}

}  // namespace

// The changes between two instants.
struct ChangeLog::Period {
  void Write(std::span<const Key> keys) {
    modified = true;
    if (gap != Gap::kNone) return;
    if (!erased.empty()) {
      for (const Key key : keys) erased.erase(key);
    }
    if (!keeps_keys) return;
    if (!MakeRoom(written, keys.size())) return Lose(Gap::kOverflow);
    constexpr size_t kAhead = 8;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (i + kAhead < keys.size()) written.prefetch(keys[i + kAhead]);
      written.insert(keys[i]);
    }
    if (written.size() > key_limit) DropKeys();
  }
  void Erase(std::span<const Key> keys, uint64_t limit) {
    modified = true;
    if (gap != Gap::kNone) return;
    if (!MakeRoom(erased, keys.size())) return Lose(Gap::kOverflow);
    for (const Key key : keys) {
      written.erase(key);
      erased.insert(key);
    }
    if (erased.size() > limit) Lose(Gap::kOverflow);
  }
  void DropKeys() {
    keeps_keys = false;
    written = KeySet();
  }
  void Lose(Gap why) {
    gap = why;
    DropKeys();
    erased = KeySet();
  }
  void Extend(const Period& later, uint64_t erased_limit) {
    modified |= later.modified;
    if (later.gap != Gap::kNone) Lose(later.gap);
    if (!later.keeps_keys) DropKeys();
    for (const Key& key : later.written) Write({&key, 1});
    for (const Key& key : later.erased) Erase({&key, 1}, erased_limit);
  }

  uint32_t since = 0;
  bool modified = false;
  Gap gap = Gap::kNone;
  bool keeps_keys = false;
  uint64_t key_limit = 0;
  KeySet written;
  KeySet erased;
};

ChangeLog::ChangeLog(const RowCount& count, size_t among)
    : count_(count),
      fewest_erased_kept_(kFewestErasedKept / std::max<size_t>(among, 1)),
      current_(std::make_unique<Period>()) {}
ChangeLog::~ChangeLog() = default;

void ChangeLog::NoteWritten(std::span<const Key> keys) noexcept {
  if (keys.empty() || !listening_.load()) return;
  const std::lock_guard lock(mutex_);
  current_->Write(keys);
}

void ChangeLog::NoteErased(std::span<const Key> keys) noexcept {
  if (keys.empty() || !listening_.load()) return;
  const std::lock_guard lock(mutex_);
  current_->Erase(keys, erased_limit());
}

void ChangeLog::NoteCleared() {
  const std::lock_guard lock(mutex_);
  loading_ = false;
  half_loaded_.clear();
  *current_ = {.since = current_->since, .modified = true, .gap = Gap::kCleared};
  UpdateListening();
}

void ChangeLog::NoteLoadedWithoutState() {
  const std::lock_guard lock(mutex_);
  current_->Lose(Gap::kNoState);
}

// A save in progress may yet fail, so its period counts too.
StoredChanges ChangeLog::Store() const {
  const std::lock_guard lock(mutex_);
  const Period& first = saving_ ? *saving_ : *current_;
  StoredChanges stored{.epoch = epoch(),
                       .since = first.since,
                       .modified = first.modified || current_->modified,
                       .gap = current_->gap != Gap::kNone ? current_->gap : first.gap,
                       .parent = parent_,
                       .half_loaded = half_loaded_};
  if (stored.gap != Gap::kNone) return stored;
  stored.erased.assign(current_->erased.begin(), current_->erased.end());
  if (!saving_) return stored;
  for (const Key key : saving_->erased) {
    if (!current_->written.contains(key) && !current_->erased.contains(key)) {
      stored.erased.push_back(key);
    }
  }
  return stored;
}

void ChangeLog::Restore(StoredChanges stored) {
  const std::lock_guard lock(mutex_);
  epoch_.store(stored.epoch);
  parent_ = std::move(stored.parent);
  half_loaded_ = std::move(stored.half_loaded);
  *current_ = {.since = stored.since, .gap = stored.gap};
  if (!stored.erased.empty()) current_->Erase(stored.erased, UINT64_MAX);
  current_->modified = stored.modified;
  saving_.reset();
  loading_ = false;
  UpdateListening();
}

ChangeLog::Lineage ChangeLog::lineage() const {
  const std::lock_guard lock(mutex_);
  return {parent_, half_loaded_, current_->modified, current_->gap};
}

ChangeLog::Changes ChangeLog::changes() const {
  const std::lock_guard lock(mutex_);
  Changes changes{.since = current_->since,
                  .erased = {current_->erased.begin(), current_->erased.end()}};
  std::sort(changes.erased.begin(), changes.erased.end());
  if (current_->keeps_keys) {
    changes.written.emplace(current_->written.begin(), current_->written.end());
  }
  return changes;
}

void ChangeLog::BeginSave(uint64_t key_limit) {
  const std::lock_guard lock(mutex_);
  saving_ = std::exchange(current_, NextPeriod(key_limit));
  UpdateListening();
}

void ChangeLog::FinishSave(std::vector<uint64_t> snapshot) {
  const std::lock_guard lock(mutex_);
  saving_.reset();
  parent_ = std::move(snapshot);
  half_loaded_.clear();
  UpdateListening();
}

void ChangeLog::AbandonSave() noexcept {
  const std::lock_guard lock(mutex_);
  if (!saving_) return;
  saving_->Extend(*current_, erased_limit());
  current_ = std::move(saving_);
  UpdateListening();
}

void ChangeLog::BeginLoad(std::vector<uint64_t> snapshot) {
  const std::lock_guard lock(mutex_);
  half_loaded_ = std::move(snapshot);
  loading_ = true;
  *current_ = {.since = current_->since};
  UpdateListening();
}

void ChangeLog::FinishLoad(uint64_t key_limit) {
  const std::lock_guard lock(mutex_);
  current_ = NextPeriod(key_limit);
  parent_ = std::exchange(half_loaded_, {});
  loading_ = false;
  UpdateListening();
}

std::unique_ptr<ChangeLog::Period> ChangeLog::NextPeriod(uint64_t key_limit) {
  auto period = std::make_unique<Period>(Period{.keeps_keys = true, .key_limit = key_limit});
  period->since = ++epoch_;
  return period;
}

uint64_t ChangeLog::erased_limit() const {
  return std::max(fewest_erased_kept_, count_.most() / 2);
}

void ChangeLog::UpdateListening() {
  listening_.store(!loading_ && (saving_ || !parent_.empty() || !half_loaded_.empty()));
}

}  // namespace embertier
