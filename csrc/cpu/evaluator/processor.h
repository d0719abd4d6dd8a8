// All that the evaluator computes with.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "cpu/kernels/call.h"
#include "cpu/kernels/loops.h"

namespace lockstep::cpu::evaluator {

// Threads, and the work that is too rare to deserve loops of our own. Arrays are never empty.
class Library {
 public:
  using Array = kernels::Array;

  Library() = default;
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  virtual ~Library() = default;

  // As in kernels::Caller.
  virtual int64_t thread_count() const = 0;
  virtual void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const = 0;

  // Operands of rank 0 are broadcast.
  virtual void elementwise(graph::Primitive primitive, std::span<const Array> operands,
                           const Array& result) const = 0;
  // All three are batches of matrices.
  virtual void multiply(const Array& left, const Array& right, const graph::op::Dot& dims,
                        const Array& result) const = 0;
  virtual void sort(const Array& x, const graph::op::Sort& how, const Array& sorted,
                    const Array& origins) const = 0;
  virtual void fft(const Array& x, const Array& result) const = 0;
};

struct Processor {
  // Throws if there is none.
  const kernels::Kernel& kernel(std::string_view target) const;

  // Shares out `count` tasks, which pass over that many elements between them. The threads that
  // run them take the caller's floating-point mode.
  template <class Work>
  void for_each_share(int64_t count, int64_t elements, const Work& work) const {
    const int64_t shares = std::min(count, threads_for(elements));
    if (shares <= 1) {
      work(0, count);
      return;
    }
    parallel_for(
        shares, [&](int64_t share) { work(count * share / shares, count * (share + 1) / shares); });
  }
  int64_t threads_for(int64_t elements) const;
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const;

  const kernels::Loops& loops;
  std::unique_ptr<const Library> library;
  // It must make the effects that follow fail.
  std::function<void(const std::string& reason)> stop_effects;
  std::map<std::string, kernels::Kernel, std::less<>> kernels;
  // For a kernel with an effect, from its parameters. See runtime::Evaluator::waits_for_nobody.
  bool (*waits_for_nobody)(graph::IntSpan parameters) noexcept = nullptr;
};

// Work on fewer elements stays on its thread.
inline constexpr int64_t kFewestToShare = int64_t{1} << 16;

}  // namespace lockstep::cpu::evaluator
