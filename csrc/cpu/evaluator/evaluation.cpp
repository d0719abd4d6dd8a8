#include "cpu/evaluator/evaluation.h"

#include <algorithm>

#include "cpu/evaluator/calls.h"
#include "cpu/evaluator/elementwise.h"
#include "cpu/evaluator/placement.h"
#include "cpu/evaluator/reduction.h"
#include "cpu/evaluator/row_sums.h"
#include "cpu/kernels/denormals.h"
#include "runtime/array.h"

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;
namespace op = graph::op;

Strided constant(const Record& record) {
  const graph::Shape shape = record.shape();
  const int64_t& word = record.words().front();
  if (shape.dtype() == DType::kBool) {
    static constexpr std::array kTruths{false, true};
    return Strided::borrow(shape, &kTruths[word != 0 ? 1 : 0]);
  }
  if (shape.dtype() != DType::kF32) return Strided::borrow(shape, &word);
  Strided x = Strided::allocate(DType::kF32, {});
  *reinterpret_cast<float*>(x.data()) = static_cast<float>(std::bit_cast<double>(word));
  return x;
}

Strided zeros(graph::Shape shape) {
  static constexpr std::array<uint64_t, 2> kZero{};
  return broadcast(Strided::borrow(shape, kZero.data()), shape.dims(), {});
}

}  // namespace

Evaluation::Evaluation(const Processor& processor, const Plan& plan,
                       std::span<const Stretch> stretches, const runtime::Platform& platform)
    : processor_(processor),
      plan_(plan),
      stretches_(stretches),
      platform_(platform),
      next_(std::to_address(plan.leaves().end())),
      values_(plan.fates.size()) {}

Evaluation::~Evaluation() {
  if (completion_.valid()) completion_.wait();
}

void Evaluation::bind(const Record& leaf, Strided value) { keep(leaf, {&value, 1}); }

void Evaluation::bind(const Record& leaf, runtime::Memory& argument) {
  bind(leaf, leaf.is_flagged() ? Strided::own(leaf.shape(), std::move(argument))
                               : Strided::borrow(leaf.shape(), argument.host_data()));
}

void Evaluation::advance(const std::function<bool(const Step&)>& may_take,
                         const std::stop_token& last_joins) {
  const kernels::DenormalsScope scope(kernels::Denormals::kKept);
  for (const Stretch& stretch : stretches_) {
    const Step* const end = std::to_address(stretch.steps.end());
    const auto take_all = [&] {
      while (next_ < end && (!may_take || may_take(*next_))) take(*next_++);
    };
    if (next_ < end && stretch.is_worth_a_crew && processor_.thread_count() > 1) {
      processor_.with_crew(take_all, last_joins);
    } else {
      take_all();
    }
    if (next_ < end) return;
  }
}

runtime::Executable::Results Evaluation::finish() {
  try {
    advance();
    finish_call();
  } catch (const std::exception&) {
    if (stopping_verdict_) throw runtime::StoppedByCheck(stopping_verdict_);
    throw;
  }
  for (size_t id = 0; id < values_.size(); ++id) {
    if (plan_.fates[id].is_output)
      results_.outputs.push_back(hand_over(std::move(values_[id]), plan_.fates[id].shape));
  }
  return std::move(results_);
}

void Evaluation::take(const Step& step) {
  take_inputs(step);
  perform(step);
  operands_.clear();
  if (!is_view(step.record.op())) platform_.before_allocating();
}

void Evaluation::take_inputs(const Step& step) {
  const Op kind = step.record.op();
  const bool reads = kind != Op::kBroadcast && kind != Op::kTranspose && kind != Op::kSlice;
  for (const auto [id, is_last_use] : plan_.inputs_of(step)) {
    Strided& value = values_[id];
    if (reads && value.block && value.block->is_being_written) finish_call();
    operands_.push_back(is_last_use ? std::move(value) : value);
  }
}

void Evaluation::keep(const Record& record, std::span<Strided> results) {
  for (int32_t i = 0; i < std::ssize(results); ++i) {
    const int32_t id = record.first_result() + i;
    if (plan_.fates[id].is_needed) values_[id] = std::move(results[i]);
  }
}

void Evaluation::perform(const Step& step) {
  const Record& record = step.record;
  const Op kind = record.op();
  if (kind == Op::kCustomCall) {
    call(step);
  } else if (kind != Op::kToken && record.shape().size() == 0) {
    for (int32_t i = 0; i < record.result_count(); ++i)
      values_[record.first_result() + i] = zeros(record.shape(i));
  } else if (kind == Op::kSort || kind == Op::kFft || step.is_rare_function()) {
    Arrays results = call_library(processor_, record, operands_);
    keep(record, results);
  } else {
    Strided result = is_view(kind) ? view(record) : compute(step);
    keep(record, {&result, 1});
  }
}

Strided Evaluation::view(const Record& record) {
  const graph::Shape shape = record.shape();
  const IntSpan dims = shape.dims();
  switch (record.op()) {
    case Op::kConstant: return constant(record);
    case Op::kIota: return Strided::iota(shape, record.as<op::Iota>().dim);
    case Op::kToken: return {};
    case Op::kBitcast: return reinterpret(row_major(processor_, first()), shape);
    case Op::kBroadcast: return broadcast(first(), dims, record.as<op::Broadcast>().placement);
    case Op::kReshape: return reshape(processor_, first(), dims);
    case Op::kTranspose: return transpose(first(), dims, record.as<op::Transpose>().permutation);
    case Op::kReverse: return reverse(first(), record.as<op::Reverse>().dims);
    case Op::kSlice: return slice(first(), dims, record.as<op::Slice>().starts);
    case Op::kDynamicSlice:
      return dynamic_slice(processor_, first(), dims, std::span(operands_).subspan(1));
    case Op::kStrided:
      return strided_view(processor_, first(), std::move(operands_[1]), record.as<op::Strided>(),
                          dims);
    case Op::kCheck: check(record); return first();
    case Op::kBarrier: return first();
    default: throw std::logic_error("a node that computes was planned as a view");
  }
}

Strided Evaluation::compute(const Step& step) {
  const Record& record = step.record;
  const graph::Shape shape = record.shape();
  const IntSpan dims = shape.dims();
  const auto order = [&] {
    if (plan_.fates[record.first_result()].is_wanted_row_major) return row_major_order(dims.size());
    return step.has_formula() ? order_of_formula(operands_, dims)
                              : common_order(operands_, dims.size());
  };
  switch (record.op()) {
    case Op::kReduce:
      if (!step.has_formula()) return broadcast(first(), dims, {});
      return reduce(processor_, plan_.formula_of(step), operands_,
                    plan_.fates[record.operands().front()].shape.dims(), record.as<op::Reduce>(),
                    shape);
    case Op::kDot:
      if (operands_[0].size() == 0) return zeros(shape);
      return dot(processor_, first(), std::move(operands_[1]), record.as<op::Dot>(), shape);
    case Op::kConcatenate: return join(step, order());
    case Op::kPad:
      return pad(processor_, operands_[0], operands_[1], dims, record.as<op::Pad>().low);
    case Op::kDynamicUpdateSlice:
      copy_out_small_views(processor_, operands_, values_);
      return dynamic_update_slice(processor_, first(), operands_[1],
                                  std::span(operands_).subspan(2));
    case Op::kGather:
      return gather(processor_, first(), std::span(operands_).subspan(1), dims,
                    record.as<op::Gather>().dims);
    case Op::kScatter:
      copy_out_small_views(processor_, operands_, values_);
      if (sums_rows(record, operands_)) return sum_rows(processor_, operands_);
      return scatter(processor_, first(), std::span(operands_).subspan(1, operands_.size() - 2),
                     std::move(operands_.back()), record.as<op::Scatter>());
    default:
      graph::expect(step.has_formula(), "the evaluator knows every node", {shape});
      return apply(processor_, plan_.formula_of(step), operands_, shape.dtype(), dims, order());
  }
}

Strided Evaluation::join(const Step& step, IntSpan order) const {
  const graph::Shape shape = step.record.shape();
  const int64_t dim = step.record.as<op::Concatenate>().dim;
  if (step.part_count == 0) {
    if (std::optional<Strided> whole = joined_in_place(operands_, shape.dims(), dim))
      return *std::move(whole);
  }
  Strided result = Strided::allocate(shape.dtype(), shape.dims(), order);
  std::vector<Assignment> assignments;
  std::span<const Step> parts = plan_.parts_of(step);
  auto next = operands_.begin();
  Words starts(shape.rank());
  for (const int64_t id : step.record.operands()) {
    const IntSpan dims = plan_.fates[id].shape.dims();
    Strided window = slice(result, dims, starts);
    starts[dim] += dims[dim];
    if (parts.empty() || parts.front().record.first_result() != id) {
      copy(processor_, *next++, window);
      continue;
    }
    const auto leaves = std::exchange(next, next + parts.front().input_count);
    assignments.push_back({plan_.formula_of(parts.front()), {leaves, next}});
    assignments.back().arrays.push_back(std::move(window));
    parts = parts.subspan(1);
  }
  if (!assignments.empty()) compute_in_turns(processor_, assignments, order);
  return result;
}

Strided Evaluation::reinterpret(Strided x, graph::Shape shape) const {
  if (reinterpret_cast<uintptr_t>(x.data()) % byte_size(shape.dtype()) != 0)
    x = writable(processor_, std::move(x));
  Strided result = Strided::borrow(shape, x.data());
  result.block = std::move(x.block);
  return result;
}

void Evaluation::check(const Record& record) {
  // Repeats cannot change the extremes.
  Strided distinct = operands_.front();
  Words dims(distinct.dims.begin(), distinct.dims.end());
  for (size_t i = 0; i < dims.size(); ++i) dims[i] = distinct.strides[i] == 0 ? 1 : dims[i];
  distinct.dims = dims;
  const Words order = common_order({&distinct, 1}, dims.size());
  distinct = dense(processor_, std::move(distinct), order);
  // std::ranges::minmax branches on each pair, which random indices make five times as slow.
  int64_t least = INT64_MAX;
  int64_t greatest = INT64_MIN;
  for (const int64_t index :
       IntSpan(reinterpret_cast<const int64_t*>(distinct.data()), distinct.size())) {
    least = std::min(least, index);
    greatest = std::max(greatest, index);
  }
  if (const std::exception_ptr verdict =
          runtime::verdict_of(record.as<op::Check>(), least, greatest))
    results_.broken_checks.push_back({record.first_result(), verdict});
}

void Evaluation::call(const Step& step) {
  const Record& record = step.record;
  bool has_other_work = false;
  if (record.has_effect()) {
    finish_call();
    guard(step);
    has_other_work = is_followed_by_other_work(step);
  }
  CalledKernel called = call_kernel(processor_, record, operands_, has_other_work);
  if (called.completion.valid()) {
    completion_ = std::move(called.completion);
    lent_ = std::exchange(operands_, {});
    for (const Strided& result : called.results) {
      if (result.block) result.block->is_being_written = true;
      lent_.push_back(result);
    }
  }
  keep(record, called.results);
}

void Evaluation::finish_call() {
  if (!completion_.valid()) return;
  completion_.get();
  for (const Strided& each : std::exchange(lent_, {})) {
    if (each.block) each.block->is_being_written = false;
  }
}

// Whether any work comes before the next effect, and before the first use of this one's results.
bool Evaluation::is_followed_by_other_work(const Step& step) const {
  const int32_t begin = step.record.first_result();
  const int32_t end = begin + step.record.result_count();
  for (const Step& later : std::span(&step + 1, std::to_address(plan_.steps.end()))) {
    if (std::ranges::any_of(plan_.inputs_of(later), [&](const Input& input) {
          return begin <= input.id && input.id < end;
        }))
      return false;
    if (!is_view(later.record.op())) return true;
  }
  return false;
}

// No peer may get numbers that were made from a clamped index.
void Evaluation::guard(const Step& effect) {
  if (results_.broken_checks.empty() || stopping_verdict_) return;
  std::vector<std::exception_ptr> verdicts(values_.size());
  for (const auto& [id, verdict] : results_.broken_checks) verdicts[id] = verdict;
  for (const Step& step : std::span(plan_.steps.data(), &effect + 1)) {
    const auto inputs = plan_.inputs_of(step);
    const auto broken = std::ranges::find_if(
        inputs, [&](const Input& input) { return verdicts[input.id] != nullptr; });
    if (broken != inputs.end())
      std::fill_n(&verdicts[step.record.first_result()], step.record.result_count(),
                  verdicts[broken->id]);
  }
  stopping_verdict_ = verdicts[effect.record.first_result()];
  if (stopping_verdict_) processor_.stop_effects(runtime::Failure(stopping_verdict_).message());
}

runtime::Memory Evaluation::hand_over(Strided x, graph::Shape shape) const {
  // A buffer of the plugin's cannot change its shape, and so is kept from seeming spare.
  const std::shared_ptr<Block> other =
      x.block && x.block->memory.has_settled_shape() && x.block->shape != shape ? x.block : nullptr;
  return std::move(writable(processor_, std::move(x)).block->memory);
}

}  // namespace lockstep::cpu::evaluator
