// Host kernels: C++ functions that a compiled program calls through XLA's FFI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "pjrt/ffi_abi.h"
#include "pjrt/plugin.h"

namespace lockstep::pjrt {

// A row-major operand or result.
struct HostArray {
  std::byte* data;
  std::span<const int64_t> dims;
  PJRT_Buffer_Type type;

  int64_t size() const;
  std::span<std::byte> bytes() const;
};

// Ends a deferred call. Use it exactly once; either method may run the rest of the program on the
// calling thread.
class Completion {
 public:
  Completion(const abi::Api* api, abi::Future* future) : api_(api), future_(future) {}

  void succeed() const;
  void fail(const std::string& message) const;

 private:
  const abi::Api* api_;
  abi::Future* future_;
};

class HostCall {
 public:
  explicit HostCall(abi::CallFrame* frame) : frame_(frame) {}

  size_t operand_count() const { return static_cast<size_t>(frame_->operands.size); }
  size_t result_count() const { return static_cast<size_t>(frame_->results.size); }
  HostArray operand(size_t index) const;
  HostArray result(size_t index) const;
  std::span<const int64_t> parameters() const;

  // Of the pool that runs the program.
  int64_t thread_count() const;
  // Runs `task(i)` for each i below `count`, on this thread and any of the pool's that are idle.
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const;

  // Lets the kernel return before its results are written. The arrays' data stays valid until the
  // completion is used, but this object and the arrays' `dims` do not.
  Completion defer() const;

 private:
  abi::CallFrame* frame_;
};

// An exception from a kernel fails the program that called it.
using HostKernel = void (*)(const HostCall&);

abi::Error* dispatch(HostKernel kernel, abi::CallFrame* frame) noexcept;
void register_handler(const Plugin& plugin, const std::string& target, abi::Handler handler);

// Call this before compiling a program that names `target`.
template <HostKernel kernel>
void register_kernel(const Plugin& plugin, const std::string& target) {
  register_handler(plugin, target, [](abi::CallFrame* frame) { return dispatch(kernel, frame); });
}

}  // namespace lockstep::pjrt
