#include "graph/stablehlo.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <unordered_map>

#include "graph/arithmetic.h"
#include "graph/collectives.h"
#include "graph/convolution.h"

namespace lockstep::graph {
namespace {

using std::string;
using std::to_string;

string element_type(DType dtype) {
  if (dtype == DType::kBool) return "i1";
  if (is_complex(dtype)) return "complex<" + string(name(real_type(dtype))) + ">";
  if (is_integer(dtype) && !is_signed(dtype)) return "ui" + to_string(8 * byte_size(dtype));
  return string(name(dtype));
}

string type(Shape shape) {
  if (shape.dtype() == DType::kToken) return "!stablehlo.token";
  return "tensor<" + join(shape.dims(), "x") + (shape.rank() > 0 ? "x" : "") +
         element_type(shape.dtype()) + ">";
}

template <class Items, class Print>
string listed(const Items& items, Print print) {
  string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + print(item);
  return text;
}

string types(const Values& values) {
  return listed(values, [](const Value& value) { return type(value.shape()); });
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

string slice_attributes(const Node& node, Shape result) {
  Ints limits = node.attributes;
  for (size_t i = 0; i < limits.size(); ++i) limits[i] += result.dims()[i];
  return "start_indices = " + array(node.attributes) + ", limit_indices = " + array(limits) +
         ", strides = " + array(Ints(limits.size(), 1));
}

string pad_attributes(const Node& node, Shape result) {
  Ints high = result.dims();
  for (size_t i = 0; i < high.size(); ++i) {
    high[i] -= node.attributes[i] + node.operands[0].dims()[i];
  }
  return "edge_padding_low = " + array(node.attributes) + ", edge_padding_high = " + array(high) +
         ", interior_padding = " + array(Ints(high.size(), 0));
}

// This keeps f32 products in f32 on accelerators, as eager does by default.
constexpr const char* kFullPrecision =
    ", precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]";

string dot_attributes(const Node& node) {
  const string batch = list(range(0, node.attributes[0]));
  return "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = " + batch +
         ", rhs_batching_dimensions = " + batch + ", lhs_contracting_dimensions = [" +
         to_string(node.attributes[1]) + "], rhs_contracting_dimensions = [" +
         to_string(node.attributes[2]) + "]>" + kFullPrecision;
}

Ints sorted(Ints numbers) {
  std::ranges::sort(numbers);
  return numbers;
}

string gather_attributes(const Node& node, Shape result) {
  const int64_t index_rank = node.operands[1].rank() - 1;
  Ints sizes = node.operands[0].dims();
  for (const int64_t dim : node.attributes) sizes[dim] = 1;
  return "dimension_numbers = #stablehlo.gather<offset_dims = " +
         list(range(index_rank, result.rank())) +
         ", collapsed_slice_dims = " + list(sorted(node.attributes)) +
         ", start_index_map = " + list(node.attributes) +
         ", index_vector_dim = " + to_string(index_rank) + ">, slice_sizes = " + array(sizes);
}

string scatter_attributes(const Node& node) {
  const int64_t index_rank = node.operands[1].rank() - 1;
  return "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = " +
         list(range(index_rank, node.operands[2].rank())) +
         ", inserted_window_dims = " + list(sorted(node.attributes)) +
         ", scatter_dims_to_operand_dims = " + list(node.attributes) +
         ", index_vector_dim = " + to_string(index_rank) + ">";
}

string row_major_layout(Shape shape) {
  Ints minor_to_major = range(0, shape.rank());
  std::ranges::reverse(minor_to_major);
  return "dense<" + (shape.rank() > 0 ? list(minor_to_major) : "") + "> : tensor<" +
         to_string(shape.rank()) + "xindex>";
}

string custom_call_attributes(const Node& node) {
  const IntSpan parameters = IntSpan(node.attributes).subspan(1);
  const bool has_effect = node.results().back().shape.dtype() == DType::kToken;
  const string aliases = listed(range(0, node.attributes[0]), [&](int64_t index) {
    return "#stablehlo.output_operand_alias<output_tuple_indices = [" +
           (node.results().size() > 1 ? to_string(index) : "") +
           "], operand_index = " + to_string(index) + ", operand_tuple_indices = []>";
  });
  return "call_target_name = \"" + string(node.name) + "\", api_version = 4 : i32" +
         ", backend_config = {" + (parameters.empty() ? "" : "parameters = " + array(parameters)) +
         "}, has_side_effect = " + (has_effect ? "true" : "false") + ", operand_layouts = [" +
         listed(node.operands, [](const Value& value) { return row_major_layout(value.shape()); }) +
         "], result_layouts = [" +
         listed(node.results(), [](const Result& value) { return row_major_layout(value.shape); }) +
         "], output_operand_aliases = [" + aliases + "]";
}

Function combiner(const char* op, DType dtype) {
  const Values pair{parameter({dtype, {}}), parameter({dtype, {}})};
  return {.parameters = pair, .outputs = {op == nullptr ? pair[1] : elementwise(op, pair)}};
}

Function comparator(const Node& sort) {
  Values pairs;
  for (const Value& operand : sort.operands) {
    for (int side = 0; side < 2; ++side) pairs.push_back(parameter({operand.dtype(), {}}));
  }
  const bool descending = sort.attributes[1] != 0;
  const Value& low = pairs[descending ? 1 : 0];
  const Value& high = pairs[descending ? 0 : 1];
  Value before = low < high;
  if (is_float(low.dtype())) before = before | (is_nan(high) & ~is_nan(low));
  return {.parameters = pairs, .outputs = {before}};
}

struct Syntax {
  string op;
  string attributes;
  Function region;
};

// With no channel, a collective runs among the replicas.
Syntax collective_syntax(const Node& node) {
  using enum Collective::Kind;
  const Collective call = Collective::of(node);
  const int64_t count = std::ssize(call.members);
  const string groups = "replica_groups = dense<[" + list(range(0, count)) + "]> : tensor<1x" +
                        to_string(count) + "xi64>";
  const DType dtype = node.operands.front().dtype();
  const Function region = combiner(combining_op(call.combiner, dtype), dtype);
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
  const int64_t pairs = std::ssize(call.pairs) / 2;
  const auto pair = [&](int64_t i) { return list(IntSpan(call.pairs).subspan(2 * i, 2)); };
  return {"stablehlo.collective_permute", "source_target_pairs = dense<[" +
                                              listed(range(0, pairs), pair) + "]> : tensor<" +
                                              to_string(pairs) + "x2xi64>"};
}

Syntax syntax(const Node& node) {
  const Shape result = node.results().front().shape;
  const Ints& numbers = node.attributes;
  switch (node.op) {
    case Op::kConstant:
      return {"stablehlo.constant",
              "value = dense<" + literal(result.dtype(), numbers[0]) + "> : " + type(result)};
    case Op::kIota: return {"stablehlo.iota", "iota_dimension = " + i64(numbers[0])};
    case Op::kToken: return {"stablehlo.after_all"};
    case Op::kElementwise: return {node.name};
    case Op::kCompare:
      return {"stablehlo.compare",
              "comparison_direction = #stablehlo<comparison_direction " + string(node.name) + ">"};
    case Op::kBitcast: return {"stablehlo.bitcast_convert"};
    case Op::kBroadcast:
      return {"stablehlo.broadcast_in_dim", "broadcast_dimensions = " + array(numbers)};
    case Op::kReshape: return {"stablehlo.reshape"};
    case Op::kTranspose: return {"stablehlo.transpose", "permutation = " + array(numbers)};
    case Op::kReverse: return {"stablehlo.reverse", "dimensions = " + array(numbers)};
    case Op::kSlice: return {"stablehlo.slice", slice_attributes(node, result)};
    case Op::kDynamicSlice:
      return {"stablehlo.dynamic_slice", "slice_sizes = " + array(result.dims())};
    case Op::kDynamicUpdateSlice: return {"stablehlo.dynamic_update_slice"};
    case Op::kPad: return {"stablehlo.pad", pad_attributes(node, result)};
    case Op::kConcatenate: return {"stablehlo.concatenate", "dimension = " + i64(numbers[0])};
    case Op::kReduce:
      return {"stablehlo.reduce", "dimensions = " + array(numbers),
              combiner(node.name, result.dtype())};
    case Op::kDot: return {"stablehlo.dot_general", dot_attributes(node)};
    case Op::kConvolution:
      return {"stablehlo.convolution", convolution_attributes(node) + kFullPrecision};
    case Op::kGather: return {"stablehlo.gather", gather_attributes(node, result)};
    case Op::kScatter:
      return {"stablehlo.scatter", scatter_attributes(node), combiner(node.name, result.dtype())};
    case Op::kSort:
      return {"stablehlo.sort", "is_stable = true, dimension = " + i64(numbers[0]),
              comparator(node)};
    case Op::kFft:
      return {"stablehlo.fft", "fft_type = #stablehlo<fft_type " + string(node.name) +
                                   ">, fft_length = " + array(numbers)};
    case Op::kBarrier: return {"stablehlo.optimization_barrier"};
    case Op::kCustomCall: return {"stablehlo.custom_call", custom_call_attributes(node)};
    case Op::kCollective: return collective_syntax(node);
    case Op::kData:
    case Op::kScalar:
    case Op::kParameter:
    case Op::kCheckIndex: break;
  }
  expect(false, "passes remove the nodes that StableHLO lacks", {result});
  return {};
}

// StableHLO has no implicit broadcasting.
Values broadcast_scalars(const Node& node, Values operands) {
  if (node.op == Op::kElementwise || node.op == Op::kCompare) {
    for (Value& operand : operands) operand = broadcast(operand, node.results()[0].shape.dims());
  }
  return rebuild(node, std::move(operands));
}

class Printer {
 public:
  string module(const Function& function, IntSpan donations, const string& name) {
    const string signature = parameters(function, donations);
    return "module @" + name + " {\nfunc.func public @main(" + signature + ") -> (" +
           types(function.outputs) + ") {\n" + body(function, "func.return") + "}\n}\n";
  }

 private:
  const string& define(const Result& result) { return names_[&result] = "%" + to_string(count_++); }

  string names(const Values& values) const {
    return listed(values, [&](const Value& value) { return names_.at(&value.result()); });
  }

  string parameters(const Function& function, IntSpan donations) {
    size_t index = 0;
    return listed(function.parameters, [&](const Value& value) {
      string text = define(value.result()) + ": " + type(value.shape());
      const int64_t output = donations.empty() ? -1 : donations[index++];
      if (output >= 0) text += " {tf.aliasing_output = " + to_string(output) + " : i32}";
      return text;
    });
  }

  string body(const Function& function, const string& terminator) {
    string text;
    for (const Node* node : function.nodes()) {
      if (node->op != Op::kParameter) text += operation(*node);
    }
    return text + "  \"" + terminator + "\"(" + names(function.outputs) + ") : (" +
           types(function.outputs) + ") -> ()\n";
  }

  string operation(const Node& node) {
    const auto [op, attributes, region] = syntax(node);
    string text = "  " +
                  listed(node.results(), [&](const Result& value) { return define(value); }) +
                  " = \"" + op + "\"(" + names(node.operands) + ")";
    if (!region.outputs.empty()) {
      text += " ({ ^bb0(" + parameters(region, {}) + "):\n";
      text += body(region, "stablehlo.return") + "  })";
    }
    if (!attributes.empty()) text += " {" + attributes + "}";
    return text + " : (" + types(node.operands) + ") -> (" +
           listed(node.results(), [](const Result& value) { return type(value.shape); }) + ")\n";
  }

  std::unordered_map<const Result*, string> names_;
  int64_t count_ = 0;
};

}  // namespace

string to_stablehlo(const Function& function, IntSpan donations, const string& name) {
  return Printer().module(rewrite(function, broadcast_scalars), donations, name);
}

}  // namespace lockstep::graph
