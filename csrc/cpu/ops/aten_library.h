// The evaluator's library, made of ATen's threads and CPU ops.
#pragma once

#include "cpu/evaluator/processor.h"

namespace lockstep::cpu {

std::unique_ptr<evaluator::Library> make_aten_library();

}  // namespace lockstep::cpu
