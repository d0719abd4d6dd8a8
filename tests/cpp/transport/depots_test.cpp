#include "transport/depots.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace lockstep::transport {
namespace {

class TwoDepots : public ::testing::Test {
 protected:
  // Nothing if it found no room.
  std::optional<Letter> pass(size_t bytes, std::byte fill) {
    std::vector contents(bytes, fill);
    const std::optional<uint64_t> place = sender_.leave(Stream(contents));
    if (!place) return std::nullopt;
    Letter letter{.envelope = {.bytes = bytes}};
    receiver_.fetch(1, *place, letter);
    return letter;
  }

 private:
  Descriptor memory_ = create_memory(SharedArea::bytes(2));
  SharedArea area_{memory_, 2};
  Depots sender_{area_, 1};
  Depots receiver_{area_, 0};
};

TEST_F(TwoDepots, LettersKeepTheirContentsInWhateverOrderTheyAreRead) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  std::array<std::pair<Letter, std::byte>, 8> unread{};
  for (int turn = 0; turn < 500; ++turn) {
    auto& [letter, fill] = unread[random() % unread.size()];
    ASSERT_EQ(std::ranges::count(letter.contents, fill), letter.envelope.bytes);
    fill = static_cast<std::byte>(turn);
    letter = pass(1 + (random() % 1000), fill).value_or(Letter());
    ASSERT_FALSE(letter.contents.empty());
  }
}

TEST_F(TwoDepots, OneIsFullUntilALetterHasBeenRead) {
  constexpr size_t kHalf = SharedArea::kDepotBytes / 2;
  std::optional<Letter> first = pass(kHalf, std::byte{1});
  EXPECT_TRUE(first);
  EXPECT_FALSE(pass(kHalf, std::byte{2}));
  first.reset();
  EXPECT_TRUE(pass(kHalf, std::byte{3}));
}

}  // namespace
}  // namespace lockstep::transport
