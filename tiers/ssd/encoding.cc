#include "tiers/ssd/encoding.h"

#include <xxhash.h>

#include "base/file.h"
#include "base/status.h"

// Only some builds of xxHash have this: the same hash with the widest vectors that the processor
// has, which for a row takes under half the time.
extern "C" __attribute__((weak, visibility("default"))) XXH64_hash_t XXH3_64bits_dispatch(
    const void* data, size_t size);

namespace embertier::ssd {

uint64_t Checksum(const void* data, size_t size) {
  return XXH3_64bits_dispatch != nullptr ? XXH3_64bits_dispatch(data, size)
                                         : XXH3_64bits(data, size);
}

absl::Status Damaged(const std::filesystem::path& path, std::string_view what) {
  return absl::DataLossError(absl::StrCat(path.native(), " is damaged: ", Absl(what)));
}

absl::Status Missing(const std::filesystem::path& path) { return Damaged(path, "it is missing"); }

absl::StatusOr<std::string> ReadCommitFile(const std::filesystem::path& path) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 36;
  absl::StatusOr<std::string> bytes = ReadWholeFile(path, kMaxBytes);
  if (absl::IsNotFound(bytes.status())) return Missing(path);
  return bytes;
}

std::string Encoder::Seal() && {
  Number(Checksum(bytes_.data(), bytes_.size()));
  return std::move(bytes_);
}

absl::StatusOr<Decoder> Decoder::Unseal(std::string_view sealed, const std::filesystem::path& path,
                                        size_t skip) {
  if (sealed.size() < skip + 8) return Damaged(path, "it is cut short");
  const size_t size = sealed.size() - 8;
  if (Checksum(sealed.data(), size) != Load64(sealed.data() + size)) {
    return Damaged(path, "its checksum is wrong");
  }
  Decoder decoder;
  decoder.rest_ = sealed.substr(skip, size - skip);
  return decoder;
}

std::string_view Decoder::Take(uint64_t size) {
  ok_ = ok_ && size <= rest_.size();
  if (!ok_) return {};
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

}  // namespace embertier::ssd
