#include "cpu/evaluator/crew.h"

#include <gmock/gmock.h>

#include <future>
#include <latch>
#include <thread>
#include <vector>

namespace lockstep::cpu::evaluator {
namespace {

using testing::Each;

constexpr int64_t kSeats = 3;

class Gathered : public testing::Test {
 protected:
  void SetUp() override {
    for (int64_t seat = 1; seat < kSeats; ++seat) threads_.emplace_back(&Crew::serve, &crew_, seat);
  }
  void TearDown() override { crew_.dismiss(); }

  Crew& crew() { return crew_; }

 private:
  Crew crew_{kSeats};
  std::vector<std::jthread> threads_;
};

TEST_F(Gathered, EachTaskRunsOnceAndIsSeenAfterwards) {
  for (int64_t pass = 0; pass < 2000; ++pass) {
    std::vector<int> runs(pass % 11);
    crew().run(std::ssize(runs), [&](int64_t index) { ++runs[index]; });
    ASSERT_THAT(runs, Each(1));
  }
}

TEST_F(Gathered, ThreadsThatHaveFallenAsleepAllComeBack) {
  for (int pass = 0; pass < 3; ++pass) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    std::latch all_there(kSeats);
    crew().run(kSeats, [&](int64_t /*index*/) { all_there.arrive_and_wait(); });
    EXPECT_TRUE(all_there.try_wait());
  }
}

TEST_F(Gathered, AnyTasksExceptionReachesTheLeader) {
  for (int64_t failing = 0; failing < 6; ++failing) {
    const auto task = [&](int64_t index) {
      if (index == failing) throw std::out_of_range("a task");
    };
    EXPECT_THROW(crew().run(6, task), std::out_of_range);
  }
}

TEST(Crew, NeedsNobodyToCome) {
  Crew crew(kSeats);
  std::vector<int> runs(7);
  crew.run(std::ssize(runs), [&](int64_t index) { ++runs[index]; });
  EXPECT_THAT(runs, Each(1));
  crew.dismiss();
  crew.serve(1);
}

TEST(Crew, ItsLastSeatJoinsAPassOnlyWhenTold) {
  std::stop_source joining;
  Crew crew(2, joining.get_token());
  const std::jthread last(&Crew::serve, &crew, 1);
  crew.run(20, [&](int64_t /*index*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_NE(std::this_thread::get_id(), last.get_id());
  });
  std::latch both_there(2);
  crew.run(2, [&](int64_t /*index*/) {
    joining.request_stop();
    both_there.arrive_and_wait();
  });
  crew.dismiss();
}

TEST(Crew, DismissesASeatThatNeverJoined) {
  const std::stop_source joining;
  Crew crew(2, joining.get_token());
  auto last = std::async(std::launch::async, &Crew::serve, &crew, 1);
  EXPECT_EQ(last.wait_for(std::chrono::milliseconds(5)), std::future_status::timeout);
  crew.dismiss();
  EXPECT_EQ(last.wait_for(std::chrono::seconds(30)), std::future_status::ready);
}

}  // namespace
}  // namespace lockstep::cpu::evaluator
