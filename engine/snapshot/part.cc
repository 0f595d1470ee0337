#include "engine/snapshot/part.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/status.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // Picks the widest vectors at run time.
#endif

namespace embertier::snapshot {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kBlockBytes = size_t{4} << 20;
constexpr size_t kDiskBlock = 4096;
constexpr uint64_t kWritebackBytes = uint64_t{8} << 20;
// A file this large is read once or twice and dropped. Passing it through the page cache would
// cost a copy and fresh memory, and push out what an SSD tier keeps there.
constexpr uint64_t kLargeFileBytes = uint64_t{16} << 20;

const char* SafetensorsType(DType dtype) {
  if (dtype == DType::kFloat32) return "F32";
  if (dtype == DType::kInt8) return "U8";
  return dtype == DType::kFloat16 ? "F16" : "BF16";
}

}  // namespace

PartLayout::PartLayout(const Schema& schema, uint64_t rows, uint64_t erased)
    : first_column(schema.delta ? 1 : 0) {
  constexpr size_t kRoomForEntry = 128;
  const std::vector<std::string> names = TensorNames(schema);
  size_t header_bytes = sizeof(uint64_t);
  uint64_t offset = 0;
  std::string json;
  // A `width` of 0 makes a vector.
  const auto add = [&](const char* type, uint64_t length, size_t width, size_t entry_bytes) {
    const Tensor tensor{names[tensors.size()], offset, length, entry_bytes};
    const std::string name = JsonString(tensor.name);
    absl::StrAppend(&json, json.empty() ? "{" : ",", name, R"(:{"dtype":")", type, R"(","shape":[)",
                    length, width == 0 ? "" : absl::StrCat(",", width), R"(],"data_offsets":[)",
                    offset, ",", offset + tensor.bytes(), "]}");
    offset += tensor.bytes();
    header_bytes += name.size() + kRoomForEntry;
    tensors.push_back(tensor);
  };
  if (schema.delta) add("I64", erased, 0, sizeof(Key));
  add("I64", rows, 0, sizeof(Key));
  add("I64", rows, 0, sizeof(int64_t));
  for (const Slot& slot : schema.slots) add("F32", rows, slot.width, slot.width * sizeof(float));
  const size_t weight_bytes = schema.layout().weight_bytes();
  add(SafetensorsType(schema.dtype), rows, schema.dtype == DType::kInt8 ? weight_bytes : schema.dim,
      weight_bytes);

  header_bytes = RoundUp<size_t>(header_bytes, 64);
  const uint64_t json_bytes = header_bytes - sizeof(uint64_t);
  header.assign(reinterpret_cast<const char*>(&json_bytes), sizeof(json_bytes));
  absl::StrAppend(&header, json, "}");
  header.resize(header_bytes, ' ');
  for (Tensor& tensor : tensors) tensor.offset += header_bytes;
}

size_t PartLayout::row_bytes() const {
  size_t bytes = 0;
  for (const Tensor& column : columns()) bytes += column.entry_bytes;
  return bytes;
}

struct Checksums::State {
  XXH3_state_t xxh3;
};

Checksums::Checksums(size_t tensors) : states_(tensors) {
  for (State& state : states_) XXH3_64bits_reset(&state.xxh3);
}

Checksums::~Checksums() = default;

void Checksums::Add(size_t tensor, std::span<const std::byte> bytes) {
  if (!bytes.empty()) XXH3_64bits_update(&states_[tensor].xxh3, bytes.data(), bytes.size());
}

uint64_t Checksums::Digest(size_t tensor) const {
  return XXH3_64bits_digest(&states_[tensor].xxh3);
}

PartWriter::PartWriter(Schema schema, uint64_t capacity, uint64_t erased)
    : schema_(std::move(schema)),
      planned_(schema_, capacity, erased),
      checksums_(planned_.tensors.size()),
      erased_(erased) {}

absl::Status PartWriter::Create(const std::filesystem::path& path, std::span<const Key> erased) {
  path_ = path;
  ASSIGN_OR_RETURN(file_, File::Open(path, File::Mode::kCreate));
  if (erased.empty()) return absl::OkStatus();
  checksums_.Add(0, std::as_bytes(erased));
  return file_.WriteAt(planned_.tensors[0].offset, std::as_bytes(erased));
}

absl::Status PartWriter::Resume() {
  if (file_.is_open()) return absl::OkStatus();
  ASSIGN_OR_RETURN(file_, File::Open(path_, File::Mode::kUpdate));
  return absl::OkStatus();
}

absl::Status PartWriter::Append(std::span<const std::byte* const> columns, size_t rows) {
  RETURN_IF_ERROR(Resume());
  for (size_t i = 0; i < columns.size(); ++i) {
    const Tensor& tensor = planned_.columns()[i];
    const std::span bytes(columns[i], rows * tensor.entry_bytes);
    checksums_.Add(planned_.first_column + i, bytes);
    RETURN_IF_ERROR(file_.WriteAt(tensor.offset + rows_ * tensor.entry_bytes, bytes));
    unflushed_bytes_ += bytes.size();
  }
  rows_ += rows;
  if (unflushed_bytes_ >= kWritebackBytes) {
    file_.StartWriteback(0, planned_.file_bytes());
    unflushed_bytes_ = 0;
  }
  return absl::OkStatus();
}

// The format allows no gap between tensors. Each moves down, so none overwrites a later one.
absl::Status PartWriter::CloseGaps(const PartLayout& actual) {
  std::vector<std::byte> buffer(std::min<uint64_t>(kBlockBytes, actual.file_bytes()));
  for (size_t i = 0; i < actual.tensors.size(); ++i) {
    const Tensor& to = actual.tensors[i];
    const uint64_t from = planned_.tensors[i].offset;
    for (uint64_t done = 0; from != to.offset && done < to.bytes(); done += buffer.size()) {
      const std::span piece(buffer.data(), std::min<uint64_t>(buffer.size(), to.bytes() - done));
      RETURN_IF_ERROR(file_.ReadAt(from + done, piece));
      RETURN_IF_ERROR(file_.WriteAt(to.offset + done, piece));
    }
  }
  return file_.Truncate(actual.file_bytes());
}

absl::StatusOr<Part> PartWriter::Finish() {
  RETURN_IF_ERROR(Resume());
  const PartLayout actual(schema_, rows_, erased_);
  if (room() > 0) RETURN_IF_ERROR(CloseGaps(actual));
  RETURN_IF_ERROR(file_.WriteAt(0, std::as_bytes(std::span(actual.header))));
  RETURN_IF_ERROR(file_.Sync());
  if (actual.file_bytes() >= kLargeFileBytes) posix_fadvise(file_.fd(), 0, 0, POSIX_FADV_DONTNEED);
  Part part{file_.path().filename(), rows_, erased_};
  for (size_t i = 0; i < actual.tensors.size(); ++i) part.checksums.push_back(checksums_.Digest(i));
  return part;
}

PartReader::PartReader(const Schema& schema, const Part& part)
    : part_(part), layout_(schema, part.rows, part.erased), checksums_(layout_.tensors.size()) {}

absl::StatusOr<std::unique_ptr<PartReader>> PartReader::Open(const std::filesystem::path& folder,
                                                             const Schema& schema,
                                                             const Part& part) {
  ASSIGN_OR_RETURN(std::unique_ptr<PartReader> reader, OpenUnchecked(folder, schema, part));
  const PartLayout& layout = reader->layout_;
  const std::filesystem::path& path = reader->file_.path();
  ASSIGN_OR_RETURN(const uint64_t size, reader->file_.Size());
  if (size != layout.file_bytes()) {
    return absl::DataLossError(absl::StrCat(path.native(), " is damaged: it has ", size,
                                            " bytes, and the manifest says ", layout.file_bytes()));
  }
  std::string header(layout.header.size(), '\0');
  RETURN_IF_ERROR(reader->file_.ReadAt(0, std::as_writable_bytes(std::span(header))));
  if (header != layout.header) {
    return absl::DataLossError(
        absl::StrCat(path.native(), " is damaged: its header does not agree with the manifest"));
  }
  return reader;
}

absl::StatusOr<std::unique_ptr<PartReader>> PartReader::OpenUnchecked(
    const std::filesystem::path& folder, const Schema& schema, const Part& part) {
  std::unique_ptr<PartReader> reader(new PartReader(schema, part));
  const std::filesystem::path path = folder / part.file;
  ASSIGN_OR_RETURN(reader->file_, File::Open(path, File::Mode::kRead));
  if (reader->layout_.file_bytes() >= kLargeFileBytes) {
    absl::StatusOr<File> direct = File::Open(path, File::Mode::kRead, /*direct=*/true);
    if (direct.ok()) reader->direct_ = *std::move(direct);
  }
  return reader;
}

absl::StatusOr<const std::byte*> PartReader::Read(size_t tensor, uint64_t first, size_t count,
                                                  std::byte*& space) {
  const Tensor& from = layout_.tensors[tensor];
  const uint64_t offset = from.offset + first * from.entry_bytes;
  const size_t lead = offset % kDiskBlock;
  const std::span wanted(space + lead, count * from.entry_bytes);
  const std::span aligned(space, RoundUp<size_t>(lead + wanted.size(), kDiskBlock));
  space += aligned.size();
  bool direct = direct_.is_open() && offset - lead + aligned.size() <= layout_.file_bytes();
  // Some file systems accept direct I/O only to refuse the reads. A real fault shows again below.
  if (direct && !direct_.ReadAt(offset - lead, aligned).ok()) {
    direct_ = File();
    direct = false;
  }
  if (!direct) RETURN_IF_ERROR(file_.ReadAt(offset, wanted));
  checksums_.Add(tensor, wanted);
  return wanted.data();
}

absl::Status PartReader::Next(Block& block) {
  const size_t row_bytes = layout_.row_bytes();
  const size_t erased = std::min<uint64_t>(part_.erased - erased_read_, kBlockBytes / sizeof(Key));
  const size_t most_rows = erased > 0 ? 0 : std::max<size_t>(1, kBlockBytes / row_bytes);
  block.rows = std::min<uint64_t>(part_.rows - rows_read_, most_rows);
  block.erased = {};
  block.columns.clear();
  const size_t needed =
      erased * sizeof(Key) + block.rows * row_bytes + layout_.tensors.size() * 2 * kDiskBlock;
  if (block.memory.size() < needed) {
    ASSIGN_OR_RETURN(block.memory, Pages::Map(needed));
  }
  std::byte* space = block.memory.data();
  if (erased > 0) {
    ASSIGN_OR_RETURN(const std::byte* keys, Read(0, erased_read_, erased, space));
    block.erased = {reinterpret_cast<const Key*>(keys), erased};
  }
  for (size_t i = layout_.first_column; block.rows > 0 && i < layout_.tensors.size(); ++i) {
    ASSIGN_OR_RETURN(block.columns.emplace_back(), Read(i, rows_read_, block.rows, space));
  }
  erased_read_ += erased;
  rows_read_ += block.rows;
  done_ = erased_read_ == part_.erased && rows_read_ == part_.rows;
  for (size_t i = 0; done_ && i < layout_.tensors.size(); ++i) {
    if (checksums_.Digest(i) != part_.checksums[i]) {
      return absl::DataLossError(
          absl::StrCat(file_.path().native(), " is damaged: the checksum of ",
                       JsonString(layout_.tensors[i].name), " does not match"));
    }
  }
  return absl::OkStatus();
}

}  // namespace embertier::snapshot
