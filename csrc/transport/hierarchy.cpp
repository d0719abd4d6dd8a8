#include "transport/hierarchy.h"

#include <deque>

#include "transport/algorithms.h"

namespace lockstep::transport {
namespace {

// What a leader sends to one other at a time. With less, the wire's handshakes show.
constexpr size_t kShareBytes = size_t{2} << 20;
constexpr size_t kMostChunkBytes = size_t{32} << 20;
// How many chunks the second and the third stage are behind the first. Those keep a link busy for
// some milliseconds, and the last of them overlap nothing.
constexpr size_t kMiddleLag = 1;
constexpr size_t kEndLag = 2;

constexpr int kDealt = 1;
constexpr int kShown = 2;

// A multiple of every element's size, of which `parts` make up a chunk.
size_t share_for(size_t parts) {
  return std::clamp(kMostChunkBytes / parts / kCacheLine * kCacheLine, kCacheLine, kShareBytes);
}

// Part `index` of `parts` nearly equal ones.
Stream share_of(const Stream& whole, size_t index, size_t parts) {
  const size_t lines = (whole.size() + (parts * kCacheLine) - 1) / (parts * kCacheLine);
  return whole.part(index * lines * kCacheLine, lines * kCacheLine);
}

void meet(Rounds rounds) { rounds.share(rounds.begin().first(0)); }

}  // namespace

struct Hierarchy::Chunk {
  Stream of(const Stream& whole) const { return whole.part(offset, length); }
  Stream allocate(size_t bytes) {
    return Stream(
        {memory.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get(), bytes});
  }

  size_t offset;
  size_t length;
  // It must outlive the crossings.
  std::vector<std::unique_ptr<std::byte[]>> memory;
  // What this host is to combine: its own, and by host the others'.
  Stream own;
  std::map<size_t, Stream> terms;
  Stream result;
  Crossings dealt_here;
  Crossings dealt_away;
  Crossings shown;
};

bool Hierarchy::spans_hosts(const Placement& place, const Ranks& members) {
  return !std::ranges::all_of(members, [&](int member) { return place.is_local(member); });
}

Hierarchy::Hierarchy(Lane& lane, const Call& call, const Activity& activity)
    : lane_(lane), call_(call), within_(activity), between_(activity) {
  const Placement& place = lane.place();
  std::map<size_t, size_t> hosts;
  for (size_t i = 0; i < call.members.size(); ++i) {
    const int member = call.members[i];
    const auto [found, is_new] = hosts.try_emplace(place.host_of(member), hosts.size());
    if (is_new) leaders_.push_back(member);
    places_.resize(hosts.size());
    places_[found->second].push_back(i);
    if (place.is_local(member)) neighbours_.push_back(member);
  }
  own_host_ = hosts.at(place.host_of(place.rank));
  const bool is_leader = place.rank == neighbours_.front();
  for (size_t step = 1; is_leader && step < leaders_.size(); ++step)
    other_leaders_.push_back(leaders_[others_.emplace_back((own_host_ + step) % leaders_.size())]);
  // The rank that knows who is absent must give up first, and tell the others.
  constexpr std::chrono::seconds kHeadStart(1);
  if (leaders_.size() < call.members.size()) between_.timeout += kHeadStart;
  if (!is_leader) within_.timeout += 2 * kHeadStart;
}

// The opening round finds ranks that disagree, before any data moves.
void Hierarchy::run(size_t total, size_t chunk_bytes, const Stage& start, const Stage& middle,
                    const Stage& end) {
  if (neighbours_.size() > 1) meet(within_host());
  if (!others_.empty()) meet({lane_, between_, leaders_});
  hand_to_members({});
  const size_t count = std::max<size_t>(1, (total + chunk_bytes - 1) / chunk_bytes);
  std::deque<Chunk> open;
  for (size_t step = 0, first = 0; first < count; ++step) {
    if (const size_t offset = step * chunk_bytes; step < count) {
      start(open.emplace_back(Chunk{.offset = offset,
                                    .length = std::min(chunk_bytes, total - offset),
                                    .dealt_here = {lane_, kDealt},
                                    .dealt_away = {lane_, kDealt},
                                    .shown = {lane_, kShown}}));
    }
    if (step >= kMiddleLag && step - kMiddleLag < count && !others_.empty()) {
      Chunk& chunk = open[step - kMiddleLag - first];
      chunk.dealt_here.finish(between_, other_leaders_);
      middle(chunk);
    }
    if (step < kEndLag) continue;
    open.front().dealt_away.finish(between_, other_leaders_);
    open.front().shown.finish(between_, other_leaders_);
    end(open.front());
    open.pop_front();
    ++first;
  }
}

// Whether one round in which each leader shows all to all is quicker.
bool Hierarchy::is_brief(size_t bytes) const {
  constexpr size_t kLittle = size_t{8} << 10;
  return bytes <= kLittle || (leaders_.size() == 2 && bytes <= kSlotBytes);
}

Stream Hierarchy::reduced_within_host(const Reduction& how, const Stream& input,
                                      const Stream& room) {
  if (neighbours_.size() == 1) return input;
  Rounds rounds = within_host();
  const ReduceOp op = how.op == ReduceOp::kAverage ? ReduceOp::kSum : how.op;
  reduce_to_first(rounds, {op, how.dtype}, input, room);
  return room;
}

void Hierarchy::hand_to_members(const Stream& part, size_t giver) {
  if (neighbours_.size() == 1) return;
  Rounds rounds = within_host();
  hand_out(rounds, giver, part);
}

Stream Hierarchy::blocks_of(size_t host, const Stream& whole, const Chunk& chunk) const {
  const size_t block = whole.size() / call_.members.size();
  Stream parts;
  for (const size_t place : places_[host])
    parts.append(whole.part((place * block) + chunk.offset, chunk.length));
  return parts;
}

void Hierarchy::combine(const Reduction& how, const Stream& own, Chunk& chunk,
                        const Stream& result) const {
  std::vector<const std::byte*> sources(leaders_.size());
  result.for_each_run(0, result.size(), [&](std::span<std::byte> run, size_t before) {
    own.for_each_run(before, run.size(), [&](std::span<std::byte> own_run, size_t done) {
      for (const auto& [host, term] : chunk.terms)
        sources[host] = term.only_buffer().data() + before + done;
      sources[own_host_] = own_run.data();
      reduce(how, sources, run.subspan(done, own_run.size()));
    });
  });
}

void Hierarchy::all_reduce(const Reduction& how, const Stream& input, const Stream& output) {
  if (is_brief(input.size())) {
    if (neighbours_.size() == 2) meet(within_host());
    premultiply(how, input, 0, input.size());
    const Stream own = reduced_within_host(how, input, output);
    if (!others_.empty()) {
      Rounds rounds(lane_, between_, leaders_);
      transport::all_reduce(rounds, {how.op, how.dtype, how.divisor}, own, output);
    }
    hand_to_members(output);
    return;
  }
  const size_t hosts = leaders_.size();
  // A result can arrive only after the share in its place has left.
  const auto start = [&](Chunk& chunk) {
    premultiply(how, input, chunk.offset, chunk.length);
    const Stream whole = reduced_within_host(how, chunk.of(input), chunk.of(output));
    chunk.own = share_of(whole, own_host_, hosts);
    for (const size_t host : others_) {
      chunk.dealt_here.receive(leaders_[host],
                               chunk.terms[host] = chunk.allocate(chunk.own.size()));
      chunk.shown.receive(leaders_[host], share_of(chunk.of(output), host, hosts));
      chunk.dealt_away.send(leaders_[host], share_of(whole, host, hosts));
    }
  };
  const auto middle = [&](Chunk& chunk) {
    const Stream result = share_of(chunk.of(output), own_host_, hosts);
    combine(how, chunk.own, chunk, result);
    for (const int leader : other_leaders_) chunk.shown.send(leader, result);
  };
  run(input.size(), hosts * share_for(hosts), start, middle,
      [&](Chunk& chunk) { hand_to_members(chunk.of(output)); });
}

// The root's leader deals a share to each other leader, which shows it to the rest.
void Hierarchy::broadcast(size_t root, const Stream& input, const Stream& output) {
  const auto has_root = [&](const auto& places) { return std::ranges::count(places, root) > 0; };
  const size_t source = std::ranges::find_if(places_, has_root) - places_.begin();
  const size_t takers = leaders_.size() - 1;
  const auto share_of_host = [&](const Chunk& chunk, size_t host) {
    return share_of(chunk.of(output), host < source ? host : host - 1, takers);
  };
  const auto start_at_source = [&](Chunk& chunk) {
    const Stream given = chunk.of(input);
    const Stream result = chunk.of(output);
    const size_t giver = std::ranges::find(places_[source], root) - places_[source].begin();
    if (lane_.place().rank == call_.members[root]) result.write(given);
    if (giver != 0) hand_to_members(result, giver);
    for (const size_t host : others_)
      chunk.dealt_away.send(leaders_[host], share_of_host(chunk, host));
    if (giver == 0) hand_to_members(result);
  };
  const auto start = [&](Chunk& chunk) {
    for (const size_t host : others_) {
      (host == source ? chunk.dealt_here : chunk.shown)
          .receive(leaders_[host], share_of_host(chunk, host == source ? own_host_ : host));
    }
  };
  const auto middle = [&](Chunk& chunk) {
    for (const size_t host : others_) {
      if (host != source) chunk.shown.send(leaders_[host], share_of_host(chunk, own_host_));
    }
  };
  const auto end = [&](Chunk& chunk) { hand_to_members(chunk.of(output)); };
  const auto nothing = [](Chunk& /*chunk*/) {};
  // Between two ranks there is nothing to overlap.
  const size_t chunk_bytes =
      call_.members.size() == 2 ? kMostChunkBytes : takers * share_for(takers);
  own_host_ == source ? run(output.size(), chunk_bytes, start_at_source, nothing, nothing)
                      : run(output.size(), chunk_bytes, start, middle, end);
}

void Hierarchy::all_gather(const Stream& input, const Stream& output) {
  if (is_brief(input.size()) && leaders_.size() == call_.members.size()) {
    Rounds rounds(lane_, between_, leaders_);
    transport::all_gather(rounds, input, output);
    return;
  }
  const auto start = [&](Chunk& chunk) {
    const Stream given = chunk.of(input);
    const Stream own = blocks_of(own_host_, output, chunk);
    if (neighbours_.size() > 1) {
      Rounds rounds = within_host();
      transport::all_gather(rounds, given, own);
    } else {
      own.write(given);
    }
    for (const size_t host : others_) {
      chunk.shown.receive(leaders_[host], blocks_of(host, output, chunk));
      chunk.shown.send(leaders_[host], own);
    }
  };
  const auto end = [&](Chunk& chunk) {
    Stream foreign;
    for (size_t host = 0; host < leaders_.size(); ++host) {
      if (host != own_host_) foreign.append(blocks_of(host, output, chunk));
    }
    hand_to_members(foreign);
  };
  run(input.size(), share_for(call_.members.size()), start, [](Chunk& /*chunk*/) {}, end);
}

void Hierarchy::reduce_scatter(const Reduction& how, const Stream& input, const Stream& output) {
  const bool is_alone = neighbours_.size() == 1;
  const auto start = [&](Chunk& chunk) {
    Stream by_host;
    for (size_t host = 0; host < leaders_.size(); ++host)
      by_host.append(blocks_of(host, input, chunk));
    const Stream sums =
        reduced_within_host(how, by_host, chunk.allocate(is_alone ? 0 : by_host.size()));
    std::vector<int64_t> lengths;
    lengths.reserve(places_.size());
    for (const auto& places : places_)
      lengths.push_back(static_cast<int64_t>(places.size() * chunk.length));
    const std::vector<Stream> shares = cut_into_blocks(sums, lengths);
    chunk.own = shares[own_host_];
    chunk.result = is_alone ? chunk.of(output) : chunk.own;
    for (const size_t host : others_) {
      chunk.dealt_here.receive(leaders_[host],
                               chunk.terms[host] = chunk.allocate(chunk.own.size()));
      chunk.dealt_away.send(leaders_[host], shares[host]);
    }
  };
  const auto end = [&](Chunk& chunk) {
    if (is_alone) return;
    hand_to_members(chunk.result);
    const size_t place = std::ranges::find(neighbours_, lane_.place().rank) - neighbours_.begin();
    output.write(chunk.offset, chunk.result.part(place * chunk.length, chunk.length).only_buffer());
  };
  run(
      output.size(), share_for(call_.members.size()), start,
      [&](Chunk& chunk) { combine(how, chunk.own, chunk, chunk.result); }, end);
}

void Hierarchy::all_to_all(const Stream& input, const Stream& output) {
  size_t longest = 0;
  {
    Rounds everyone(lane_, between_, call_.members);
    longest = agree_on_blocks(everyone, call_);
  }
  const std::vector<Stream> sent = cut_into_blocks(input, call_.send_bytes);
  const std::vector<Stream> received = cut_into_blocks(output, call_.receive_bytes);
  Crossings crossings(lane_, kDealt);
  Ranks far_members;
  std::vector<Stream> sent_nearby;
  std::vector<Stream> received_nearby;
  for (size_t i = 0; i < sent.size(); ++i) {
    if (const int member = call_.members[i]; lane_.place().is_local(member)) {
      sent_nearby.push_back(sent[i]);
      received_nearby.push_back(received[i]);
    } else {
      crossings.receive(far_members.emplace_back(member), received[i]);
      crossings.send(member, sent[i]);
    }
  }
  Rounds rounds = within_host();
  swap_blocks(rounds, longest, sent_nearby, received_nearby);
  crossings.finish(between_, far_members);
}

}  // namespace lockstep::transport
