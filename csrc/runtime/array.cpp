#include "runtime/array.h"

namespace lockstep::runtime {
namespace {

std::atomic<bool> abandoned{false};

}  // namespace

void Failure::raise() {
  raised = true;
  std::rethrow_exception(error);
}

std::string Failure::message() const {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return caught.what();
  }
}

Array::~Array() {
  if (abandoned) buffer.abandon();
}

void abandon_arrays() { abandoned = true; }

HostContents::HostContents(const pjrt::Buffer& buffer, graph::Shape shape)
    : view_(static_cast<const std::byte*>(buffer.host_view())) {
  if (view_ != nullptr || shape.size() == 0) return;
  copy_.resize(shape.bytes());
  buffer.download(copy_);
}

}  // namespace lockstep::runtime
