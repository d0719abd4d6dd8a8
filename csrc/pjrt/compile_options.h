// XLA's CompileOptionsProto, encoded directly: a dozen fields do not justify linking protobuf.
#pragma once

#include <string>

#include "pjrt/client.h"

namespace lockstep::pjrt {

// Options for one replica on the given device.
std::string serialize_compile_options(int device_id, const Options& overrides);

}  // namespace lockstep::pjrt
