#include "api/python/native/routes.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "embertier/table.h"

namespace embertier::python {

absl::StatusOr<Routes> Route(std::span<const Key> keys, int shards, std::span<const int64_t> tables,
                             std::span<const int64_t> sizes) {
  const auto negative = [](int64_t number) { return number < 0; };
  if (shards < 1 || tables.size() != sizes.size() || std::ranges::any_of(tables, negative) ||
      std::ranges::any_of(sizes, negative) ||
      std::reduce(sizes.begin(), sizes.end()) != std::ssize(keys)) {
    return absl::InvalidArgumentError("the features do not divide the keys among them");
  }
  if (tables.empty()) return Routes{};
  std::vector<std::vector<std::span<const Key>>> features(std::ranges::max(tables) + 1);
  for (size_t i = 0, first = 0; i < sizes.size(); first += sizes[i++])
    features[tables[i]].push_back(keys.subspan(first, sizes[i]));

  Routes routes{.inverse = std::vector<int64_t>(keys.size()),
                .counts = std::vector<int64_t>(shards * features.size())};
  std::vector<std::pair<Key, size_t>> distinct;  // Each with its place in `counts`.
  for (size_t table = 0; table < features.size(); ++table) {
    absl::flat_hash_map<Key, int64_t> seen;
    for (const std::span<const Key> feature : features[table]) {
      seen.reserve(seen.size() + feature.size());
      for (const Key& key : feature) {
        const auto [entry, is_new] = seen.try_emplace(key, distinct.size());
        routes.inverse[&key - keys.data()] = entry->second;
        if (!is_new) continue;
        const size_t group = ShardOf(key, shards) * features.size() + table;
        distinct.emplace_back(key, group);
        ++routes.counts[group];
      }
    }
  }
  std::vector<int64_t> next(routes.counts.size());
  std::exclusive_scan(routes.counts.begin(), routes.counts.end(), next.begin(), int64_t{0});
  std::vector<int64_t> places(distinct.size());
  routes.distinct.resize(distinct.size());
  for (size_t i = 0; i < distinct.size(); ++i) {
    places[i] = next[distinct[i].second]++;
    routes.distinct[places[i]] = distinct[i].first;
  }
  for (int64_t& place : routes.inverse) place = places[place];
  return routes;
}

}  // namespace embertier::python
