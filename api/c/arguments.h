// Turns the pointers of a C call into spans and whole structs.
#ifndef EMBERTIER_API_C_ARGUMENTS_H_
#define EMBERTIER_API_C_ARGUMENTS_H_

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "embertier/c.h"
#include "embertier/collection.h"

namespace embertier {

struct FeatureBatch {
  std::vector<Feature> features;
  std::span<const Key> keys;
};

// Keeps the first fault, so that a function can convert everything and then check once.
class CArguments {
 public:
  const absl::Status& status() const { return status_; }

  void Need(const char* name, const void* pointer) {
    if (pointer == nullptr) Refuse(absl::StrCat(name, " is NULL"));
  }

  // A result that the caller will free: NULL until the call has succeeded.
  template <typename T>
  void Result(const char* name, T** result) {
    Need(name, static_cast<const void*>(result));
    if (result != nullptr) *result = nullptr;
  }

  template <typename T>
  std::span<T> Array(const char* name, T* data, size_t count) {
    if (data != nullptr || count == 0) return {data, count};
    Refuse(absl::StrCat(name, " is NULL, but its count is ", count));
    return {};
  }

  void Index(const char* name, size_t index, size_t count) {
    if (index >= count) {
      Refuse(absl::StrCat("there is no ", name, " at index ", index, "; the count is ", count));
    }
  }

  bool Sized(const char* name, size_t struct_size) {
    if (struct_size > 0 && struct_size <= kLargestStruct && struct_size % sizeof(size_t) == 0) {
      return true;
    }
    Refuse(absl::StrCat(name, " has struct_size ", struct_size, "; set it to the struct's sizeof"));
    return false;
  }

  // An older program's struct lacks fields, which read as zero. A newer one's has more, which must
  // be zero: ignoring an option could change results.
  template <typename T>
  T Struct(const char* name, const T* given) {
    static_assert(std::has_unique_object_representations_v<T>, "padding would read as a field");
    T whole{};
    if (given == nullptr || !Sized(name, given->struct_size)) return whole;
    const std::span bytes(reinterpret_cast<const char*>(given), given->struct_size);
    const size_t known = std::min(bytes.size(), sizeof(T));
    std::memcpy(&whole, given, known);
    if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
      status_.Update(absl::UnimplementedError(absl::StrCat(name, " sets a field that Embertier ",
                                                           std::string(Version()),
                                                           " does not have; use a newer library")));
    }
    return whole;
  }

  Placement Where(const embertier_placement* given) {
    const embertier_placement placement = Struct("placement", given);
    return {.on_device = placement.on_device != 0, .stream = placement.stream};
  }

  Bags Bagged(const embertier_bags* given) {
    static_assert(static_cast<int>(Combiner::kSum) == EMBERTIER_COMBINER_SUM &&
                  static_cast<int>(Combiner::kMean) == EMBERTIER_COMBINER_MEAN &&
                  static_cast<int>(Combiner::kSqrtn) == EMBERTIER_COMBINER_SQRTN);
    Need("bags", given);
    const embertier_bags bags = Struct("bags", given);
    if (bags.combiner < EMBERTIER_COMBINER_SUM || bags.combiner > EMBERTIER_COMBINER_SQRTN) {
      Refuse(absl::StrCat("combiner ", bags.combiner, " is not an EMBERTIER_COMBINER_ constant"));
    }
    return {.keys = Array("keys", bags.keys, bags.keys_count),
            .offsets = Array("offsets", bags.offsets, bags.offsets_count),
            .combiner = static_cast<Combiner>(bags.combiner),
            .weights = Array("weights", bags.weights, bags.weights_count)};
  }

  // Table indexes, or counts.
  std::span<const size_t> Sizes(const char* name, const int64_t* data, size_t count) {
    static_assert(std::is_same_v<std::make_unsigned_t<int64_t>, size_t>);
    for (const int64_t value : Array(name, data, count)) NotNegative(name, value);
    return {reinterpret_cast<const size_t*>(data), data == nullptr ? 0 : count};
  }

  FeatureBatch Features(const embertier_features* pointer) {
    Need("features", pointer);
    const embertier_features given = Struct("features", pointer);
    const auto tables = Sizes("tables", given.tables, given.tables_count);
    const auto counts = Sizes("counts", given.counts, given.counts_count);
    if (tables.size() != counts.size()) {
      Refuse(absl::StrCat("tables has ", tables.size(), " entries and counts has ", counts.size(),
                          "; give each one for each feature"));
      return {};
    }
    FeatureBatch batch{.features = std::vector<Feature>(tables.size()),
                       .keys = Array("keys", given.keys, given.keys_count)};
    for (size_t i = 0; i < tables.size(); ++i) batch.features[i] = {tables[i], counts[i]};
    return batch;
  }

  // The result points into this object.
  GradientOptions Gradient(const embertier_gradient_options* pointer) {
    const embertier_gradient_options given = Struct("options", pointer);
    GradientOptions options{.skip = Array("skip", given.skip, given.skip_count),
                            .placement = Where(given.placement),
                            .by_table = Schedules(given.by_table, given.by_table_count)};
    if (given.lr != nullptr) options.lr = *given.lr;
    if (given.step != nullptr) options.step = *given.step;
    return options;
  }

  void Refuse(const std::string& message) { status_.Update(absl::InvalidArgumentError(message)); }

 private:
  // Anything larger is a struct_size that was never set.
  static constexpr size_t kLargestStruct = 1024;

  void NotNegative(const char* name, int64_t value) {
    if (value < 0) Refuse(absl::StrCat(name, " has ", value, "; it cannot be negative"));
  }

  // The elements are as far apart as the program's own struct is large.
  std::span<const TableSchedule> Schedules(const embertier_table_schedule* first, size_t count) {
    if (Array("by_table", first, count).empty() || !Sized("by_table", first->struct_size))
      return {};
    const auto* bytes = reinterpret_cast<const char*>(first);
    for (size_t i = 0; i < count; ++i, bytes += first->struct_size) {
      const auto* element = reinterpret_cast<const embertier_table_schedule*>(bytes);
      if (element->struct_size != first->struct_size) {
        Refuse(absl::StrCat("by_table[", i, "] has another struct_size than by_table[0]"));
        return {};
      }
      const embertier_table_schedule given = Struct("by_table", element);
      NotNegative("by_table", given.table);
      TableSchedule& schedule = schedules_.emplace_back();
      schedule.table = static_cast<size_t>(given.table);
      if (given.lr != nullptr) schedule.lr = *given.lr;
      if (given.step != nullptr) schedule.step = *given.step;
    }
    return schedules_;
  }

  absl::Status status_;
  std::vector<TableSchedule> schedules_;
};

}  // namespace embertier

#endif  // EMBERTIER_API_C_ARGUMENTS_H_
