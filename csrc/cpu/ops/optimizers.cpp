// Adam and SGD in float32, with one kernel call for many parameters.

#include <ranges>

#include "cpu/ops/patterns.h"
#include "cpu/ops/registry.h"
#include "ops/optimizer_step.h"
#include "tensor/allocation.h"

namespace lockstep::cpu {
namespace {

using Lists = std::vector<const char*>;

// `item` goes through the dispatcher twice.
double number_in(const Tensor& on_cpu) {
  const bool is_usual = on_cpu.scalar_type() == at::kFloat && on_cpu.dim() == 0;
  return is_usual ? *on_cpu.const_data_ptr<float>() : on_cpu.item<double>();
}

// The kernel reads all its arrays before it writes any, so it would lose an update to shared
// memory.
bool share_memory(OptimizerStep& step, const Lists& lists) {
  std::vector<std::tuple<const c10::StorageImpl*, int64_t, int64_t>> extents;
  for (size_t index = 0; index < step.parameter_count(); ++index) {
    step.turn_to(index);
    for (const char* list : lists) {
      const Tensor& each = step.tensor_in(list);
      const graph::View view = tensor::view_of(each);
      extents.emplace_back(each.storage().unsafeGetStorageImpl(), view.begin(), view.end());
    }
  }
  std::ranges::sort(extents);
  return std::ranges::adjacent_find(extents, [](const auto& first, const auto& second) {
           return get<0>(first) == get<0>(second) && get<2>(first) > get<1>(second);
         }) != extents.end();
}

// Those of a batch share a count of steps, or all count on the device. There is none if the kernel
// does not apply.
std::vector<std::vector<size_t>> batches_of(OptimizerStep& step, Lists lists) {
  // XLA's time over a call grows with the cube of the arrays that it updates.
  constexpr size_t kLargestBatch = 24;
  if (step.is_given("found_inf") || step.is_given("grad_scale")) return {};
  lists.push_back("grads");
  const bool counts_steps = step.takes("state_steps");
  std::vector<std::vector<size_t>> batches;
  std::map<double, size_t> latest_batches;
  for (size_t index = 0; index < step.parameter_count(); ++index) {
    step.turn_to(index);
    for (const char* list : lists) {
      const Tensor& each = step.tensor_in(list);
      if (each.scalar_type() != at::kFloat || each.numel() == 0) return {};
    }
    double steps = 0;
    if (counts_steps) {
      const Tensor& count = step.tensor_in("state_steps");
      steps = count.is_cpu() ? number_in(count) : -1;
    }
    size_t& latest = latest_batches.try_emplace(steps, batches.size()).first->second;
    if (latest == batches.size() || batches[latest].size() == kLargestBatch) {
      latest = batches.size();
      batches.emplace_back();
    }
    batches[latest].push_back(index);
  }
  if (share_memory(step, lists)) return {};
  return batches;
}

// The kernel takes arrays in the order of the parameter's memory, and so updates it where it lies.
Value to_memory_order(const Tensor& parameter, Value x) {
  if (parameter.is_contiguous()) return x;
  return transpose(x, tensor::view_of(parameter).memory_order());
}

Value from_memory_order(const Tensor& parameter, const Value& x) {
  if (parameter.is_contiguous()) return x;
  return transpose(x, graph::inverse_permutation(tensor::view_of(parameter).memory_order()));
}

// Empty if the parameters count on the host.
Value counts_on_device(OptimizerStep& step, const std::vector<size_t>& batch) {
  if (!step.takes("state_steps") || step.tensor_in("state_steps").is_cpu()) return {};
  Values counts;
  for (const size_t index : batch) {
    step.turn_to(index);
    counts.push_back(
        reshape(convert(tensor::read(step.tensor_in("state_steps")), DType::kF32), Ints{1}));
  }
  return convert(concatenate(counts, 0), DType::kF64);
}

// The batch's gradients, or what `before_scaling` finds for them. It then sorts the batch so that
// those in f32 come first, since only the first operands can be updated in place.
Values gradients_of(OptimizerStep& step, std::vector<size_t>& batch) {
  Values grads;
  for (const size_t index : batch) {
    step.turn_to(index);
    grads.push_back(step.read("grads"));
  }
  if (Values parts = before_scaling(grads); !parts.empty()) grads = std::move(parts);
  for (size_t i = 0, wide = 0; i < batch.size(); ++i) {
    step.turn_to(batch[i]);
    grads[i] = to_memory_order(step.tensor_in("self"), std::move(grads[i]));
    if (grads[i].dtype() != DType::kF32) continue;
    std::swap(grads[i], grads[wide]);
    std::swap(batch[i], batch[wide++]);
  }
  return grads;
}

// `lists` are those of the state. `numbers` gives what the kernel takes after the gradients' sign.
bool update(OptimizerStep& step, const char* kernel, Lists lists,
            const std::function<Values()>& numbers, const Ints& parameters = {}) {
  lists.insert(lists.begin(), "self");
  auto batches = batches_of(step, lists);
  // The last parameters' gradients come first, so they are updated while the others' are reduced.
  for (std::vector<size_t>& batch : std::views::reverse(batches)) {
    const Values grads = gradients_of(step, batch);
    Values operands;
    std::vector<graph::Shape> shapes;
    for (const char* list : lists) {
      for (const size_t index : batch) {
        step.turn_to(index);
        operands.push_back(to_memory_order(step.tensor_in("self"), step.read(list)));
        shapes.push_back(operands.back().shape());
      }
    }
    int64_t in_place = std::ssize(shapes);
    operands.insert(operands.end(), grads.begin(), grads.end());
    const bool has_factor = grads.size() > batch.size();
    for (size_t i = 0; has_factor && i < batch.size(); ++i) {
      shapes.push_back(grads[i].shape().with(DType::kF32));
      in_place += grads[i].dtype() == DType::kF32 ? 1 : 0;
    }
    operands.push_back(constant(DType::kF32, step.flag("maximize") ? -1 : 1));
    step.count_with(counts_on_device(step, batch));
    std::ranges::move(numbers(), std::back_inserter(operands));
    const Values results = custom_call(kernel, std::move(operands), shapes, parameters, in_place);
    auto result = results.begin();
    for (const char* list : lists) {
      for (const size_t index : batch) {
        step.turn_to(index);
        step.write(list, from_memory_order(step.tensor_in("self"), *result++));
      }
    }
    // The numbers are those that the gradients held, so their versions stay.
    for (auto index = batch.begin(); result != results.end(); ++index, ++result) {
      step.turn_to(*index);
      tensor::write(step.tensor_in("grads"), from_memory_order(step.tensor_in("self"), *result));
    }
  }
  return !batches.empty();
}

bool adam(OptimizerStep& step, bool decouples_decay) {
  const auto numbers = [&] {
    const auto [mean_share, square_share, rate, correction] = AdamNumbers(step);
    return Values{decouples_decay ? constant_like(rate, 0) : step.number("weight_decay"),
                  decouples_decay ? AdamNumbers::kept_by_decay(step) : constant_like(rate, 1),
                  mean_share,
                  step.number("beta2"),
                  square_share,
                  rate,
                  correction,
                  step.number("eps")};
  };
  return !step.flag("amsgrad") &&
         update(step, kernels::kAdam, {"exp_avgs", "exp_avg_sqs"}, numbers);
}

bool sgd(OptimizerStep& step) {
  const kernels::SgdParameters parameters{step.has(SgdNumbers::kVelocities), step.flag("nesterov")};
  const auto numbers = [&] {
    return Values{step.number("weight_decay"), step.number("lr"), step.number("momentum"),
                  SgdNumbers::share(step), SgdNumbers::is_first(step)};
  };
  return update(step, kernels::kSgd,
                Lists(parameters.has_momentum ? 1 : 0, SgdNumbers::kVelocities), numbers,
                encoding::encode(parameters));
}

}  // namespace

void specialise_optimizers(KernelPlatform& platform) {
  platform.specialise(hooks::adam, adam);
  platform.specialise(hooks::sgd, sgd);
}

}  // namespace lockstep::cpu
