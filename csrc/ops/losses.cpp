// Loss functions and their gradients.

#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/mse_loss_meta.h>
#include <ATen/ops/nll_loss_backward_meta.h>
#include <ATen/ops/nll_loss_forward_meta.h>

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

Value sum_all(const Value& x) { return sum(x, graph::range(0, x.rank())); }

// The samples of a classification loss, as vectors.
struct Samples {
  Samples(const Value& scores, const Value& target, const Value& class_weights,
          int64_t ignore_index) {
    require(is_float(scores.dtype()) && scores.size() > 0 &&
                (!class_weights || class_weights.dtype() == scores.dtype()),
            kShapesOrDTypes);
    const int64_t class_count = scores.dims().back();
    require(target.size() * class_count == scores.size(), kShapes);
    const Value labels = flatten(convert(target, DType::kI64));
    counted = labels != integer_constant(DType::kI64, ignore_index);
    classes = check_index(select(counted, labels, 0), 0, class_count - 1, "nll_loss");
    weights = select(counted,
                     class_weights ? to_math(gather(flatten(class_weights), {classes}, Ints{0}))
                                   : constant(math_type(scores.dtype()), 1),
                     0);
  }

  Value counted;
  Value classes;
  Value weights;
};

Values nll_loss(const Value& scores, const Value& target, const Value& class_weights,
                int64_t reduction, int64_t ignore_index) {
  const Samples samples(scores, target, class_weights, ignore_index);
  const Value rows = reshape(scores, Ints{samples.classes.size(), scores.dims().back()});
  const Value picked =
      gather(rows, {iota(samples.classes.shape(), 0), samples.classes}, Ints{0, 1});
  // An ignored sample's score may be infinite, so a weight of zero would not remove it.
  const Value losses = select(samples.counted, -to_math(picked) * samples.weights, 0);
  if (reduction == at::Reduction::None && scores.rank() == 2)
    return {losses, constant_like(losses, 0)};
  const Value total_weight = sum_all(samples.weights);
  const Value total = sum_all(losses);
  return {reduction == at::Reduction::Mean ? total / total_weight : total, total_weight};
}

Value nll_loss_backward(const Value& grad, const Value& scores, const Value& target,
                        const Value& class_weights, int64_t reduction, int64_t ignore_index,
                        const Value& total_weight) {
  require(grad.dtype() == scores.dtype() && total_weight.dtype() == scores.dtype(), kMixedDTypes);
  const Samples samples(scores, target, class_weights, ignore_index);
  Value slope = -broadcast(flatten(to_math(grad)), samples.classes.dims());
  if (reduction == at::Reduction::Mean) slope = slope / reshape(to_math(total_weight), {});
  slope = select(samples.counted, slope * samples.weights, 0);

  const Value columns =
      graph::iota({DType::kI64, {samples.classes.size(), scores.dims().back()}}, 1);
  const Ints across{1};
  return select(columns == unreduce(samples.classes, columns, across),
                unreduce(slope, columns, across), 0);
}

Value difference(const Value& x, const Value& target, DType dtype) {
  require(is_float(dtype) && !is_complex(x.dtype()) && !is_complex(target.dtype()), kDType);
  const Ints dims = at::infer_size(x.dims(), target.dims());
  return broadcast(to_math(convert(x, dtype)), dims) -
         broadcast(to_math(convert(target, dtype)), dims);
}

Value mse_loss(Outputs& out, const Value& x, const Value& target, int64_t reduction) {
  Value losses = square(difference(x, target, out.dtype()));
  if (reduction == at::Reduction::None) return losses;
  const Value total = sum_all(losses);
  return reduction == at::Reduction::Mean ? total / static_cast<double>(losses.size()) : total;
}

Value mse_loss_backward(const Value& grad, const Value& x, const Value& target, int64_t reduction) {
  const Value error = difference(x, target, x.dtype());
  require(error.dims() == x.dims() && target.dtype() == x.dtype() && grad.dtype() == x.dtype() &&
              at::is_expandable_to(grad.dims(), x.dims()),
          kShapesOrDTypes);
  const double scale = reduction == at::Reduction::Mean ? 2.0 / static_cast<double>(x.size()) : 2.0;
  return convert(scale * error * broadcast(to_math(grad), x.dims()), x.dtype());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  lower<structured_nll_loss_forward>(m, "nll_loss_forward", nll_loss);
  lower<structured_nll_loss_backward>(m, "nll_loss_backward", nll_loss_backward);
  lower<structured_mse_loss>(m, "mse_loss", mse_loss);
  lower(m, "mse_loss_backward", mse_loss_backward);
}

}  // namespace lockstep::ops
