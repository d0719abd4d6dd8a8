#include "transport/mailbox.h"

namespace lockstep::transport {

void Mailbox::send(const Call& call, const Stream& input, Deadline& deadline) {
  links_.to(call.peer).send(call.peer,
                            {fingerprint({}, call.members), call.tag, call.dtype, input.size()},
                            input, deadline);
}

int Mailbox::receive(const Call& call, const Stream& output, Deadline& deadline) {
  const Ranks senders = senders_of(call);
  if (senders.empty()) deadline.give_up("the group has no other rank.");
  // One link cannot wake a rank that sleeps on the other.
  const bool on_one_link = std::ranges::all_of(
      senders, [&](int peer) { return &links_.to(peer) == &links_.to(senders.front()); });
  auto found = letters_.end();
  while (true) {
    // Noted before the letters are collected, since a peer may send and then leave.
    const std::optional<std::string> lost = loss_of_all(senders);
    found = find(call);
    if (found != letters_.end()) break;
    if (lost) deadline.give_up(*lost);
    deadline.check(senders);
    links_.to(senders.front())
        .sleep_until_news(on_one_link ? kPollInterval : std::chrono::milliseconds(1));
  }
  const Letter letter = std::move(*found);
  letters_.erase(found);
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
  return find(call) != letters_.end() || loss_of_all(senders_of(call));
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

std::list<Letter>::iterator Mailbox::find(const Call& call) {
  links_.host.collect(letters_);
  if (links_.network) links_.network->collect(letters_);
  const uint64_t group = fingerprint({}, call.members);
  return std::ranges::find_if(letters_, [&](const Letter& letter) {
    return letter.envelope.group == group && letter.envelope.tag == call.tag &&
           (call.peer == kAnyRank || call.peer == letter.sender);
  });
}

}  // namespace lockstep::transport
