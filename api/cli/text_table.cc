#include "api/cli/text_table.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <map>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "embertier/hash_ids.h"

namespace embertier {
namespace {

using Fields = std::vector<std::string_view>;

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMaxRowBytes = size_t{1} << 20;
constexpr size_t kSampleRows = 200;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kSpaces = " ";
// A tie goes to the earlier: "1;2;4,5" has a decimal comma. "\n" stands for a single column.
constexpr std::string_view kSeparators[] = {"\n", "::", "\t", ";", ",", "|", kSpaces};
constexpr const char* kNoNumbers =
    "found no rows of numbers, each at most 1 MiB long and separated by a comma, tab, semicolon, "
    "|, :: or spaces";

bool EndsLine(char letter) { return letter == '\n' || letter == '\r'; }

std::string_view Trimmed(std::string_view text) {
  static constexpr std::string_view kBlanks[] = {" ", "\t", "\xc2\xa0", kByteOrderMark};
  const auto plain = [](char letter) { return letter > ' ' && letter < 0x7f; };
  while (!text.empty() && !(plain(text.front()) && plain(text.back()))) {
    const size_t before = text.size();
    for (const std::string_view blank : kBlanks) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
    if (text.size() == before) break;
  }
  return text;
}

// Splits the row at the start of `text`, and gives its length with its line end: kNone if the row
// may go on beyond `text`. `whole` says that nothing follows `text`.
size_t SplitRow(std::string_view text, std::string_view separator, bool whole, Fields& fields) {
  const bool spaces = separator == kSpaces;
  const auto separates = [&](size_t at) {
    if (spaces) return text[at] == ' ' || text[at] == '\t';
    return text[at] == separator[0] && text.substr(at).starts_with(separator);
  };
  fields.clear();
  size_t at = 0;
  for (;; at += separator.size()) {
    while (at < text.size() && (text[at] == ' ' || (spaces && text[at] == '\t'))) ++at;
    const size_t start = at;
    while (at < text.size() && text[at] == '"') {  // Once more for each doubled quote.
      at = text.find('"', at + 1);
      if (at++ == kNone) return kNone;
    }
    while (at < text.size() && !EndsLine(text[at]) && !separates(at)) ++at;
    std::string_view field = Trimmed(text.substr(start, at - start));
    if (field.size() > 1 && field.front() == '"' && field.back() == '"') {
      field = Trimmed(field.substr(1, field.size() - 2));
    }
    fields.push_back(field);
    if (at == text.size() || EndsLine(text[at])) break;
  }
  if (at + 1 >= text.size()) return whole ? text.size() : kNone;
  return at + (text.substr(at).starts_with("\r\n") ? 2 : 1);
}

uint64_t CountLines(std::string_view text) {
  uint64_t lines = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    lines += EndsLine(text[i]) && !text.substr(i).starts_with("\r\n");
  }
  return lines;
}

// Without the empty fields at the end.
size_t WidthOf(const Fields& fields) {
  size_t width = fields.size();
  while (width > 0 && fields[width - 1].empty()) --width;
  return width;
}

// "#tag" may be an id.
bool IsComment(const Fields& fields) {
  return fields.front().starts_with("# ") || fields.front() == "#";
}

std::optional<double> ParseNumber(std::string_view text) {
  double number = 0;
  if (absl::SimpleAtod(Absl(text), &number)) {
    return std::isfinite(number) ? std::optional(number) : std::nullopt;
  }
  // Before three digits, a comma could as well mark thousands.
  const size_t comma = text.find(',');
  if (comma == kNone || comma != text.rfind(',') || text.size() - comma == 4) return std::nullopt;
  std::string pointed(text);
  pointed[comma] = '.';
  return ParseNumber(pointed);
}

// NumPy writes 12 as 1.200000000000000000e+01. A spreadsheet's 1.2E+11 has lost digits.
std::optional<Key> ParseExactScientific(std::string_view text) {
  const size_t point = text.find('.');
  const size_t mark = text.find_first_of("eE");
  double number = 0;
  int exponent = 0;
  if (mark == kNone || point > mark || !absl::SimpleAtod(Absl(text), &number) ||
      !absl::SimpleAtoi(Absl(text.substr(mark + 1)), &exponent) ||
      exponent >= static_cast<int64_t>(mark - point) || !(std::abs(number) < 0x1p53) ||
      number != std::floor(number)) {
    return std::nullopt;
  }
  return static_cast<Key>(number);
}

// Damaged numbers too, so that a bad first row is refused rather than taken for a title.
bool LooksNumeric(std::string_view field) {
  if (field.starts_with('-') || field.starts_with('+')) field.remove_prefix(1);
  return !field.empty() && absl::ascii_isdigit(field.front()) && field.find(' ') == kNone;
}

std::string Folded(std::string_view name) {
  std::string folded = absl::AsciiStrToLower(Absl(name));
  std::erase_if(folded, [](char c) { return absl::ascii_ispunct(c) || c == ' '; });
  return folded;
}

// A row, taken for the names of the columns.
class Names {
 public:
  Names(const Fields& header, std::span<const TextTable::Column> columns) {
    for (size_t i = 0; i < header.size(); ++i) {
      exact_[header[i]].push_back(i);
      if (std::string name = Folded(header[i]); !name.empty()) folded_[name].push_back(i);
    }
    // Two tables may differ in no more than spelling. A name in the very spelling of one is then
    // no match for the other.
    for (const TextTable::Column& column : columns) {
      for (const std::string& name : column.names) {
        const auto alike = folded_.find(Folded(name));
        if (alike == folded_.end()) continue;
        std::erase_if(alike->second, [&](size_t i) { return header[i] == name; });
      }
    }
  }

  std::vector<size_t> Matches(const TextTable::Column& column) const {
    std::vector<size_t> matches;
    const auto add = [&](const auto& places, const std::string& name) {
      const auto found = places.find(name);
      if (found == places.end()) return;
      matches.insert(matches.end(), found->second.begin(), found->second.end());
    };
    for (const std::string& name : column.names) {
      add(exact_, name);
      add(folded_, Folded(name));
    }
    return matches;
  }
  bool operator()(const TextTable::Column& column) const { return !Matches(column).empty(); }

 private:
  absl::flat_hash_map<std::string_view, std::vector<size_t>> exact_;
  absl::flat_hash_map<std::string, std::vector<size_t>> folded_;
};

// pandas heads unnamed columns ",0,1", above a first column of row numbers.
bool NumbersTheColumns(const Fields& fields, const Fields& next) {
  for (size_t i = 1; i < fields.size(); ++i) {
    if (fields[i] != std::to_string(i - 1)) return false;
  }
  return fields.front().empty() && fields.size() == next.size() && LooksNumeric(next.front());
}

// The first rows of a file, as one separator splits them.
struct Sample {
  struct Row {
    Fields fields;
    size_t end = 0;
  };

  // A row is data only if it has a number, unless `all_text`.
  Sample(std::string_view text, std::string_view by, bool whole, bool all_text)
      : separator(by), wordy(all_text) {
    struct Shape {
      size_t rows = 0;
      size_t width = 0;
    };
    std::map<size_t, Shape> shapes;  // By the number of fields.
    Fields fields;
    for (size_t at = 0; at < text.size() && rows.size() < kSampleRows;) {
      const size_t length = SplitRow(text.substr(at), separator, whole, fields);
      if (length == kNone) break;
      at += length;
      if (WidthOf(fields) == 0) continue;
      rows.push_back({fields, at});
      const auto value = [&](std::string_view field) {
        return wordy || ParseKey(field) || (field.find(',') == kNone && ParseNumber(field));
      };
      if ((fields.size() == 1 && separator != "\n") || std::ranges::none_of(fields, value))
        continue;
      // Blanks at the end of a line are no empty fields.
      const size_t row_size = separator == kSpaces ? WidthOf(fields) : fields.size();
      Shape& shape = shapes[row_size];
      shape.width = std::max(shape.width, WidthOf(fields));
      if (++shape.rows > agreeing || row_size == size) {
        agreeing = shape.rows;
        size = row_size;
        width = shape.width;
      }
    }
  }

  // By the separator that most rows agree on.
  static Sample Best(std::string_view text, bool whole,
                     std::span<const TextTable::Column> columns) {
    // Text ids may hold any separator, as in "iphone 12". Their name alone on a line rules all out.
    if (columns.size() == 1 && columns.front().text) {
      Sample lines(text, "\n", whole, true);
      const auto heads = [&](const std::string& name) {
        return absl::EqualsIgnoreCase(name, Absl(lines.rows.front().fields.front()));
      };
      if (!lines.rows.empty() && std::ranges::any_of(columns.front().names, heads)) return lines;
    }
    Sample best(text, kSeparators[columns.size() > 1 ? 1 : 0], whole, false);
    const auto consider = [&](std::string_view separator, bool all_text) {
      Sample other(text, separator, whole, all_text);
      if (other.agreeing > best.agreeing) best = std::move(other);
    };
    for (const std::string_view separator : std::span(kSeparators).subspan(1)) {
      consider(separator, false);
    }
    const auto settled = [&] { return best.agreeing * 2 > best.rows.size(); };
    if (!columns.front().text || settled()) return best;
    for (const std::string_view separator : {"\t", ";", ",", "|"}) consider(separator, true);
    if (!settled()) consider("\n", true);
    return best;
  }

  // A title that a spreadsheet has padded starts with a word, and ends in empty fields. If rows of
  // data end so too, one with a number could be either, and is better refused than skipped.
  bool IsData(const Fields& fields, bool text_fields) const {
    if (text_fields ? IsComment(fields) : fields.front().starts_with('#')) return false;
    if (!wordy && LooksNumeric(fields.front())) return true;
    const auto ends_alike = [&](const Row& row) {
      return LooksNumeric(row.fields.front()) && row.fields.size() == size &&
             WidthOf(row.fields) == WidthOf(fields);
    };
    const bool has_gaps = fields.size() == size && (text_fields || fields.front().empty() ||
                                                    std::ranges::any_of(rows, ends_alike));
    return (has_gaps || WidthOf(fields) == width) &&
           (wordy || std::ranges::any_of(fields, LooksNumeric));
  }

  std::string_view separator;
  bool wordy;
  std::vector<Row> rows;  // Without the blank ones.
  size_t size = 0;        // The commonest number of fields.
  size_t agreeing = 0;    // Rows with that many.
  size_t width = 1;       // The greatest among those.
};

}  // namespace

TextTable::TextTable(std::string source, std::FILE* file, std::vector<Column> columns)
    : source_(std::move(source)), file_(file), columns_(std::move(columns)) {}

TextTable::~TextTable() { std::fclose(file_); }

absl::StatusOr<std::unique_ptr<TextTable>> TextTable::Open(const std::filesystem::path& path,
                                                           std::vector<Column> columns) {
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  std::unique_ptr<TextTable> table(new TextTable(path.string(), file, std::move(columns)));
  RETURN_IF_ERROR(table->Fill());
  RETURN_IF_ERROR(table->Survey());
  RETURN_IF_ERROR(table->PlaceColumns());
  return table;
}

bool TextTable::FoundNoNumbers(const absl::Status& status) {
  return absl::EndsWith(status.message(), kNoNumbers);
}

absl::Status TextTable::Fill() {
  buffer_.erase(0, std::exchange(at_, 0));
  const size_t kept = buffer_.size();
  buffer_.resize(kept + kMaxRowBytes);
  const size_t count = std::fread(buffer_.data() + kept, 1, kMaxRowBytes, file_);
  if (std::ferror(file_) != 0) return absl::ErrnoToStatus(errno, "cannot read " + source_);
  buffer_.resize(kept + count);
  bytes_read_ += count;
  at_end_ = count < kMaxRowBytes;
  return absl::OkStatus();
}

absl::Status TextTable::Survey() {
  const auto refuse = [&](const char* problem) {
    return absl::InvalidArgumentError(absl::StrCat(source_, ": ", problem));
  };
  if (buffer_.starts_with("\xff\xfe") || buffer_.starts_with("\xfe\xff")) {
    return refuse("the text is UTF-16; save it as UTF-8");
  }
  if (buffer_.find('\0') < 4096) {
    return refuse("not a text file; unpack it if it is compressed, or export it as CSV");
  }
  if (buffer_.starts_with(kByteOrderMark)) buffer_.erase(0, kByteOrderMark.size());

  const Sample sample = Sample::Best(buffer_, at_end_, columns_);
  if (sample.rows.empty() && at_end_) return refuse("the file has no rows");
  if (sample.agreeing == 0) return refuse(kNoNumbers);
  separator_ = sample.separator;
  width_ = sample.width;
  for (const Column& column : columns_) {  // The last ones may be empty throughout the sample.
    if (column.position < sample.size) width_ = std::max(width_, column.position.value_or(0) + 1);
  }

  // A title may hold numbers, so a row that names every column outranks all above it, unless one
  // of those is plainly data.
  const std::vector<Sample::Row>& rows = sample.rows;
  const auto plain_data = std::ranges::find_if(rows, [&](const Sample::Row& row) {
    return WidthOf(row.fields) == width_ && LooksNumeric(row.fields.front());
  });
  auto header = std::find_if(rows.begin(), plain_data, [&](const Sample::Row& row) {
    return std::ranges::all_of(columns_, Names(row.fields, columns_));
  });
  const bool named = header != plain_data;
  if (!named) {
    header = std::ranges::find_if(rows, [&](const Sample::Row& row) {
      return sample.IsData(row.fields, columns_.front().text);
    });
    if (rows.end() - header > 1 && width_ > columns_.size() &&
        NumbersTheColumns(header[0].fields, header[1].fields)) {
      ++header;
    }
    // Among words, only a name tells a header from data.
    if (sample.wordy && header != rows.end() &&
        std::ranges::any_of(columns_, Names(header->fields, columns_))) {
      ++header;
    }
    if (header == rows.begin()) return absl::OkStatus();
    --header;
  }
  at_ = header->end;
  next_line_ += CountLines(std::string_view(buffer_).substr(0, at_));
  Fields names = header->fields;
  if (separator_ == kSpaces && names.front() == "#") names.erase(names.begin());
  // Columns may be empty throughout the sample, so a header may be wider than the rows. A narrower
  // one that names no column is a title, which a spreadsheet has padded with separators.
  const bool as_long = header + 1 != rows.end() && names.size() == header[1].fields.size();
  if (named || WidthOf(names) == width_ ||
      (as_long &&
       (WidthOf(names) > width_ || std::ranges::any_of(columns_, Names(names, columns_))))) {
    width_ = WidthOf(names);
    header_.assign(names.begin(), names.begin() + width_);
  }
  return absl::OkStatus();
}

absl::Status TextTable::PlaceColumns() {
  const Fields header(header_.begin(), header_.end());
  const Names in_header(header, columns_);
  const auto refuse = [&](const Column& column, const char* problem) {
    const std::string names = absl::Utf8SafeCEscape(Shortened(absl::StrJoin(header_, ", "), 300));
    return absl::OutOfRangeError(absl::StrCat(
        source_, ": ", problem, " the ", column.label, "; the file has ", width_,
        width_ == 1 ? " column" : " columns", header.empty() ? " and no header" : ": ", names));
  };
  // Position says nothing once a header shows another order, or a leading column of row numbers.
  bool usual_order = header.empty() || !header.front().empty();
  for (const Column& column : columns_) {
    const std::vector<size_t> matches = in_header.Matches(column);
    if (matches.size() > 1) return refuse(column, "several columns could hold");
    if (!matches.empty() && matches.front() != column.position) usual_order = false;
  }
  absl::flat_hash_set<size_t> taken;
  for (const Column& column : columns_) {
    size_t position = column.position.value_or(width_ == 1 ? 0 : kNone);
    if (!usual_order && !column.names.empty()) position = kNone;
    if (column.must_be_named && (has_header() || !column.position)) position = kNone;
    const std::vector<size_t> matches = in_header.Matches(column);
    if (!matches.empty()) position = matches.front();
    if (position >= width_ || !taken.insert(position).second) {
      return refuse(column, "cannot tell which column holds");
    }
    positions_.push_back(position);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> TextTable::Next() {
  while (at_ < buffer_.size() || !at_end_) {
    const std::string_view rest = std::string_view(buffer_).substr(at_);
    const size_t length = SplitRow(rest, separator_, at_end_, fields_);
    line_ = next_line_;
    if (length == kNone && at_end_) return RefuseLine("a quote is never closed");
    if (std::min(length, rest.size()) > kMaxRowBytes) {
      return RefuseLine("the row is longer than 1 MiB, or a quote is never closed");
    }
    if (length == kNone) {
      RETURN_IF_ERROR(Fill());
      continue;
    }
    at_ += length;
    next_line_ += CountLines(rest.substr(0, length));
    const size_t width = WidthOf(fields_);
    if (width == 0 || IsComment(fields_) ||
        std::equal(header_.begin(), header_.end(), fields_.begin(), fields_.begin() + width)) {
      continue;
    }
    // In a row of another width, the values may have moved to other columns.
    if (fields_.size() < width_ || width > width_) {
      return RefuseLine(absl::StrCat("found ", width, width == 1 ? " field" : " fields", " where ",
                                     header_.empty() ? "the other rows have " : "the header has ",
                                     width_));
    }
    return true;
  }
  return false;
}

absl::StatusOr<Key> TextTable::KeyAt(size_t column) const {
  const std::string_view text = TextAt(column);
  if (const std::optional<Key> key = ParseKey(text)) return *key;
  if (const std::optional<Key> key = ParseExactScientific(text)) return *key;
  if (text.find_first_of("eE") != kNone && ParseNumber(text)) {
    return Refuse(column, "may have lost digits; save ids as whole numbers or as text");
  }
  return Refuse(column, "is not a whole number from -2^63 to 2^64 - 1");
}

Key TextTable::HashAt(size_t column) const {
  const std::string_view text = TextAt(column);
  const bool quoted = text.data() != buffer_.data() && *(text.data() - 1) == '"';
  if (!quoted || text.find('"') == kNone) return HashId(text);
  return HashId(absl::StrReplaceAll(Absl(text), {{"\"\"", "\""}}));
}

absl::StatusOr<double> TextTable::NumberAt(size_t column) const {
  if (const std::optional<double> number = ParseNumber(TextAt(column))) return *number;
  return Refuse(column, "is not a number, such as 4 or 3.5");
}

absl::Status TextTable::Refuse(size_t column, const std::string& problem) const {
  const std::string text = absl::Utf8SafeCEscape(Shortened(TextAt(column), 60));
  if (text.empty()) return RefuseLine(absl::StrCat("the ", columns_[column].label, " is missing"));
  return RefuseLine(absl::StrCat("the ", columns_[column].label, " \"", text, "\" ", problem));
}

absl::Status TextTable::RefuseLine(const std::string& problem) const {
  return absl::InvalidArgumentError(absl::StrCat(source_, ":", line_, ": ", problem));
}

}  // namespace embertier
