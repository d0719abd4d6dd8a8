// The wire between hosts is PyTorch's Gloo.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>

#include "transport/wire.h"

namespace c10d {
class Backend;
}

namespace lockstep::collectives {

// `gloo` spans the whole job and is used for nothing else.
std::unique_ptr<transport::Wire> make_gloo_wire(c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace lockstep::collectives
