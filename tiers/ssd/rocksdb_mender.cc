#include "tiers/ssd/rocksdb_mender.h"

#include <cstring>
#include <sstream>

#include "base/file.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"

namespace embertier::ssd {
namespace {

// After each block of a table file: 0 for no compression, and the low half of the block's XXH3.
constexpr size_t kTrailerBytes = 5;

uint32_t Load32(const char* at) {
  uint32_t value;
  std::memcpy(&value, at, sizeof(value));
  return value;
}

// Gives more than any length if `bytes` ends first.
uint64_t TakeVarint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 35 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 127U} << shift;
    if (byte < 128) return value;
  }
  return uint64_t{1} << 40;
}

// A block of rows has entries, then 4-byte offsets and their count. An entry has three lengths: of
// what its name shares with the last one, of the rest, and of its value. A name is the key and 8
// bytes of RocksDB's own. An erase has no value. Other blocks give no keys.
std::vector<Key> KeysIn(std::string_view block, size_t row_bytes) {
  if (block.size() < 4) return {};
  const uint64_t tail = 4 * (uint64_t{Load32(&block[block.size() - 4])} + 1);
  if (tail > block.size()) return {};
  block.remove_suffix(tail);
  std::vector<Key> keys;
  for (char name[16] = {}; !block.empty();) {
    const uint64_t shared = TakeVarint(block);
    const uint64_t own = TakeVarint(block);
    const uint64_t value = TakeVarint(block);
    if (shared + own != sizeof(name) || own + value > block.size() ||
        (value != 0 && value != row_bytes)) {
      return {};
    }
    std::memcpy(name + shared, block.data(), own);
    if (value != 0) keys.push_back(static_cast<Key>(__builtin_bswap64(Load64(name))));
    block.remove_prefix(own + value);
  }
  return keys;
}

}  // namespace

std::optional<std::filesystem::path> TableNamedBy(const absl::Status& error,
                                                  const std::filesystem::path& folder) {
  const std::string_view message = Std(error.message());
  const size_t suffix = message.rfind(".sst");
  if (suffix == std::string_view::npos) return std::nullopt;
  const size_t start = message.find_last_not_of("0123456789", suffix - 1) + 1;
  if (start >= suffix) return std::nullopt;
  return folder / message.substr(start, suffix + 4 - start);
}

// RocksDB says where only in words: "block checksum mismatch: ... 000008.sst offset 0 size 4052".
std::optional<Patch> Mender::Diagnose(const absl::Status& error) const {
  const std::optional<std::filesystem::path> path = TableNamedBy(error, folder_);
  if (!absl::IsDataLoss(error) || !path) return std::nullopt;
  std::istringstream words(std::string(error.message().substr(error.message().rfind(".sst"))));
  words.imbue(std::locale::classic());
  std::string word;
  uint64_t offset = 0;
  uint64_t size = 0;
  if (!(words >> word >> word >> offset >> word >> size) || size > kMostBytesToTry) {
    return std::nullopt;
  }
  std::string block(size + kTrailerBytes, '\0');
  const absl::StatusOr<File> file = File::Open(*path, File::Mode::kRead);
  if (!file.ok() || !file->ReadAt(offset, std::as_writable_bytes(std::span(block))).ok()) {
    return std::nullopt;
  }
  const std::optional<size_t> at = MendBit(block, [&] {
    return block[size] == 0 &&
           static_cast<uint32_t>(Checksum(block.data(), size)) == Load32(&block[size + 1]);
  });
  if (!at) return std::nullopt;
  return Patch{*path, offset + *at, block[*at], KeysIn({block.data(), size}, row_bytes_)};
}

bool Mender::Add(const Patch& patch) {
  const std::lock_guard lock(mutex_);
  any_ = true;
  return bytes_.try_emplace({patch.file.filename(), patch.offset}, patch.byte).second;
}

void Mender::Remove(const Patch& patch) {
  const std::lock_guard lock(mutex_);
  bytes_.erase({patch.file.filename(), patch.offset});
}

void Mender::Apply(std::string_view path, uint64_t offset, std::span<char> bytes) const {
  if (!any()) return;
  const std::string name(path.substr(path.rfind('/') + 1));
  const std::lock_guard lock(mutex_);
  const auto end = bytes_.lower_bound({name, offset + bytes.size()});
  for (auto patch = bytes_.lower_bound({name, offset}); patch != end; ++patch) {
    bytes[patch->first.second - offset] = patch->second;
  }
}

}  // namespace embertier::ssd
