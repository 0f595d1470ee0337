#include "tiers/ssd/rocksdb_mender.h"

#include <cstring>
#include <sstream>

#include "base/file.h"
#include "base/status.h"
#include "tiers/ssd/encoding.h"
#include "tiers/ssd/rocksdb_keys.h"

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
  for (int shift = 0; shift < 49 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 127U} << shift;
    if (byte < 128) return value;
  }
  return uint64_t{1} << 50;
}

// A block of rows has entries, then 4-byte offsets and their count. An entry has three lengths: of
// what its name shares with the last one, of the rest, and of its value. A name is the key and 8
// bytes of RocksDB's own, of which the first tells a row from an erase. Other blocks give no keys.
KeyList KeysIn(std::string_view block, size_t key_bytes) {
  constexpr char kErase = 0;
  constexpr char kRow = 1;
  if (block.size() < 4) return {};
  const uint64_t tail = 4 * (uint64_t{Load32(&block[block.size() - 4])} + 1);
  if (tail > block.size()) return {};
  block.remove_suffix(tail);
  KeyList keys;
  for (std::string name(key_bytes + 8, '\0'); !block.empty();) {
    const uint64_t shared = TakeVarint(block);
    const uint64_t own = TakeVarint(block);
    const uint64_t value = TakeVarint(block);
    if (shared + own != name.size() || own + value > block.size()) return {};
    block.copy(&name[shared], own);
    if (name[key_bytes] != (value != 0 ? kRow : kErase)) return {};
    const FullKey key = StoredKey::Parse({name.data(), key_bytes});
    if (value != 0) keys.push_back(KeyOf(key), TableOf(key));
    block.remove_prefix(own + value);
  }
  return keys;
}

struct Block {
  bool IsSound() const {
    const size_t size = contents().size();
    return bytes[size] == 0 &&
           static_cast<uint32_t>(Checksum(bytes.data(), size)) == Load32(&bytes[size + 1]);
  }
  std::string_view contents() const { return {bytes.data(), bytes.size() - kTrailerBytes}; }

  uint64_t offset = 0;
  std::string bytes;  // With the trailer.
};

absl::StatusOr<Block> ReadBlock(const File& file, uint64_t offset, uint64_t size) {
  ASSIGN_OR_RETURN(const uint64_t end, file.Size());
  if (size > end || offset > end || offset + size + kTrailerBytes > end) {
    return Damaged(file.path(), "it points past its end");
  }
  Block block = {offset, std::string(size + kTrailerBytes, '\0')};
  RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(std::span(block.bytes))));
  return block;
}

// `handles` starts with a block's offset and size.
absl::StatusOr<Block> TakeBlock(const File& file, std::string_view& handles) {
  const uint64_t offset = TakeVarint(handles);
  return ReadBlock(file, offset, TakeVarint(handles));
}

std::optional<Patch> MendBlock(const File& file, Block& block) {
  const std::optional<size_t> at = MendBit(block.bytes, [&] { return block.IsSound(); });
  if (!at) return std::nullopt;
  return Patch{file.path(), block.offset + *at, block.bytes[*at]};
}

}  // namespace

// The footer has the checksums' type, the handles of a list of blocks and of the index, the
// format's version and a magic number. Only the right handles lead to blocks that are sound.
absl::StatusOr<std::vector<Patch>> CheckTableEnd(const std::filesystem::path& path) {
  constexpr char kCrc32c = 1;  // The default of RocksDB before 7.8.
  constexpr char kXxh3 = 4;
  constexpr uint64_t kMagic = 0x88e241b785f4cff7;
  constexpr std::string_view kProperties = "rocksdb.properties";
  std::string footer(53, '\0');
  ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kRead));
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  if (size < footer.size()) return Damaged(path, "it is cut short");
  const uint64_t start = size - footer.size();
  RETURN_IF_ERROR(file.ReadAt(start, std::as_writable_bytes(std::span(footer))));
  std::vector<Patch> patches;
  if (footer[0] == kCrc32c) return patches;

  const auto is_footer = [&] {
    return footer[0] == kXxh3 && Load32(&footer[41]) == 5 && Load64(&footer[45]) == kMagic;
  };
  const auto is_sound = [&] {
    std::string_view handles = std::string_view(footer).substr(1);
    const auto leads_to_a_block = [&] {
      const absl::StatusOr<Block> block = TakeBlock(file, handles);
      return block.ok() && block->IsSound();
    };
    const bool has_list = is_footer() && leads_to_a_block();
    return has_list && leads_to_a_block();
  };
  if (const std::optional<size_t> at = is_sound() ? std::nullopt : MendBit(footer, is_sound)) {
    patches.push_back({path, start + *at, footer[*at]});
  }
  if (!is_footer()) return Damaged(path, "it does not end as a table file does");

  const auto take_sound = [&](std::string_view& handles) -> absl::StatusOr<Block> {
    ASSIGN_OR_RETURN(Block block, TakeBlock(file, handles));
    if (block.IsSound()) return block;
    const std::optional<Patch> patch = MendBlock(file, block);
    if (!patch)
      return Damaged(path, absl::StrCat("the block at byte ", block.offset, " fails its checksum"));
    patches.push_back(*patch);
    return block;
  };
  std::string_view handles = std::string_view(footer).substr(1);
  ASSIGN_OR_RETURN(const Block list, take_sound(handles));
  RETURN_IF_ERROR(take_sound(handles).status());
  // The list has whole names, each followed by its block's handle.
  if (const size_t at = list.contents().find(kProperties); at != std::string_view::npos) {
    handles = list.contents().substr(at + kProperties.size());
    RETURN_IF_ERROR(take_sound(handles).status());
  }
  return patches;
}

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
  const absl::StatusOr<File> file = File::Open(*path, File::Mode::kRead);
  absl::StatusOr<Block> block = file.ok() ? ReadBlock(*file, offset, size) : file.status();
  std::optional<Patch> patch = block.ok() ? MendBlock(*file, *block) : std::nullopt;
  if (patch) patch->keys = KeysIn(block->contents(), StoredKeyBytes(collection_));
  return patch;
}

bool Mender::Add(const Patch& patch) {
  const std::lock_guard lock(mutex_);
  any_ = true;
  return bytes_.try_emplace({patch.file.filename(), patch.offset}, patch.byte).second;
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
