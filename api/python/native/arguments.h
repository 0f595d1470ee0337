// Between Python's arrays and bytes, and the library's spans and strings.
#ifndef EMBERTIER_API_PYTHON_NATIVE_ARGUMENTS_H_
#define EMBERTIER_API_PYTHON_NATIVE_ARGUMENTS_H_

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "embertier/types.h"

namespace embertier::python {

namespace nb = nanobind;

template <typename T>
using Array = nb::ndarray<T, nb::c_contig>;
using Ints = Array<const int64_t>;
using Floats = Array<const float>;
using Stream = std::optional<uintptr_t>;  // Given for arrays in device memory.

// Empty for None.
template <typename T>
std::span<T> Span(const Array<T>& array) {
  return {array.data(), array.size()};
}

inline Placement On(Stream stream) {
  return {.on_device = stream.has_value(), .stream = reinterpret_cast<void*>(stream.value_or(0))};
}

inline std::string Text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes Bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

template <typename T>
nb::object ToNumpy(std::vector<T> values) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::ndarray<nb::numpy, T>(kept->data(), {kept->size()}, owner).cast();
}

// An array argument, which is never copied: a copy would swallow the results.
inline auto InPlace(const char* name) { return nb::arg(name).noconvert().none(); }

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_ARGUMENTS_H_
