#include "engine/checkpoint/change_log.h"

#include <algorithm>
#include <utility>

#include "engine/checkpoint/key_set.h"
#include "engine/snapshot/manifest.h"

namespace embertier {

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

  Changes List() const {
    Changes changes{.since = since, .erased = {erased.begin(), erased.end()}};
    std::sort(changes.erased.begin(), changes.erased.end());
    if (keeps_keys) changes.written.emplace(written.begin(), written.end());
    return changes;
  }

  uint32_t since = 0;
  bool modified = false;
  Gap gap = Gap::kNone;
  bool keeps_keys = false;
  uint64_t key_limit = 0;
  KeySet written;
  KeySet erased;
};

// A root's chain.
struct ChangeLog::Feed {
  Identity parent;  // In the last version that is known to be whole.
  DType dtype = DType::kFloat32;
  std::unique_ptr<Period> current;
  // From the parent to the last publish, while nobody knows whether its version will appear.
  std::unique_ptr<Period> offered = {};
  Identity offer = {};
  DType offer_dtype = dtype;
};

ChangeLog::ChangeLog(const RowCount& count, size_t among)
    : count_(count),
      fewest_erased_kept_(kFewestErasedKept / std::max<size_t>(among, 1)),
      current_(std::make_unique<Period>()) {}
ChangeLog::~ChangeLog() = default;

void ChangeLog::NoteWritten(std::span<const Key> keys) noexcept {
  if (keys.empty() || !listening_.load()) return;
  const std::lock_guard lock(mutex_);
  if (has_chain_) current_->Write(keys);
  for (Feed& feed : feeds_) feed.current->Write(keys);
}

void ChangeLog::NoteErased(std::span<const Key> keys) noexcept {
  if (keys.empty() || !listening_.load()) return;
  const std::lock_guard lock(mutex_);
  if (has_chain_) current_->Erase(keys, erased_limit());
  for (Feed& feed : feeds_) feed.current->Erase(keys, erased_limit());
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
  feeds_.clear();
  loading_ = false;
  UpdateListening();
}

ChangeLog::Lineage ChangeLog::lineage() const {
  const std::lock_guard lock(mutex_);
  return {parent_, half_loaded_, current_->modified, current_->gap};
}

ChangeLog::Changes ChangeLog::changes() const {
  const std::lock_guard lock(mutex_);
  return current_->List();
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

std::vector<ChangeLog::Feed>::iterator ChangeLog::FindFeed(const Identity& newest) {
  const auto feed = std::ranges::find_if(feeds_, [&](const Feed& each) {
    return snapshot::Matches(each.offer, newest) || snapshot::Matches(each.parent, newest);
  });
  if (feed == feeds_.end()) return feed;
  if (snapshot::Matches(feed->offer, newest)) {
    feed->parent = std::move(feed->offer);
    feed->dtype = feed->offer_dtype;
  } else if (feed->offered) {
    feed->offered->Extend(*feed->current, erased_limit());
    feed->current = std::move(feed->offered);
  }
  feed->offered.reset();
  feed->offer.clear();
  return feed;
}

void ChangeLog::NoteVersion(const Identity& newest) {
  const std::lock_guard lock(mutex_);
  FindFeed(newest);
}

std::optional<ChangeLog::Changes> ChangeLog::ChangesSince(const Identity& newest, DType dtype) {
  const std::lock_guard lock(mutex_);
  const auto feed = FindFeed(newest);
  if (feed == feeds_.end() || feed->dtype != dtype || feed->current->gap != Gap::kNone)
    return std::nullopt;
  return feed->current->List();
}

void ChangeLog::BeginPublish(const Identity& newest, DType dtype, uint64_t key_limit) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Period> next = NextPeriod(key_limit);
  if (const auto feed = FindFeed(newest); feed != feeds_.end()) {
    feed->offered = std::exchange(feed->current, std::move(next));
    feed->offer_dtype = dtype;
    std::rotate(feed, feed + 1, feeds_.end());
  } else {
    feeds_.push_back({.dtype = dtype, .current = std::move(next)});
    if (feeds_.size() > kMostRoots) feeds_.erase(feeds_.begin());
  }
  UpdateListening();
}

void ChangeLog::EndPublish(Identity share) noexcept {
  const std::lock_guard lock(mutex_);
  feeds_.back().offer = std::move(share);
  if (feeds_.back().offer.empty() && feeds_.back().parent.empty()) feeds_.pop_back();
  UpdateListening();
}

void ChangeLog::ForgetRoots() {
  const std::lock_guard lock(mutex_);
  feeds_.clear();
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
  has_chain_ = !loading_ && (saving_ || !parent_.empty() || !half_loaded_.empty());
  listening_.store(has_chain_ || !feeds_.empty());
}

}  // namespace embertier
