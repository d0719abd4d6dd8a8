#include "tensor/loops.h"

#include <algorithm>

#include "graph/arithmetic.h"
#include "graph/loop.h"
#include "graph/splitmix.h"
#include "runtime/process.h"
#include "tensor/allocation.h"
#include "tensor/generator.h"
#include "tensor/open_loop.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using graph::Body;
using graph::DType;
using graph::Ints;
using graph::Value;
using graph::Values;
using Span = std::span<const Value>;

Values read_all(const Tensors& tensors) {
  Values values;
  for (const at::Tensor& tensor : tensors) values.push_back(read(tensor));
  return values;
}

Tensors holding_all(Span values) {
  Tensors tensors;
  for (const Value& value : values) tensors.push_back(holding(value));
  return tensors;
}

Values chained(std::initializer_list<Span> lists) {
  Values all;
  for (const Span list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// It has the value of the first pass, so a tensor that outlives the body is harmless.
Values placeholders(Values first) {
  for (Value& value : first) value = barrier(value);
  return first;
}

Value row_of(const Value& x, const Value& index) {
  return reshape(block_of(x, 0, index, 1), std::span(x.dims()).subspan(1));
}

void refuse_if_cut(const Values& inputs) {
  TORCH_CHECK(std::ranges::all_of(inputs, &Value::is_pending),
              "the body of a loop on the device was cut, by a sync, a read on the host or an op "
              "that runs on the CPU. Move that out of the body, or write the loop in Python.");
}

void fail_unless(const Value& has_passed, std::span<Value> results) {
  const Value is_good = check_that(has_passed, has_passed,
                                   "an index was out of bounds, or another check of values failed, "
                                   "within a loop on the device");
  for (Value& result : results) result = select(is_good, result, 0);
}

// Only the first `checked` results fail with a check of the body's.
Values run_scan(const Scan& scan, const Values& given, size_t checked) {
  const Span rows = Span(given).subspan(scan.carried, scan.row_inputs);
  const Span captured = Span(given).subspan(scan.carried + scan.row_inputs);
  const std::vector<graph::Shape> shapes = scan.body.output_shapes();
  const size_t first_sum = shapes.size() - scan.sums;
  Values initial(given.begin(), given.begin() + static_cast<int64_t>(scan.carried));
  for (size_t i = scan.carried; i < shapes.size(); ++i) {
    const DType dtype = shapes[i].dtype();
    initial.push_back(
        i < first_sum ? graph::zeros({dtype, graph::joined(Ints{scan.passes}, shapes[i].dims())})
                      : graph::zeros(shapes[i].with(math_type(dtype))));
  }
  initial.push_back(constant(DType::kBool, 1));
  Values last = graph::loop(scan.passes, initial, [&](const Value& count, const Values& state) {
    const Value index =
        scan.is_reversed ? graph::integer_constant(DType::kI64, scan.passes - 1) - count : count;
    Values inputs = chained({{&index, 1}, Span(state).first(scan.carried)});
    for (const Value& each : rows) inputs.push_back(row_of(each, index));
    Values next = scan.body(chained({inputs, captured}));
    for (size_t i = scan.carried; i < shapes.size(); ++i) {
      next[i] = i < first_sum ? with_block(state[i], 0, index,
                                           reshape(next[i], graph::joined(Ints{1}, next[i].dims())))
                              : state[i] + to_math(next[i]);
    }
    next.back() = next.back() & state.back();
    return next;
  });
  for (size_t i = first_sum; i < shapes.size(); ++i) last[i] = convert(last[i], shapes[i].dtype());
  if (scan.body.has_checks()) fail_unless(last.back(), std::span(last).first(checked));
  last.pop_back();
  return last;
}

}  // namespace

OpenLoop::OpenLoop()
    : index(barrier(graph::integer_constant(DType::kI64, 0))),
      stream_offset(graph::splitmix::bits_at(
          current != nullptr ? current->stream_offset : graph::integer_constant(DType::kU64, 1),
          convert(index, DType::kU64))),
      outer_(std::exchange(current, this)) {}

Tensors loop(int64_t passes, const Tensors& initial,
             const std::function<Tensors(const Tensors&)>& body, bool has_condition,
             bool checks_indices) {
  const runtime::DeviceScope scope(initial.at(0).get_device());
  Values first = read_all(initial);
  Values captured;
  const Body lifted = [&] {
    const OpenLoop open;
    const Values inputs = chained({{&open.index, 1}, placeholders(first)});
    const Values outputs = read_all(body(holding_all(inputs)));
    return runtime::device().inspect([&] {
      refuse_if_cut(inputs);
      return Body(inputs, outputs, open.since, captured);
    });
  }();
  const size_t count = first.size();
  const bool checks = checks_indices && lifted.has_checks();
  if (checks) first.push_back(constant(DType::kBool, 1));
  Values last = (has_condition ? graph::loop_while : graph::loop)(
      passes, first, [&](const Value& index, const Values& state) {
        Values next = lifted(chained({{&index, 1}, Span(state).first(count), captured}));
        if (checks) next.back() = next.back() & state.back();
        next.resize(state.size());
        return next;
      });
  if (checks) fail_unless(last.back(), std::span(last).first(count));
  return holding_all(Span(last).first(count));
}

Tensors Scan::run(const Tensors& given) const {
  const runtime::DeviceScope scope(given.at(0).get_device());
  return holding_all(run_scan(*this, read_all(given), 0));
}

Scanned scan(const Tensors& carried, const Tensors& rows,
             const std::function<Pass(const Tensors&)>& record) {
  const runtime::DeviceScope scope(rows.at(0).get_device());
  const int64_t passes = rows.front().size(0);
  const Values initial = read_all(carried);
  const Values stacked = read_all(rows);
  Values captured;
  Values captured_for_backward;
  size_t visible = 0;
  Scanned scanned;
  const Scan forward = [&] {
    const OpenLoop open;
    const Span index(&open.index, 1);
    const Values state = placeholders(initial);
    Values slices;
    for (const Value& each : stacked) slices.push_back(barrier(row_of(each, open.index)));
    const Pass pass = record(holding_all(chained({state, slices})));
    const Values outputs = read_all(pass.outputs);
    const Values seeds = read_all(pass.seeds);
    const Values gradients = read_all(pass.gradients);
    visible = outputs.size();
    return runtime::device().inspect([&] {
      const Values inputs = chained({index, state, slices});
      refuse_if_cut(inputs);
      Values residuals;
      if (!seeds.empty()) {
        const auto birth = [](const Value& seed) { return seed.node().birth; };
        residuals = find_residuals(gradients, state, chained({index, slices, seeds}), open.since,
                                   birth(std::ranges::min(seeds, {}, birth)));
        scanned.backward = {
            .body = {chained({index, seeds, slices, residuals}), gradients, open.since,
                     captured_for_backward},
            .passes = passes,
            .carried = pass.carried_gradients,
            .row_inputs = seeds.size() - pass.carried_gradients + slices.size() + residuals.size(),
            .sums = pass.outside_gradients,
            .is_reversed = true};
      }
      return Scan{{inputs, chained({outputs, residuals}), open.since, captured},
                  passes,
                  state.size(),
                  slices.size()};
    });
  }();
  const Values last = run_scan(forward, chained({initial, stacked, captured}), visible);
  scanned.results = holding_all(Span(last).first(visible));
  if (scanned.backward)
    scanned.saved =
        holding_all(chained({stacked, Span(last).subspan(visible), captured_for_backward}));
  return scanned;
}

at::Tensor placeholder_like(const at::Tensor& tensor) {
  const runtime::DeviceScope scope(tensor.get_device());
  return holding(barrier(graph::zeros(shape_of(tensor))));
}

bool is_placeholder(const at::Tensor& tensor) {
  const Value value = read(tensor);
  return tensor.numel() == 0 || owner_of(tensor).inspect([&] {
    return !value.is_pending() || value.node().op == graph::Op::kBarrier;
  });
}

}  // namespace lockstep::tensor
