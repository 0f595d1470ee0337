// Takes over what the C functions return.
#ifndef EMBERTIER_TESTS_API_C_RESULTS_H_
#define EMBERTIER_TESTS_API_C_RESULTS_H_

#include <string>

#include "embertier/c.h"
#include "tests/support/checks.h"

namespace embertier::test {

inline absl::Status Take(embertier_error* error) {
  absl::Status status(static_cast<Code>(embertier_error_code(error)),
                      embertier_error_message(error));
  embertier_error_free(error);
  return status;
}

inline testing::AssertionResult Refused(embertier_error* error, const std::string& text = "") {
  return Fails(Take(error), Code::kInvalidArgument, text);
}

inline std::string TakeText(char* text) {
  std::string copy = text;
  embertier_text_free(text);
  return copy;
}

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_API_C_RESULTS_H_
