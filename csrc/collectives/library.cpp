// The collectives of `xm`, as functional ops that torch.compile can trace. They need no process
// group: `members` are ranks in the job. Dim 0 of a stacked operand or result runs over them.

#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "collectives/job.h"
#include "collectives/request.h"

namespace lockstep::collectives {
namespace {

using at::IntArrayRef;
using at::Tensor;
using Tensors = std::vector<Tensor>;

// While tracing, `make` is skipped and only the results' shapes matter.
template <class Make>
void run(const Tensor& input, IntArrayRef members, const Make& make) {
  if (input.is_meta()) return;
  Request request({members.begin(), members.end()}, default_timeout());
  make(request);
  request.wait();
}

Tensors clones(at::TensorList inputs) {
  Tensors copies;
  for (const Tensor& input : inputs) copies.push_back(input.clone());
  return copies;
}

Tensors all_reduce(at::TensorList inputs, std::string_view op, IntArrayRef members) {
  Tensors results = clones(inputs);
  run(inputs.front(), members,
      [&](Request& request) { request.all_reduce(results, parse_reduce_op(op)); });
  return results;
}

Tensors broadcast(at::TensorList inputs, int64_t root, IntArrayRef members) {
  Tensors results = clones(inputs);
  run(inputs.front(), members, [&](Request& request) { request.broadcast(results, root); });
  return results;
}

Tensor all_gather(const Tensor& input, IntArrayRef members) {
  c10::SymDimVector sizes{std::ssize(members)};
  sizes.append(input.sym_sizes().begin(), input.sym_sizes().end());
  Tensor stacked = input.new_empty_symint(sizes);
  run(input, members, [&](Request& request) { request.all_gather(stacked, input); });
  return stacked;
}

Tensor reduce_scatter(const Tensor& stacked, std::string_view op, IntArrayRef members) {
  Tensor result = stacked.new_empty_symint(stacked.sym_sizes().slice(1));
  run(stacked, members,
      [&](Request& request) { request.reduce_scatter(result, stacked, parse_reduce_op(op)); });
  return result;
}

Tensor all_to_all(const Tensor& stacked, IntArrayRef members) {
  Tensor result = stacked.new_empty_symint(stacked.sym_sizes());
  run(stacked, members, [&](Request& request) { request.all_to_all(result, stacked, {}, {}); });
  return result;
}

Tensor permute(const Tensor& input, IntArrayRef pairs, IntArrayRef members) {
  Tensor result = at::zeros_like(input);
  run(input, members, [&](Request& request) { request.permute(result, input, pairs); });
  return result;
}

}  // namespace

TORCH_LIBRARY(lockstep, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function),
                {at::Tag::pt2_compliant_tag});
  };
  define("all_reduce(Tensor[] inputs, str op, int[] members) -> Tensor[]", TORCH_FN(all_reduce));
  define("broadcast(Tensor[] inputs, int root, int[] members) -> Tensor[]", TORCH_FN(broadcast));
  define("all_gather(Tensor input, int[] members) -> Tensor", TORCH_FN(all_gather));
  define("reduce_scatter(Tensor stacked, str op, int[] members) -> Tensor",
         TORCH_FN(reduce_scatter));
  define("all_to_all(Tensor stacked, int[] members) -> Tensor", TORCH_FN(all_to_all));
  define("permute(Tensor input, int[] pairs, int[] members) -> Tensor", TORCH_FN(permute));
}

}  // namespace lockstep::collectives
