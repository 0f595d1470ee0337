#include "api/cli/trace.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "api/cli/terminal.h"
#include "api/cli/text_table.h"
#include "base/status.h"

namespace embertier::cli {
namespace {

constexpr uint64_t kMaxIds = 2'000'000'000;

struct Request {
  std::string path;
  std::string column_name;
  std::optional<size_t> column;  // From 0.
  uint64_t limit = 0;
};

absl::StatusOr<std::vector<Key>> ReadText(const Request& request) {
  TextTable::Column column{.label = "id", .position = request.column};
  if (!request.column_name.empty()) {
    column = {.label = request.column_name, .names = {request.column_name}, .must_be_named = true};
  } else if (!request.column) {
    column.names = {"id", "ids", "key", "keys"};
  }
  absl::StatusOr<std::unique_ptr<TextTable>> opened = TextTable::Open(request.path, {column});
  if (absl::IsOutOfRange(opened.status())) {
    return UsageError(absl::StrCat(opened.status().message(),
                                   "; give --column a name, or a number counted from 1"));
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<TextTable> table, std::move(opened));

  std::error_code error;
  const uint64_t size = std::filesystem::file_size(request.path, error);
  Progress progress("reading ids");
  std::vector<Key> ids;
  while (ids.size() < request.limit) {
    ASSIGN_OR_RETURN(const bool more, table->Next());
    if (!more) break;
    ASSIGN_OR_RETURN(const Key id, table->KeyAt(0));
    ids.push_back(id);
    if (ids.size() % 65536 != 0) continue;
    // A pipe has no size.
    progress.Update(error ? ids.size() : table->bytes_read(), error ? 0 : size);
  }
  return ids;
}

// An array of integers in NumPy's format, seen as [rows, columns].
struct Npy {
  uint64_t rows = 1;
  uint64_t columns = 1;
  size_t axes = 0;
  size_t item_bytes = 0;
  bool is_signed = false;
  bool big_endian = false;
  bool column_major = false;

  Key Decode(const char* item) const {
    uint64_t bits = 0;
    for (size_t i = 0; i < item_bytes; ++i) {
      bits = bits << 8 | static_cast<unsigned char>(item[big_endian ? i : item_bytes - 1 - i]);
    }
    const size_t spare = is_signed ? 64 - 8 * item_bytes : 0;
    return static_cast<Key>(bits << spare) >> spare;
  }
};

// What follows "'`name`':" in the header's Python dict.
absl::string_view After(absl::string_view header, const std::string& name) {
  const size_t colon = header.find(':', header.find("'" + name + "'"));
  if (colon == absl::string_view::npos) return "";
  return absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

// Leaves `file` at the first item.
absl::StatusOr<Npy> ReadNpyHeader(std::istream& file) {
  absl::Status damaged = absl::InvalidArgumentError("not a NumPy .npy file, or damaged");
  char start[8] = {};
  uint32_t length = 0;
  file.read(start, sizeof(start));
  file.read(reinterpret_cast<char*>(&length), start[6] == 1 ? 2 : 4);
  if (!file || std::memcmp(start, "\x93NUMPY", 6) != 0 || length > (1U << 20)) return damaged;
  std::string header(length, '\0');
  if (!file.read(header.data(), length)) return damaged;

  const absl::string_view type = After(header, "descr").substr(0, 5);  // Such as '<i8'.
  if (type.size() < 5 || type[4] != '\'' || !absl::StrContains("iu", type[2]) ||
      !absl::StrContains("1248", type[3])) {
    return absl::InvalidArgumentError("the array does not hold integers; save the ids as int64");
  }
  Npy npy{.item_bytes = static_cast<size_t>(type[3] - '0'),
          .is_signed = type[2] == 'i',
          .big_endian = type[1] == '>',
          .column_major = absl::StartsWith(After(header, "fortran_order"), "True")};
  absl::string_view shape = After(header, "shape");
  if (!absl::ConsumePrefix(&shape, "(")) return damaged;
  for (const absl::string_view axis :
       absl::StrSplit(shape.substr(0, shape.find(')')), ',', absl::SkipWhitespace())) {
    uint64_t size = 0;
    uint64_t& product = npy.axes++ == 0 ? npy.rows : npy.columns;
    if (!absl::SimpleAtoi(axis, &size) || __builtin_mul_overflow(product, size, &product)) {
      return damaged;
    }
  }
  if (npy.column_major && npy.axes > 2) {
    return absl::InvalidArgumentError(
        "the array is in Fortran order; save np.ascontiguousarray(ids)");
  }
  return npy;
}

absl::StatusOr<std::vector<Key>> ReadNpy(const Request& request) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(request.path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + request.path);
  std::ifstream file(request.path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, "cannot read " + request.path);
  const absl::StatusOr<Npy> header = ReadNpyHeader(file);
  if (!header.ok()) return Within(request.path, header.status());
  const Npy& npy = *header;
  const uint64_t start = file.tellg();
  if (npy.rows == 0 || npy.columns == 0) return std::vector<Key>();
  if ((size - start) / npy.item_bytes / npy.columns < npy.rows) {
    return absl::DataLossError(request.path + ": the file is shorter than its shape says");
  }
  if (!request.column_name.empty() || request.column.value_or(0) >= npy.columns) {
    return UsageError(
        absl::StrCat("--column must be a number from 1 to ", npy.columns, " for ", request.path));
  }

  const uint64_t items = npy.rows * npy.columns;
  std::vector<Key> ids(std::min(request.limit, request.column ? npy.rows : items));
  std::vector<char> chunk(size_t{1} << 20);
  Progress progress("reading ids");
  for (uint64_t item = 0, filled = 0; filled < ids.size();) {
    const uint64_t count = std::min<uint64_t>(chunk.size() / npy.item_bytes, items - item);
    if (!file.read(chunk.data(), count * npy.item_bytes)) {
      return absl::DataLossError("cannot read all of " + request.path);
    }
    for (uint64_t i = 0; i < count; ++i, ++item) {
      const uint64_t row = npy.column_major ? item % npy.rows : item / npy.columns;
      const uint64_t column = npy.column_major ? item / npy.rows : item % npy.columns;
      const uint64_t place = request.column ? row : row * npy.columns + column;
      if (request.column.value_or(column) != column || place >= ids.size()) continue;
      ids[place] = npy.Decode(&chunk[i * npy.item_bytes]);
      ++filled;
    }
    progress.Update(filled, ids.size());
  }
  return ids;
}

}  // namespace

Parameter ColumnFlag() {
  return {"--column", "The column of ids: its name in the header, or its number from 1"};
}

Parameter LimitFlag() {
  return {"--limit", "Use at most this many ids from the start of the trace", Parameter::kOptional,
          "100M"};
}

absl::StatusOr<std::vector<Key>> ReadTrace(const std::string& path, const Arguments& arguments) {
  Request request{.path = path};
  ASSIGN_OR_RETURN(request.limit, arguments.Count("--limit", 1, kMaxIds));
  if (int64_t number = 0; absl::SimpleAtoi(arguments.Text("--column"), &number)) {
    if (number < 1) return UsageError("--column counts from 1");
    request.column = number - 1;
  } else {
    request.column_name = arguments.Text("--column");
  }
  ASSIGN_OR_RETURN(std::vector<Key> ids,
                   absl::EndsWithIgnoreCase(path, ".npy") ? ReadNpy(request) : ReadText(request));
  if (ids.empty()) return absl::InvalidArgumentError(path + ": the file has no ids");
  if (ids.size() == request.limit) {
    std::fprintf(stderr, "Stopped reading at --limit: %s ids.\n", HumanCount(ids.size()).c_str());
  }
  return ids;
}

}  // namespace embertier::cli
