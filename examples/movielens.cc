// Matrix factorization with biases on MovieLens ratings, with both embedding tables in Embertier.
//
//   movielens CONFIG [RATINGS]
//
// Column 0 of a row is the user's or the movie's bias, and the other columns are its factors.
#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "embertier/table.h"

namespace {

using embertier::Config;
using embertier::Key;
using embertier::Table;

constexpr int kEpochs = 6;
constexpr size_t kBatch = 1024;
constexpr float kRegularization = 0.1F;

struct Ratings {
  std::vector<Key> users;
  std::vector<Key> movies;
  std::vector<float> stars;

  size_t size() const { return stars.size(); }
  void Add(Key user, Key movie, float value) {
    users.push_back(user);
    movies.push_back(movie);
    stars.push_back(value);
  }
};

// At the end of this file; it has nothing to do with tables.
Ratings ReadRatings(const std::string& path);

// Every call of a table gives a status. This program stops at the first that is an error.
void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Batch `index` of `values`; empty past the end.
template <typename T>
std::span<const T> BatchOf(const std::vector<T>& values, size_t index) {
  const size_t start = std::min(index * kBatch, values.size());
  return std::span(values).subspan(start, std::min(kBatch, values.size() - start));
}

// Each user and movie has a hidden bias and taste, and a few movies get most of the ratings.
Ratings GenerateRatings() {
  constexpr size_t kUsers = 600;
  constexpr size_t kMovies = 3000;
  std::mt19937_64 random(1);
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<double> uniform;
  std::vector<std::pair<float, float>> traits(kUsers + kMovies);
  for (auto& [bias, taste] : traits) {
    bias = 0.4F * normal(random);
    taste = 0.7F * normal(random);
  }
  Ratings ratings;
  while (ratings.size() < 100'000) {
    const size_t user = random() % kUsers;
    const auto movie = static_cast<size_t>(std::pow(uniform(random), 3) * kMovies);
    const auto [user_bias, user_taste] = traits[user];
    const auto [movie_bias, movie_taste] = traits[kUsers + movie];
    const float stars =
        3.5F + user_bias + movie_bias + user_taste * movie_taste + 0.7F * normal(random);
    ratings.Add(user, movie, std::clamp(std::round(stars * 2) / 2, 0.5F, 5.0F));
  }
  return ratings;
}

// Says which device the GPU tier gets. Where an optional one is missing a table would go on without
// the tier, so the emulated device stands in.
void ChooseDevice(embertier::GpuConfig& gpu) {
  const auto try_device = [&] {
    return Table::Open({.dim = 1, .gpu = {{.rows = 1, .device = gpu.device}}, .host = {.rows = 1}});
  };
  absl::StatusOr<std::unique_ptr<Table>> table = try_device();
  if (gpu.optional && absl::IsUnavailable(table.status())) {
    std::puts("No usable GPU was found: its kernels run on the CPU.");
    gpu.device = embertier::GpuConfig::kEmulated;
    table = try_device();
  }
  Check(table.status());
  gpu.optional = false;
  absl::PrintF("GPU device: %s\n", Checked((*table)->GetStats()).tiers.front().detail);
  Check((*table)->Close());
}

// One of the two tables that `config` describes. If there is a tier below the host, the fast tiers
// shrink to a small part of the rows, as they would be for a table of real size.
std::unique_ptr<Table> OpenTable(Config config, const std::string& role, uint64_t seed,
                                 const std::vector<Key>& keys) {
  const size_t rows = std::unordered_set<Key>(keys.begin(), keys.end()).size();
  config.name += "-" + role;
  config.seed = config.seed.value_or(0) + seed;
  if (config.ssd) config.ssd->path /= role;
  if (config.ssd || config.redis) config.host = {.rows = std::max<size_t>(rows / 5, 1)};
  if (config.ssd && config.redis) {
    config.redis->capacity = 0;
    config.redis->rows = std::max<size_t>(rows / 2, 1);
  }
  if (config.gpu) {
    config.gpu->capacity = 0;
    config.gpu->rows = std::max<size_t>(rows / 10, 1);
  }
  std::unique_ptr<Table> table = Checked(Table::Open(config));
  if (Checked(table->Size()) == 0) return table;
  Check(table->Close({.commit = false}));
  throw std::runtime_error("the table " + config.name +
                           " already has rows; give the config another name or path");
}

class Model {
 public:
  Model(Table& users, Table& movies, const Ratings& train)
      : users_(users), movies_(movies), dim_(users.dim()) {
    double sum = 0;
    for (const float stars : train.stars) sum += stars;
    mean_ = static_cast<float>(sum / static_cast<double>(train.size()));
    lowest_ = std::ranges::min(train.stars);
    highest_ = std::ranges::max(train.stars);
  }

  // One pass over `ratings`, which gives their root mean squared error.
  double Run(const Ratings& ratings, bool learn) {
    double squares = 0;
    for (size_t batch = 0; batch * kBatch < ratings.size(); ++batch) {
      const std::span<const Key> users = BatchOf(ratings.users, batch);
      const std::span<const Key> movies = BatchOf(ratings.movies, batch);
      const std::span<const float> stars = BatchOf(ratings.stars, batch);
      user_rows_.resize(stars.size() * dim_);
      movie_rows_.resize(stars.size() * dim_);
      Check(users_.Lookup(users, user_rows_));
      Check(movies_.Lookup(movies, movie_rows_));
      // The next batch's rows come up while this one is computed.
      Check(users_.Prefetch(BatchOf(ratings.users, batch + 1)).status());
      Check(movies_.Prefetch(BatchOf(ratings.movies, batch + 1)).status());
      for (size_t i = 0; i < stars.size(); ++i) {
        const double error = Step(&user_rows_[i * dim_], &movie_rows_[i * dim_], stars[i]);
        squares += error * error;
      }
      if (!learn) continue;
      Check(users_.ApplyGradients(users, user_rows_));
      Check(movies_.ApplyGradients(movies, movie_rows_));
    }
    return std::sqrt(squares / static_cast<double>(ratings.size()));
  }

 private:
  // Gives the error for one rating, and replaces both rows with their gradients.
  float Step(float* user, float* movie, float stars) const {
    float prediction = mean_ + user[0] + movie[0];
    for (size_t c = 1; c < dim_; ++c) prediction += user[c] * movie[c];
    const float error = prediction - stars;
    for (size_t c = 0; c < dim_; ++c) {
      const float user_weight = user[c];
      user[c] = error * (c == 0 ? 1 : movie[c]) + kRegularization * user_weight;
      movie[c] = error * (c == 0 ? 1 : user_weight) + kRegularization * movie[c];
    }
    return std::clamp(prediction, lowest_, highest_) - stars;
  }

  Table& users_;
  Table& movies_;
  size_t dim_;
  float mean_ = 0;
  float lowest_ = 0;
  float highest_ = 0;
  std::vector<float> user_rows_;
  std::vector<float> movie_rows_;
};

Ratings Shuffled(const Ratings& ratings, std::mt19937_64& random) {
  Ratings shuffled = ratings;
  for (size_t i = shuffled.size(); i > 1; --i) {
    const size_t other = random() % i;
    std::swap(shuffled.users[i - 1], shuffled.users[other]);
    std::swap(shuffled.movies[i - 1], shuffled.movies[other]);
    std::swap(shuffled.stars[i - 1], shuffled.stars[other]);
  }
  return shuffled;
}

// Prints the table's tiers, and leaves it empty for the next run.
void Finish(const char* role, Table& table) {
  const embertier::Stats stats = Checked(table.GetStats());
  absl::PrintF("\n%s: %d rows\n  %-6s %10s %10s %10s %10s\n", role, stats.rows, "tier", "rows",
               "hits", "misses", "evictions");
  for (const embertier::TierStats& tier : stats.tiers) {
    absl::PrintF("  %-6s %10d %10d %10d %10d\n", tier.name, tier.rows, tier.hits, tier.misses,
                 tier.evictions);
  }
  Check(table.Clear());
  Check(table.Close());
}

void Train(const char* config_path, const char* ratings_path) {
  Config config = Checked(embertier::LoadConfig(config_path));
  if (config.gpu) ChooseDevice(*config.gpu);
  if (ratings_path == nullptr) std::puts("No ratings file given: using generated ratings.");
  const Ratings all = ratings_path == nullptr ? GenerateRatings() : ReadRatings(ratings_path);
  Ratings train;
  Ratings test;
  for (size_t i = 0; i < all.size(); ++i) {
    (i % 10 == 9 ? test : train).Add(all.users[i], all.movies[i], all.stars[i]);
  }
  absl::PrintF("%d ratings to train on, %d held out\n", train.size(), test.size());

  const auto users = OpenTable(config, "users", 0, train.users);
  const auto movies = OpenTable(config, "movies", 1, train.movies);
  Model model(*users, *movies, train);
  std::mt19937_64 random(2);
  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    const double error = model.Run(Shuffled(train, random), /*learn=*/true);
    absl::PrintF("epoch %d of %d: train rmse %.6f\n", epoch, kEpochs, error);
    std::fflush(stdout);
  }
  const double error = model.Run(test, /*learn=*/false);
  Finish("users", *users);
  Finish("movies", *movies);
  absl::PrintF("\ntest rmse: %.6f\n", error);
}

// The ratings file, as MovieLens, a spreadsheet, NumPy or pandas saves it.

using Fields = std::vector<std::string>;

// Takes the first row off `text`. Gives no fields if a quote is never closed.
Fields TakeRow(absl::string_view& text, absl::string_view separator) {
  Fields fields;
  do {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    std::string& field = fields.emplace_back();
    while (absl::ConsumePrefix(&text, "\"")) {  // Once more for each doubled quote.
      const size_t end = text.find('"');
      if (end == text.npos) return {};
      field.append(text.data(), end);
      text.remove_prefix(end + 1);
    }
    while (!text.empty() && text[0] != '\n' && !absl::StartsWith(text, separator)) {
      field += text[0];
      text.remove_prefix(1);
    }
    absl::StripAsciiWhitespace(&field);
  } while (absl::ConsumePrefix(&text, separator));
  absl::ConsumePrefix(&text, "\n");
  return fields;
}

// NaN if it is no number. A long double holds every 64-bit id exactly.
long double ToNumber(std::string field) {
  // Before three digits, a comma could as well mark thousands.
  const size_t comma = field.find(',');
  if (comma != field.npos && field.size() - comma != 4) field[comma] = '.';
  char* end = nullptr;
  const long double number = std::strtold(field.c_str(), &end);
  return !field.empty() && end == field.c_str() + field.size() ? number : NAN;
}

std::optional<Key> ToId(const std::string& field) {
  const long double id = ToNumber(field);
  if (!(id == std::floor(id) && id >= -0x1p63L && id < 0x1p64L)) return std::nullopt;
  // NumPy writes 12 as 1.200000000000000000e+01. A spreadsheet's 1.2E+11 has lost digits.
  const size_t mark = field.find_first_of("eExX");
  if (mark != field.npos && absl::ascii_tolower(field[mark]) == 'e' &&
      std::abs(id) >= std::min(std::pow(10, mark - 1), 0x1p53)) {
    return std::nullopt;
  }
  return id < 0 ? static_cast<Key>(id) : static_cast<Key>(static_cast<uint64_t>(id));
}

size_t CountNumbers(const Fields& fields) {
  return std::ranges::count_if(fields, [](auto& field) { return !std::isnan(ToNumber(field)); });
}

// The one that gives the most rows with several numbers, near the start.
absl::string_view FindSeparator(absl::string_view text) {
  const auto rows_of_numbers = [text](absl::string_view separator) {
    int rows = 0;
    for (absl::string_view rest = text.substr(0, 20'000); !rest.empty();) {
      rows += CountNumbers(TakeRow(rest, separator)) > 1;
    }
    return rows;
  };
  return std::ranges::max({"::", "\t", ";", ",", "|", " "}, {}, rows_of_numbers);
}

// Where a header has the user, the movie and the rating: -1 if nowhere, and -2 if in two places.
std::array<int, 3> FindColumns(const Fields& header) {
  const Fields names[] = {
      {"userid", "user"}, {"movieid", "movie", "itemid", "item"}, {"rating", "stars"}};
  std::array columns = {-1, -1, -1};
  for (int at = 0; at < std::ssize(header); ++at) {
    std::string name = absl::AsciiStrToLower(header[at]);
    std::erase_if(name, [](char letter) { return !absl::ascii_isalnum(letter); });
    for (size_t i = 0; i < columns.size(); ++i) {
      if (std::ranges::count(names[i], name) > 0) columns[i] = columns[i] == -1 ? at : -2;
    }
  }
  return columns;
}

// Without the empty fields at the end.
size_t WidthOf(const Fields& fields) {
  size_t width = fields.size();
  while (width > 0 && fields[width - 1].empty()) --width;
  return width;
}

bool IsComment(const Fields& fields) { return fields[0] == "#" || fields[0].starts_with("# "); }

// Skips titles, blank rows, comments and repeats of the header. Any other row must be a rating.
class RatingsFile {
 public:
  explicit RatingsFile(const std::string& path) : path_(path) {
    const std::ifstream file(path, std::ios::binary);
    if (!file) Check(absl::ErrnoToStatus(errno, "cannot read " + path));
    text_ = absl::StrReplaceAll((std::ostringstream() << file.rdbuf()).str(),
                                {{"\r\n", "\n"}, {"\r", "\n"}, {"\ufeff", ""}, {"\u00a0", " "}});
    rest_ = text_;
    if (text_.find('\0') < 4096) Refuse("not UTF-8 text; unpack it, or save it as CSV in UTF-8");
    separator_ = FindSeparator(text_);
    if (separator_ == " ") std::ranges::replace(text_, '\t', ' ');
  }

  Ratings Read() {
    ReadHeader();
    Ratings ratings;
    while (NextRow()) {
      if (IsComment(fields_) || fields_ == header_) continue;
      // In a row of another width, the values may have moved to other columns.
      if (WidthOf(fields_) > width_ || fields_.size() < width_) {
        Refuse("the rows above have ", width_, " fields, and this one has ", WidthOf(fields_));
      }
      const Key user = Id("user", fields_[columns_[0]]);
      const Key movie = Id("movie", fields_[columns_[1]]);
      const long double stars = ToNumber(fields_[columns_[2]]);
      if (!(std::abs(stars) <= 100)) {
        Refuse("the rating \"", fields_[columns_[2]].substr(0, 60),
               "\" is not a number between -100 and 100");
      }
      ratings.Add(user, movie, static_cast<float>(stars));
    }
    return ratings;
  }

 private:
  // Stops after a header that names all columns, or else before the first row of three numbers.
  void ReadHeader() {
    std::optional<size_t> damaged;  // A rating with a bad value must not pass for a title.
    size_t header_start = 0;
    while (NextRow() && (IsComment(fields_) || CountNumbers(fields_) < 3)) {
      const bool comment = IsComment(fields_);
      if (comment && separator_ == " ") fields_.erase(fields_.begin());  // NumPy's header.
      if (const std::array named = FindColumns(fields_); std::ranges::min(named) >= 0) {
        header_ = fields_;
        columns_ = named;
        width_ = WidthOf(fields_);
        return;
      }
      if (comment) continue;
      if (!damaged && (CountNumbers({fields_[0]}) > 0 || CountNumbers(fields_) > 1))
        damaged = row_start_;
      header_ = fields_;
      header_start = row_start_;
    }
    width_ = WidthOf(fields_);
    rest_ = absl::string_view(text_).substr(row_start_);
    // The usual order holds, unless the header shows another, or a first column of row numbers.
    const std::array named = FindColumns(header_);
    const auto agrees = [&](int column) { return named[column] == -1 || named[column] == column; };
    if (damaged || !std::ranges::all_of(columns_, agrees) ||
        (!header_.empty() && header_[0].empty())) {
      row_start_ = damaged.value_or(header_start);
      Refuse("expected a user id, a movie id and a rating, or the header userId,movieId,rating");
    }
  }

  // Moves to the next row that is not blank.
  bool NextRow() {
    for (fields_.clear(); WidthOf(fields_) == 0;) {
      row_start_ = text_.size() - rest_.size();
      if (rest_.empty()) return false;
      fields_ = TakeRow(rest_, separator_);
      if (fields_.empty()) Refuse("a quote is never closed");
    }
    return true;
  }

  Key Id(const char* label, const std::string& field) const {
    if (const std::optional<Key> id = ToId(field)) return *id;
    Refuse("the ", label, " id \"", field.substr(0, 60),
           "\" is not a whole number of 64 bits, with all of its digits");
  }

  template <typename... Parts>
  [[noreturn]] void Refuse(const Parts&... problem) const {
    const auto line = 1 + std::count(text_.data(), text_.data() + row_start_, '\n');
    throw std::runtime_error(absl::StrCat(path_, ":", line, ": ", problem...));
  }

  std::string path_;
  std::string text_;
  absl::string_view separator_;
  Fields header_;
  std::array<int, 3> columns_ = {0, 1, 2};
  size_t width_ = 0;

  size_t row_start_ = 0;
  Fields fields_;
  absl::string_view rest_;
};

Ratings ReadRatings(const std::string& path) {
  Ratings ratings = RatingsFile(path).Read();
  if (ratings.size() >= 10) return ratings;
  throw std::runtime_error(absl::StrCat(path, ": found ", ratings.size(),
                                        " ratings; it takes 10 to hold one out for the test"));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3 || argv[1][0] == '-') {
    std::fputs("usage: movielens CONFIG [RATINGS]\n", stderr);
    return 2;
  }
  try {
    Train(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "movielens: %s\n", error.what());
    return 1;
  }
}
