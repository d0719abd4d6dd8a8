// cuDNN's attention as the textbook has it, in StableHLO that the CPU plugin can run.
#pragma once

#include <cstdint>
#include <map>
#include <regex>
#include <string>
#include <vector>

namespace mock_cudnn {

// In these, `#` makes a name the call's own. G marks types in which the heads that share a key are
// one. The scores come first, and then either of the other two.
constexpr const char* kScores = R"(
#q0 = stablehlo.convert $query : ($Q) -> $QF
#q = stablehlo.reshape #q0 : ($QF) -> $GQ
#k = stablehlo.convert $key : ($K) -> $KF
#v = stablehlo.convert $value : ($K) -> $KF
#s0 = stablehlo.dot_general #q, #k, batching_dims = [0, 1] x [0, 1], contracting_dims = [3] x [3] : ($GQ, $KF) -> $GS
#s1 = stablehlo.reshape #s0 : ($GS) -> $SF
#scale = stablehlo.constant dense<$scale> : $SF
#s2 = stablehlo.multiply #s1, #scale : $SF
#zero = stablehlo.constant dense<0.0> : tensor<f32>
#lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
#b0 = stablehlo.convert $bias : ($B) -> $BF
#b = stablehlo.broadcast_in_dim #b0, dims = [$placement] : ($BF) -> $SF
#s3 = stablehlo.add #s2, #b : $SF
#row = stablehlo.iota dim = $bound : $SF
#column = stablehlo.iota dim = 3 : $SF
#seen = stablehlo.compare LE, #column, #row : ($SF, $SF) -> $SB
#hidden = stablehlo.broadcast_in_dim #lowest, dims = [] : (tensor<f32>) -> $SF
#s = stablehlo.select #seen, #s3, #hidden : $SB, $SF
)";

constexpr const char* kForward = R"(
#top = stablehlo.reduce(#s init: #lowest) applies stablehlo.maximum across dimensions = [3] : ($SF, tensor<f32>) -> $L
#tops = stablehlo.broadcast_in_dim #top, dims = [0, 1, 2] : ($L) -> $SF
#e0 = stablehlo.subtract #s, #tops : $SF
#e = stablehlo.exponential #e0 : $SF
#total = stablehlo.reduce(#e init: #zero) applies stablehlo.add across dimensions = [3] : ($SF, tensor<f32>) -> $L
#totals = stablehlo.broadcast_in_dim #total, dims = [0, 1, 2] : ($L) -> $SF
#p0 = stablehlo.divide #e, #totals : $SF
#p = stablehlo.reshape #p0 : ($SF) -> $GS
#o0 = stablehlo.dot_general #p, #v, batching_dims = [0, 1] x [0, 1], contracting_dims = [3] x [2] : ($GS, $KF) -> $GQ
#o = stablehlo.reshape #o0 : ($GQ) -> $QF
$first = stablehlo.convert #o : ($QF) -> $Q
#log = stablehlo.log #total : $L
$second = stablehlo.add #top, #log : $L
)";

constexpr const char* kBackward = R"(
#logs = stablehlo.broadcast_in_dim $log_total, dims = [0, 1, 2] : ($L) -> $SF
#e = stablehlo.subtract #s, #logs : $SF
#p0 = stablehlo.exponential #e : $SF
#p = stablehlo.reshape #p0 : ($SF) -> $GS
#g0 = stablehlo.convert $grad : ($Q) -> $QF
#g = stablehlo.reshape #g0 : ($QF) -> $GQ
#o = stablehlo.convert $output : ($Q) -> $QF
#go = stablehlo.multiply #g0, #o : $QF
#mean = stablehlo.reduce(#go init: #zero) applies stablehlo.add across dimensions = [3] : ($QF, tensor<f32>) -> $L
#means = stablehlo.broadcast_in_dim #mean, dims = [0, 1, 2] : ($L) -> $SF
#d0 = stablehlo.dot_general #g, #v, batching_dims = [0, 1] x [0, 1], contracting_dims = [3] x [3] : ($GQ, $KF) -> $GS
#d1 = stablehlo.reshape #d0 : ($GS) -> $SF
#d2 = stablehlo.subtract #d1, #means : $SF
#d3 = stablehlo.multiply #d2, #p0 : $SF
#d4 = stablehlo.multiply #d3, #scale : $SF
#d = stablehlo.reshape #d4 : ($SF) -> $GS
#dq0 = stablehlo.dot_general #d, #k, batching_dims = [0, 1] x [0, 1], contracting_dims = [3] x [2] : ($GS, $KF) -> $GQ
#dq = stablehlo.reshape #dq0 : ($GQ) -> $QF
$first = stablehlo.convert #dq : ($QF) -> $Q
#dk = stablehlo.dot_general #d, #q, batching_dims = [0, 1] x [0, 1], contracting_dims = [2] x [2] : ($GS, $GQ) -> $KF
$second = stablehlo.convert #dk : ($KF) -> $K
#dv = stablehlo.dot_general #p, #g, batching_dims = [0, 1] x [0, 1], contracting_dims = [2] x [2] : ($GS, $GQ) -> $KF
$third = stablehlo.convert #dv : ($KF) -> $K
)";

// The first group of each match.
inline std::vector<std::string> all(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1), {}};
}

inline std::vector<int64_t> dims_of(const std::string& type) {
  const std::vector<std::string> numbers = all(type, R"((\d+)x)");
  std::vector<int64_t> dims(numbers.size());
  for (size_t i = 0; i < dims.size(); ++i) dims[i] = std::stoll(numbers[i]);
  return dims;
}

inline std::string type_of(const std::vector<int64_t>& dims, const char* element = "f32") {
  std::string text = "tensor<";
  for (const int64_t size : dims) text += std::to_string(size) + "x";
  return text + element + ">";
}

// The lines that stand for that of a call.
inline std::string expand(const std::string& line) {
  const size_t middle = line.find('=');
  const auto results = all(line.substr(0, middle), R"((%\d+))");
  const auto operands = all(line.substr(middle), R"((%\d+))");
  const auto types = all(line.substr(line.rfind("} : (")), "(tensor<[^>]*>)");
  const bool is_backward = line.find("Backward") != std::string::npos;
  const auto q = dims_of(types[0]);
  const auto k = dims_of(types[1]);
  const int64_t rows = q[1] / k[1] * q[2];
  const size_t bias = is_backward ? 5 : 3;
  const bool has_bias = line.find("Bias") != std::string::npos;
  const std::string prefix = "%call" + results[0].substr(1) + "_";
  const std::map<std::string, std::string> words{
      {"query", operands[0]},
      {"key", operands[1]},
      {"value", operands[2]},
      {"log_total", is_backward ? operands[3] : ""},
      {"grad", is_backward ? operands[4] : ""},
      {"output", operands.back()},
      {"bias", has_bias ? operands[bias] : prefix + "zero"},
      {"placement", has_bias ? "0, 1, 2, 3" : ""},
      {"first", results[0]},
      {"second", results[1]},
      {"third", results[2]},
      {"scale", std::to_string(std::stod(all(line, R"(fmha_scale[^:]*: ([^,]*),)").at(0)))},
      {"bound", line.find("CAUSAL") != std::string::npos ? "2" : "3"},
      {"Q", types[0]},
      {"K", types[1]},
      {"B", has_bias ? types[bias] : type_of({})},
      {"QF", type_of(q)},
      {"KF", type_of(k)},
      {"BF", type_of(has_bias ? dims_of(types[bias]) : std::vector<int64_t>())},
      {"SF", type_of({q[0], q[1], q[2], k[2]})},
      {"SB", type_of({q[0], q[1], q[2], k[2]}, "i1")},
      {"L", type_of({q[0], q[1], q[2]})},
      {"GQ", type_of({q[0], k[1], rows, q[3]})},
      {"GS", type_of({q[0], k[1], rows, k[2]})}};
  std::string text = std::string(kScores) + (is_backward ? kBackward : kForward);
  for (const auto& [name, word] : words)
    text =
        std::regex_replace(text, std::regex(std::string("\\$").append(name).append("\\b")), word);
  return std::regex_replace(text, std::regex("#"), prefix);
}

}  // namespace mock_cudnn
