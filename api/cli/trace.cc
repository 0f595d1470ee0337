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
#include "engine/config/tables.h"

namespace embertier::cli {
namespace {

constexpr uint64_t kMaxIds = 2'000'000'000;

static_assert(kMostTables <= UINT16_MAX);

struct Request {
  std::string path;
  std::span<const TableConfig> tables;  // Empty for a plain table.
  std::string column_name;
  std::optional<size_t> column;  // From 0. Of a collection, the first table's.
  uint64_t limit = 0;
  bool text_ids = false;
};

std::vector<TextTable::Column> ColumnsOf(const Request& request) {
  if (request.tables.empty()) {
    TextTable::Column column{.label = "id", .position = request.column, .text = request.text_ids};
    if (!request.column_name.empty()) {
      column.label = request.column_name;
      column.names = {request.column_name};
      column.must_be_named = true;
    } else if (!request.column) {
      column.names = {"id", "ids", "key", "keys"};
    }
    return {column};
  }
  std::vector<TextTable::Column> columns;
  for (const TableConfig& table : request.tables) {
    columns.push_back(
        {.label = "id of table " + Quoted(table.name),
         .names = request.column ? std::vector<std::string>() : std::vector{table.name},
         .position = request.column.value_or(0) + columns.size(),
         .must_be_named = !request.column,
         .text = request.text_ids});
  }
  return columns;
}

constexpr const char* kFirstColumn =
    "if the tables' columns stand side by side in the config's order, give --column the number of "
    "the first";

constexpr const char* kTextIds = "--text-ids takes ids of any form";

absl::Status RefuseWidth(const Request& request, size_t columns) {
  return UsageError(absl::StrCat(request.path, " has ", Counted(columns, "column"),
                                 " and no header, and the config has ",
                                 Counted(request.tables.size(), "table"), "; ", kFirstColumn));
}

absl::StatusOr<std::unique_ptr<TextTable>> OpenText(const Request& request) {
  absl::StatusOr<std::unique_ptr<TextTable>> file =
      TextTable::Open(request.path, ColumnsOf(request));
  if (absl::IsOutOfRange(file.status())) {
    return UsageError(absl::StrCat(file.status().message(), "; ",
                                   request.tables.empty()
                                       ? "give --column a name, or a number counted from 1"
                                       : kFirstColumn));
  }
  if (TextTable::FoundNoNumbers(file.status()) && !request.text_ids) {
    return WithAdvice(file.status(), kTextIds);
  }
  if (file.ok() && !request.tables.empty() && !request.column && !(*file)->has_header() &&
      (*file)->width() != request.tables.size()) {
    return RefuseWidth(request, (*file)->width());
  }
  return file;
}

absl::StatusOr<Trace> ReadText(const Request& request) {
  ASSIGN_OR_RETURN(const std::unique_ptr<TextTable> file, OpenText(request));
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(request.path, error);
  const size_t columns = std::max<size_t>(request.tables.size(), 1);
  Progress progress("reading ids");
  Trace trace;
  while (trace.ids.size() < request.limit) {
    ASSIGN_OR_RETURN(const bool more, file->Next());
    if (!more) break;
    for (size_t column = 0; column < columns && trace.ids.size() < request.limit; ++column) {
      if (file->TextAt(column).empty()) continue;
      const absl::StatusOr<Key> id = request.text_ids ? file->HashAt(column) : file->KeyAt(column);
      if (!id.ok()) return WithAdvice(id.status(), kTextIds);
      trace.ids.push_back(*id);
      if (!request.tables.empty()) trace.tables.push_back(static_cast<uint16_t>(column));
      if (trace.ids.size() % 65536 != 0) continue;
      // A pipe has no size.
      progress.Update(error ? trace.ids.size() : file->bytes_read(), error ? 0 : size);
    }
  }
  return trace;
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

absl::StatusOr<Trace> ReadNpy(const Request& request) {
  if (request.text_ids) return UsageError("--text-ids is for text, and a .npy file has numbers");
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(request.path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + request.path);
  std::ifstream file(request.path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, "cannot read " + request.path);
  const absl::StatusOr<Npy> header = ReadNpyHeader(file);
  if (!header.ok()) return Within(request.path, header.status());
  const Npy& npy = *header;
  const uint64_t start = file.tellg();
  if (npy.rows == 0 || npy.columns == 0) return Trace();
  if ((size - start) / npy.item_bytes / npy.columns < npy.rows) {
    return absl::DataLossError(request.path + ": the file is shorter than its shape says");
  }
  const uint64_t tables = request.tables.size();
  if (tables > npy.columns || (tables > 0 && !request.column && tables != npy.columns)) {
    return RefuseWidth(request, npy.columns);
  }
  const uint64_t first = request.column.value_or(0);
  const uint64_t wanted = request.column ? std::max<uint64_t>(tables, 1) : npy.columns;
  if (!request.column_name.empty() || first > npy.columns - wanted) {
    return UsageError(absl::StrCat("--column must be a number from 1 to ",
                                   request.column ? npy.columns - wanted + 1 : npy.columns, " for ",
                                   request.path));
  }

  const uint64_t items = npy.rows * npy.columns;
  Trace trace;
  std::vector<Key>& ids = trace.ids;
  ids.resize(std::min(request.limit, npy.rows * wanted));
  for (size_t i = 0; tables > 0 && i < ids.size(); ++i) {
    trace.tables.push_back(static_cast<uint16_t>(i % tables));
  }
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
      const uint64_t place = row * wanted + column - first;
      if (column < first || column >= first + wanted || place >= ids.size()) continue;
      ids[place] = npy.Decode(&chunk[i * npy.item_bytes]);
      ++filled;
    }
    progress.Update(filled, ids.size());
  }
  return trace;
}

}  // namespace

Parameter ColumnFlag() {
  return {"--column",
          "The column of ids: its name in the header, or its number from 1. For a "
          "collection, the number of the first table's"};
}

Parameter LimitFlag() {
  return {"--limit", "Use at most this many ids from the start of the trace", Parameter::kOptional,
          "100M"};
}

Parameter TextIdsFlag() {
  return {"--text-ids", "Take each field of the trace as text, and its hash as the id",
          Parameter::kSwitch};
}

absl::StatusOr<Trace> ReadTrace(const std::string& path, const Config& config,
                                const Arguments& arguments) {
  Request request{.path = path, .tables = config.tables, .text_ids = arguments.Has("--text-ids")};
  ASSIGN_OR_RETURN(request.limit, arguments.Count("--limit", 1, kMaxIds));
  if (int64_t number = 0; absl::SimpleAtoi(arguments.Text("--column"), &number)) {
    if (number < 1) return UsageError("--column counts from 1");
    request.column = number - 1;
  } else {
    request.column_name = arguments.Text("--column");
  }
  if (!config.tables.empty() && !request.column_name.empty()) {
    return UsageError(absl::StrCat("each table reads the column of its own name; ", kFirstColumn));
  }
  ASSIGN_OR_RETURN(Trace trace,
                   absl::EndsWithIgnoreCase(path, ".npy") ? ReadNpy(request) : ReadText(request));
  if (trace.ids.empty()) return absl::InvalidArgumentError(path + ": the file has no ids");
  if (trace.ids.size() == request.limit) {
    std::fprintf(stderr, "Stopped reading at --limit: %s ids.\n",
                 HumanCount(request.limit).c_str());
  }
  return trace;
}

}  // namespace embertier::cli
