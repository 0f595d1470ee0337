// For the bindings, whose callers spell a dtype as a config does.
#ifndef EMBERTIER_BASE_DTYPE_NAMED_H_
#define EMBERTIER_BASE_DTYPE_NAMED_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/names.h"

namespace embertier {

inline absl::StatusOr<DType> DTypeNamed(const std::string& name) {
  if (const std::optional<DType> dtype = FromName<DType>(name)) return *dtype;
  return absl::InvalidArgumentError(absl::StrCat("dtype is \"", name, "\"; it must be one of ",
                                                 absl::StrJoin(kNames<DType>, ", ")));
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_DTYPE_NAMED_H_
