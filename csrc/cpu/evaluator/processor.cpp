#include "cpu/evaluator/processor.h"

#include "cpu/kernels/denormals.h"

namespace lockstep::cpu::evaluator {

const kernels::Kernel& Processor::kernel(std::string_view target) const {
  const auto found = kernels.find(target);
  if (found == kernels.end()) throw std::logic_error("no kernel is called " + std::string(target));
  return found->second;
}

int64_t Processor::threads_for(int64_t elements) const {
  if (elements < kFewestToShare) return 1;
  return std::min(2 * elements / kFewestToShare, library->thread_count());
}

void Processor::parallel_for(int64_t count, const std::function<void(int64_t)>& task) const {
  const kernels::Denormals denormals = kernels::DenormalsScope::current();
  library->parallel_for(count, [&](int64_t index) {
    const kernels::DenormalsScope scope(denormals);
    task(index);
  });
}

}  // namespace lockstep::cpu::evaluator
