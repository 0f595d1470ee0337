#include "engine/checkpoint/notes.h"

#include "absl/strings/str_cat.h"
#include "base/bytes.h"

namespace embertier {
namespace {

constexpr uint32_t kVersion = 2;

// Followed by that many 8-byte values of each list.
struct Head {
  uint64_t accumulations = 0;
  uint64_t initial_rows = 0;
  uint32_t version = kVersion;
  uint32_t epoch = 0;
  uint32_t since = 0;
  uint16_t modified = 0;
  uint16_t gap = 0;
  uint32_t parent = 0;
  uint32_t half_loaded = 0;
  uint64_t erased = 0;
};
static_assert(sizeof(Head) == 48);

// From version 2 on, after the lists. Followed by the name, and perhaps a VersionStamp.
struct Tail {
  uint64_t most_rows = 0;
  uint64_t seed = 0;
  uint32_t unfinished = 0;
  uint32_t name = 0;
};
static_assert(sizeof(Tail) == 24);

absl::Status Damaged() {
  return absl::DataLossError("the notes beside the table's rows are damaged");
}

}  // namespace

std::string WriteNotes(const Notes& notes) {
  const StoredChanges& changes = notes.changes;
  const Notes::Origin origin = notes.origin.value_or(Notes::Origin{});
  const Head head{.accumulations = notes.accumulations,
                  .initial_rows = notes.initial_rows.value_or(0),
                  .epoch = changes.epoch,
                  .since = changes.since,
                  .modified = changes.modified,
                  .gap = static_cast<uint16_t>(changes.gap),
                  .parent = static_cast<uint32_t>(changes.parent.size()),
                  .half_loaded = static_cast<uint32_t>(changes.half_loaded.size()),
                  .erased = changes.erased.size()};
  const Tail tail{notes.most_rows, origin.seed, static_cast<uint32_t>(notes.unfinished),
                  static_cast<uint32_t>(origin.name.size())};
  std::string bytes;
  bytes.reserve(sizeof(head) + (head.erased + head.parent + head.half_loaded) * sizeof(Key) +
                sizeof(tail) + tail.name);
  AppendBytes(bytes, &head);
  AppendBytes(bytes, changes.parent.data(), head.parent);
  AppendBytes(bytes, changes.half_loaded.data(), head.half_loaded);
  AppendBytes(bytes, changes.erased.data(), head.erased);
  AppendBytes(bytes, &tail);
  bytes += origin.name;
  if (notes.version.number != 0) AppendBytes(bytes, &notes.version);
  return bytes;
}

absl::StatusOr<Notes> ReadNotes(std::string_view bytes) {
  if (bytes.empty()) return Notes{};
  Head head;
  if (!TakeBytes(bytes, &head)) return Damaged();
  if (head.version > kVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("the table's record of changes has version ", head.version,
                     ", and this release reads up to ", kVersion, "; upgrade Embertier"));
  }
  Notes notes{.accumulations = head.accumulations,
              .initial_rows = head.initial_rows,
              .changes = {head.epoch, head.since, head.modified != 0, static_cast<Gap>(head.gap)}};
  if (head.gap > static_cast<uint16_t>(Gap::kNoState) ||
      !TakeList(bytes, head.parent, notes.changes.parent) ||
      !TakeList(bytes, head.half_loaded, notes.changes.half_loaded) ||
      !TakeList(bytes, head.erased, notes.changes.erased)) {
    return Damaged();
  }
  if (head.version < 2) {
    if (!bytes.empty()) return Damaged();
    return notes;
  }
  Tail tail;
  std::string name;
  if (!TakeBytes(bytes, &tail) || !TakeList(bytes, tail.name, name) ||
      tail.unfinished > static_cast<uint32_t>(Unfinished::kOverwrite)) {
    return Damaged();
  }
  if (!bytes.empty() && (!TakeBytes(bytes, &notes.version) || !bytes.empty())) return Damaged();
  notes.unfinished = static_cast<Unfinished>(tail.unfinished);
  notes.most_rows = tail.most_rows;
  notes.origin = {std::move(name), tail.seed};
  return notes;
}

}  // namespace embertier
