// What a kernel is: a function of plain arrays, whoever calls it.
#pragma once

#include <cstddef>
#include <functional>

#include "graph/shape.h"

namespace lockstep::cpu::kernels {

// A token has no bytes.
struct Array {
  int64_t size() const { return graph::product(dims); }
  std::span<std::byte> bytes() const {
    return {data, static_cast<size_t>(size() * byte_size(dtype))};
  }

  std::byte* data;
  graph::DType dtype;
  graph::IntSpan dims;
  // None for one that is row-major, as all are unless their kernel says otherwise.
  graph::IntSpan strides{};
};

// For threads that must be woken.
inline constexpr int64_t kGrainOfSleepers = int64_t{1} << 16;

// What the runner of a program does for its kernels.
class Caller {
 public:
  // Takes the message of a failure, or null. It may run the rest of the program on its thread.
  using Completion = std::function<void(const char* failure)>;

  Caller() = default;
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  virtual ~Caller() = default;

  virtual int64_t thread_count() const = 0;
  // The fewest elements whose pass outlasts handing it to another thread.
  virtual int64_t grain() const { return kGrainOfSleepers; }
  // Runs `task(i)` for each i below `count`, on this thread and any others that are idle.
  virtual void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const = 0;
  // Lets the kernel return before its results are written. It must then call the completion exactly
  // once. The arrays' data stays valid until then, but nothing else of the call does.
  virtual Completion defer() const = 0;
};

struct Call {
  std::span<const Array> operands;
  std::span<const Array> results;
  graph::IntSpan parameters;
  const Caller& caller;
};

// An exception from a kernel fails the program that called it.
using Kernel = std::function<void(const Call&)>;

}  // namespace lockstep::cpu::kernels
