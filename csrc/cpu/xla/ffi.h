// Lets a compiled program call a kernel, through XLA's FFI.
#pragma once

#include "cpu/kernels/call.h"
#include "pjrt/plugin.h"

namespace lockstep::cpu {

// Call this before compiling a program that names `target`. The kernel is kept for good.
void register_kernel(const pjrt::Plugin& plugin, const std::string& target, kernels::Kernel kernel);

}  // namespace lockstep::cpu
