#include "transport/memos.h"

namespace lockstep::transport {
namespace {

constexpr int kFrames = 0;
constexpr int kLongBodies = 1;
// A longer body follows its frame by itself.
constexpr size_t kRoomInFrame = size_t{32} << 10;

}  // namespace

struct Memos::Frame {
  Memo::Header header;
  uint64_t body_bytes;
};

Memos::Memos(std::unique_ptr<Wire> wire, Ticker& ticker, Listener listener)
    : wire_(std::move(wire)), ticker_(ticker), listener_(std::move(listener)) {}

bool Memos::send(int peer, Memo memo) {
  const Frame frame{memo.header, memo.body.size()};
  const bool is_short = memo.body.size() <= kRoomInFrame;
  std::vector<std::byte> bytes(sizeof(frame));
  std::memcpy(bytes.data(), &frame, sizeof(frame));
  if (is_short) bytes.insert(bytes.end(), memo.body.begin(), memo.body.end());
  const std::scoped_lock lock(mutex_);
  return start_send(peer, kFrames, std::move(bytes)) &&
         (is_short || start_send(peer, kLongBodies, std::move(memo.body)));
}

bool Memos::start_send(int peer, int tag, std::vector<std::byte> bytes) {
  std::unique_ptr<Transfer> transfer = wire_->send(peer, tag, bytes);
  if (!transfer) return false;
  outgoing_.push_back({std::move(bytes), std::move(transfer)});
  changed_.notify_all();
  return true;
}

bool Memos::has_sent_all() {
  const std::scoped_lock lock(mutex_);
  return outgoing_.empty();
}

bool Memos::finish(Transfer* transfer, const std::stop_token& stop) {
  Transfer::Outcome outcome = Transfer::Outcome::kInterrupted;
  while (outcome == Transfer::Outcome::kInterrupted && !stop.stop_requested())
    outcome = ticker_.wait_a_while(transfer);
  return outcome == Transfer::Outcome::kDone;
}

void Memos::free_what_is_sent(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !outgoing_.empty(); }) && !stop.stop_requested()) {
    Transfer* oldest = outgoing_.front().transfer.get();
    lock.unlock();
    finish(oldest, stop);
    lock.lock();
    outgoing_.pop_front();
  }
}

void Memos::listen(const std::stop_token& stop) {
  std::vector<std::byte> buffer(sizeof(Frame) + kRoomInFrame);
  while (!stop.stop_requested()) {
    const std::unique_ptr<Transfer> arrival = wire_->receive(kAnyRank, kFrames, buffer);
    if (!finish(arrival.get(), stop)) {
      // Its sender has died, which the wire may go on saying.
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      continue;
    }
    Frame frame{};
    std::memcpy(&frame, buffer.data(), sizeof(frame));
    Memo memo{frame.header, std::vector<std::byte>(frame.body_bytes)};
    if (frame.body_bytes <= kRoomInFrame) {
      std::copy_n(buffer.begin() + sizeof(frame), frame.body_bytes, memo.body.begin());
    } else if (!finish(wire_->receive(arrival->sender(), kLongBodies, memo.body).get(), stop)) {
      continue;
    }
    listener_(arrival->sender(), std::move(memo));
  }
}

}  // namespace lockstep::transport
