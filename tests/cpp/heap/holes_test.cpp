#include "heap/holes.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

namespace lockstep::heap {
namespace {

using Stretch = Holes::Stretch;

constexpr size_t kLarge = 64;
constexpr size_t kBytes = 64 * kLarge;

// Each byte says whether it is taken.
class HolesTest : public ::testing::Test {
 protected:
  static constexpr std::byte kFree{0}, kTaken{1};

  Stretch part(size_t start, size_t bytes) { return Stretch(memory_).subspan(start, bytes); }

  static void mark_taken(Stretch stretch) {
    EXPECT_THAT(std::vector(stretch.begin(), stretch.end()), ::testing::Each(kFree));
    std::ranges::fill(stretch, kTaken);
  }

  void put(Stretch stretch) {
    std::ranges::fill(stretch, kFree);
    holes_.put(stretch);
  }

  // Takes and frees at random, and returns what is still taken.
  std::vector<Stretch> churn(unsigned seed) {
    std::mt19937 chance(seed);
    std::vector<Stretch> taken;
    for (int turn = 0; turn < 500; ++turn) {
      if (!taken.empty() && chance() % 5 < 2) {
        std::swap(taken[chance() % taken.size()], taken.back());
        put(taken.back());
        taken.pop_back();
        continue;
      }
      const auto bytes = static_cast<int64_t>(1 + (chance() % (3 * kLarge)));
      std::byte* const start = holes_.take(bytes);
      EXPECT_EQ(start == nullptr, std::ranges::search_n(memory_, bytes, kFree).empty());
      if (start != nullptr) mark_taken(taken.emplace_back(start, bytes));
    }
    return taken;
  }

  std::array<std::byte, kBytes> memory_{};
  Holes holes_;
};

TEST_F(HolesTest, RefusesOnlyWhatFitsNowhereAndEndsInOnePiece) {
  holes_.add(part(0, kBytes / 2));
  holes_.add(part(kBytes / 2, kBytes / 2));
  for (unsigned seed = 0; seed < 10; ++seed) {
    for (const Stretch stretch : churn(seed)) put(stretch);
  }
  EXPECT_EQ(holes_.take(kBytes), memory_.data());
}

TEST_F(HolesTest, TakesTheSmallestHoleAndTheTopLast) {
  holes_.add(part(0, 110));
  ASSERT_EQ(holes_.take(100), memory_.data());
  holes_.put(part(0, 30));
  holes_.put(part(50, 20));
  EXPECT_EQ(holes_.take(10), &memory_[50]);
  EXPECT_EQ(holes_.take(30), memory_.data());
  EXPECT_EQ(holes_.take(10), &memory_[60]);
  EXPECT_EQ(holes_.take(10), &memory_[100]);
}

TEST_F(HolesTest, KeepsATopThatNewMemoryDoesNotFollow) {
  holes_.add(part(0, 10));
  holes_.add(part(20, 10));
  EXPECT_EQ(holes_.take(11), nullptr);
  EXPECT_EQ(holes_.take(10), memory_.data());
  EXPECT_EQ(holes_.take(10), &memory_[20]);
}

TEST_F(HolesTest, ListsWhatIsFree) {
  holes_.add(memory_);
  const std::vector<Stretch> taken = churn(1);
  for (size_t i = 0; i < taken.size(); i += 2) put(taken[i]);
  const std::vector<Stretch> large = holes_.of_at_least(kLarge);
  ASSERT_FALSE(large.empty());
  for (const Stretch hole : large) {
    EXPECT_GE(hole.size(), kLarge);
    mark_taken(hole);
  }
  EXPECT_TRUE(std::ranges::search_n(memory_, kLarge, kFree).empty());
}

}  // namespace
}  // namespace lockstep::heap
