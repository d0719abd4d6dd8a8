#include "runtime/compiler.h"

#include "runtime/metrics.h"

namespace lockstep::runtime {

constexpr size_t kCachedPrograms = 1024;

Compiler::Compiler(Platform platform) : platform_(std::move(platform)), cache_(kCachedPrograms) {}

std::shared_ptr<const Program> Compiler::find(graph::Key key) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Program> program = cache_.find(key);
  metrics::count(program ? "CachedCompile" : "UncachedCompile");
  if (!program) {
    program = std::make_shared<Program>(std::move(key), ++program_count_);
    program->compiled = queue_.push([this, program] { program->compile(platform_); });
    cache_.insert(program);
  }
  return program;
}

}  // namespace lockstep::runtime
