// Google's TPUs as devices. Nothing outside this folder knows of it but python/module.cpp.
#pragma once

#include "runtime/platform.h"

namespace lockstep::tpu {

// A runtime::MakePlatform.
std::unique_ptr<runtime::Platform> make_platform(std::shared_ptr<const pjrt::Client> client,
                                                 const runtime::Settings& settings);

}  // namespace lockstep::tpu
