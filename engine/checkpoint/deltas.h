// What saves and loads both need to keep a chain of deltas.
#ifndef EMBERTIER_ENGINE_CHECKPOINT_DELTAS_H_
#define EMBERTIER_ENGINE_CHECKPOINT_DELTAS_H_

#include <algorithm>

#include "engine/core.h"
#include "engine/snapshot/manifest.h"

namespace embertier {

template <typename... Pieces>
absl::Status Refuse(const Pieces&... pieces) {
  return absl::FailedPreconditionError(absl::StrCat(pieces...));
}

// Once this many keys have changed, scanning a store costs about as much as fetching them, and no
// memory. Rows in the host tier have no epoch to scan for.
inline uint64_t KeyLimit(Core& core, const TableState& table) {
  if (core.home() == nullptr) return UINT64_MAX;
  return std::max<uint64_t>((uint64_t{1} << 16) / core.tables().size(), table.count.rows() / 16);
}

inline const char* Explain(Gap gap) {
  switch (gap) {
    case Gap::kCleared:
      return "the table was cleared after its last save or load";
    case Gap::kNoState:
      return "the table was loaded without the optimizer's state";
    case Gap::kUncleanStop:
      return "the table's last writer did not close it, so what it changed in Redis is not known";
    default:
      return "more keys were erased or changed after the table's last save or load than it could "
             "keep in memory";
  }
}

inline absl::Status HalfLoaded(const ChangeLog::Lineage& lineage) {
  return Refuse("the load of snapshot ", snapshot::ShortName(lineage.half_loaded),
                " stopped part-way; load it again, or load a full snapshot");
}

// The snapshot itself is in order by now. If this fails, Redis learns of it at the next flush or
// close, or else shows an unclean stop.
inline void TellHome(Core& core) {
  if (const absl::Status status = core.PublishState(); !status.ok()) {
    LogWarning(
        absl::StrCat("Redis does not yet know of the table's latest snapshot: ", status.message()));
  }
}

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_CHECKPOINT_DELTAS_H_
