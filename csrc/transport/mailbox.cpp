#include "transport/mailbox.h"

namespace lockstep::transport {

// In place of a group's key.
constexpr uint64_t kNotice = 0;

void Mailbox::send(const Call& call, const Stream& input, Deadline& deadline) {
  links_.to(call.peer).send(call.peer, {call.group_key(), call.tag, call.dtype, input.size()},
                            input, deadline);
}

int Mailbox::receive(const Call& call, const Stream& output, Deadline& deadline) {
  const Ranks senders = senders_of(call);
  if (senders.empty()) deadline.give_up("the group has no other rank.");
  // One link cannot wake a rank that sleeps on the other.
  const bool on_one_link = std::ranges::all_of(
      senders, [&](int peer) { return &links_.to(peer) == &links_.to(senders.front()); });
  std::optional<Letter> found;
  while (true) {
    // Noted before the letters are collected, since a peer may send and then leave.
    const std::optional<std::string> lost = loss_of_all(senders);
    found = take(call);
    if (found) break;
    if (lost) deadline.give_up(*lost);
    deadline.check(senders);
    links_.to(senders.front())
        .sleep_until_news(on_one_link ? kPollInterval : std::chrono::milliseconds(1));
  }
  const Letter& letter = *found;
  if (letter.envelope.dtype != call.dtype || letter.contents.size() != output.size()) {
    deadline.give_up("the ranks disagree, for " + name_ranks({letter.sender}) + " sent " +
                     std::to_string(letter.contents.size()) + " bytes of " +
                     c10::toString(letter.envelope.dtype) +
                     ". Receive into a tensor of the sender's size and dtype.");
  }
  output.write(0, letter.contents);
  return letter.sender;
}

bool Mailbox::is_ready(const Call& call) {
  collect();
  const std::scoped_lock lock(mutex_);
  return find(call) != letters_.end() || loss_of_all(senders_of(call));
}

void Mailbox::notify(int peer, std::span<std::byte> notice, Deadline& deadline) {
  links_.to(peer).send(peer, {kNotice, 0, c10::ScalarType::Byte, notice.size()}, Stream(notice),
                       deadline);
}

std::optional<Letter> Mailbox::last_notice_from(int peer) {
  const std::scoped_lock lock(mutex_);
  const auto found = notices_.find(peer);
  return found == notices_.end() ? std::nullopt : std::optional(found->second);
}

void Mailbox::collect() {
  const std::scoped_lock lock(mutex_);
  std::list<Letter> arrived;
  links_.host.collect(arrived);
  if (links_.network) links_.network->collect(arrived);
  for (Letter& letter : arrived) {
    (letter.envelope.group == kNotice ? notices_[letter.sender] : letters_.emplace_back()) = letter;
  }
}

Ranks Mailbox::senders_of(const Call& call) const {
  if (call.peer != kAnyRank) return {call.peer};
  Ranks senders = call.members;
  std::erase(senders, links_.place.rank);
  return senders;
}

std::optional<std::string> Mailbox::loss_of_all(const Ranks& senders) {
  std::optional<std::string> lost;
  for (const int peer : senders) {
    lost = links_.to(peer).loss(peer);
    if (!lost) break;
  }
  return lost;
}

std::optional<Letter> Mailbox::take(const Call& call) {
  collect();
  const std::scoped_lock lock(mutex_);
  const auto found = find(call);
  if (found == letters_.end()) return std::nullopt;
  Letter letter = std::move(*found);
  letters_.erase(found);
  return letter;
}

std::list<Letter>::iterator Mailbox::find(const Call& call) {
  const uint64_t group = call.group_key();
  return std::ranges::find_if(letters_, [&](const Letter& letter) {
    return letter.envelope.group == group && letter.envelope.tag == call.tag &&
           (call.peer == kAnyRank || call.peer == letter.sender);
  });
}

}  // namespace lockstep::transport
