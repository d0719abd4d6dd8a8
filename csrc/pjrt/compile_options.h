// What the compiler is told besides the program.
#pragma once

#include <string>

#include "pjrt/client.h"

namespace lockstep::pjrt {

// XLA's CompileOptionsProto; see Client::compile.
std::string serialize_compile_options(const Launching& launching, const Options& overrides);

// The comments that start a program's text, such as "// devices: 0 1", so that the text alone can
// be compiled.
std::string heading_of(const Launching& launching);
Launching launching_in(const std::string& stablehlo);

}  // namespace lockstep::pjrt
