#include "transport/network.h"

namespace lockstep::transport {
namespace {

using namespace std::chrono_literals;

// Calls and memos take different connections, so a lost peer's last data may come after the news.
constexpr auto kTimeToArrive = 150ms;
constexpr auto kTimeBetweenQuestions = 500ms;

int tag_of(uint64_t lane, int series) {
  return static_cast<int>((lane % (INT32_MAX / Network::kSeries)) * Network::kSeries) + series;
}

template <class Peer>
std::map<int, Peer> remote_ranks(const Placement& place) {
  std::map<int, Peer> peers;
  for (int rank = 0; rank < place.world_size; ++rank) {
    if (!place.is_local(rank)) peers.try_emplace(rank);
  }
  return peers;
}

}  // namespace

Network::Network(const Placement& place, Wires wires)
    : place_(place),
      calls_(std::move(wires.for_calls)),
      peers_(remote_ranks<Peer>(place)),
      memos_(std::move(wires.for_memos), ticker_, std::bind_front(&Network::hear, this)) {}

Passage Network::start_send(int peer, uint64_t lane, int series, std::span<std::byte> message) {
  return {peer, true, calls_->send(peer, tag_of(lane, series), message)};
}

Passage Network::start_receive(int peer, uint64_t lane, int series, std::span<std::byte> buffer) {
  return {peer, false, calls_->receive(peer, tag_of(lane, series), buffer)};
}

void Network::await(const Passage& passage, const std::function<Ranks()>& find_absent,
                    const Ranks& circle, Deadline& deadline) {
  const Clock::time_point start = Clock::now();
  while (true) {
    const Transfer::Outcome outcome = ticker_.wait_a_while(passage.transfer.get());
    std::unique_lock lock(mutex_);
    Peer& other = peers_.at(passage.peer);
    if (outcome == Transfer::Outcome::kDone) {
      ++(passage.is_outgoing ? other.sent : other.received);
      acknowledge_if_due(passage.peer);
      return;
    }
    if (outcome == Transfer::Outcome::kBroken) {
      changed_.wait_for(lock, kTimeToArrive, [&] { return other.loss.has_value(); });
      note_loss(passage.peer, State::kRunning);
      deadline.give_up(other.loss.value_or(""));
    }
    Ranks absent = find_absent();
    for (const int rank : Clock::now() - start > kTimeToArrive ? absent : Ranks()) {
      ask_for_sign_of_life(rank);
      const Peer& peer = peers_.at(rank);
      if (peer.loss && peer.received >= peer.promised &&
          Clock::now() - peer.lost_at > kTimeToArrive)
        deadline.give_up(*peer.loss);
    }
    if (Clock::now() - start > kTimeToArrive) {
      if (Ranks silent = silent_among(circle); !silent.empty()) absent = std::move(silent);
    }
    lock.unlock();
    deadline.check(absent, place_.whereabouts(absent));
  }
}

// If none answers, the fault may as well be this rank's.
Ranks Network::silent_among(const Ranks& circle) {
  Ranks silent;
  for (const int rank : circle) {
    ask_for_sign_of_life(rank);
    const Peer& peer = peers_.at(rank);
    if (!peer.loss && peer.unanswered_since &&
        Clock::now() - *peer.unanswered_since > kTimeBetweenQuestions)
      silent.push_back(rank);
  }
  return silent.size() < circle.size() ? silent : Ranks();
}

// A send is also the only way to learn that a connection has ended.
void Network::ask_for_sign_of_life(int rank) {
  Peer& peer = peers_.at(rank);
  if (peer.needs_nothing || Clock::now() - peer.last_asked < kTimeBetweenQuestions) return;
  peer.last_asked = Clock::now();
  if (!peer.unanswered_since) peer.unanswered_since = peer.last_asked;
  if (!memos_.send(rank, {{.kind = Memo::Kind::kQuestion}})) note_loss(rank, State::kRunning);
}

void Network::note_loss(int rank, State state, const std::string& failure) {
  Peer& peer = peers_.at(rank);
  peer.needs_nothing = true;
  if (peer.loss) return;
  peer.loss = explain_loss(rank, state, failure);
  if (state != State::kFailed) *peer.loss += place_.whereabouts({rank});
  peer.lost_at = Clock::now();
  changed_.notify_all();
}

// A rank that has announced sends nothing more that it would have to wait for.
void Network::acknowledge_if_due(int rank) {
  Peer& peer = peers_.at(rank);
  if (peer.received >= peer.promised && std::exchange(peer.is_owed_acknowledgement, false) &&
      !has_announced_)
    memos_.send(rank, {{.kind = Memo::Kind::kAcknowledgement}});
}

void Network::hear(int sender, Memo memo) {
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_.at(sender);
  peer.unanswered_since.reset();
  switch (memo.header.kind) {
    case Memo::Kind::kLetter: {
      const auto body = std::make_shared<std::vector<std::byte>>(std::move(memo.body));
      letters_.push_back({sender, memo.header.envelope, *body, body});
      break;
    }
    case Memo::Kind::kAnnouncement:
      if (memo.header.state == State::kLeft) peer.promised = memo.header.transfers;
      note_loss(sender, memo.header.state,
                {reinterpret_cast<const char*>(memo.body.data()), memo.body.size()});
      peer.is_owed_acknowledgement = true;
      acknowledge_if_due(sender);
      break;
    case Memo::Kind::kAcknowledgement: peer.needs_nothing = true; break;
    case Memo::Kind::kQuestion:
      if (!has_announced_) memos_.send(sender, {{.kind = Memo::Kind::kAnswer}});
      break;
    case Memo::Kind::kAnswer: break;
  }
  changed_.notify_all();
}

void Network::send(int peer, const Letter::Envelope& envelope, const Stream& contents,
                   Deadline& deadline) {
  Memo memo{{.kind = Memo::Kind::kLetter, .envelope = envelope},
            std::vector<std::byte>(contents.size())};
  contents.read(0, memo.body);
  if (const auto lost = loss(peer)) deadline.give_up(*lost);
  memos_.send(peer, std::move(memo));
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
  ask_for_sign_of_life(peer);
  return peers_.at(peer).loss;
}

void Network::announce(State state, std::string_view failure) {
  const std::span text = std::as_bytes(std::span(failure));
  const std::scoped_lock lock(mutex_);
  has_announced_ = true;
  for (auto& [rank, peer] : peers_) {
    if (!memos_.send(rank,
                     {{Memo::Kind::kAnnouncement, state, peer.sent}, {text.begin(), text.end()}}))
      note_loss(rank, State::kRunning);
  }
}

void Network::await_delivery(std::chrono::milliseconds limit) {
  const Clock::time_point end = Clock::now() + limit;
  std::unique_lock lock(mutex_);
  while (Clock::now() < end) {
    bool is_delivered = true;
    for (auto& [rank, peer] : peers_) {
      ask_for_sign_of_life(rank);
      is_delivered = is_delivered && peer.needs_nothing;
    }
    if (is_delivered && memos_.has_sent_all()) return;
    changed_.wait_for(lock, 5ms);
  }
}

}  // namespace lockstep::transport
