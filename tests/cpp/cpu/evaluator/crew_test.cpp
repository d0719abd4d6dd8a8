#include "cpu/evaluator/crew.h"

#include <gmock/gmock.h>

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

}  // namespace
}  // namespace lockstep::cpu::evaluator
