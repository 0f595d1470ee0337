// Numbers and text in a string of bytes, as the machine has them.
#ifndef EMBERTIER_BASE_BYTES_H_
#define EMBERTIER_BASE_BYTES_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace embertier {

template <typename T>
void AppendBytes(std::string& bytes, const T* values, size_t count = 1) {
  if (count > 0) bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

// These take from the front of `bytes`, and are false if it is too short.

template <typename T>
bool TakeBytes(std::string_view& bytes, T* values, size_t count = 1) {
  if (count > bytes.size() / sizeof(T)) return false;
  if (count > 0) bytes.copy(reinterpret_cast<char*>(values), count * sizeof(T));
  bytes.remove_prefix(count * sizeof(T));
  return true;
}

template <typename List>
bool TakeList(std::string_view& bytes, uint64_t count, List& values) {
  if (count > bytes.size()) return false;
  values.resize(count);
  return TakeBytes(bytes, values.data(), count);
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_BYTES_H_
