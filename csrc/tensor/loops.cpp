#include "tensor/loops.h"

#include <algorithm>

#include "graph/builder.h"
#include "graph/loop.h"
#include "runtime/process.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using graph::Value;
using graph::Values;

Values read_all(const Tensors& tensors) {
  Values values;
  for (const at::Tensor& tensor : tensors) values.push_back(read(tensor));
  return values;
}

Tensors holding_all(const Values& values) {
  Tensors tensors;
  for (const Value& value : values) tensors.push_back(holding(value));
  return tensors;
}

}  // namespace

// The body is recorded as the first pass and then copied, so a tensor that outlives it is harmless.
Tensors loop(int64_t passes, const Tensors& initial,
             const std::function<Tensors(const Tensors&)>& body, bool has_condition) {
  const runtime::DeviceScope scope(initial.at(0).get_device());
  const Values first = read_all(initial);
  Values inputs{barrier(graph::integer_constant(graph::DType::kI64, 0))};
  for (const Value& value : first) inputs.push_back(barrier(value));
  Values last;
  {
    const runtime::Uncut uncut;
    const Values outputs = read_all(body(holding_all(inputs)));
    last = runtime::device().inspect([&] {
      TORCH_CHECK(std::ranges::all_of(inputs, &Value::is_pending),
                  "the graph was cut within the body of a loop");
      return (has_condition ? graph::loop_while : graph::loop)(
          passes, first, graph::body_as_recorded(inputs, outputs));
    });
  }
  return holding_all(last);
}

}  // namespace lockstep::tensor
