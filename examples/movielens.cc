// Matrix factorization with biases on MovieLens ratings, with both embedding tables in Embertier.
//
//   movielens CONFIG [RATINGS]
//
// Column 0 of a row is the user's or the movie's bias, and the other columns are its factors.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <unordered_set>
#include <vector>

#include "absl/strings/str_format.h"
#include "api/cli/text_table.h"
#include "base/status.h"
#include "embertier/table.h"

namespace {

using embertier::Config;
using embertier::Key;
using embertier::Table;
using embertier::TextTable;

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

// Batch `index` of `values`; empty past the end.
template <typename T>
std::span<const T> BatchOf(const std::vector<T>& values, size_t index) {
  const size_t start = std::min(index * kBatch, values.size());
  return std::span(values).subspan(start, std::min(kBatch, values.size() - start));
}

absl::StatusOr<Ratings> ReadRatings(const std::string& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<TextTable> file,
                   TextTable::Open(path, {{"user id", {"userId", "user"}, 0},
                                          {"movie id", {"movieId", "movie", "itemId", "item"}, 1},
                                          {"rating", {"rating", "stars"}, 2}}));
  Ratings ratings;
  while (true) {
    ASSIGN_OR_RETURN(const bool more, file->Next());
    if (!more) break;
    ASSIGN_OR_RETURN(const Key user, file->KeyAt(0));
    ASSIGN_OR_RETURN(const Key movie, file->KeyAt(1));
    ASSIGN_OR_RETURN(const double stars, file->NumberAt(2));
    if (std::abs(stars) > 100) return file->Refuse(2, "is not between -100 and 100");
    ratings.Add(user, movie, static_cast<float>(stars));
  }
  if (ratings.size() >= 10) return ratings;
  return absl::InvalidArgumentError(absl::StrCat(
      path, ": found ", ratings.size(), " ratings; it takes 10 to hold one out for the test"));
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
absl::Status ChooseDevice(embertier::GpuConfig& gpu) {
  const auto try_device = [&] {
    return Table::Open({.dim = 1, .gpu = {{.rows = 1, .device = gpu.device}}, .host = {.rows = 1}});
  };
  absl::StatusOr<std::unique_ptr<Table>> table = try_device();
  if (gpu.optional && absl::IsUnavailable(table.status())) {
    std::puts("No usable GPU was found: its kernels run on the CPU.");
    gpu.device = embertier::GpuConfig::kEmulated;
    table = try_device();
  }
  RETURN_IF_ERROR(table.status());
  gpu.optional = false;
  ASSIGN_OR_RETURN(const embertier::Stats stats, (*table)->GetStats());
  absl::PrintF("GPU device: %s\n", stats.tiers.front().detail);
  return (*table)->Close();
}

// One of the two tables that `config` describes. If there is a tier below the host, the fast tiers
// shrink to a small part of the rows, as they would be for a table of real size.
absl::StatusOr<std::unique_ptr<Table>> OpenTable(Config config, const std::string& role,
                                                 uint64_t seed, const std::vector<Key>& keys) {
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
  ASSIGN_OR_RETURN(std::unique_ptr<Table> table, Table::Open(config));
  ASSIGN_OR_RETURN(const uint64_t size, table->Size());
  if (size == 0) return table;
  RETURN_IF_ERROR(table->Close({.commit = false}));
  return absl::FailedPreconditionError("the table " + config.name +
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
  absl::StatusOr<double> Run(const Ratings& ratings, bool learn) {
    double squares = 0;
    for (size_t batch = 0; batch * kBatch < ratings.size(); ++batch) {
      const std::span<const Key> users = BatchOf(ratings.users, batch);
      const std::span<const Key> movies = BatchOf(ratings.movies, batch);
      const std::span<const float> stars = BatchOf(ratings.stars, batch);
      user_rows_.resize(stars.size() * dim_);
      movie_rows_.resize(stars.size() * dim_);
      RETURN_IF_ERROR(users_.Lookup(users, user_rows_));
      RETURN_IF_ERROR(movies_.Lookup(movies, movie_rows_));
      // The next batch's rows come up while this one is computed.
      RETURN_IF_ERROR(users_.Prefetch(BatchOf(ratings.users, batch + 1)).status());
      RETURN_IF_ERROR(movies_.Prefetch(BatchOf(ratings.movies, batch + 1)).status());
      for (size_t i = 0; i < stars.size(); ++i) {
        const double error = Step(&user_rows_[i * dim_], &movie_rows_[i * dim_], stars[i]);
        squares += error * error;
      }
      if (!learn) continue;
      RETURN_IF_ERROR(users_.ApplyGradients(users, user_rows_));
      RETURN_IF_ERROR(movies_.ApplyGradients(movies, movie_rows_));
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
absl::Status Finish(const char* role, Table& table) {
  ASSIGN_OR_RETURN(const embertier::Stats stats, table.GetStats());
  absl::PrintF("\n%s: %d rows\n  %-6s %10s %10s %10s %10s\n", role, stats.rows, "tier", "rows",
               "hits", "misses", "evictions");
  for (const embertier::TierStats& tier : stats.tiers) {
    absl::PrintF("  %-6s %10d %10d %10d %10d\n", tier.name, tier.rows, tier.hits, tier.misses,
                 tier.evictions);
  }
  RETURN_IF_ERROR(table.Clear());
  return table.Close();
}

absl::Status Train(const char* config_path, const char* ratings_path) {
  ASSIGN_OR_RETURN(Config config, embertier::LoadConfig(config_path));
  if (config.gpu) RETURN_IF_ERROR(ChooseDevice(*config.gpu));
  if (ratings_path == nullptr) std::puts("No ratings file given: using generated ratings.");
  ASSIGN_OR_RETURN(const Ratings all,
                   ratings_path == nullptr ? GenerateRatings() : ReadRatings(ratings_path));
  Ratings train;
  Ratings test;
  for (size_t i = 0; i < all.size(); ++i) {
    (i % 10 == 9 ? test : train).Add(all.users[i], all.movies[i], all.stars[i]);
  }
  absl::PrintF("%d ratings to train on, %d held out\n", train.size(), test.size());

  ASSIGN_OR_RETURN(const auto users, OpenTable(config, "users", 0, train.users));
  ASSIGN_OR_RETURN(const auto movies, OpenTable(config, "movies", 1, train.movies));
  Model model(*users, *movies, train);
  std::mt19937_64 random(2);
  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    ASSIGN_OR_RETURN(const double error, model.Run(Shuffled(train, random), /*learn=*/true));
    absl::PrintF("epoch %d of %d: train rmse %.6f\n", epoch, kEpochs, error);
    std::fflush(stdout);
  }
  ASSIGN_OR_RETURN(const double error, model.Run(test, /*learn=*/false));
  RETURN_IF_ERROR(Finish("users", *users));
  RETURN_IF_ERROR(Finish("movies", *movies));
  absl::PrintF("\ntest rmse: %.6f\n", error);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3 || argv[1][0] == '-') {
    std::fputs("usage: movielens CONFIG [RATINGS]\n", stderr);
    return 2;
  }
  const absl::Status status = Train(argv[1], argv[2]);
  if (!status.ok()) absl::FPrintF(stderr, "movielens: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
