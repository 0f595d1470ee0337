#include "tiers/redis/home_buckets.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"

namespace embertier::redis {
namespace {

// A real hash's count starts here. One that a stray HSET brought into being stays far below.
constexpr int64_t kFirstCount = 1'000'000'000'000;

// Takes the pointer, the hash, its next name, the epoch that the caller knows, the next one, 1 to
// drop the rows (which counts as a write) or 0, and the first count. The string left under the old
// name makes late writes fail, where they would leave a hash that nobody reads. The HDEL of no
// field lets the rest run on a server that is out of memory.
//
// While a slot moves, a command with several keys runs only where all of them exist. So the caller
// may declare just those that do, and the next name is made before the RENAME. That works on the
// slot's new node. On the old one no key can be made, and the script stops at the HDEL.
constexpr const char* kFence = R"(
local words = {unpack(KEYS)}
for _, word in ipairs(ARGV) do table.insert(words, word) end
local pointer, hash, next_hash, known, next_epoch, drop, first = unpack(words)
local epoch = redis.call('GET', pointer) or ''
if epoch ~= known then return {'elsewhere', epoch} end
redis.call('HDEL', next_hash, '')
local writes = first
if epoch ~= '' then
  writes = redis.call('HGET', hash, 'writes')
  if tonumber(writes or 0) < tonumber(first) then return {'elsewhere', ''} end
end
redis.call('HSET', next_hash, 'writes', writes)
if epoch ~= '' then
  if drop == '1' then
    redis.call('UNLINK', hash)
  else
    redis.call('RENAME', hash, next_hash)
  end
  redis.call('SET', hash, 'fenced', 'EX', 3600)
end
redis.call('HINCRBY', next_hash, 'writes', drop)
redis.call('SET', pointer, next_epoch)
return {'fenced', next_epoch})";

absl::Status Renamed() {
  return absl::AbortedError("the table's hashes keep being renamed; try again");
}

}  // namespace

HomeBuckets::HomeBuckets(Client& client, Keyspace keyspace, HomeIdentity identity, Duration timeout)
    : client_(client),
      keyspace_(std::move(keyspace)),
      identity_(std::move(identity)),
      timeout_(timeout),
      checked_incarnation_(client.incarnation()),
      buckets_(identity_.buckets) {
  for (uint32_t i = 0; i < identity_.buckets; ++i) {
    buckets_[i].slot = keyspace_.BucketSlot(i, identity_.buckets);
    buckets_[i].writes = kFirstCount;
  }
}

std::string HomeBuckets::TextOf(Epoch epoch) const {
  return epoch.term == 0 ? "" : absl::StrCat(identity_.id, ".", epoch.term, ".", epoch.fences);
}

std::string HomeBuckets::HashOf(int slot, Epoch epoch) const {
  return keyspace_.KeyIn(slot, "rows:" + TextOf(epoch));
}

std::vector<uint32_t> HomeBuckets::All() const {
  std::vector<uint32_t> all(identity_.buckets);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

absl::Status HomeBuckets::Open(bool quiet) {
  std::vector<uint32_t> left = All();
  // The buckets of a finished table must be found; Fence would create them.
  if (identity_.ready) {
    std::vector<Sighting> unknown;
    unknown.reserve(left.size());
    for (const uint32_t bucket : left) unknown.push_back({bucket, {}});
    RETURN_IF_ERROR(Retry(timeout_, [&] { return Locate(unknown); }));
  }
  if (!writer()) return {};
  return Retry(timeout_, [&] {
    absl::Status status = Fence(left, false);
    if (!quiet || !identity_.ready || !IsSlotMoving(status)) return status;
    std::erase_if(left, [&](uint32_t bucket) { return buckets_[bucket].moving; });
    return left.empty() ? absl::OkStatus() : status;
  });
}

absl::Status HomeBuckets::Run(BucketBatch& batch) {
  return Retry(timeout_, [&] { return Try(batch); });
}

absl::Status HomeBuckets::PrepareToChange(const BucketBatch& batch, uint64_t incarnation) {
  // Writing to a server that was set back would raise the counts that show it.
  if (incarnation != checked_incarnation_) {
    uint64_t rows = 0;
    RETURN_IF_ERROR(TryToCount(rows));
    checked_incarnation_ = incarnation;
  }
  std::vector<uint32_t> touched;
  touched.reserve(batch.parts.size());
  for (const BucketBatch::Part& part : batch.parts) touched.push_back(part.bucket);
  return FenceThoseInDoubt(std::move(touched));
}

absl::Status HomeBuckets::Try(BucketBatch& batch) {
  if (set_back_) return SetBack();
  std::optional<uint64_t> incarnation;
  if (batch.changes()) {
    incarnation = client_.incarnation();
    RETURN_IF_ERROR(PrepareToChange(batch, *incarnation));
  }
  std::vector<Sighting> sightings;
  sightings.reserve(batch.parts.size());
  {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < batch.parts.size(); ++i) {
      BucketBatch::Part& part = batch.parts[i];
      const Bucket& bucket = buckets_[part.bucket];
      batch.requests[i].slot = bucket.slot;
      part.hash = bucket.hash;
      part.known_writes = bucket.writes;
      sightings.push_back({part.bucket, bucket.epoch});
    }
  }

  // After an exception nobody knows what was sent.
  absl::Cleanup doubt = [&] {
    if (batch.changes()) DoubtAll(sightings);
  };
  client_.Run(batch, timeout_, incarnation).IgnoreError();

  absl::Status status;
  std::vector<Sighting> missing;
  for (size_t i = 0; i < batch.parts.size(); ++i) {
    Request& request = batch.requests[i];
    const BucketBatch::Part& part = batch.parts[i];
    if (request.done) continue;
    if (request.status.ok() && batch.Current(i)) {
      // A reader serves whatever the home holds, older or not.
      const absl::Status noted =
          writer() ? Acknowledge(request, part, incarnation) : absl::OkStatus();
      request.done = noted.ok();
      status.Update(noted);
    } else if (request.status.ok() && part.writes >= kFirstCount) {
      if (batch.changes()) set_back_ = true;
      status = SetBack();
    } else if (request.status.ok() || IsWrongType(request.status)) {
      missing.push_back(sightings[i]);
    } else {
      if (batch.changes() && request.unanswered) Doubt(sightings[i]);
      status.Update(request.status);
    }
  }
  std::move(doubt).Cancel();
  if (missing.empty()) return status;
  RETURN_IF_ERROR(Locate(missing));
  return status.ok() ? Renamed() : status;
}

// If a server was replaced since the change was sent, it may be lost, and another thread may have
// checked the counts without knowing of it, and raised them since. So it is made again.
absl::Status HomeBuckets::Acknowledge(const Request& request, const BucketBatch::Part& part,
                                      std::optional<uint64_t> incarnation) {
  const std::lock_guard lock(mutex_);
  Bucket& bucket = buckets_[part.bucket];
  if (incarnation) {
    int64_t& given = bucket.given[part.writes % bucket.given.size()];
    const bool replaced = *incarnation != client_.incarnation();
    // If the old server answered it, this change is itself the one that was lost.
    if (given == part.writes && (!replaced || request.server == 0)) {
      set_back_ = true;
      return SetBack();
    }
    if (replaced) return Replaced();
    given = part.writes;
  }
  bucket.writes = std::max(bucket.writes, part.writes);
  return {};
}

void HomeBuckets::Doubt(const Sighting& sighting) {
  const std::lock_guard lock(mutex_);
  Bucket& bucket = buckets_[sighting.bucket];
  if (bucket.epoch == sighting.epoch) bucket.in_doubt = true;
}

void HomeBuckets::DoubtAll(const std::vector<Sighting>& sightings) {
  for (const Sighting& sighting : sightings) Doubt(sighting);
}

absl::Status HomeBuckets::Locate(const std::vector<Sighting>& sightings) {
  Commands pointers;
  for (const Sighting& sighting : sightings) {
    const int slot = buckets_[sighting.bucket].slot;
    pointers.Add(slot, {"GET", keyspace_.KeyIn(slot, "epoch")});
  }
  RETURN_IF_ERROR(client_.Run(pointers, timeout_));
  for (size_t i = 0; i < sightings.size(); ++i) {
    RETURN_IF_ERROR(Follow(sightings[i], pointers.reply(i)[0]));
  }
  return {};
}

absl::Status HomeBuckets::Follow(const Sighting& sighting, const std::string& pointer) {
  if (!pointer.starts_with(identity_.id + ".")) return Emptied();
  const std::string_view numbers = std::string_view(pointer).substr(identity_.id.size() + 1);
  const size_t dot = numbers.find('.');
  const Epoch epoch{NumberIn(numbers.substr(0, dot)), NumberIn(numbers.substr(dot + 1))};
  if (TextOf(epoch) != pointer || epoch == sighting.epoch) return Emptied();
  if (writer() && epoch.term > identity_.term) return Superseded();
  if (writer() && epoch < sighting.epoch) return SetBack();

  const std::lock_guard lock(mutex_);
  Bucket& bucket = buckets_[sighting.bucket];
  if (bucket.epoch == sighting.epoch || bucket.epoch < epoch) {
    bucket.hash = HashOf(bucket.slot, epoch);
    bucket.epoch = epoch;
    bucket.in_doubt = bucket.moving = false;
  }
  return {};
}

// The script does nothing unless the bucket is at the epoch that it was sent for. So threads may
// race to fence, and a fence or a Clear that arrives late is harmless.
absl::Status HomeBuckets::Fence(std::vector<uint32_t>& buckets, bool drop_rows) {
  std::vector<Sighting> sightings;
  Commands fences;
  for (const uint32_t bucket : buckets) {
    const std::lock_guard lock(mutex_);
    const int slot = buckets_[bucket].slot;
    const Epoch epoch = buckets_[bucket].epoch;
    const Epoch next{identity_.term, epoch.term == identity_.term ? epoch.fences + 1 : 0};
    const char* existing = epoch.term == 0 ? "1" : "2";
    sightings.push_back({bucket, epoch});
    fences.Add(slot,
               {"EVAL", kFence, buckets_[bucket].moving ? existing : "3",
                keyspace_.KeyIn(slot, "epoch"), HashOf(slot, epoch), HashOf(slot, next),
                TextOf(epoch), TextOf(next), drop_rows ? "1" : "0", std::to_string(kFirstCount)});
  }
  absl::Cleanup doubt = [&] { DoubtAll(sightings); };
  absl::Status status = client_.Run(fences, timeout_);

  buckets.clear();
  for (size_t i = 0; i < sightings.size(); ++i) {
    const Request& request = fences.requests[i];
    const Words& answer = fences.reply(i);
    if (request.unanswered) Doubt(sightings[i]);
    if (request.status.ok()) {
      status.Update(Follow(sightings[i], answer.back()));
      if (answer[0] == "fenced") continue;
    }
    buckets.push_back(sightings[i].bucket);
    const std::lock_guard lock(mutex_);
    buckets_[sightings[i].bucket].moving = IsSlotMoving(request.status);
  }
  std::move(doubt).Cancel();
  return status.ok() && !buckets.empty() ? Renamed() : status;
}

absl::Status HomeBuckets::FenceThoseInDoubt(std::vector<uint32_t> buckets) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(buckets, [&](uint32_t bucket) { return !buckets_[bucket].in_doubt; });
  }
  return buckets.empty() ? absl::OkStatus() : Fence(buckets, false);
}

absl::Status HomeBuckets::TryToCount(uint64_t& rows) {
  QueryBatch lengths;
  for (const uint32_t bucket : All()) lengths.Add(bucket, {"HLEN"});
  RETURN_IF_ERROR(Try(lengths));
  rows = 0;
  for (size_t i = 0; i < lengths.parts.size(); ++i) rows += NumberIn(lengths.reply(i)[0]) - 1;
  return {};
}

absl::StatusOr<uint64_t> HomeBuckets::Count() {
  uint64_t rows = 0;
  const auto attempt = [&] {
    RETURN_IF_ERROR(FenceThoseInDoubt(All()));
    return TryToCount(rows);
  };
  RETURN_IF_ERROR(Retry(timeout_, attempt));
  return rows;
}

uint64_t HomeBuckets::Digest() {
  const std::lock_guard lock(mutex_);
  uint64_t digest = 0;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    digest += static_cast<uint64_t>(buckets_[i].writes - kFirstCount) * Mix64(i + 1);
  }
  return digest;
}

absl::Status HomeBuckets::Clear() {
  std::vector<uint32_t> left = All();
  return Retry(timeout_, [&] { return Fence(left, true); });
}

}  // namespace embertier::redis
