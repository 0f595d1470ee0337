// Turns the standard library's exceptions into errors: no memory, or no more threads.
#ifndef EMBERTIER_BASE_GUARDED_H_
#define EMBERTIER_BASE_GUARDED_H_

#include <exception>
#include <new>
#include <system_error>

#include "absl/status/status.h"

namespace embertier {

// Made in advance, since making it then could fail too.
inline const absl::Status* const kOutOfMemory =
    new absl::Status(absl::StatusCode::kResourceExhausted, "out of memory");

// `call` gives a Status or a StatusOr. Besides the API's edge, this belongs around whatever runs
// while slots are reserved or marked as on their way down, and around background work.
template <typename Call>
auto Guarded(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return *kOutOfMemory;
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) {
      return absl::InternalError(error.what());
    }
    return absl::ResourceExhaustedError("cannot start a thread; raise the process's limit");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

// The same for a `call` that gives nothing, and whose failure needs no explanation. False if it
// threw.
template <typename Call>
bool Attempt(const Call& call) noexcept {
  try {
    call();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_GUARDED_H_
