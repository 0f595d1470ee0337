// Reads columns of numbers from delimited text, as people and spreadsheets save it.
#ifndef EMBERTIER_API_CLI_TEXT_TABLE_H_
#define EMBERTIER_API_CLI_TEXT_TABLE_H_

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "embertier/types.h"

namespace embertier {

// Finds the separator (comma, tab, semicolon, "|", "::" or spaces) and the header, if there is one.
// Skips titles above the data, blank rows, "#" comments and repeats of the header. Any other row
// that does not fit is an error that names its line. Reads once, from start to end, so a pipe
// works.
class TextTable {
 public:
  struct Column {
    std::string label;               // For messages: "user id".
    std::vector<std::string> names;  // Any of these in the header; case and punctuation aside.
    // From 0, if no name is found. Without it, the column must be named, or be the only one.
    std::optional<size_t> position = {};
    bool must_be_named = false;  // Even with a position, if the file has a header.
    bool text = false;           // Its fields need not be numbers.
  };

  // Gives OutOfRange if a column is not there, or could be one of several.
  static absl::StatusOr<std::unique_ptr<TextTable>> Open(const std::filesystem::path& path,
                                                         std::vector<Column> columns);
  // Whether Open failed for want of a row with a number in it.
  static bool FoundNoNumbers(const absl::Status& status);
  ~TextTable();
  TextTable(const TextTable&) = delete;
  TextTable& operator=(const TextTable&) = delete;

  // Moves to the next row, or gives false at the end.
  absl::StatusOr<bool> Next();

  // Of the current row. `column` counts within those given to Open.
  std::string_view TextAt(size_t column) const { return fields_[positions_[column]]; }
  absl::StatusOr<Key> KeyAt(size_t column) const;
  // HashId of the text, in which a doubled quote between quotes is one.
  Key HashAt(size_t column) const;
  absl::StatusOr<double> NumberAt(size_t column) const;
  // "FILE:LINE: LABEL "TEXT" `problem`".
  absl::Status Refuse(size_t column, const std::string& problem) const;

  bool has_header() const { return !header_.empty(); }
  size_t width() const { return width_; }
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  TextTable(std::string source, std::FILE* file, std::vector<Column> columns);

  absl::Status Fill();
  absl::Status Survey();
  absl::Status PlaceColumns();
  absl::Status RefuseLine(const std::string& problem) const;

  std::string source_;
  std::FILE* file_;
  std::vector<Column> columns_;

  std::string_view separator_;
  std::vector<std::string> header_;  // Empty if there is none.
  size_t width_ = 0;
  std::vector<size_t> positions_;  // Of each of `columns_`.

  std::string buffer_;
  size_t at_ = 0;
  bool at_end_ = false;  // `buffer_` has the rest of the file.
  uint64_t bytes_read_ = 0;
  uint64_t line_ = 0;  // Where the current row starts.
  uint64_t next_line_ = 1;
  std::vector<std::string_view> fields_;
};

}  // namespace embertier

#endif  // EMBERTIER_API_CLI_TEXT_TABLE_H_
