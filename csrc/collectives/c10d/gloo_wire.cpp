#include "collectives/c10d/gloo_wire.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstring>

#include "runtime/task_queue.h"

namespace lockstep::collectives {
namespace {

// Gloo answers a timeout by closing every connection, so ours are kept by Deadline instead.
constexpr std::chrono::hours kForever(24 * 365 * 10);

// Gloo takes a message that is shorter than the posted buffer, but does not tell its length.
using Length = uint64_t;

class GlooWire final : public transport::Wire {
 public:
  explicit GlooWire(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  void send(int peer, Message message) override {
    const Length length = message.size();
    std::vector<at::Tensor> framed{new_buffer(length)};
    std::memcpy(framed[0].data_ptr(), &length, sizeof(length));
    std::memcpy(contents(framed[0]), message.data(), length);
    attempt([&] {
      const std::scoped_lock lock(mutex_);
      // The work owns the buffer, and must live until the bytes are on their way.
      unfinished_.push(
          [work = gloo_->send(framed, peer, 0)] { attempt([&] { work->wait(kForever); }); });
    });
  }

  std::optional<Message> receive(int peer) override {
    std::vector<at::Tensor> framed{new_buffer(kMaxBytes)};
    const bool arrived = attempt([&] {
      std::unique_lock lock(mutex_);
      const auto work = gloo_->recv(framed, peer, 0);
      lock.unlock();
      work->wait(kForever);
    });
    if (!arrived) return std::nullopt;
    Length length = 0;
    std::memcpy(&length, framed[0].data_ptr(), sizeof(length));
    if (length > kMaxBytes) return std::nullopt;
    return Message(contents(framed[0]), contents(framed[0]) + length);
  }

 private:
  static at::Tensor new_buffer(size_t length) {
    return at::empty({static_cast<int64_t>(sizeof(Length) + length)}, at::kByte);
  }

  static std::byte* contents(const at::Tensor& framed) {
    return static_cast<std::byte*>(framed.data_ptr()) + sizeof(Length);
  }

  // Gloo throws when a connection has ended.
  template <class Action>
  static bool attempt(const Action& action) {
    try {
      action();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  runtime::TaskQueue unfinished_{"xla-send"};
};

}  // namespace

std::unique_ptr<transport::Wire> make_gloo_wire(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_unique<GlooWire>(std::move(gloo));
}

}  // namespace lockstep::collectives
