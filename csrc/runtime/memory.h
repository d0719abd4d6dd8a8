// Where a computed value's row-major elements lie: in a buffer of the plugin's, in shards, or in
// the host's memory. Where the device is the host, that serves as a buffer without a copy.
#pragma once

#include <memory>

#include "runtime/shards.h"

namespace lockstep::runtime {

class OutOfMemory : public std::runtime_error {
 public:
  // Libraries that retry with a smaller batch look for these words.
  explicit OutOfMemory(const std::string& detail)
      : std::runtime_error("the xla device is out of memory: " + detail +
                           " (Treat this as CUDA out of memory.)") {}
};

class Memory {
 public:
  Memory() = default;
  explicit Memory(pjrt::Buffer buffer) : buffer_(std::move(buffer)) {}
  explicit Memory(Shards shards) : shards_(std::make_unique<Shards>(std::move(shards))) {}
  // Its contents are undefined.
  static Memory on_host(int64_t bytes);
  // As many zeros as anyone may read, which take no memory. No program may be given them.
  static Memory hollow();

  // Null unless it is the host's. One thread may call `buffer` or `shards` while others call these
  // two.
  std::byte* host_data() const;
  void download(std::span<std::byte> row_major) const;
  // It must be a buffer.
  Memory copy_to(PJRT_Device* device) const { return Memory(buffer_.copy_to(device)); }

  // The first call settles the shape for good.
  const pjrt::Buffer& buffer(const Target& target, graph::Shape shape);
  bool has_settled_shape() const { return static_cast<bool>(buffer_); }
  // The first call cuts the host's memory.
  const Shards& shards(const Target& target, graph::Shape shape, const graph::Tiling* tiling);

  void abandon();

 private:
  struct Release {
    void operator()(void* data) const;
  };

  std::byte* data_ = nullptr;
  // Until the plugin takes it over.
  std::unique_ptr<void, Release> allocation_;
  pjrt::Buffer buffer_;
  std::unique_ptr<Shards> shards_;
};

// A value's row-major contents in host memory. They are borrowed if the device is the host, so
// `memory` must outlive this.
class HostContents {
 public:
  HostContents(const Memory& memory, graph::Shape shape);

  const std::byte* data() const { return view_ != nullptr ? view_ : copy_.data(); }

 private:
  const std::byte* view_;
  std::vector<std::byte> copy_;
};

}  // namespace lockstep::runtime
