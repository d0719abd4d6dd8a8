// A receive joins the order of calls only when it is waited for. Otherwise ranks that each post a
// receive and then send would all block in the receive.
#pragma once

#include "collectives/communicate.h"

namespace lockstep::collectives {

std::shared_ptr<Pending> post_receive(transport::Call call, at::Tensor tensor);

}  // namespace lockstep::collectives
