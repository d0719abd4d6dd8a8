#include "runtime/memory.h"

#include <sys/mman.h>

#include "heap/heap.h"
#include "runtime/target.h"

namespace lockstep::runtime {

void Memory::Release::operator()(void* data) const { heap::release(data); }

Memory Memory::on_host(int64_t bytes) {
  Memory memory;
  memory.data_ = static_cast<std::byte*>(heap::allocate(bytes));
  if (memory.data_ == nullptr)
    throw OutOfMemory("a value needs " + std::to_string(bytes) + " more bytes.");
  memory.allocation_.reset(memory.data_);
  return memory;
}

Memory Memory::hollow() {
  constexpr size_t kBeyondAnyDevice = size_t{1} << 40;
  static void* const zeros =
      mmap(nullptr, kBeyondAnyDevice, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (zeros == MAP_FAILED) throw OutOfMemory("the process may not map 1 TB of addresses.");
  Memory memory;
  memory.data_ = static_cast<std::byte*>(zeros);
  return memory;
}

std::byte* Memory::host_data() const {
  if (data_ != nullptr) return data_;
  if (shards_ && !is_whole(shards_->tiling)) return nullptr;
  const pjrt::Buffer& whole = shards_ ? shards_->buffers.front() : buffer_;
  return static_cast<std::byte*>(const_cast<void*>(whole.host_view()));
}

void Memory::download(std::span<std::byte> row_major) const {
  shards_ ? shards_->join(row_major.data()) : buffer_.download(row_major);
}

const Shards& Memory::shards(const Target& target, graph::Shape shape,
                             const graph::Tiling* tiling) {
  if (!shards_) shards_ = std::make_unique<Shards>(Shards::cut(target, shape, tiling, data_));
  graph::expect(shards_->shape == shape && shards_->tiling == tiling,
                "an argument lies as its program expects", {shape});
  return *shards_;
}

void Memory::abandon() {
  buffer_.abandon();
  [[maybe_unused]] const Shards* leaked = shards_.release();
}

const pjrt::Buffer& Memory::buffer(const Target& target, graph::Shape shape) {
  if (buffer_) return buffer_;
  const pjrt::Client& client = target.platform.client();
  if (shape.size() == 0) {
    buffer_ = client.upload(target.device, data_, buffer_type(shape.dtype()), shape.dims());
  } else {
    buffer_ = client.adopt(target.device, data_, buffer_type(shape.dtype()), shape.dims(),
                           [](PJRT_Error* /*error*/, void* data) { heap::release(data); });
    [[maybe_unused]] const void* adopted = allocation_.release();
  }
  return buffer_;
}

HostContents::HostContents(const Memory& memory, graph::Shape shape) : view_(memory.host_data()) {
  if (view_ != nullptr || shape.size() == 0) return;
  copy_.resize(shape.bytes());
  memory.download(copy_);
}

}  // namespace lockstep::runtime
