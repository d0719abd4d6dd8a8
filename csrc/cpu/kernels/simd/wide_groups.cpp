// Convolution in groups that each fill vectors, as a dense one for each group where it lies.

#include "cpu/kernels/simd/entries.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// For a kernel that is itself a task.
class OneThread final : public Caller {
 public:
  int64_t thread_count() const override { return 1; }
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const override {
    for (int64_t index = 0; index < count; ++index) task(index);
  }
  Completion defer() const override { throw std::logic_error("a task must finish at once"); }
};

// An array that is cut into equal parts along one dim.
class Divided {
 public:
  Divided(const Array& whole, size_t dim, int64_t groups)
      : data_(whole.data),
        dims_(whole.dims.begin(), whole.dims.end()),
        strides_(graph::row_major_strides(whole.dims)) {
    dims_[dim] /= groups;
    step_ = dims_[dim] * strides_[dim] * int64_t{sizeof(float)};
  }

  Array part(int64_t group) const {
    return {data_ + (group * step_), graph::DType::kF32, dims_, strides_};
  }

 private:
  std::byte* data_;
  graph::Ints dims_, strides_;
  int64_t step_;
};

// The places count the two operands and then the result.
void for_each_group(const FloatCall& call, void (*dense)(const FloatCall&), size_t place_of_input,
                    size_t place_of_weight) {
  const std::array arrays{call.operands[0], call.operands[1], call.results[0]};
  const Array& weight = arrays[place_of_weight];
  const Array& input = arrays[place_of_input];
  const int64_t groups = input.dims.back() / weight.dims[1];
  const auto divided = [&](size_t place) {
    return Divided(arrays[place], place == place_of_weight ? 0 : input.dims.size() - 1, groups);
  };
  const std::array all{divided(0), divided(1), divided(2)};
  const int64_t threads =
      call.thread_count(input.size() / input.dims.back() * weight.size() / kTermsPerElement);
  // Else some threads would be idle for long, so all of them work on each group.
  const bool shares_out_groups = threads > 1 && (groups % threads == 0 || groups > 4 * threads);
  const OneThread alone;
  call.for_each(groups, shares_out_groups, [&](int64_t group) {
    const std::array operands{all[0].part(group), all[1].part(group)};
    const std::array results{all[2].part(group)};
    dense({{operands, results, call.parameters, shares_out_groups ? alone : call.caller}});
  });
}

}  // namespace

void wide_groups(const FloatCall& call) { for_each_group(call, convolution, 0, 1); }

void wide_groups_input_gradient(const FloatCall& call) {
  for_each_group(call, convolution_input_gradient, 2, 1);
}

void wide_groups_weight_gradient(const FloatCall& call) {
  for_each_group(call, convolution_weight_gradient, 1, 2);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
