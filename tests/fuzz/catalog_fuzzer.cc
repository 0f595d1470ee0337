// Any bytes are refused, or give a collection's catalog, with its tables' notes, that is written
// back unchanged.
#include <cstdint>
#include <cstdlib>

#include "engine/checkpoint/catalog.h"
#include "engine/checkpoint/notes.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace embertier;  // NOLINT(google-build-using-namespace)
  const auto catalog = ReadCatalog({reinterpret_cast<const char*>(data), size});
  if (!catalog.ok()) return 0;
  const std::string bytes = WriteCatalog(*catalog);
  const auto again = ReadCatalog(bytes);
  if (!again.ok() || WriteCatalog(*again) != bytes) std::abort();
  for (const Catalog::Entry& table : catalog->tables) {
    const auto notes = ReadNotes(table.state.notes);
    if (notes.ok() && notes->origin && !ReadNotes(WriteNotes(*notes)).ok()) std::abort();
  }
  return 0;
}
