// What a config would use, found without opening its table.
#ifndef EMBERTIER_ENGINE_PROBE_H_
#define EMBERTIER_ENGINE_PROBE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/config.h"
#include "tiers/store.h"

namespace embertier {

struct TierProbe {
  std::string name;
  absl::StatusOr<std::string> description;  // An error where Table::Open would fail.
};

// One for each tier of a valid config, fastest first. Changes nothing.
std::vector<TierProbe> ProbeTiers(const Config& config);

// What the table of a valid config opens its stores with.
StoreSpec StoreSpecOf(const Config& config);
// That is one of these two. The first also describes a table in a catalog.
StoreSpec PlainSpecOf(const Config& config);
StoreSpec CatalogSpecOf(const Config& config);

}  // namespace embertier

#endif  // EMBERTIER_ENGINE_PROBE_H_
