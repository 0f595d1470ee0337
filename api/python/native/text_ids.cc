#include "api/python/native/text_ids.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "api/python/native/arguments.h"
#include "api/python/native/call.h"
#include "embertier/hash_ids.h"

namespace embertier::python {
namespace {

// Stops at the first that is neither bytes nor a str with a UTF-8 form. Gives how many it hashed.
size_t HashObjects(const nb::list& texts, const Array<Key>& keys) {
  const size_t count = std::min(texts.size(), keys.size());
  for (size_t i = 0; i < count; ++i) {
    PyObject* text = PyList_GET_ITEM(texts.ptr(), i);
    const char* data = nullptr;
    Py_ssize_t size = 0;
    if (PyUnicode_Check(text)) {
      data = PyUnicode_AsUTF8AndSize(text, &size);
    } else if (PyBytes_Check(text)) {
      data = PyBytes_AS_STRING(text);
      size = PyBytes_GET_SIZE(text);
    }
    if (data == nullptr) {
      if (PyErr_ExceptionMatches(PyExc_MemoryError) != 0) throw nb::python_error();
      PyErr_Clear();
      return i;
    }
    keys.data()[i] = HashId({data, static_cast<size_t>(size)});
  }
  return count;
}

// Arrow's layout: text i is the bytes from offsets[i] up to offsets[i + 1].
void HashPacked(const Array<const uint8_t>& data, const Ints& offsets, const Array<Key>& keys) {
  Run([&] {
    const std::span<const int64_t> at = Span(offsets);
    if (at.size() != keys.size() + 1 || at.front() < 0 || !std::ranges::is_sorted(at) ||
        std::cmp_greater(at.back(), data.size())) {
      return absl::InvalidArgumentError("the Arrow array's offsets do not fit its data");
    }
    const auto* bytes = reinterpret_cast<const char*>(data.data());
    const std::span<Key> out = Span(keys);
    for (size_t i = 0; i < out.size(); ++i) out[i] = HashId({bytes + at[i], bytes + at[i + 1]});
    return absl::OkStatus();
  });
}

}  // namespace

void BindTextIds(nb::module_& module) {
  module.def("hash_objects", HashObjects, nb::arg("texts"), InPlace("keys"));
  module.def("hash_packed", HashPacked, InPlace("data"), InPlace("offsets"), InPlace("keys"));
}

}  // namespace embertier::python
