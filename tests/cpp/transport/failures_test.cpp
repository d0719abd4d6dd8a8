#include <gmock/gmock.h>

#include <latch>

#include "job.h"

namespace lockstep::transport::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::string error_of(const Rank& rank, const Call& call, size_t output_size = 1) {
  try {
    rank.run(call, Numbers(output_size), output_size);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

class Failures : public ::testing::TestWithParam<Hosts> {
 protected:
  // The last rank does `misbehave`, and each of the others must be told `cause`.
  static void expect_error(const std::function<void(const Rank&)>& misbehave,
                           const std::string& cause) {
    run_job(GetParam(), [&](const Rank& rank) {
      if (rank.index == 3) {
        misbehave(rank);
        return;
      }
      EXPECT_THAT(error_of(rank, rank.call(Kind::kAllReduce)),
                  AllOf(HasSubstr("the call"), HasSubstr(cause)));
      EXPECT_THAT(error_of(rank, rank.call(Kind::kAllReduce)), HasSubstr("collectives are over"));
    });
  }
};

TEST_P(Failures, ARankDies) {
  expect_error([](const Rank& rank) { rank.board.unplug(rank.index); }, "rank 3 has died");
}

TEST_P(Failures, ARankLeavesEarly) {
  expect_error([](const Rank& rank) { rank.transport.leave(); },
               "rank 3 has exited without making this call");
}

TEST_P(Failures, ARankFails) {
  expect_error([](const Rank& rank) { rank.transport.fail("a bad batch"); },
               "rank 3 has failed: a bad batch");
}

TEST_P(Failures, ARankMakesAnotherCall) {
  expect_error(
      [](const Rank& rank) {
        Call other = rank.call(Kind::kBroadcast);
        other.description = "another call";
        EXPECT_THAT(error_of(rank, other), HasSubstr("the ranks disagree"));
      },
      "the ranks disagree");
}

TEST_P(Failures, ARankFreezes) {
  std::latch others(3);
  run_job(GetParam(), [&](const Rank& rank) {
    if (rank.index == 3) {
      others.wait();
      return;
    }
    Call call = rank.call(Kind::kAllReduce);
    call.timeout = std::chrono::milliseconds(200);
    EXPECT_THAT(error_of(rank, call),
                HasSubstr("timed out after 0.2 s, because rank 3 did not arrive"));
    others.count_down();
  });
}

TEST_P(Failures, OnePairDisagreesOnABlock) {
  run_job(GetParam(), [](const Rank& rank) {
    Call call = rank.call(Kind::kAllToAll);
    call.send_bytes = call.receive_bytes = {4, 4, 4, 4};
    if (rank.index == 3) call.receive_bytes[0] = 0;
    EXPECT_THAT(error_of(rank, call, 4),
                HasSubstr("rank 0 sends 4 bytes to rank 3, which expects 0"));
  });
}

TEST_P(Failures, AReceiveOfTheWrongSize) {
  run_job(GetParam(), [](const Rank& rank) {
    Call call = rank.call(rank.index == 0 ? Kind::kSend : Kind::kReceive);
    call.peer = rank.index == 0 ? 3 : 0;
    if (rank.index == 0) rank.run(call, Numbers(2), 0);
    if (rank.index == 3) {
      EXPECT_THAT(error_of(rank, call), HasSubstr("rank 0 sent 8 bytes"));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Jobs, Failures, ::testing::Values(Hosts{4}, Hosts{2, 2}));

// Most of them are then waiting for a leader that is only waiting itself.
TEST(Failure, EverySurvivorNamesAHostThatIsCutOffWithinACall) {
  constexpr size_t kSize = 3'000'000;
  std::latch all_have_failed(5);
  run_job({2, 1, 1, 1}, [&](const Rank& rank) {
    Call call = rank.call(Kind::kAllReduce);
    call.timeout = std::chrono::milliseconds(1500);
    rank.board.cut_after(20 << 20, 3);
    const std::string error = error_of(rank, call, kSize);
    // The board would tell of a rank's end even through the cut, which no real cable does.
    all_have_failed.arrive_and_wait();
    if (rank.index != 3) {
      EXPECT_THAT(error, HasSubstr("rank 3 did not arrive. Its host is node3."));
    }
  });
}

TEST(Failure, EndsAWaitOnAnotherThread) {
  run_job({1}, [](const Rank& rank) {
    const std::jthread waiter(
        [&] { EXPECT_THAT(error_of(rank, rank.call(Kind::kReceive)), HasSubstr("Ctrl-C")); });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    rank.transport.fail("Ctrl-C");
  });
}

}  // namespace
}  // namespace lockstep::transport::testing
