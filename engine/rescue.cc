#include "engine/rescue.h"

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/pages.h"
#include "base/status.h"
#include "kernels/dedup.h"

namespace embertier {

absl::Status EraseInHome(Core& core, std::span<const Key> keys, Erasing which) {
  const size_t row_bytes = core.spec.layout.row_bytes();
  const size_t piece = std::max<size_t>((size_t{1} << 20) / row_bytes, 1);
  ASSIGN_OR_RETURN(const Pages rows, Pages::Map(piece * row_bytes));
  Dedup distinct;
  uint64_t damaged = 0;
  for (size_t first = 0; first < keys.size(); first += piece) {
    distinct.Run(keys.subspan(first, std::min(piece, keys.size() - first)));
    std::vector<uint8_t> found(distinct.keys().size());
    RETURN_IF_ERROR(core.top().Peek(distinct.keys(), rows.data(), found.data()));
    std::vector<Key> erased;
    uint64_t present = 0;
    for (size_t i = 0; i < found.size(); ++i) {
      // An absent key too: its tombstone may be stuck in a cache, with its row still in the home.
      if (which == Erasing::kDamaged && found[i] != kDamagedRow) continue;
      erased.push_back(distinct.keys()[i]);
      present += found[i] != 0 ? 1 : 0;
      damaged += found[i] == kDamagedRow ? 1 : 0;
    }
    if (erased.empty()) continue;
    core.uncommitted = true;
    RETURN_IF_ERROR(core.top().EraseThrough(erased));
    core.count.Remove(std::min(present, core.count.rows()));
  }
  if (damaged > 0) {
    LogWarning(absl::StrCat("table \"", core.config.name, "\" gave up ", damaged,
                            " damaged rows, with their optimizer state"));
  }
  return absl::OkStatus();
}

}  // namespace embertier
