// The executable that the plugin's compiler makes.
#pragma once

#include "runtime/platform.h"

namespace lockstep::runtime {

// The text that the compiler gets.
std::string stablehlo_of(const Platform& platform, const graph::Function& function);

// For another runtime: with no pass that adds an argument or a result.
std::string exported_stablehlo_of(const graph::Function& function);

// Takes it from the disk cache if it can. Otherwise `metric` gets the compile's time.
std::unique_ptr<Executable> make_compiled(const Platform& platform, graph::Function function,
                                          const char* metric);

}  // namespace lockstep::runtime
