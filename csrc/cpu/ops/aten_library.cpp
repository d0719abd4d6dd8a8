#include "cpu/ops/aten_library.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fft_c2c.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/sort.h>
#include <torch/csrc/stable/c/shim.h>

#include <thread>

#include "cpu/ops/aten_call.h"

namespace lockstep::cpu {
namespace {

using graph::Primitive;

c10::OperatorName aten_name(Primitive primitive) {
  const auto out = [](std::string_view name) {
    return c10::OperatorName("aten::" + std::string(name), "out");
  };
  switch (primitive) {
    case Primitive::kCos: return out("cos");
    case Primitive::kDivide: return out("div");
    case Primitive::kExp: return out("exp");
    case Primitive::kExpm1: return out("expm1");
    case Primitive::kLog1p: return out("log1p");
    case Primitive::kPower: return {"aten::pow", "Tensor_Tensor_out"};
    case Primitive::kSigmoid: return out("sigmoid");
    case Primitive::kSin: return out("sin");
    case Primitive::kBesselI1e: return out("special_i1e");
    case Primitive::kErfInv: return out("erfinv");
    case Primitive::kZeta: return out("special_zeta");
    default: return out(name(primitive));
  }
}

// A brief program runs on the user's thread, whose modes and profiler are not meant for this.
class PlainDispatch {
 public:
  PlainDispatch() { at::internal::lazy_init_num_threads(); }

 private:
  c10::impl::ForceDispatchKeyGuard keys_{c10::impl::PODLocalDispatchKeySet{}};
  c10::InferenceMode no_autograd_;
  at::DisableRecordFunctionGuard unrecorded_;
};

class AtenLibrary final : public evaluator::Library {
 public:
  int64_t thread_count() const override {
    // A thread keeps the count that it first saw, though the user may have set another since.
    at::init_num_threads();
    return at::get_num_threads();
  }

  // at::parallel_for is inline, and would need this library built with torch's own OpenMP.
  void gather(int64_t seats, const std::function<void(int64_t)>& member) const override {
    using Member = std::function<void(int64_t)>;
    const auto take = [](int64_t begin, int64_t end, void* context) {
      for (int64_t seat = begin; seat < end; ++seat) (*static_cast<const Member*>(context))(seat);
    };
    TORCH_CHECK(
        torch_parallel_for(0, seats, 1, take, const_cast<Member*>(&member)) == AOTI_TORCH_SUCCESS,
        "ATen's threads could not be started");
  }

  // GNU OpenMP's threads spin for milliseconds after a region, unless the process has more of them
  // than cores. So this keeps a second team, as most programs' own thread does anyway. That thread
  // must not be given one, since the regions of a child that it forks would then hang.
  void stop_spinning() const override {
    std::call_once(has_second_team_, [this] {
      std::thread([this] {
        gather(thread_count(), [](int64_t /*seat*/) {});
        while (true) std::this_thread::sleep_for(std::chrono::hours(24));
      }).detach();
    });
  }

  void elementwise(Primitive primitive, std::span<const Array> operands,
                   const Array& result) const override {
    const PlainDispatch plain;
    const c10::OperatorName op = aten_name(primitive);
    torch::jit::Stack stack;
    for (const Array& operand : operands) stack.emplace_back(borrow(operand));
    stack.emplace_back(borrow(result));
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(op.name.c_str(), op.overload_name.c_str())
        .callBoxed(stack);
  }

  void multiply(const Array& left, const Array& right, const graph::op::Dot& dims,
                const Array& result) const override {
    const PlainDispatch plain;
    at::Tensor out = borrow(result);
    at::bmm_out(out, borrow(left).transpose(dims.left_dim, 2),
                borrow(right).transpose(dims.right_dim, 1));
  }

  void sort(const Array& x, const graph::op::Sort& how, const Array& sorted,
            const Array& origins) const override {
    const PlainDispatch plain;
    at::Tensor values = borrow(sorted);
    at::Tensor indices = borrow(origins);
    at::sort_out(values, indices, borrow(x), true, how.dim, how.descending);
  }

  void fft(const Array& x, const Array& result) const override {
    const PlainDispatch plain;
    borrow(result).copy_(at::_fft_c2c(borrow(x), std::ssize(x.dims) - 1, 0, true));
  }

 private:
  mutable std::once_flag has_second_team_;
};

}  // namespace

std::unique_ptr<evaluator::Library> make_aten_library() { return std::make_unique<AtenLibrary>(); }

}  // namespace lockstep::cpu
