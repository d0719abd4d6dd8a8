#include "collectives/host_lowering.h"

#include <ATen/Context.h>
#include <pmmintrin.h>

#include "collectives/job.h"
#include "graph/builder.h"
#include "pjrt/ffi.h"
#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

constexpr const char* kCollective = "lockstep.collective";

struct Threads {
  // The plugin's own threads flush denormals, and results must not depend on which one computes.
  // A new thread inherits the mode of the one that starts it.
  Threads() {
    communication.push([] { at::Context::setFlushDenormal(false); });
    completion.push([] { at::Context::setFlushDenormal(true); });
  }

  runtime::JobQueue communication{"xla-collective"};
  // Completing a call runs the rest of the program, which would keep the next call waiting.
  runtime::JobQueue completion{"xla-complete"};
};

Threads& threads() {
  static Threads& instance = *new Threads;
  return instance;
}

// A collective's result must not depend on which thread serves it, since ranks may differ in that.
class KeepingDenormals {
 public:
  KeepingDenormals() { _mm_setcsr(before_ & ~(_MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK)); }
  KeepingDenormals(const KeepingDenormals&) = delete;
  KeepingDenormals& operator=(const KeepingDenormals&) = delete;
  ~KeepingDenormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};

void collective_kernel(const pjrt::HostCall& frame) {
  // The last operand and the last result are tokens.
  transport::Stream input;
  transport::Stream output;
  for (size_t i = 0; i + 1 < frame.operand_count(); ++i) input.append(frame.operand(i).bytes());
  for (size_t i = 0; i + 1 < frame.result_count(); ++i) output.append(frame.result(i).bytes());
  transport::Call call = transport::Call::decode(frame.parameters());
  // Handing a short message to another thread takes longer than moving it.
  constexpr size_t kShortBytes = size_t{16} << 10;
  // See graph/overlap.h.
  const bool has_other_work = frame.parameters().back() != 0;
  if (!has_other_work || input.size() + output.size() <= kShortBytes) {
    const KeepingDenormals mode;
    run_on_transport(call, input, output);
    return;
  }
  threads().communication.push([call = std::move(call), input = std::move(input),
                                output = std::move(output), completion = frame.defer()] {
    try {
      run_on_transport(call, input, output);
      threads().completion.push([completion] { completion.succeed(); });
    } catch (const std::exception& error) {
      threads().completion.push(
          [completion, message = std::string(error.what())] { completion.fail(message); });
    }
  });
}

}  // namespace

bool is_in_place(const transport::Call& call) {
  return call.kind == transport::Kind::kAllReduce || call.kind == transport::Kind::kBroadcast;
}

graph::Values record_host_call(const transport::Call& call, graph::Values inputs,
                               std::vector<graph::Shape> outputs) {
  const int64_t in_place = is_in_place(call) ? std::ssize(inputs) : 0;
  return runtime::device().record_effect([&](graph::Value token) {
    outputs.push_back(token.shape());
    inputs.push_back(std::move(token));
    return custom_call(kCollective, std::move(inputs), outputs, call.encode(), in_place);
  });
}

void register_collective_kernel(const pjrt::Plugin& plugin) {
  pjrt::register_kernel<collective_kernel>(plugin, kCollective);
}

}  // namespace lockstep::collectives
