// Any text is refused, or gives a manifest that is written back unchanged.
#include <cstdint>
#include <cstdlib>

#include "engine/snapshot/manifest.h"
#include "engine/snapshot/reader.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace snapshot = embertier::snapshot;
  std::string input(reinterpret_cast<const char*>(data), size);
  snapshot::Seal(input);  // Or hardly any input would get past the checksum.
  const auto manifest = snapshot::ParseManifest(input);
  if (!manifest.ok()) return 0;
  snapshot::PartBytes(*manifest);
  const std::string text = snapshot::FormatManifest(*manifest);
  const auto again = snapshot::ParseManifest(text);
  if (!again.ok() || snapshot::FormatManifest(*again) != text) std::abort();
  return 0;
}
