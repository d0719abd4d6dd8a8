#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>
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

TEST_P(Collectives, AllReduceMultipliesEachInputOnceByItsRanksFactor) {
  for_each_size([](const Rank& rank, size_t size) {
    const auto floats_times = [&](int factor) {
      Numbers bits = input_of(0, size);
      for (int32_t& each : bits) each = std::bit_cast<int32_t>(static_cast<float>(each * factor));
      return bits;
    };
    Call call = rank.call(Kind::kAllReduce);
    call.dtype = c10::ScalarType::Float;
    // The first rank has none.
    if (rank.index > 0) call.factor = static_cast<float>(rank.index + 1);
    Numbers numbers = floats_times(1);
    rank.transport.run(call, in_pieces(numbers, 333 + rank.index), in_pieces(numbers, 1001));
    EXPECT_EQ(numbers, floats_times(rank.size * (rank.size + 1) / 2));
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

// Several chunks of each stage are under way at once, in a group whose order mixes the hosts.
TEST(Hierarchy, LongMessagesCrossOnceForEachHost) {
  constexpr size_t kBlock = 1'400'003;
  const Ranks members{3, 0, 2, 1};
  const auto carried_blocks = [&](Kind kind, const auto& check) {
    const size_t bytes = run_job({1, 2, 1}, [&](const Rank& rank) {
      Call call = rank.call(kind, members);
      call.peer = 1;
      check(rank, call, std::ranges::find(members, rank.index) - members.begin());
    });
    return static_cast<double>(bytes) / (4 * kBlock);
  };
  const auto all_reduce = [&](const Rank& rank, const Call& call, size_t /*place*/) {
    EXPECT_TRUE(rank.run(call, input_of(rank.index, 3 * kBlock), 3 * kBlock) ==
                sum_of(members, 3 * kBlock));
  };
  const auto broadcast = [&](const Rank& rank, const Call& call, size_t /*place*/) {
    EXPECT_TRUE(rank.run(call, input_of(rank.index, 2 * kBlock), 2 * kBlock) ==
                input_of(1, 2 * kBlock));
  };
  const auto all_gather = [&](const Rank& rank, const Call& call, size_t /*place*/) {
    Numbers expected;
    for (const int member : members) append(expected, input_of(member, kBlock));
    EXPECT_TRUE(rank.run(call, input_of(rank.index, kBlock), 4 * kBlock) == expected);
  };
  const auto reduce_scatter = [&](const Rank& rank, const Call& call, size_t place) {
    EXPECT_TRUE(rank.run(call, input_of(rank.index, 4 * kBlock), kBlock) ==
                sum_of(members, kBlock, place * kBlock));
  };
  EXPECT_NEAR(carried_blocks(Kind::kAllReduce, all_reduce), 2 * 2 * 3, 0.01);
  EXPECT_NEAR(carried_blocks(Kind::kBroadcast, broadcast), 2 * 2, 0.01);
  EXPECT_NEAR(carried_blocks(Kind::kAllGather, all_gather), 2 * 4, 0.01);
  EXPECT_NEAR(carried_blocks(Kind::kReduceScatter, reduce_scatter), 2 * 4, 0.01);
}

TEST(Hierarchy, ARankHasAsManyThreadsAmongTwelveHostsAsAmongTwo) {
  const auto threads_of_each = [](int hosts) {
    const auto count = [] {
      return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
    };
    int64_t during = 0;
    run_job(Hosts(hosts, 1), [&](const Rank& rank) {
      const Call call = rank.call(Kind::kAllReduce);
      EXPECT_EQ(rank.run(call, input_of(rank.index, 9000), 9000), sum_of(call.members, 9000));
      if (rank.index == 0) during = count();
      rank.run(call, {}, 0);
    });
    return std::round(static_cast<double>(during - count()) / hosts);
  };
  EXPECT_LE(threads_of_each(12), threads_of_each(2) + 1);
}

}  // namespace
}  // namespace lockstep::transport::testing
