#include "cuda/cudnn_calls.h"

#include <cmath>
#include <iomanip>
#include <sstream>

#include "graph/arithmetic.h"
#include "graph/passes/per_device.h"

namespace lockstep::cuda {
namespace {

using graph::DType;
using graph::Ints;
using graph::Value;
using graph::Values;
using ops::Heads;

constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 3;

// One of the call's matrix products, and the dim that it contracts on each side.
struct Product {
  const char* name;
  int64_t left_dim, right_dim;
};

// XLA's CudnnfMHABackendConfig, as JSON.
std::string configuration(const Heads& heads, std::span<const Product> products) {
  Ints scores = heads.q.dims();
  scores[kColumns] = heads.k.dim(kRows);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << R"({"cudnn_fmha_backend_config": {"fmha_scale": )" << std::setprecision(17) << heads.scale
       << R"(, "mask_type": ")" << (heads.is_causal ? "CAUSAL" : "NO_MASK")
       << R"(", "is_flash_attention": true, "max_seg_per_batch": 1, )"
       << R"("intermediate_tensor_shape": {"element_type": ")"
       << (heads.q.dtype() == DType::kBF16 ? "BF16" : "F16") << R"(", "dimensions": [)"
       << graph::join(scores, ", ")
       << R"(], "is_dynamic_dimension": [false, false, false, false], )"
       << R"("layout": {"minor_to_major": [3, 2, 1, 0]}})";
  for (const auto& [name, left_dim, right_dim] : products) {
    text << R"(, ")" << name << R"(_dot_dimension_numbers": {"lhs_contracting_dimensions": [)"
         << left_dim << R"(], "rhs_contracting_dimensions": [)" << right_dim
         << R"(], "lhs_batch_dimensions": [0, 1], "rhs_batch_dimensions": [0, 1]})";
  }
  return text.str() + "}}";
}

Values call(const Heads& heads, const char* suffix, std::span<const Product> products,
            Values operands, std::vector<graph::Shape> shapes) {
  const std::string target = heads.mask ? "__cudnn$fmhaScaleBiasSoftmax" : "__cudnn$fmhaSoftmax";
  shapes.emplace_back(DType::kU8, Ints{0});  // The workspace, which XLA resizes.
  Values results =
      graph::Node::make_many(graph::op::PluginCall{target + suffix, configuration(heads, products)},
                             shapes, std::move(operands));
  results.pop_back();
  return results;
}

// cuDNN would make NaN of a row of the lowest numbers, so they are raised to one that still hides
// any score.
Value bias_of(const Heads& heads) {
  return broadcast(max(heads.mask, heads.mask.dtype() == DType::kBF16 ? -0x1p41 : -65504.0),
                   bias_shape(heads).dims());
}

std::optional<graph::Factors> factors_of_call(const graph::Node& node) {
  const auto of = [&](graph::Shape shape) {
    Ints factors(shape.rank(), graph::Factors::kUnsplit);
    // Only a mask is repeated along a dim of 1. All heads may share one key too.
    for (int64_t dim = 0; shape.rank() > kRows && dim < kRows; ++dim)
      factors[dim] = shape.dims()[dim] > 1 ? dim : graph::Factors::kUnsplit;
    return factors;
  };
  graph::Factors factors;
  for (const Value& operand : node.operands) factors.operands.push_back(of(operand.shape()));
  for (const graph::Shape shape : node.shapes()) factors.results.push_back(of(shape));
  return factors;
}

Values remake_call(const graph::Node& node, Values operands, std::span<const graph::Shape> shapes) {
  auto call = node.as<graph::op::PluginCall>();
  const auto samples_and_heads = [](const Value& query) {
    return R"("dimensions": [)" + graph::join(graph::IntSpan(query.dims()).first(kRows), ", ");
  };
  const std::string old = samples_and_heads(node.operands.front());
  call.configuration.replace(call.configuration.find(old), old.size(),
                             samples_and_heads(operands.front()));
  return graph::Node::make_many(call, shapes, std::move(operands));
}

}  // namespace

graph::Function call_cudnn_per_device(const graph::Function& function, int64_t devices) {
  return call_per_device(function, devices, {factors_of_call, remake_call});
}

// XLA would have cuDNN compute the gradient of a bias for each head that the batch shares.
int64_t fewest_samples(const Heads& heads) { return heads.mask.dim(1) == heads.q.dim(1) ? 2 : 1; }

graph::Shape bias_shape(const Heads& heads) {
  Ints dims = heads.mask.dims();
  dims[kColumns] = heads.k.dim(kRows);
  if (fewest_samples(heads) > 1) dims[0] = heads.q.dim(0);
  return {heads.mask.dtype(), dims};
}

graph::Shape log_total_shape(const Heads& heads) {
  return {DType::kF32, graph::IntSpan(heads.q.dims()).first(kColumns)};
}

bool cudnn_takes(const Heads& heads, int capability) {
  const DType dtype = heads.q.dtype();
  const int64_t width = heads.q.dim(kColumns);
  // Its dropout would follow neither `manual_seed` nor a checkpoint's recomputation.
  if (capability < 8 || math_type(dtype) == dtype || heads.dropout != 0 ||
      heads.v.dim(kColumns) != width || width % 8 != 0 || width > (capability < 9 ? 128 : 256) ||
      !(heads.scale > 0 && std::isfinite(heads.scale))) {
    return false;
  }
  if (!heads.mask) return true;
  return heads.mask.dtype() == dtype && heads.q.dim(0) >= fewest_samples(heads) &&
         heads.q.dim(kRows) % 2 == 0 && heads.k.dim(kRows) % 2 == 0;
}

Values cudnn_attention(const Heads& heads) {
  constexpr std::array<Product, 2> kProducts{
      {{"bmm1", kColumns, kColumns}, {"bmm2", kColumns, kRows}}};
  Values operands{heads.q, heads.k, heads.v};
  if (heads.mask) operands.push_back(bias_of(heads));
  Values results =
      call(heads, "", kProducts, std::move(operands), {heads.q.shape(), log_total_shape(heads)});
  if (!heads.mask) return results;
  // A row that is masked throughout attends to nothing. With a total of 1 it has no gradient
  // either.
  const Value is_empty =
      reduce(graph::Combiner::kMin, heads.mask == lowest(heads.mask.dtype()), Ints{kColumns});
  for (Value& result : results)
    result = select(broadcast_in_dims(is_empty, result.dims(), Ints{0, 1, kRows}), 0, result);
  return results;
}

Values cudnn_attention_backward(const Heads& heads, const ops::AttentionGradient& given) {
  constexpr std::array<Product, 4> kProducts{{{"bmm1_grad_gemm1", kRows, kRows},
                                              {"bmm1_grad_gemm2", kColumns, kRows},
                                              {"bmm2_grad_gemm1", kRows, kRows},
                                              {"bmm2_grad_gemm2", kColumns, kColumns}}};
  Values operands{heads.q, heads.k, heads.v, given.log_total, given.grad};
  if (heads.mask) operands.push_back(bias_of(heads));
  operands.push_back(given.output);
  return call(heads, "Backward", kProducts, std::move(operands),
              {heads.q.shape(), heads.k.shape(), heads.v.shape()});
}

}  // namespace lockstep::cuda
