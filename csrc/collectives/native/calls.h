// Calls among replicas whose devices reach each other. Host data goes through the devices too.
#pragma once

#include "collectives/communicate.h"

namespace lockstep::collectives::native {

// A call on CPU tensors has finished when this returns.
void communicate(transport::Call call, at::TensorList inputs, at::TensorList outputs);

std::vector<std::string> gather_payloads(const transport::Call& call, const std::string& payload);

// A send or a receive holds its device until the other end arrives. So those that are posted
// together start together, at the first wait or other call, in an order that all ranks share.
std::shared_ptr<Pending> post(const transport::Call& call, const at::Tensor& tensor);
void start_posted();

}  // namespace lockstep::collectives::native
