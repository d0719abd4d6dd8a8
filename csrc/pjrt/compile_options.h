// XLA's CompileOptionsProto, encoded directly: a dozen fields do not justify linking protobuf.
#pragma once

#include <string>

#include "pjrt/client.h"

namespace lockstep::pjrt {

// See Client::compile.
std::string serialize_compile_options(const Launching& launching, const Options& overrides);

}  // namespace lockstep::pjrt
