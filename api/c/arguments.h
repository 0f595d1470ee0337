// Turns the pointers of a C call into spans and whole structs.
#ifndef EMBERTIER_API_C_ARGUMENTS_H_
#define EMBERTIER_API_C_ARGUMENTS_H_

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "embertier/c.h"
#include "embertier/table.h"

namespace embertier {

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

  GradientOptions Gradient(const embertier_gradient_options* pointer) {
    const embertier_gradient_options given = Struct("options", pointer);
    GradientOptions options{.skip = Array("skip", given.skip, given.skip_count),
                            .placement = Where(given.placement)};
    if (given.lr != nullptr) options.lr = *given.lr;
    if (given.step != nullptr) options.step = *given.step;
    return options;
  }

  void Refuse(const std::string& message) { status_.Update(absl::InvalidArgumentError(message)); }

 private:
  // Anything larger is a struct_size that was never set.
  static constexpr size_t kLargestStruct = 1024;

  absl::Status status_;
};

}  // namespace embertier

#endif  // EMBERTIER_API_C_ARGUMENTS_H_
