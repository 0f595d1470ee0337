#ifndef EMBERTIER_BASE_PATHS_H_
#define EMBERTIER_BASE_PATHS_H_

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace embertier {

// Refuses "s3://...", and the "s3:/..." that path libraries make of it, which the file system would
// take for a folder named "s3:". Give it the path as the user did, before it is made absolute.
inline absl::Status CheckNotUrl(const std::filesystem::path& path) {
  const std::string& text = path.native();
  const size_t slash = text.find('/');
  if (slash == std::string::npos || !absl::ascii_isalpha(text[0]) || text[slash - 1] != ':') {
    return absl::OkStatus();
  }
  // The rest of a URL may hold a password.
  const std::string scheme = text.substr(0, slash);
  return absl::InvalidArgumentError(absl::StrCat(
      scheme, "//... is a URL, and only local paths work here; mount the store, or pass a ",
      "snapshot's URL to the Python package as a str (for a folder that is named so, write ./",
      scheme, "/...)"));
}

}  // namespace embertier

#endif  // EMBERTIER_BASE_PATHS_H_
