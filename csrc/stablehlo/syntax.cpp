#include "stablehlo/syntax.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <iomanip>
#include <sstream>

#include "graph/arithmetic.h"
#include "stablehlo/sharding.h"

namespace lockstep::stablehlo {
namespace {

using namespace graph;
using std::string;
using std::to_string;

string element_type(DType dtype) {
  if (dtype == DType::kBool) return "i1";
  if (is_complex(dtype)) return "complex<" + string(name(real_type(dtype))) + ">";
  if (is_integer(dtype) && !is_signed(dtype)) return "ui" + to_string(8 * byte_size(dtype));
  return string(name(dtype));
}

string list(IntSpan numbers) { return "[" + join(numbers, ", ") + "]"; }

string array(IntSpan numbers) {
  return numbers.empty() ? "array<i64>" : "array<i64: " + join(numbers, ", ") + ">";
}

string i64(int64_t number) { return to_string(number) + " : i64"; }

// Floats are written as their bits, which is exact and covers infinities.
string literal(DType dtype, int64_t attribute) {
  if (dtype == DType::kBool) return attribute != 0 ? "true" : "false";
  if (is_signed(dtype)) return to_string(attribute);
  auto bits = std::bit_cast<uint64_t>(attribute);
  if (is_integer(dtype)) return to_string(bits);
  if (dtype == DType::kF32) {
    bits = std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(attribute)));
  }
  std::array<char, 16> digits{};
  return "0x" + string(digits.data(), std::to_chars(digits.begin(), digits.end(), bits, 16).ptr);
}

string slice_attributes(const Node& node) {
  const IntSpan starts = node.as<op::Slice>().starts;
  Ints limits = node.shape().dims();
  for (size_t i = 0; i < limits.size(); ++i) limits[i] += starts[i];
  return "start_indices = " + array(starts) + ", limit_indices = " + array(limits) +
         ", strides = " + array(Ints(limits.size(), 1));
}

string pad_attributes(const Node& node) {
  const IntSpan low = node.as<op::Pad>().low;
  Ints high = node.shape().dims();
  for (size_t i = 0; i < high.size(); ++i) high[i] -= low[i] + node.operands[0].dims()[i];
  return "edge_padding_low = " + array(low) + ", edge_padding_high = " + array(high) +
         ", interior_padding = " + array(Ints(high.size(), 0));
}

const char* spelling(Direction direction) {
  switch (direction) {
    case Direction::kEqual: return "EQ";
    case Direction::kNotEqual: return "NE";
    case Direction::kLess: return "LT";
    case Direction::kLessOrEqual: return "LE";
    case Direction::kGreater: return "GT";
    case Direction::kGreaterOrEqual: return "GE";
  }
  return nullptr;
}

string precision_attribute(Precision precision) {
  constexpr std::array kSpellings{"HIGHEST", "HIGH", "DEFAULT"};
  const string each =
      "#stablehlo<precision " + string(kSpellings.at(static_cast<size_t>(precision))) + ">";
  return ", precision_config = [" + each + ", " + each + "]";
}

string dot_attributes(const Node& node) {
  const auto [batch_rank, left_dim, right_dim, precision] = node.as<op::Dot>();
  const string batch = list(range(0, batch_rank));
  return "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = " + batch +
         ", rhs_batching_dimensions = " + batch + ", lhs_contracting_dimensions = [" +
         to_string(left_dim) + "], rhs_contracting_dimensions = [" + to_string(right_dim) + "]>" +
         precision_attribute(precision);
}

int64_t dilated(int64_t size, int64_t dilation) { return ((size - 1) * dilation) + 1; }

string padding_of(const Node& node, const op::Convolution& window, int64_t i) {
  const int64_t low = window.low_padding[i];
  int64_t high = ((node.shape().dims()[i + 2] - 1) * window.strides[i]) +
                 dilated(node.operands[1].dim(i + 2), window.second_dilation[i]) -
                 dilated(node.operands[0].dim(i + 2), window.first_dilation[i]) - low;
  // cuDNN takes only even padding, and what no window reaches is free to choose.
  if (high < low && low - high < window.strides[i]) high = low;
  return list(Ints{low, high});
}

string convolution_attributes(const Node& node) {
  const auto window = node.as<op::Convolution>();
  const Ints dims = range(0, std::ssize(window.strides));
  const string space = ", " + join(dims, ", ") + "]";
  const bool is_weight = window.unknown == Unknown::kWeight;
  const string images = (is_weight ? "[f, b" : "[b, f") + space;
  return "dimension_numbers = #stablehlo.conv<" + images + "x" +
         (window.unknown == Unknown::kOutput ? "[o, i" : "[i, o") + space + "->" + images +
         ">, window_strides = " + array(window.strides) + ", padding = dense<[" +
         listed(dims, [&](int64_t i) { return padding_of(node, window, i); }) + "]> : tensor<" +
         to_string(dims.size()) + "x2xi64>, lhs_dilation = " + array(window.first_dilation) +
         ", rhs_dilation = " + array(window.second_dilation) +
         ", feature_group_count = " + i64(is_weight ? 1 : window.groups) +
         ", batch_group_count = " + i64(is_weight ? window.groups : 1) +
         precision_attribute(window.precision);
}

Ints sorted(IntSpan given) {
  Ints numbers(given.begin(), given.end());
  std::ranges::sort(numbers);
  return numbers;
}

string batching(const string& of_table, const string& of_indices, IntSpan dims) {
  if (dims.empty()) return {};
  return ", " + of_table + "_batching_dims = " + list(dims) + ", " + of_indices +
         "_batching_dims = " + list(dims);
}

string gather_attributes(const Node& node) {
  const auto [dims, batch_dims] = node.as<op::Gather>();
  const int64_t index_rank = node.operands[1].rank() - 1;
  Ints sizes = node.operands[0].dims();
  for (const int64_t dim : joined(dims, batch_dims)) sizes[dim] = 1;
  return "dimension_numbers = #stablehlo.gather<offset_dims = " +
         list(range(index_rank, node.shape().rank())) +
         ", collapsed_slice_dims = " + list(sorted(dims)) +
         batching("operand", "start_indices", batch_dims) + ", start_index_map = " + list(dims) +
         ", index_vector_dim = " + to_string(index_rank) + ">, slice_sizes = " + array(sizes);
}

string scatter_attributes(const Node& node) {
  const auto [combiner, dims, batch_dims] = node.as<op::Scatter>();
  const int64_t index_rank = node.operands[1].rank() - 1;
  return "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = " +
         list(range(index_rank, node.operands[2].rank())) +
         ", inserted_window_dims = " + list(sorted(dims)) +
         batching("input", "scatter_indices", batch_dims) +
         ", scatter_dims_to_operand_dims = " + list(dims) +
         ", index_vector_dim = " + to_string(index_rank) + ">";
}

string row_major_layout(Shape shape) {
  Ints minor_to_major = range(0, shape.rank());
  std::ranges::reverse(minor_to_major);
  return "dense<" + (shape.rank() > 0 ? list(minor_to_major) : "") + "> : tensor<" +
         to_string(shape.rank()) + "xindex>";
}

string layout_attributes(const Node& node) {
  return ", operand_layouts = [" +
         listed(node.operands, [](const Value& value) { return row_major_layout(value.shape()); }) +
         "], result_layouts = [" +
         listed(node.results(), [](const Result& value) { return row_major_layout(value.shape); }) +
         "]";
}

// Only this version of the call takes a text as its configuration.
string plugin_call_attributes(const Node& node) {
  const auto [target, configuration] = node.as<op::PluginCall>();
  std::ostringstream text;
  text << "call_target_name = " << std::quoted(target)
       << ", api_version = 2 : i32, backend_config = " << std::quoted(configuration);
  return text.str() + layout_attributes(node);
}

string custom_call_attributes(const Node& node) {
  const auto [target, in_place, parameters] = node.as<op::CustomCall>();
  const string aliases = listed(range(0, in_place), [&](int64_t index) {
    return "#stablehlo.output_operand_alias<output_tuple_indices = [" +
           (node.results().size() > 1 ? to_string(index) : "") +
           "], operand_index = " + to_string(index) + ", operand_tuple_indices = []>";
  });
  return "call_target_name = \"" + string(target) + "\", api_version = 4 : i32" +
         ", backend_config = {" + (parameters.empty() ? "" : "parameters = " + array(parameters)) +
         "}, has_side_effect = " + (node.has_effect() ? "true" : "false") +
         layout_attributes(node) + ", output_operand_aliases = [" + aliases + "]";
}

string retile_attributes(const Node& node) {
  constexpr std::array kTargets{"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"};
  const auto [kind, tiling] = node.as<op::Retile>();
  return "call_target_name = \"" + string(kTargets.at(static_cast<size_t>(kind))) + "\", " +
         sharding_attribute(tiling);
}

Function combining(std::optional<Combiner> combiner, DType dtype) {
  const Values pair{parameter({dtype, {}}), parameter({dtype, {}})};
  return {.parameters = pair,
          .outputs = {combiner ? combine(*combiner, pair[0], pair[1]) : pair[1]}};
}

Function comparator(const Node& sort) {
  Values pairs;
  for (const Value& operand : sort.operands) {
    for (int side = 0; side < 2; ++side) pairs.push_back(parameter({operand.dtype(), {}}));
  }
  const bool descending = sort.as<op::Sort>().descending;
  const Value& low = pairs[descending ? 1 : 0];
  const Value& high = pairs[descending ? 0 : 1];
  Value before = low < high;
  if (is_float(low.dtype())) before = before | (is_nan(high) & ~is_nan(low));
  return {.parameters = pairs, .outputs = {before}};
}

Function loop_condition(const Node& end) {
  const auto [most_passes, has_condition] = end.as<op::LoopEnd>();
  Values carried;
  for (const Result& result : end.results()) carried.push_back(parameter(result.shape));
  const Value has_passes = carried.front() < integer_constant(DType::kI64, most_passes);
  return {.parameters = carried, .outputs = {has_condition ? has_passes & carried[1] : has_passes}};
}

string matrix(IntSpan numbers, int64_t columns) {
  const int64_t rows = std::ssize(numbers) / columns;
  const auto row = [&](int64_t i) { return list(numbers.subspan(i * columns, columns)); };
  return "dense<[" + listed(range(0, rows), row) + "]> : " + type({DType::kI64, {rows, columns}});
}

// With no channel, a collective runs among the replicas.
Syntax collective_syntax(const Node& node) {
  using enum op::Collective::Kind;
  const auto call = node.as<op::Collective>();
  const int64_t count = std::ssize(call.members);
  const Ints replicas = call.groups.empty() ? range(0, count) : call.groups;
  const string groups = "replica_groups = " + matrix(replicas, count);
  const DType dtype = node.operands.front().dtype();
  const Function region = combining(call.combiner, dtype);
  switch (call.kind) {
    case kAllReduce: return {"stablehlo.all_reduce", groups, region};
    case kAllGather: return {"stablehlo.all_gather", groups + ", all_gather_dim = " + i64(0)};
    case kReduceScatter:
      return {"stablehlo.reduce_scatter", groups + ", scatter_dimension = " + i64(0), region};
    case kAllToAll:
      return {"stablehlo.all_to_all", groups + ", split_dimension = " + i64(0) +
                                          ", concat_dimension = " + i64(0) +
                                          ", split_count = " + i64(count)};
    case kPermute: break;
  }
  return {"stablehlo.collective_permute",
          "source_target_pairs = " + matrix(pick(replicas, call.pairs), 2)};
}

}  // namespace

string type(Shape shape) {
  if (shape.dtype() == DType::kToken) return "!stablehlo.token";
  return "tensor<" + join(shape.dims(), "x") + (shape.rank() > 0 ? "x" : "") +
         element_type(shape.dtype()) + ">";
}

Syntax syntax(const Node& node) {
  const Shape result = node.shape();
  switch (node.op) {
    case Op::kConstant:
      return {"stablehlo.constant", "value = dense<" +
                                        literal(result.dtype(), node.as<op::Constant>().word) +
                                        "> : " + type(result)};
    case Op::kIota: return {"stablehlo.iota", "iota_dimension = " + i64(node.as<op::Iota>().dim)};
    case Op::kToken: return {"stablehlo.after_all"};
    case Op::kElementwise: {
      const Primitive primitive = node.as<op::Elementwise>().primitive;
      return {(is_special(primitive) ? "chlo." : "stablehlo.") + string(name(primitive))};
    }
    case Op::kCompare:
      return {"stablehlo.compare", "comparison_direction = #stablehlo<comparison_direction " +
                                       string(spelling(node.as<op::Compare>().direction)) + ">"};
    case Op::kBitcast: return {"stablehlo.bitcast_convert"};
    case Op::kBroadcast:
      return {"stablehlo.broadcast_in_dim",
              "broadcast_dimensions = " + array(node.as<op::Broadcast>().placement)};
    case Op::kReshape: return {"stablehlo.reshape"};
    case Op::kTranspose:
      return {"stablehlo.transpose",
              "permutation = " + array(node.as<op::Transpose>().permutation)};
    case Op::kReverse:
      return {"stablehlo.reverse", "dimensions = " + array(node.as<op::Reverse>().dims)};
    case Op::kSlice: return {"stablehlo.slice", slice_attributes(node)};
    case Op::kDynamicSlice:
      return {"stablehlo.dynamic_slice", "slice_sizes = " + array(result.dims())};
    case Op::kDynamicUpdateSlice: return {"stablehlo.dynamic_update_slice"};
    case Op::kPad: return {"stablehlo.pad", pad_attributes(node)};
    case Op::kConcatenate:
      return {"stablehlo.concatenate", "dimension = " + i64(node.as<op::Concatenate>().dim)};
    case Op::kReduce: {
      const auto [combiner, dims] = node.as<op::Reduce>();
      return {"stablehlo.reduce", "dimensions = " + array(dims),
              combining(combiner, result.dtype())};
    }
    case Op::kDot: return {"stablehlo.dot_general", dot_attributes(node)};
    case Op::kConvolution: return {"stablehlo.convolution", convolution_attributes(node)};
    case Op::kGather: return {"stablehlo.gather", gather_attributes(node)};
    case Op::kScatter:
      return {"stablehlo.scatter", scatter_attributes(node),
              combining(node.as<op::Scatter>().combiner, result.dtype())};
    case Op::kSort:
      return {"stablehlo.sort", "is_stable = true, dimension = " + i64(node.as<op::Sort>().dim),
              comparator(node)};
    case Op::kFft:
      return {"stablehlo.fft", "fft_type = #stablehlo<fft_type FFT>, fft_length = " +
                                   array(Ints{result.dims().back()})};
    case Op::kCholesky: return {"stablehlo.cholesky", "lower = true"};
    case Op::kSolveTriangular: {
      const auto [is_lower, has_unit_diagonal] = node.as<op::SolveTriangular>();
      return {"stablehlo.triangular_solve",
              "left_side = true, transpose_a = #stablehlo<transpose NO_TRANSPOSE>, lower = " +
                  string(is_lower ? "true" : "false") +
                  ", unit_diagonal = " + (has_unit_diagonal ? "true" : "false")};
    }
    case Op::kBarrier: return {"stablehlo.optimization_barrier"};
    case Op::kLoopEnd: return {"stablehlo.while", "", loop_condition(node)};
    case Op::kPluginCall: return {"stablehlo.custom_call", plugin_call_attributes(node)};
    case Op::kCustomCall: return {"stablehlo.custom_call", custom_call_attributes(node)};
    case Op::kCollective: return collective_syntax(node);
    case Op::kRetile: return {"stablehlo.custom_call", retile_attributes(node)};
    case Op::kData:
    case Op::kScalar:
    case Op::kParameter:
    case Op::kStrided:
    case Op::kLoopStart:
    case Op::kCheck: break;
  }
  expect(false, "passes remove the nodes that StableHLO lacks", {result});
  return {};
}

}  // namespace lockstep::stablehlo
