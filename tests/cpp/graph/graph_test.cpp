#include <gmock/gmock.h>

#include <set>

#include "graph/arithmetic.h"
#include "graph/passes/donation.h"
#include "graph/passes/layout.h"
#include "graph/passes/overlap.h"
#include "graph/trace.h"
#include "stablehlo/printer.h"

namespace lockstep::graph {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Value input(const Ints& dims = {4}) { return data({DType::kF32, dims}, std::make_shared<Data>()); }

Key key_of(const Value& root) { return trace({&root, 1}).key; }

TEST(Key, IsTheSameForOtherDataAndOtherScalars) {
  const auto step = [](uint64_t bits) { return exp(input()) * scalar(DType::kF32, bits); };
  const Value first = step(1);
  const Value second = step(2);
  EXPECT_EQ(key_of(first), key_of(second));
  EXPECT_THAT(trace({&second, 1}).scalars, ElementsAre(2));
}

TEST(Key, DiffersForEveryWiringOfTheSameOps) {
  // Both inputs are used first, so that no wiring is another with its inputs renamed.
  const Values inputs{input(), input()};
  std::set<Key> keys;
  for (unsigned wiring = 0; wiring < 16; ++wiring) {
    const auto wired = [&](unsigned position) { return inputs[(wiring >> position) & 1U]; };
    const Value root = (inputs[0] / inputs[1]) + ((wired(0) - wired(1)) * (wired(2) - wired(3)));
    keys.insert(key_of(root));
  }
  EXPECT_EQ(keys.size(), 16);
}

TEST(Key, DiffersByShapeConstantAndAttribute) {
  const Value square = input({2, 2});
  const Values roots{square * 2.0, square * 3.0, input({4}) * 2.0, sum(square, Ints{0}),
                     sum(square, Ints{1})};
  std::set<Key> keys;
  for (const Value& root : roots) keys.insert(key_of(root));
  EXPECT_EQ(keys.size(), roots.size());
}

TEST(Trace, DonatesOnlyWhatNothingElseCanReach) {
  const Value kept = input();
  const Value root = input() + kept;
  const Function function = decode(key_of(root));
  EXPECT_THAT(function.donated, ElementsAre(true, false));
  EXPECT_THAT(pair_donations(function), ElementsAre(0, -1));
  EXPECT_THAT(stablehlo::print(function, pair_donations(function)),
              HasSubstr("tf.aliasing_output = 0"));
}

TEST(Trace, OutputsAnIntermediateThatIsStillInUse) {
  const Value shared = exp(input());
  const Value root = -shared;
  const Trace traced = trace({&root, 1});
  ASSERT_EQ(traced.outputs.size(), 2);
  commit(traced, std::vector{std::make_shared<Data>(), std::make_shared<Data>()});
  EXPECT_FALSE(shared.is_pending());
}

// Records a chain of host calls, and says of each whether it overlaps other work.
class Overlap : public testing::Test {
 protected:
  Value call(const Value& operand) {
    const Values results =
        custom_call("call", {operand, token_}, std::array{operand.shape(), token_.shape()});
    token_ = results.back();
    return results.front();
  }

  Ints marks(Values outputs) const {
    const Function function{.outputs = std::move(outputs), .effects = {token_}};
    const auto overlapping = find_overlapping_calls(function);
    Ints found;
    for (const Node* node : function.nodes()) {
      if (node->op == Op::kCustomCall) found.push_back(overlapping.contains(node) ? 1 : 0);
    }
    return found;
  }

 private:
  Value token_ = token();
};

TEST_F(Overlap, IsNotFoundInWorkBeforeOrAfterACall) {
  EXPECT_THAT(marks({exp(call(exp(call(exp(input())))))}), ElementsAre(0, 0));
}

TEST_F(Overlap, IsNotFoundInOtherCallsOrInReshapes) {
  const Value first = call(input());
  EXPECT_THAT(marks({reshape(first, Ints{2, 2}), call(input())}), ElementsAre(0, 0));
}

TEST_F(Overlap, IsFoundForEveryBucketButTheLast) {
  Value gradient = input();
  Values buckets;
  for (int layer = 0; layer < 3; ++layer) {
    gradient = exp(gradient);
    buckets.push_back(call(gradient));
  }
  EXPECT_THAT(marks({concatenate(buckets, 0)}), ElementsAre(1, 1, 0));
}

TEST_F(Overlap, IsFoundInTheUseOfAnEarlierResult) {
  const Value used = exp(call(input()));
  EXPECT_THAT(marks({used, call(input())}), ElementsAre(0, 1));
}

TEST(Node, GivesBackItsAttributesAfterTheWayThroughAKey) {
  const Value index = iota({DType::kI64, {2}}, 0);
  const Value root = scatter_reduce(Combiner::kMax, input({3, 5}), {index}, Ints{1}, input({2, 3}));
  const Function function = decode(key_of(root));
  const auto [combiner, dims, batch_dims] = function.outputs.back().node().as<op::Scatter>();
  EXPECT_EQ(combiner, Combiner::kMax);
  EXPECT_THAT(dims, ElementsAre(1));
}

TEST(Node, RefusesToBeReadAsAnotherOp) {
  EXPECT_THROW(exp(input()).node().as<op::Dot>(), std::logic_error);
}

TEST(Node, LongChainsAreWalkedAndFreedWithoutRecursion) {
  constexpr size_t kLength = 1'000'000;
  Value chain = input();
  const std::weak_ptr<Data> start = chain.result().data;
  for (size_t i = 0; i < kLength; ++i) chain = -chain;
  EXPECT_EQ(postorder({&chain, 1}).size(), kLength + 1);
  chain = {};
  EXPECT_TRUE(start.expired());
}

TEST(Layout, TransposesCancelAcrossElementwiseOps) {
  const Ints swap{1, 0};
  const Value root = transpose(exp(transpose(input({2, 3}), swap)), swap);
  const Function sunk = sink_transposes(decode(key_of(root)));
  for (const Node* node : sunk.nodes()) EXPECT_NE(node->op, Op::kTranspose);
}

TEST(Builder, NamesTheShapesThatDoNotFit) {
  EXPECT_THAT([] { return input({2}) + input({3}); },
              ThrowsMessage<std::logic_error>(HasSubstr("f32[2] f32[3]")));
}

}  // namespace
}  // namespace lockstep::graph
