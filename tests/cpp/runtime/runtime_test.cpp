#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "cpu/cpu_device.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/storage.h"

namespace lockstep::runtime {
namespace {

using graph::DType;
using graph::Ints;
using graph::Value;
using testing::CpuDevice;
using ::testing::ElementsAre;
using testing::Floats;

Value number(float x) { return graph::scalar(DType::kF32, std::bit_cast<uint32_t>(x)); }

TEST(Device, CompilesOnceWhileScalarsChange) {
  CpuDevice device;
  metrics::clear_counters();
  Value x = device.put({1, 2});
  for (const float factor : {2.F, 3.F, 4.F}) {
    x = x * number(factor);
    device.get(x);
  }
  EXPECT_THAT(device.get(x), ElementsAre(24, 48));
  EXPECT_EQ(metrics::counters()["UncachedCompile"], 1);
}

TEST(Device, UpdatesADeadArgumentInPlace) {
  CpuDevice device;
  Value x = device.put(Floats(1024, 1));
  const std::byte* before = device.read({&x, 1}).front().data();
  x = x + 1;
  EXPECT_EQ(device.read({&x, 1}).front().data(), before);
  EXPECT_EQ(device.get(x), Floats(1024, 2));
}

TEST(Device, ReducesInLanesWithoutLosingNaN) {
  CpuDevice device;
  Floats numbers(128);
  std::iota(numbers.begin(), numbers.end(), 0);
  numbers[70] = NAN;
  const Value rows = reshape(device.put(numbers), Ints{2, 64});
  EXPECT_THAT(device.get(sum(rows, Ints{1})), ElementsAre(63 * 64 / 2, ::testing::IsNan()));
  EXPECT_THAT(device.get(reduce(graph::Combiner::kMax, rows, Ints{1})),
              ElementsAre(63, ::testing::IsNan()));
}

TEST(Device, ABadIndexPoisonsOnlyWhatDependsOnIt) {
  CpuDevice device;
  const Value x = device.put({5, 6});
  const graph::Values both{
      gather(x, {check_index(flatten(graph::index_scalar(2)), 0, 1, "test")}, Ints{0}), -x};
  EXPECT_THROW(device.read(both), std::out_of_range);
  EXPECT_THAT(device.get(both[1]), ElementsAre(-5, -6));
  EXPECT_THROW(device.get(both[0]), std::out_of_range);
}

TEST(Device, CutsALongChainAtItsLimit) {
  CpuDevice device({.elementwise_depth = 10});
  const auto storage = std::make_shared<Storage>(4);
  const Ints one{1};
  const graph::View view{DType::kF32, one, one, 0};
  metrics::clear_counters();
  for (int step = 0; step < 110; ++step) {
    const Value next = storage->read(view) + 1;
    device.update(storage, next, [&] { storage->write(view, next); });
  }
  EXPECT_THAT(device.get(storage->read(view)), ElementsAre(110));
  EXPECT_EQ(metrics::counters()["CutAtLimit"], 10);
}

// Doubles its one argument on the host, whatever the function.
class Doubling final : public Executable {
 public:
  Results start(const Target& target, std::span<Memory* const> arguments,
                std::span<const uint64_t> /*scalars*/, int /*launch_id*/) const override {
    const graph::Shape shape(DType::kF32, {1});
    const float doubled =
        2 * *reinterpret_cast<const float*>(HostContents(*arguments[0], shape).data());
    Results results;
    results.outputs.push_back(target.upload(shape, &doubled));
    return results;
  }
  int64_t needed_bytes() const override { return 0; }
};

struct WithoutCompiler final : Platform {
  using Platform::Platform;
  std::unique_ptr<Executable> prepare(graph::Function /*function*/,
                                      const char* /*metric*/) const override {
    return std::make_unique<Doubling>();
  }
};

TEST(Platform, MayRunProgramsByAnExecutableOfItsOwn) {
  const WithoutCompiler platform(testing::cpu_platform().client().shared_from_this(), {});
  CpuDevice device({}, platform);
  metrics::clear_metrics();
  EXPECT_THAT(device.get(-device.put({21})), ElementsAre(42));
  EXPECT_FALSE(metrics::metric("CompileTime"));
}

TEST(ProgramCache, CountsWhatItHoldsAndForgetsTheLeastRecentlyUsed) {
  ProgramCache cache;
  for (const int64_t number : {1, 2, 3})
    cache.insert(
        {std::make_shared<Program>(graph::Key{number}, number, 10 * number), Tier::kCompiled});
  ASSERT_TRUE(cache.find({1}));
  EXPECT_EQ(cache.forget_oldest(Tier::kCompiled)->number(), 2);
  EXPECT_TRUE(cache.find({1}));
  EXPECT_FALSE(cache.find({2}));
  EXPECT_EQ(cache.holdings(Tier::kCompiled).ops, 10 + 30);
  EXPECT_EQ(cache.holdings(Tier::kEvaluated).programs, 0);
}

TEST(TaskQueue, RunsInOrderAndLetsAWaitBeInterrupted) {
  std::promise<void> gate;
  std::vector<int> order;
  TaskQueue queue("test");
  queue.push([&] {
    gate.get_future().wait();
    order.push_back(1);
  });
  const TaskQueue::Ticket last = queue.push([&] { order.push_back(2); });
  EXPECT_THROW(queue.wait(last, [] { throw std::range_error("Ctrl-C"); }), std::range_error);
  gate.set_value();
  queue.wait(last);
  EXPECT_THAT(order, ElementsAre(1, 2));
}

}  // namespace
}  // namespace lockstep::runtime
