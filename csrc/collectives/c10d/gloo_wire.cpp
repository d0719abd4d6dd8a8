#include "collectives/c10d/gloo_wire.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/call.h"

namespace lockstep::collectives {
namespace {

using transport::Transfer;

class GlooTransfer final : public Transfer {
 public:
  GlooTransfer(c10::intrusive_ptr<c10d::Work> work, std::byte* start)
      : work_(std::move(work)), start_(start) {}

  // Gloo answers a timeout by closing every connection, but survives an abort.
  Outcome wait() override {
    constexpr std::chrono::hours kForever(24 * 365 * 10);
    try {
      return work_->wait(kForever) ? Outcome::kDone : Outcome::kInterrupted;
    } catch (const std::exception&) {
      return Outcome::kBroken;
    }
  }
  void interrupt() override { work_->abort(); }

  int sender() const override { return work_->sourceRank(); }
  // Gloo cannot be asked without waiting.
  bool has_begun() const override { return std::atomic_ref(*start_).load() != std::byte(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::byte* start_;
};

class GlooWire final : public transport::Wire {
 public:
  explicit GlooWire(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  std::unique_ptr<Transfer> send(int peer, int tag, std::span<std::byte> message) override {
    return start(message, [&](Tensors& tensors) { return gloo_->send(tensors, peer, tag); });
  }

  std::unique_ptr<Transfer> receive(int peer, int tag, std::span<std::byte> buffer) override {
    return start(buffer, [&](Tensors& tensors) {
      return peer == transport::kAnyRank ? gloo_->recvAnysource(tensors, tag)
                                         : gloo_->recv(tensors, peer, tag);
    });
  }

 private:
  using Tensors = std::vector<at::Tensor>;

  // Gloo throws when a connection has ended.
  template <class Start>
  std::unique_ptr<Transfer> start(std::span<std::byte> bytes, const Start& start_work) {
    Tensors tensors{at::from_blob(bytes.data(), std::ssize(bytes), at::kByte)};
    try {
      const std::scoped_lock lock(mutex_);
      return std::make_unique<GlooTransfer>(start_work(tensors), bytes.data());
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
};

}  // namespace

std::unique_ptr<transport::Wire> make_gloo_wire(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_unique<GlooWire>(std::move(gloo));
}

}  // namespace lockstep::collectives
