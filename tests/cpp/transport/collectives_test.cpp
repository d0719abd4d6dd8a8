#include <gmock/gmock.h>

#include <random>

#include "job.h"

namespace lockstep::transport::testing {
namespace {

constexpr size_t kSlot = kSlotBytes / sizeof(int32_t);
constexpr std::array<size_t, 5> kSizes{0, 1, 2051, kSlot, (2 * kSlot) + 7};

// The elements of `rank`'s input from position `first` on.
Numbers input_of(int rank, size_t size, size_t first = 0) {
  Numbers numbers(size);
  std::iota(numbers.begin(), numbers.end(), (1'000'000 * rank) + static_cast<int>(first));
  return numbers;
}

Numbers sum_of(const Ranks& members, size_t size, size_t first = 0) {
  Numbers total(size);
  for (const int member : members)
    std::ranges::transform(total, input_of(member, size, first), total.begin(), std::plus());
  return total;
}

void append(Numbers& all, const Numbers& more) { all.insert(all.end(), more.begin(), more.end()); }

Stream in_pieces(Numbers& numbers, size_t length) {
  Stream stream;
  for (size_t start = 0; start < numbers.size(); start += length) {
    const auto piece = std::span(numbers).subspan(start, std::min(length, numbers.size() - start));
    stream.append(std::as_writable_bytes(piece));
  }
  return stream;
}

class Collectives : public ::testing::TestWithParam<Hosts> {
 protected:
  static void for_each_size(const std::function<void(const Rank&, size_t)>& check) {
    run_job(GetParam(), [&](const Rank& rank) {
      for (const size_t size : kSizes) check(rank, size);
    });
  }
};

TEST_P(Collectives, AllReduce) {
  for_each_size([](const Rank& rank, size_t size) {
    Call call = rank.call(Kind::kAllReduce);
    Numbers expected = sum_of(call.members, size);
    EXPECT_EQ(rank.run(call, input_of(rank.index, size), size), expected);
    call.op = ReduceOp::kAverage;
    for (int32_t& total : expected) total /= rank.size;
    EXPECT_EQ(rank.run(call, input_of(rank.index, size), size), expected);
  });
}

TEST_P(Collectives, AllReduceOfBuffersThatEachRankSplitsItsOwnWay) {
  for_each_size([](const Rank& rank, size_t size) {
    const Call call = rank.call(Kind::kAllReduce);
    Numbers input = input_of(rank.index, size);
    Numbers output(size);
    for (Numbers* result : {&output, &input}) {
      rank.transport.run(call, in_pieces(input, 333 + rank.index), in_pieces(*result, 1001));
      EXPECT_EQ(*result, sum_of(call.members, size));
    }
  });
}

TEST_P(Collectives, Broadcast) {
  for_each_size([](const Rank& rank, size_t size) {
    Call call = rank.call(Kind::kBroadcast);
    call.peer = rank.size - 1;
    EXPECT_EQ(rank.run(call, input_of(rank.index, size), size), input_of(call.peer, size));
  });
}

TEST_P(Collectives, AllGather) {
  for_each_size([](const Rank& rank, size_t size) {
    Numbers expected;
    for (int member = 0; member < rank.size; ++member) append(expected, input_of(member, size));
    EXPECT_EQ(rank.run(rank.call(Kind::kAllGather), input_of(rank.index, size), expected.size()),
              expected);
  });
}

TEST_P(Collectives, ReduceScatter) {
  for_each_size([](const Rank& rank, size_t size) {
    const Call call = rank.call(Kind::kReduceScatter);
    EXPECT_EQ(rank.run(call, input_of(rank.index, size * rank.size), size),
              sum_of(call.members, size, size * rank.index));
  });
}

TEST_P(Collectives, UnevenAllToAll) {
  for_each_size([](const Rank& rank, size_t size) {
    const auto block = [&](int from, int to) {
      return input_of((10 * from) + to, size * ((from + (2 * to)) % 3) / 2);
    };
    Call call = rank.call(Kind::kAllToAll);
    Numbers input;
    Numbers expected;
    for (const int peer : call.members) {
      append(input, block(rank.index, peer));
      append(expected, block(peer, rank.index));
      call.send_bytes.push_back(4 * std::ssize(block(rank.index, peer)));
      call.receive_bytes.push_back(4 * std::ssize(block(peer, rank.index)));
    }
    EXPECT_EQ(rank.run(call, input, expected.size()), expected);
  });
}

TEST_P(Collectives, PayloadsOfAnyLength) {
  for_each_size([](const Rank& rank, size_t size) {
    std::vector<std::string> payloads(rank.size);
    for (int member = 0; member < rank.size; ++member)
      payloads[member].assign(4 * size / (member + 1), static_cast<char>(member));
    EXPECT_EQ(rank.transport.gather_payloads(rank.call(Kind::kAllGather), payloads[rank.index]),
              payloads);
  });
}

TEST_P(Collectives, ARingOfSendsNeverBlocksAndTagsSelect) {
  for_each_size([](const Rank& rank, size_t size) {
    Call send = rank.call(Kind::kSend);
    Call receive = rank.call(Kind::kReceive);
    send.peer = (rank.index + 1) % rank.size;
    receive.peer = (rank.index + rank.size - 1) % rank.size;
    for (send.tag = 0; send.tag < 2; ++send.tag)
      rank.run(send, input_of(rank.index, size, send.tag), 0);
    for (receive.tag = 1; receive.tag >= 0; --receive.tag)
      EXPECT_EQ(rank.run(receive, {}, size), input_of(receive.peer, size, receive.tag));
  });
}

TEST_P(Collectives, RandomOverlappingSubgroups) {
  run_job(GetParam(), [](const Rank& rank) {
    // NOLINTNEXTLINE(bugprone-random-generator-seed): every rank must draw the same groups.
    std::mt19937 random(7);
    for (int turn = 0; turn < 200; ++turn) {
      Call call = rank.call(Kind::kAllReduce);
      std::ranges::shuffle(call.members, random);
      call.members.resize(1 + (random() % rank.size));
      const size_t size = random() % 5000;
      if (std::ranges::count(call.members, rank.index) == 0) continue;
      EXPECT_EQ(rank.run(call, input_of(rank.index, size), size), sum_of(call.members, size));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Jobs, Collectives,
                         ::testing::Values(Hosts{1}, Hosts{2}, Hosts{3}, Hosts{5}, Hosts{1, 1},
                                           Hosts{2, 2}, Hosts{1, 3, 1}));

TEST(Hierarchy, TheNetworkCarriesOneContributionForEachHost) {
  constexpr size_t kBytes = 4 * kSlotBytes;
  const size_t carried = run_job({3, 3}, [](const Rank& rank) {
    rank.run(rank.call(Kind::kAllReduce), Numbers(kBytes / 4), kBytes / 4);
  });
  EXPECT_NEAR(carried, 2 * kBytes, 0.01 * kBytes);
}

}  // namespace
}  // namespace lockstep::transport::testing
