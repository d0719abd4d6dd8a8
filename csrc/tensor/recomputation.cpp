#include "tensor/recomputation.h"

#include "graph/arithmetic.h"
#include "runtime/process.h"
#include "tensor/allocation.h"
#include "tensor/values.h"

namespace lockstep::tensor {

at::Tensor copy_after_latest_work(const at::Tensor& tensor) {
  const runtime::DeviceScope scope(tensor.get_device());
  graph::Value truth = graph::scalar(graph::DType::kBool, 1);
  if (const graph::Value latest = owner_of(tensor).latest_pending()) {
    const graph::Value first =
        slice(latest, graph::Ints(latest.rank()), graph::Ints(latest.rank(), 1));
    truth = barrier(truth | (reshape(first, {}) == 0));
  }
  at::Tensor copy = allocate(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  write(copy, select(truth, read(tensor), 0));
  return copy;
}

}  // namespace lockstep::tensor
