// The one spelling of each enum value in configs, manifests and messages.
#ifndef EMBERTIER_BASE_NAMES_H_
#define EMBERTIER_BASE_NAMES_H_

#include <array>
#include <optional>
#include <string_view>

#include "embertier/config.h"

namespace embertier {

// In the order of the enum's values.
template <typename Enum>
inline constexpr std::array<const char*, 0> kNames{};
template <>
inline constexpr std::array kNames<DType> = {"float32", "float16", "bfloat16", "int8"};
template <>
inline constexpr std::array kNames<Combiner> = {"sum", "mean", "sqrtn"};
template <>
inline constexpr std::array kNames<InitializerKind> = {"zeros", "constant", "uniform", "normal",
                                                       "truncated_normal"};
template <>
inline constexpr std::array kNames<OptimizerKind> = {"none", "sgd",   "adagrad", "rowwise_adagrad",
                                                     "adam", "adamw", "ftrl",    "external"};
template <>
inline constexpr std::array kNames<EvictionPolicy> = {"adaptive", "lru", "lfu", "score"};
template <>
inline constexpr std::array kNames<ShardBy> = {"key", "caller"};
template <>
inline constexpr std::array kNames<WhenFull> = {"refuse", "drop"};
template <>
inline constexpr std::array kNames<SsdEngine> = {"log", "rocksdb"};

template <typename Enum>
const char* NameOf(Enum value) {
  const auto index = static_cast<size_t>(value);
  return index < kNames<Enum>.size() ? kNames<Enum>[index] : "invalid";
}

template <typename Enum>
std::optional<Enum> FromName(std::string_view name) {
  for (size_t i = 0; i < kNames<Enum>.size(); ++i) {
    if (name == kNames<Enum>[i]) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_NAMES_H_
