#include "runtime/pretence.h"

#include <algorithm>

#include "graph/builder.h"
#include "graph/passes/factors.h"
#include "runtime/compiled.h"

namespace lockstep::runtime::pretence {
namespace {

using graph::Op;
using graph::Value;
using graph::Values;

std::mutex launches_mutex;
std::map<std::string, int64_t> held_at_launches;

bool is_costly(Op op) {
  return op == Op::kDot || op == Op::kConvolution || op == Op::kPluginCall || op == Op::kLoopEnd;
}

Values without_work(const graph::Node& node, Values operands) {
  for (Value& operand : operands) {
    if (is_hollow(operand.shape())) operand = zeros(operand.shape());
  }
  // Zeros would fail checks that the true values pass.
  if (node.op == Op::kCheck) return operands;
  if (node.op == Op::kCollective) {
    const Value& sent = operands.front();
    const graph::Shape shape = node.shape();
    return {shape.size() < sent.size() ? narrow(sent, 0, 0, 1) : broadcast(sent, shape.dims()),
            operands.back()};
  }
  if (node.op == Op::kRetile)
    return {node.shape() == operands.front().shape() ? operands.front() : zeros(node.shape())};
  if (!is_costly(node.op)) return rebuild(node, std::move(operands));
  Values results;
  for (const graph::Shape shape : node.shapes()) results.push_back(zeros(shape));
  return results;
}

// Takes the hollow ones out, and returns which those were.
std::vector<bool> drop_hollow(Values& values) {
  std::vector<bool> dropped;
  for (const Value& value : values) dropped.push_back(is_hollow(value.shape()));
  std::erase_if(values, [](const Value& value) { return is_hollow(value.shape()); });
  return dropped;
}

class Pretended final : public Executable {
 public:
  Pretended(const Platform& platform, const graph::Function& function, const char* metric)
      : stablehlo_(stablehlo_of(platform, function)) {
    if (const int64_t devices = platform.partition_count(); devices > 0) {
      const graph::TilingGuesser guesser(function, devices);
      partitioning_ = std::make_unique<Partitioning>();
      for (const Value& output : function.outputs)
        partitioning_->outputs.push_back(guesser.tiling(output));
    }
    graph::Function rest = rewrite(function, without_work);
    hollow_arguments_ = drop_hollow(rest.parameters);
    hollow_outputs_ = drop_hollow(rest.outputs);
    rest.donated.assign(rest.parameters.size(), false);
    rest.effects.clear();
    rest_ = make_compiled(platform, std::move(rest), metric);
  }

  Results start(const Target& target, std::span<Memory* const> arguments,
                std::span<const uint64_t> scalars, int /*launch_id*/) const override {
    {
      const std::scoped_lock lock(launches_mutex);
      int64_t& most = held_at_launches[stablehlo_];
      most = std::max(most, usage::held(target.index));
    }
    std::vector<Memory*> solid;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!hollow_arguments_[i]) solid.push_back(arguments[i]);
    }
    Results computed = rest_->start(target, solid, scalars, 0);
    computed.wait();
    Results results;
    auto next = computed.outputs.begin();
    for (const bool is_dropped : hollow_outputs_)
      results.outputs.push_back(is_dropped ? Memory::hollow() : std::move(*next++));
    return results;
  }

  int64_t needed_bytes() const override { return 0; }
  const Partitioning* partitioning() const override { return partitioning_.get(); }

 private:
  std::unique_ptr<Partitioning> partitioning_;
  std::string stablehlo_;
  std::vector<bool> hollow_arguments_;
  std::vector<bool> hollow_outputs_;
  std::unique_ptr<Executable> rest_;
};

class PretendedPeers final : public Peers {
 public:
  std::shared_ptr<const Program> meet(const std::shared_ptr<const Program>& program,
                                      Runner& /*runner*/) override {
    return program;
  }
  void part() override {}
  void check_progress() override {}
  void fail(const std::string& /*reason*/) override {}
  void leave() override {}
};

}  // namespace

bool is_hollow(graph::Shape shape) {
  constexpr int64_t kMostComputed = 1 << 14;
  return is_float(real_type(shape.dtype())) && shape.size() > kMostComputed;
}

std::unique_ptr<Executable> make_executable(const Platform& platform,
                                            const graph::Function& function, const char* metric) {
  return std::make_unique<Pretended>(platform, function, metric);
}

std::shared_ptr<Peers> make_peers() { return std::make_shared<PretendedPeers>(); }

std::map<std::string, int64_t> bytes_held_at_launches() {
  const std::scoped_lock lock(launches_mutex);
  return held_at_launches;
}

}  // namespace lockstep::runtime::pretence
