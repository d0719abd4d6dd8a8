#include <gmock/gmock.h>

#include <barrier>

#include "job.h"

namespace lockstep::transport::testing {
namespace {

Call in_group(Call call, int group) {
  call.group = group;
  return call;
}

int32_t sum_in_group(const Rank& rank, int group, int32_t term) {
  Numbers numbers{term};
  const Stream stream(std::as_writable_bytes(std::span(numbers)));
  rank.transport.run(in_group(rank.call(Kind::kAllReduce), group), stream, stream);
  return numbers.front();
}

class Groups : public ::testing::TestWithParam<Hosts> {};

TEST_P(Groups, EachThreadHasItsOwn) {
  run_job(GetParam(), [](const Rank& rank) {
    std::vector<std::jthread> threads;
    for (const int group : {0, 1, 2}) {
      threads.emplace_back([&rank, group] {
        for (int step = 0; step < 50; ++step)
          EXPECT_EQ(sum_in_group(rank, group, (100 * group) + step), 4 * ((100 * group) + step));
      });
    }
  });
}

TEST_P(Groups, AMessageStaysInItsOwn) {
  run_job(GetParam(), [](const Rank& rank) {
    Call call = rank.call(rank.index == 0 ? Kind::kSend : Kind::kReceive);
    call.peer = rank.index == 0 ? 3 : 0;
    if (rank.index == 0) {
      for (const int group : {1, 2}) rank.run(in_group(call, group), {group}, 0);
    }
    if (rank.index == 3) {
      for (const int group : {2, 1})
        EXPECT_EQ(rank.run(in_group(call, group), {}, 1), Numbers{group});
    }
    sum_in_group(rank, 0, 0);
  });
}

TEST(Promises, CountOnlyUntilTheirCallHasRun) {
  std::barrier turn(2);
  run_job({2}, [&](const Rank& rank) {
    const Call call = rank.call(Kind::kAllReduce);
    for (int first = 0; first < 2; ++first) {
      if (rank.index == first) {
        EXPECT_FALSE(rank.transport.is_everyone_coming(call));
      }
      turn.arrive_and_wait();
      if (rank.index != first) {
        EXPECT_TRUE(rank.transport.is_everyone_coming(call));
      }
      EXPECT_EQ(sum_in_group(rank, 0, 3), 6);
      turn.arrive_and_wait();
    }
  });
}

TEST(Promises, AreNotMadeBetweenHosts) {
  run_job({1, 1}, [](const Rank& rank) {
    EXPECT_FALSE(rank.transport.is_everyone_coming(rank.call(Kind::kAllReduce)));
  });
}

INSTANTIATE_TEST_SUITE_P(Jobs, Groups, ::testing::Values(Hosts{4}, Hosts{2, 2}));

}  // namespace
}  // namespace lockstep::transport::testing
