#include "transport/network.h"

namespace lockstep::transport {

struct Network::Header {
  enum class Kind : uint8_t { kParcel, kLetterPart, kAnnouncement, kAcknowledgement };

  Kind kind;
  State state;
  uint64_t lane;
  Letter::Envelope envelope;
  Signature signature;
};

Network::Network(const Placement& place, std::unique_ptr<Wire> wire) : wire_(std::move(wire)) {
  for (int peer = 0; peer < place.world_size; ++peer) {
    if (!place.is_local(peer)) peers_.try_emplace(peer);
  }
  for (const auto& entry : peers_)
    listeners_.emplace_back([this, peer = entry.first] { listen(peer); });
}

void Network::post(uint64_t lane, int peer, const Parcel& parcel) {
  const Stream body({const_cast<std::byte*>(parcel.bytes.data()), parcel.bytes.size()});
  transmit(peer, {.kind = Header::Kind::kParcel, .lane = lane, .signature = *parcel.signature},
           body, 0, body.size());
}

void Network::await_posts(uint64_t lane, const Ranks& peers, Deadline& deadline) {
  const auto has_posted = [&](int peer) { return !peers_.at(peer).parcels[lane].empty(); };
  const auto is_lost = [&](int peer) { return !has_posted(peer) && peers_.at(peer).loss; };
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kPollInterval, [&] {
      return std::ranges::all_of(peers, has_posted) || std::ranges::any_of(peers, is_lost);
    });
    Ranks absent;
    for (const int peer : peers) {
      if (has_posted(peer)) continue;
      if (const auto& lost = peers_.at(peer).loss) deadline.give_up(*lost);
      absent.push_back(peer);
    }
    if (absent.empty()) return;
    lock.unlock();
    deadline.check(absent);
  }
}

Parcel Network::peek(uint64_t lane, int peer) {
  const std::scoped_lock lock(mutex_);
  const Arrival& arrival = peers_.at(peer).parcels[lane].front();
  return {&arrival.signature,
          std::span(arrival.message).first(arrival.message.size() - sizeof(Header))};
}

void Network::release(uint64_t lane, int peer) {
  const std::scoped_lock lock(mutex_);
  peers_.at(peer).parcels[lane].pop_front();
}

void Network::send(int peer, const Letter::Envelope& envelope, const Stream& contents,
                   Deadline& deadline) {
  if (const auto lost = loss(peer)) deadline.give_up(*lost);
  const std::scoped_lock lock(sending_mutex_);
  for (size_t offset = 0; offset == 0 || offset < contents.size(); offset += kSlotBytes) {
    transmit(peer, {.kind = Header::Kind::kLetterPart, .envelope = envelope}, contents, offset,
             std::min(kSlotBytes, contents.size() - offset));
  }
}

void Network::collect(std::list<Letter>& letters) {
  const std::scoped_lock lock(mutex_);
  letters.splice(letters.end(), letters_);
}

void Network::sleep_until_news(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return !letters_.empty(); });
}

std::optional<std::string> Network::loss(int peer) {
  const std::scoped_lock lock(mutex_);
  return peers_.at(peer).loss;
}

void Network::announce(State state, std::string_view failure) {
  std::string text(failure.substr(0, kSlotBytes));
  const Stream body(std::as_writable_bytes(std::span(text)));
  for (const auto& entry : peers_) {
    transmit(entry.first, {.kind = Header::Kind::kAnnouncement, .state = state}, body, 0,
             body.size());
  }
}

void Network::await_delivery(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] {
    return std::ranges::all_of(peers_,
                               [](const auto& entry) { return entry.second.needs_nothing; });
  });
}

// The header comes last, so that the body keeps the alignment of its allocation.
void Network::transmit(int peer, const Header& header, const Stream& body, size_t offset,
                       size_t length) {
  static_assert(kSlotBytes + sizeof(Header) <= Wire::kMaxBytes);
  Wire::Message message(length + sizeof(header));
  body.read(offset, std::span(message).first(length));
  std::memcpy(&message[length], &header, sizeof(header));
  wire_->send(peer, std::move(message));
}

template <class Change>
void Network::publish(const Change& change) {
  {
    const std::scoped_lock lock(mutex_);
    change();
  }
  changed_.notify_all();
}

void Network::listen(int peer) {
  Peer& known = peers_.at(peer);
  Wire::Message letter;
  for (auto message = wire_->receive(peer); message && message->size() >= sizeof(Header);
       message = wire_->receive(peer)) {
    const std::span body = std::span(*message).first(message->size() - sizeof(Header));
    Header header{};
    std::memcpy(&header, body.data() + body.size(), sizeof(header));
    switch (header.kind) {
      case Header::Kind::kParcel:
        publish(
            [&] { known.parcels[header.lane].push_back({header.signature, std::move(*message)}); });
        break;
      case Header::Kind::kLetterPart:
        letter.reserve(header.envelope.bytes);
        letter.insert(letter.end(), body.begin(), body.end());
        if (letter.size() >= header.envelope.bytes) {
          const auto whole = std::make_shared<Wire::Message>(std::exchange(letter, {}));
          publish([&] { letters_.push_back({peer, header.envelope, *whole, whole}); });
        }
        break;
      case Header::Kind::kAnnouncement:
        publish([&] {
          known.loss = explain_loss(peer, header.state,
                                    {reinterpret_cast<const char*>(body.data()), body.size()});
        });
        transmit(peer, {.kind = Header::Kind::kAcknowledgement}, {}, 0, 0);
        break;
      case Header::Kind::kAcknowledgement: publish([&] { known.needs_nothing = true; }); break;
    }
  }
  publish([&] {
    if (!known.loss) known.loss = explain_loss(peer, State::kRunning, {});
    known.needs_nothing = true;
  });
}

}  // namespace lockstep::transport
