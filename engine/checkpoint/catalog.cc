#include "engine/checkpoint/catalog.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "base/bytes.h"

namespace embertier {
namespace {

constexpr uint32_t kVersion = 1;
constexpr uint64_t kMostRowBytes = uint64_t{1} << 28;

struct Head {
  uint32_t version = kVersion;
  uint32_t next_id = 0;
  uint64_t tables = 0;
};

// Followed by that many bytes of each of the last four.
struct EntryHead {
  int64_t step = 0;
  uint64_t rows = 0;
  uint32_t id = 0;
  uint32_t row_bytes = 0;
  uint64_t name = 0;
  uint64_t layout = 0;
  uint64_t weights_layout = 0;
  uint64_t notes = 0;
};
static_assert(sizeof(Head) == 16 && sizeof(EntryHead) == 56);

}  // namespace

std::string WriteCatalog(const Catalog& catalog) {
  std::string bytes;
  const Head head{.next_id = catalog.next_id, .tables = catalog.tables.size()};
  AppendBytes(bytes, &head);
  for (const Catalog::Entry& table : catalog.tables) {
    const EntryHead entry{table.state.step,
                          table.state.rows,
                          table.id,
                          static_cast<uint32_t>(table.row_bytes),
                          table.name.size(),
                          table.layout.size(),
                          table.weights_layout.size(),
                          table.state.notes.size()};
    AppendBytes(bytes, &entry);
    absl::StrAppend(&bytes, table.name, table.layout, table.weights_layout, table.state.notes);
  }
  return bytes;
}

absl::StatusOr<Catalog> ReadCatalog(std::string_view bytes) {
  if (bytes.empty()) return Catalog{};
  const auto damaged = [] {
    return absl::DataLossError("the collection's list of its tables is damaged");
  };
  Head head;
  if (!TakeBytes(bytes, &head)) return damaged();
  if (head.version > kVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("the collection's list of its tables has version ", head.version,
                     ", and this release reads up to ", kVersion, "; upgrade Embertier"));
  }
  Catalog catalog{.next_id = head.next_id};
  std::set<uint32_t> ids;
  std::set<std::string> names;
  while (catalog.tables.size() < head.tables) {
    EntryHead entry;
    Catalog::Entry& table = catalog.tables.emplace_back();
    if (!TakeBytes(bytes, &entry) || !TakeList(bytes, entry.name, table.name) ||
        !TakeList(bytes, entry.layout, table.layout) ||
        !TakeList(bytes, entry.weights_layout, table.weights_layout) ||
        !TakeList(bytes, entry.notes, table.state.notes) || entry.id >= kLastingIds ||
        entry.row_bytes == 0 || entry.row_bytes > kMostRowBytes || !ids.insert(entry.id).second ||
        !names.insert(table.name).second) {
      return damaged();
    }
    table.id = entry.id;
    table.row_bytes = entry.row_bytes;
    table.state.step = entry.step;
    table.state.rows = entry.rows;
  }
  if (!bytes.empty() || head.next_id >= kLastingIds) return damaged();
  return catalog;
}

}  // namespace embertier
