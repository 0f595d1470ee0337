// Turns the standard library's exceptions into errors: no memory, or no more threads.
#ifndef EMBERTIER_BASE_GUARDED_H_
#define EMBERTIER_BASE_GUARDED_H_

#include <exception>
#include <new>
#include <system_error>

#include "absl/status/status.h"

namespace embertier {

// `call` gives a Status or a StatusOr. Besides the API's edge, this belongs around whatever runs
// while slots are reserved or marked as on their way down, and around background work.
template <typename Call>
auto Guarded(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) {
      return absl::InternalError(error.what());
    }
    return absl::ResourceExhaustedError("cannot start a thread; raise the process's limit");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_GUARDED_H_
