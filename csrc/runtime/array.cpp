#include "runtime/array.h"

#include <array>

namespace lockstep::runtime {
namespace {

std::atomic<bool> abandoned{false};

// In the order of graph::DType.
constexpr std::array kBufferTypes{
    PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
    PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
    PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
    PJRT_Buffer_Type_F64,  PJRT_Buffer_Type_C64, PJRT_Buffer_Type_C128, PJRT_Buffer_Type_TOKEN};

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

pjrt::Buffer Target::upload(graph::Shape shape, const void* row_major) const {
  return client->upload(device, row_major, kBufferTypes[static_cast<size_t>(shape.dtype())],
                        shape.dims());
}

HostContents::HostContents(const pjrt::Buffer& buffer, graph::Shape shape)
    : view_(static_cast<const std::byte*>(buffer.host_view())) {
  if (view_ != nullptr || shape.size() == 0) return;
  copy_.resize(shape.bytes());
  buffer.download(copy_);
}

}  // namespace lockstep::runtime
