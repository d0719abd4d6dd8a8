#include "cpu/evaluator/processor.h"

#include "cpu/evaluator/crew.h"
#include "cpu/kernels/denormals.h"

namespace lockstep::cpu::evaluator {
namespace {

// The one that this thread leads.
thread_local Crew* own_crew = nullptr;
thread_local bool is_alone = false;

}  // namespace

Processor::Alone::Alone() { is_alone = true; }

Processor::Alone::~Alone() { is_alone = false; }

const kernels::Kernel& Processor::kernel(std::string_view target) const {
  const auto found = kernels.find(target);
  if (found == kernels.end()) throw std::logic_error("no kernel is called " + std::string(target));
  return found->second;
}

int64_t Processor::threads_for(int64_t elements) const {
  return elements < grain() ? 1 : std::min(2 * elements / grain(), thread_count());
}

int64_t Processor::grain() { return kernels::kGrainOfSleepers / (own_crew != nullptr ? 4 : 1); }

int64_t Processor::thread_count() const {
  if (is_alone) return 1;
  return own_crew != nullptr ? own_crew->size() : library->thread_count();
}

void Processor::parallel_for(int64_t count, const std::function<void(int64_t)>& task) const {
  const kernels::Denormals denormals = kernels::DenormalsScope::current();
  with_crew([&] {
    own_crew->run(count, [&](int64_t index) {
      const kernels::DenormalsScope scope(denormals);
      task(index);
    });
  });
}

void Processor::with_crew(const std::function<void()>& work,
                          const std::stop_token& last_joins) const {
  if (own_crew != nullptr) {
    work();
    return;
  }
  Crew crew(library->thread_count(), last_joins);
  std::exception_ptr error;
  library->gather(crew.size(), [&](int64_t seat) {
    if (seat > 0) {
      crew.serve(seat);
      return;
    }
    own_crew = &crew;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    own_crew = nullptr;
    crew.dismiss();
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace lockstep::cpu::evaluator
