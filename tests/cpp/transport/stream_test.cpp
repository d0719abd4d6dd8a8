#include "transport/stream.h"

#include <gtest/gtest.h>

#include <random>

namespace lockstep::transport {
namespace {

TEST(Stream, WritesPastCachesAtAnyAlignmentAndNowhereElse) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::byte> memory(1500);
    std::vector<size_t> places;
    Stream stream;
    for (size_t start = random() % 70; start < 1000; start += random() % 70) {
      const size_t length = 1 + (random() % 400);
      stream.append(std::span(memory).subspan(start, length));
      for (size_t i = 0; i < length; ++i) places.push_back(start++);
    }
    const size_t offset = random() % stream.size();
    std::vector<std::byte> message(random() % (stream.size() - offset));
    std::vector<std::byte> wanted = memory;
    for (size_t i = 0; i < message.size(); ++i)
      wanted[places[offset + i]] = message[i] = static_cast<std::byte>(random() | 1);
    stream.write_past_caches(offset, message);
    ASSERT_EQ(memory, wanted) << "seed " << seed;
  }
}

}  // namespace
}  // namespace lockstep::transport
