// What every Home must do. A test binary runs the suite on its own kinds of home with
//
//   INSTANTIATE_TEST_SUITE_P(Ssd, StoreConformance, Homes({{"Log", MakeLogPlace}}), HomeName);
#ifndef EMBERTIER_TESTS_SUPPORT_STORE_CONFORMANCE_H_
#define EMBERTIER_TESTS_SUPPORT_STORE_CONFORMANCE_H_

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "tests/support/stored_rows.h"
#include "tiers/store.h"

namespace embertier::test {

// Opens the home in one place, such as a directory or a server, that lives as long as the function.
using HomePlace = std::function<absl::StatusOr<std::unique_ptr<Home>>(const StoreSpec&)>;

struct HomeKind {
  std::string name;
  std::function<HomePlace()> make_place;  // A new, empty place for each test.

  friend void PrintTo(const HomeKind& kind, std::ostream* out) { *out << kind.name; }
};

class StoreConformance : public testing::TestWithParam<HomeKind> {};

decltype(testing::ValuesIn(std::vector<HomeKind>())) Homes(const std::vector<HomeKind>& kinds);
std::string HomeName(const testing::TestParamInfo<HomeKind>& info);

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_STORE_CONFORMANCE_H_
