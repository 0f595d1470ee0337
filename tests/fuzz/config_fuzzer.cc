// Any text is refused, or gives a valid config that FormatConfig writes back. So is each table of a
// collection, alone, and the collection with every setting filled in.
#include <cstdint>
#include <cstdlib>

#include "embertier/config.h"
#include "engine/config/tables.h"

namespace {

void CheckRoundTrip(const embertier::Config& config) {
  if (!embertier::ValidateConfig(config).ok()) std::abort();
  const std::string text = embertier::FormatConfig(config);
  const auto again = embertier::ParseConfig(text);
  if (!again.ok() || embertier::FormatConfig(*again) != text) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto config = embertier::ParseConfig({reinterpret_cast<const char*>(data), size});
  if (!config.ok()) return 0;
  CheckRoundTrip(*config);
  if (config->tables.empty()) return 0;
  CheckRoundTrip(embertier::Completed(*config));
  for (const embertier::Config& table : embertier::ConfigsOfTables(*config)) CheckRoundTrip(table);
  return 0;
}
