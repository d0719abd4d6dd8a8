#include "runtime/compiler.h"

#include <cstdio>

#include "runtime/compiled.h"
#include "runtime/diagnosis/difference.h"
#include "runtime/diagnosis/metrics.h"

namespace lockstep::runtime {

constexpr size_t kCachedPrograms = 1024;

Compiler::Compiler(const Platform& platform) : platform_(platform), cache_(kCachedPrograms) {}

std::shared_ptr<const Program> Compiler::find(graph::Key key, bool* is_new) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Program> program = cache_.find(key);
  metrics::count(program ? "CachedCompile" : "UncachedCompile");
  if (is_new != nullptr) *is_new = !program;
  if (!program) {
    program = std::make_shared<Program>(std::move(key), ++program_count_);
    program->prepared = queue_.push([this, program] { program->prepare(platform_); });
    cache_.insert(program);
  }
  return program;
}

std::string Compiler::describe_difference(int64_t number) {
  constexpr size_t kCompared = 16;
  const auto programs = back_from(number, kCompared);
  if (programs.empty()) return {};
  std::vector<const graph::Key*> earlier;
  for (const auto& program : std::span(programs).subspan(1)) earlier.push_back(&program->key());
  return runtime::describe_difference(programs.front()->key(), earlier);
}

std::string Compiler::stablehlo(int64_t number) {
  const auto programs = back_from(number, 1);
  return programs.empty() ? std::string()
                          : stablehlo_of(platform_, graph::decode(programs.front()->key()));
}

void Compiler::wait_aloud(const Program& program, int64_t op_count,
                          const InterruptCheck& check_interrupt) const {
  constexpr std::chrono::seconds kQuietFor(5);
  auto notice_time = std::chrono::steady_clock::now() + kQuietFor;
  queue_.wait(program.prepared, [&] {
    if (check_interrupt) check_interrupt();
    if (std::chrono::steady_clock::now() < notice_time) return;
    notice_time = std::chrono::steady_clock::time_point::max();
    std::fprintf(
        stderr,
        "torch_xla: still compiling program %ld, of %ld ops. Steps like this one will reuse it.\n",
        program.number(), op_count);
  });
}

std::vector<std::shared_ptr<const Program>> Compiler::back_from(int64_t number, size_t most) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<const Program>> programs(1);
  for (const auto& program : cache_.by_recency()) {
    if (program->number() == number) programs.front() = program;
    if (program->number() < number && programs.size() < most) programs.push_back(program);
  }
  if (!programs.front()) programs.clear();
  return programs;
}

}  // namespace lockstep::runtime
