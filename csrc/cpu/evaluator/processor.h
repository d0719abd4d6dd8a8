// All that the evaluator computes with.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <stop_token>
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

  virtual int64_t thread_count() const = 0;
  // Calls `member(seat)`, which must not throw, for each seat on a thread of its own if there are
  // enough. This thread starts with seat 0. Meanwhile the library's work stays on its caller's.
  virtual void gather(int64_t seats, const std::function<void(int64_t)>& member) const = 0;
  // From now on its idle threads leave their cores at once, which another thread needs.
  virtual void stop_spinning() const = 0;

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
  // While one exists, this thread shares out none of its passes. A brief program may run on the
  // user's thread, whose forked children would hang if it had gathered the library's threads.
  class Alone {
   public:
    Alone();
    Alone(const Alone&) = delete;
    Alone& operator=(const Alone&) = delete;
    ~Alone();
  };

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
  // As in kernels::Caller.
  int64_t thread_count() const;
  static int64_t grain();
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const;
  // Keeps the threads at hand for all the passes of `work`. For `last_joins`, see Crew.
  void with_crew(const std::function<void()>& work, const std::stop_token& last_joins = {}) const;

  const kernels::Loops& loops;
  std::unique_ptr<const Library> library;
  // It must make the effects that follow fail.
  std::function<void(const std::string& reason)> stop_effects;
  std::map<std::string, kernels::Kernel, std::less<>> kernels;
  // Those among them that call the library.
  std::set<std::string, std::less<>> library_kernels;
  // For a kernel with an effect, from its parameters. See runtime::Evaluator::waits_for_nobody.
  bool (*waits_for_nobody)(graph::IntSpan parameters) noexcept = nullptr;
};

}  // namespace lockstep::cpu::evaluator
