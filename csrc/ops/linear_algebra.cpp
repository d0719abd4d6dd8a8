// The two factorisations that StableHLO has. torch_xla/_rules/linear_algebra.py checks the
// arguments, and builds ATen's ops from these.

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

using graph::Node;

Tensor cholesky(const Tensor& self) {
  const Value x = tensor::read(self);
  return tensor::holding(Node::make(graph::op::Cholesky(), x.shape(), {x}));
}

Tensor solve_triangular(const Tensor& matrix, const Tensor& columns, bool is_lower,
                        bool has_unit_diagonal) {
  const Value b = tensor::read(columns);
  return tensor::holding(Node::make(graph::op::SolveTriangular{is_lower, has_unit_diagonal},
                                    b.shape(), {tensor::read(matrix), b}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, m) {
  constexpr auto kXla = c10::DispatchKey::XLA;
  m.def("cholesky(Tensor self) -> Tensor", torch::dispatch(kXla, TORCH_FN(cholesky)));
  m.def("solve_triangular(Tensor matrix, Tensor columns, bool lower, bool unit) -> Tensor",
        torch::dispatch(kXla, TORCH_FN(solve_triangular)));
}

}  // namespace lockstep::ops
