#include "tiers/ssd/encoding.h"

#include <xxhash.h>

#include <algorithm>

#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/status.h"

// Only some builds of xxHash have this: the same hash with the widest vectors that the processor
// has, which for a row takes under half the time.
extern "C" __attribute__((weak, visibility("default"))) XXH64_hash_t XXH3_64bits_dispatch(
    const void* data, size_t size);

namespace embertier::ssd {
namespace {

constexpr char kWayOut[] =
    "; `embertier save CONFIG SNAPSHOT --skip-damaged` gets the intact rows out";

// The XOR of 64 + the place of each bit that is set.
uint64_t LocatorOf(std::string_view bytes) {
  uint64_t locator = 0;
  uint64_t columns = 0;
  for (size_t at = 0; at < bytes.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min<size_t>(8, bytes.size() - at));
    columns ^= word;
    if (std::popcount(word) % 2 != 0) locator ^= 64 + at * 8;
  }
  for (; columns != 0; columns &= columns - 1) locator ^= std::countr_zero(columns);
  return locator;
}

bool IsSealed(std::string_view bytes) {
  return bytes.size() >= 8 &&
         Checksum(bytes.data(), bytes.size() - 8) == Load64(bytes.data() + bytes.size() - 8);
}

void Flip(std::span<char> bytes, uint64_t bit) {
  bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
}

}  // namespace

uint64_t Checksum(const void* data, size_t size) {
  return XXH3_64bits_dispatch != nullptr ? XXH3_64bits_dispatch(data, size)
                                         : XXH3_64bits(data, size);
}

absl::Status LossOf(std::string_view cause) {
  return absl::DataLossError(absl::StrCat(Absl(cause), kWayOut));
}

std::string CauseOf(const absl::Status& loss) {
  return std::string(absl::StripSuffix(loss.message(), kWayOut));
}

absl::Status Damaged(const std::filesystem::path& path, std::string_view what) {
  return LossOf(absl::StrCat(path.native(), " is damaged: ", Absl(what)));
}

absl::Status Missing(const std::filesystem::path& path) { return Damaged(path, "it is missing"); }

absl::StatusOr<std::string> ReadCommitFile(const std::filesystem::path& path) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 36;
  absl::StatusOr<std::string> bytes = ReadWholeFile(path, kMaxBytes);
  if (absl::IsNotFound(bytes.status())) return Missing(path);
  return bytes;
}

std::optional<size_t> MendBit(std::span<char> bytes, absl::FunctionRef<bool()> sound) {
  if (bytes.size() > kMostBytesToTry) return std::nullopt;
  for (uint64_t bit = 0; bit < bytes.size() * 8; ++bit) {
    Flip(bytes, bit);
    if (sound()) return bit / 8;
    Flip(bytes, bit);
  }
  return std::nullopt;
}

bool MendSealed(std::string& sealed) {
  constexpr size_t kTailBytes = 32;  // A locator, its zeros and the checksum.
  const auto sound = [&] { return IsSealed(sealed); };
  if (sealed.size() < kTailBytes || sound()) return false;
  const size_t body = sealed.size() - kTailBytes;
  const uint64_t bit = (LocatorOf({sealed.data(), body}) ^ Load64(&sealed[body])) - 64;
  if (bit < body * 8) {
    Flip(sealed, bit);
    if (sound()) return true;
    Flip(sealed, bit);
  }
  return MendBit(std::span(sealed).last(kTailBytes), sound) || MendBit(sealed, sound);
}

void Encoder::Locator() {
  Number(LocatorOf(bytes_));
  Number(0);
  Number(0);
}

std::string Encoder::Seal() && {
  Number(Checksum(bytes_.data(), bytes_.size()));
  return std::move(bytes_);
}

absl::StatusOr<Decoder> Decoder::Unseal(std::string_view sealed, const std::filesystem::path& path,
                                        size_t skip) {
  if (sealed.size() < skip + 8) return Damaged(path, "it is cut short");
  if (!IsSealed(sealed)) return Damaged(path, "its checksum is wrong");
  Decoder decoder;
  decoder.rest_ = sealed.substr(skip, sealed.size() - 8 - skip);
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
