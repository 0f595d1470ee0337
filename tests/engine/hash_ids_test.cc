#include "embertier/hash_ids.h"

#include <string>
#include <string_view>
#include <vector>

#include "tests/support/checks.h"

namespace embertier::test {
namespace {

TEST(HashIdsTest, KeysAreAsReleased) {
  const std::vector<std::string> texts = {"", "a", {"a\0b", 3}, "東京", std::string(241, 'x')};
  const std::vector<Key> expected = {3244421341483603138, -1817709641818812897,
                                     -3053320904733732015, 5087795124118550966,
                                     1502687544462699037};
  std::vector<Key> keys(texts.size());
  ASSERT_OK(HashIds(texts, keys));
  EXPECT_EQ(keys, expected);
  const std::vector<std::string_view> views(texts.rbegin(), texts.rend());
  ASSERT_OK(HashIds(views, keys));
  EXPECT_EQ(keys, std::vector(expected.rbegin(), expected.rend()));
  EXPECT_EQ(HashId({}), expected[0]);
}

TEST(HashIdsTest, TooFewKeysAreRefused) {
  const std::vector<std::string> texts = {"a", "b"};
  std::vector<Key> keys(1);
  EXPECT_TRUE(Fails(HashIds(texts, keys), Code::kInvalidArgument, "it must have 2"));
}

}  // namespace
}  // namespace embertier::test
