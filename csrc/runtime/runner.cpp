#include "runtime/runner.h"

#include <algorithm>
#include <unordered_map>

#include "runtime/diagnosis/metrics.h"

namespace lockstep::runtime {
namespace {

using graph::Value;
using graph::Values;

// A private copy of the nodes that a launch was cut from. Its parameters are the arguments that
// must not be donated.
graph::Function unfold(const Program& program, const Launch& launch) {
  const graph::Function function = graph::decode(program.key());
  std::unordered_map<const graph::Node*, Value> leaves;
  Values kept;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const Value& parameter = function.parameters[i];
    const Value& leaf = leaves[&parameter.node()] = data(parameter.shape(), launch.arguments[i]);
    if (!function.donated[i]) kept.push_back(leaf);
  }
  for (size_t i = 0; i < launch.scalars.size(); ++i)
    leaves[&function.scalars[i].node()] = scalar(function.scalars[i].dtype(), launch.scalars[i]);
  graph::Function bound = rewrite(function, [&](const graph::Node& node, Values operands) {
    if (node.op == graph::Op::kScalar) return Values{leaves.at(&node)};
    for (Value& operand : operands) {
      if (operand.node().op == graph::Op::kParameter) operand = leaves.at(&operand.node());
    }
    return rebuild(node, std::move(operands));
  });
  return {.parameters = std::move(kept),
          .outputs = std::move(bound.outputs),
          .effects = std::move(bound.effects)};
}

void hand_over(const Value& computed, const std::shared_ptr<graph::Data>& output, int device) {
  Array& source = array(computed.result().data);
  array(output).memory = std::move(source.memory);
  array(output).share.claim(device, array(output).bytes);
  array(output).failure = source.failure.load();
}

}  // namespace

Finish Runner::start(const std::shared_ptr<const Program>& program, const Launch& launch) noexcept {
  try {
    const int64_t needed = program->needed_bytes(launch.tier);
    // A head start holds a part of that already.
    if (!launch.resume && !target_.has_room(needed)) {
      queue_.wait_for_earlier_work();
      if (!target_.has_room(needed)) return finished(salvage(*program, launch));
    }
    usage::note_run(target_.index, needed);
    target_.platform.before_allocating();
    if (launch.tier == Tier::kEvaluated) return program->start(target_, launch);
    if (!program->first_call()) return program->start(target_, launch);
    if (Finish together = start_together(program, launch)) return together;
    return finished(run_call_by_call(*program, launch));
  } catch (const std::exception&) {
    return finished(program->fail(launch, std::current_exception()));
  }
}

Runner::Gathering Runner::start_gather(const graph::Ints& members,
                                       std::span<const uint64_t> words) {
  // As 32-bit words, which every interconnect can move.
  const graph::Shape row(graph::DType::kU32, {1, 2 * std::ssize(words)});
  const auto own = std::make_shared<Array>();
  own->memory = target_.upload(row, words.data());
  const auto work = std::make_shared<Prepared>(prepare_alone({.members = members}, data(row, own)));
  const graph::Shape table(row.dtype(), {std::ssize(members), row.size()});
  return [work, table,
          finish = work->program->start(target_, work->launch, peers_->next_launch_id(members))] {
    if (const Outcome outcome = finish(); outcome.failure)
      std::rethrow_exception(outcome.failure->error);
    const HostContents contents(array(work->launch.outputs.front()).memory, table);
    const auto* first = reinterpret_cast<const uint64_t*>(contents.data());
    return std::vector(first, first + (table.size() / 2));
  };
}

Runner::Prepared Runner::prepare(std::span<const Value> roots) {
  graph::Trace trace = graph::trace(roots);
  const auto [program, tier, is_new] = compiler_.choose(trace, target_.index);
  Prepared prepared{program, Launch::of(trace, tier)};
  commit(trace, prepared.launch.outputs);
  if (tier == Tier::kCompiled) compiler_.wait(*program);
  prepared.launch.tier = program->nearest_to(tier);
  return prepared;
}

// A fresh leaf makes the program the same on every member, whatever the operand came from.
Runner::Prepared Runner::prepare_alone(const graph::op::Collective& call, const Value& operand) {
  const Value leaf = data(operand.shape(), operand.result().data);
  return prepare(collective(call, leaf, graph::token()));
}

void Runner::compute(std::span<const Value> values, Outcome& outcome) {
  Values pending;
  std::ranges::copy_if(values, std::back_inserter(pending), &Value::is_pending);
  if (pending.empty()) return;
  const auto [program, launch] = prepare(pending);
  const Outcome piece = start(program, launch)();
  if (!outcome.failure) outcome.failure = piece.failure;
}

// Empty if the members came with different programs.
Finish Runner::start_together(const std::shared_ptr<const Program>& program, const Launch& launch) {
  // This fails without launching, and the members must not be left inside the plugin.
  if (!program->can_run(launch)) return program->start(target_, launch);
  if (peers_ == nullptr)
    throw std::runtime_error("a collective outlived the replicas that made it");
  const std::shared_ptr<const Program> agreed = peers_->meet(program, *this);
  if (!agreed) return nullptr;
  const int launch_id = peers_->next_launch_id(program->first_call().value().members);
  return [agreed, peers = peers_, finish = agreed->start(target_, launch, launch_id)] {
    Outcome outcome = finish();
    peers->part();
    return outcome;
  };
}

// For members that compute different things, or that cut in different places.
Outcome Runner::run_call_by_call(const Program& program, const Launch& launch) {
  metrics::count("SplitAtCollectives");
  is_splitting_ = true;
  queue_.wait_for_earlier_work();
  const graph::Function function = unfold(program, launch);
  Outcome outcome;
  // Each is kept alive by the token that the next one takes.
  for (graph::Node* node : find_collectives(function)) {
    const Value& operand = node->operands.front();
    compute({&operand, 1}, outcome);
    const auto [alone, work] = prepare_alone(node->as<graph::op::Collective>(), operand);
    // A member that comes with a whole program learns in the first meeting that it must split it.
    Finish finish = start_together(alone, work);
    if (!finish) finish = start_together(alone, work);
    graph::expect(finish != nullptr, "equal collectives make equal programs");
    if (const Outcome call = finish(); call.effects_failure) {
      program.fail_all(launch, call.effects_failure);
      return {outcome.failure ? outcome.failure : call.failure, call.effects_failure};
    }
    if (graph::Result& result = node->results().front(); result.references > 0)
      result.data = work.outputs.front();
    node->op = graph::Op::kData;
    node->operands.clear();
  }
  compute(function.outputs, outcome);
  for (size_t i = 0; i < launch.outputs.size(); ++i)
    hand_over(function.outputs[i], launch.outputs[i], target_.index);
  return outcome;
}

// The program has not started, so whatever does not depend on its largest values can still be had.
Outcome Runner::salvage(const Program& program, const Launch& launch) {
  Outcome outcome = program.fail(
      launch, std::make_exception_ptr(OutOfMemory(
                  "a program needs " + std::to_string(program.needed_bytes(launch.tier)) +
                  " more bytes. Its largest values, and those computed from them, are lost.")));
  // A smaller program might choose other tilings than those that the outputs were promised.
  if (program.partitioning() != nullptr) return outcome;
  const graph::Function function = unfold(program, launch);
  const auto bytes = [](const graph::Node* node) {
    return node->op == graph::Op::kData ? 0 : node->shape().bytes();
  };
  std::vector<const graph::Node*> lost;
  const std::vector<graph::Node*> nodes = function.nodes();
  const int64_t largest = bytes(std::ranges::max(nodes, {}, bytes));
  std::ranges::copy_if(nodes, std::back_inserter(lost), [&](const graph::Node* node) {
    return 4 * bytes(node) >= largest || node->has_effect();
  });
  const graph::Ints dependents = find_dependents(function, lost);
  Values saved;
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    if (dependents[i] < 0) saved.push_back(function.outputs[i]);
  }
  compute(saved, outcome);
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    if (dependents[i] < 0) hand_over(function.outputs[i], launch.outputs[i], target_.index);
  }
  return outcome;
}

}  // namespace lockstep::runtime
