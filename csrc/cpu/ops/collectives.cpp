// A collective as a node of a CPU program: a kernel that hands the call to a communication thread,
// while the program goes on computing.

#include <ATen/Context.h>

#include "collectives/communicate.h"
#include "collectives/job.h"
#include "cpu/kernels/denormals.h"
#include "cpu/ops/patterns.h"
#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

using at::TensorList;
using collectives::run_on_transport;

constexpr const char* kCollective = "lockstep.collective";

struct Threads {
  // The plugin's own threads flush denormals, and results must not depend on which one computes.
  // A new thread inherits the mode of the one that starts it.
  Threads() {
    communication.push([] { at::Context::setFlushDenormal(false); });
    completion.push([] { at::Context::setFlushDenormal(true); });
  }

  runtime::TaskQueue communication{"xla-collective"};
  // Completing a call runs the rest of the program, which would keep the next call waiting.
  runtime::TaskQueue completion{"xla-complete"};
};

Threads& threads() {
  static Threads& instance = *new Threads;
  return instance;
}

void collective_kernel(const kernels::Call& frame) {
  transport::Call call = transport::Call::decode(frame.parameters);
  // The last operand and the last result are tokens. An all-reduce may have its factor before that.
  auto pieces = frame.operands.first(frame.operands.size() - 1);
  if (call.kind == transport::Kind::kAllReduce && frame.operands.size() > frame.results.size()) {
    call.factor = *reinterpret_cast<const float*>(pieces.back().data);
    pieces = pieces.first(pieces.size() - 1);
  }
  transport::Stream input;
  transport::Stream output;
  for (const kernels::Array& piece : pieces) input.append(piece.bytes());
  for (const kernels::Array& result : frame.results.first(frame.results.size() - 1))
    output.append(result.bytes());
  // Handing a short message to another thread takes longer than moving it.
  constexpr size_t kShortBytes = size_t{16} << 10;
  if (!has_other_work(frame) || input.size() + output.size() <= kShortBytes) {
    // Ranks may differ in which thread serves a call.
    const kernels::DenormalsScope scope(kernels::Denormals::kKept);
    run_on_transport(call, input, output);
    return;
  }
  threads().communication.push([call = std::move(call), input = std::move(input),
                                output = std::move(output), completion = frame.caller.defer()] {
    try {
      run_on_transport(call, input, output);
      threads().completion.push([completion] { completion(nullptr); });
    } catch (const std::exception& error) {
      threads().completion.push(
          [completion, message = std::string(error.what())] { completion(message.c_str()); });
    }
  });
}

bool waits_for_nobody(graph::IntSpan parameters) noexcept {
  try {
    return collectives::job_transport().is_everyone_coming(transport::Call::decode(parameters));
  } catch (const std::exception&) {
    return false;  // The call itself meets the error again.
  }
}

bool record(const transport::Call& call, TensorList inputs, TensorList outputs) {
  graph::Values operands;
  std::vector<size_t> piece_counts;
  for (const Tensor& input : inputs) {
    const graph::Values pieces = tensor::read_pieces(input);
    operands.insert(operands.end(), pieces.begin(), pieces.end());
    piece_counts.push_back(pieces.size());
  }
  std::vector<graph::Shape> shapes;
  if (call.is_in_place()) {
    for (const graph::Value& piece : operands) shapes.push_back(piece.shape());
  } else {
    for (const Tensor& output : outputs) shapes.push_back(tensor::shape_of(output));
  }
  const int64_t in_place = call.is_in_place() ? std::ssize(operands) : 0;
  if (call.kind == transport::Kind::kAllReduce) {
    if (graph::Values unscaled = before_scaling(operands); !unscaled.empty()) {
      for (Value& part : unscaled) part = convert(part, DType::kF32);
      operands = std::move(unscaled);
    }
  }
  const graph::Values results = runtime::device().record_effect([&](Value token) {
    shapes.push_back(token.shape());
    operands.push_back(std::move(token));
    return custom_call(kCollective, std::move(operands), shapes, call.encode(), in_place);
  });
  std::span<const graph::Value> rest = results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (call.is_in_place()) {
      tensor::write_pieces(outputs[i], rest.first(piece_counts[i]));
      rest = rest.subspan(piece_counts[i]);
    } else {
      tensor::write(outputs[i], results[i]);
    }
  }
  // A receiver must not have to wait until this rank happens to sync.
  if (call.kind == transport::Kind::kSend) runtime::device().submit_effects();
  return true;
}

}  // namespace

void specialise_collectives(KernelPlatform& platform) {
  platform.add_collective(kCollective, collective_kernel, waits_for_nobody);
  platform.specialise(collectives::transport_hook, record);
}

}  // namespace lockstep::cpu
