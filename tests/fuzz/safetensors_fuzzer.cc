// Any part is refused, or yields the rows that its manifest promises. The input is a manifest, a
// zero byte, and the file that stands for each of its parts.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "engine/snapshot/reader.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace snapshot = embertier::snapshot;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t split = input.find('\0');
  if (split == std::string_view::npos) return 0;
  std::string text(input.substr(0, split));
  snapshot::Seal(text);
  auto manifest = snapshot::ParseManifest(text);
  if (!manifest.ok()) return 0;

  static const int file = memfd_create("part", 0);
  const std::string_view part = input.substr(split + 1);
  if (ftruncate(file, 0) != 0 || pwrite(file, part.data(), part.size(), 0) < 0) std::abort();
  for (snapshot::Share& share : manifest->shares) {
    for (snapshot::Part& each : share.parts) each.file = std::to_string(file);
  }
  snapshot::Reader reader("/proc/self/fd", *manifest, {.slots = manifest->schema.slots});
  const embertier::RowLayout layout = manifest->schema.layout();
  for (uint64_t entries = 0;;) {
    const auto next = reader.Next();
    if (!next.ok()) return 0;
    if (*next == nullptr) {
      if (entries != manifest->rows() + manifest->erased()) std::abort();
      return 0;
    }
    const snapshot::Chunk& batch = **next;
    const size_t rows = batch.keys.size();
    if (batch.steps.size() != rows || batch.weights.size() != rows * layout.dim ||
        batch.state.size() != rows * layout.state_dim) {
      std::abort();
    }
    entries += rows + batch.erased.size();
  }
}
