#include "transport/far_channel.h"

namespace lockstep::transport {

FarChannel::FarChannel(Network& network, uint64_t lane, int peer)
    : network_(network), lane_(lane), peer_(peer) {
  release();
}

void FarChannel::post(const Parcel& parcel) {
  auto* const start = reinterpret_cast<std::byte*>(outbox_.get());
  std::fill(start, outbox_->slot.payload.data(), std::byte());
  outbox_->is_filled = true;
  outbox_->length = parcel.bytes.size();
  outbox_->slot.signature = *parcel.signature;
  std::byte* const end = std::ranges::copy(parcel.bytes, outbox_->slot.payload.data()).out;
  outgoing_ = network_.start_send(peer_, lane_, 0, {start, end});
}

Parcel FarChannel::peek() const {
  return {&inbox_->slot.signature, std::span(inbox_->slot.payload).first(inbox_->length)};
}

// With its receive waiting, the next parcel takes one trip and not three.
void FarChannel::release() {
  inbox_->is_filled = false;
  incoming_ =
      network_.start_receive(peer_, lane_, 0, std::as_writable_bytes(std::span(inbox_.get(), 1)));
}

}  // namespace lockstep::transport
