#include "transport/algorithms.h"

namespace lockstep::transport {
namespace {

using Bytes = Rounds::Bytes;

// Below this, a second round costs more than reducing everything on every rank.
constexpr size_t kSmallBytes = size_t{8} << 10;

// What is left of `total` after `offset`, up to `limit`.
size_t chunk(size_t total, size_t offset, size_t limit) {
  return offset < total ? std::min(limit, total - offset) : 0;
}

template <class Step>
void for_each_chunk(size_t total, size_t limit, const Step& step) {
  for (size_t offset = 0; offset == 0 || offset < total; offset += limit) {
    step(offset, chunk(total, offset, limit));
  }
}

// The room for each member when the outbox is split among them. It holds whole elements.
size_t share_of_outbox(const Rounds& rounds) {
  return kSlotBytes / rounds.size() / kCacheLine * kCacheLine;
}

const std::vector<Bytes>& share_chunk(Rounds& rounds, const Stream& input, size_t offset,
                                      size_t length) {
  const std::span<std::byte> part = rounds.begin().first(length);
  input.read(offset, part);
  return rounds.share(part);
}

struct Range {
  size_t offset;
  size_t length;
};

// Sends member i the bytes of `input` at `range_for(i)`.
template <class RangeFor>
const std::vector<Bytes>& deal(Rounds& rounds, const Stream& input, const RangeFor& range_for) {
  const std::span<std::byte> outbox = rounds.begin();
  const auto part_for = [&](size_t member) {
    return outbox.subspan(member * share_of_outbox(rounds), range_for(member).length);
  };
  for (size_t member = 0; member < rounds.size(); ++member) {
    input.read(range_for(member).offset, part_for(member));
  }
  return rounds.exchange(part_for);
}

void reduce_into(const Reduction& how, const std::vector<Bytes>& parts, const Stream& output,
                 size_t offset) {
  std::vector<const std::byte*> sources(parts.size());
  output.for_each_run(offset, parts.front().size(), [&](std::span<std::byte> run, size_t done) {
    for (size_t i = 0; i < parts.size(); ++i) sources[i] = parts[i].data() + done;
    reduce(how, sources, run);
  });
}

// Cuts `total` bytes into chunks of one share for each member. A share holds whole elements.
// Calls step(range_for) for each chunk, where range_for(i) is member i's share of it.
template <class Step>
void for_each_split_chunk(size_t total, size_t members, size_t limit, const Step& step) {
  const size_t share = std::min(limit, ((total / members / kCacheLine) + 1) * kCacheLine);
  for_each_chunk(total, share * members, [&](size_t offset, size_t /*length*/) {
    step([&](size_t member) {
      const size_t start = offset + (member * share);
      return Range{start, chunk(total, start, share)};
    });
  });
}

// Each member reduces a share of a chunk and then shows it to the others.
void all_reduce_by_shares(Rounds& rounds, const Reduction& how, const Stream& input,
                          const Stream& output) {
  const size_t limit = share_of_outbox(rounds);
  for_each_split_chunk(input.size(), rounds.size(), limit, [&](const auto& range_for) {
    for (size_t i = 0; i < rounds.size(); ++i)
      premultiply(how, input, range_for(i).offset, range_for(i).length);
    const std::vector<Bytes>& parts = deal(rounds, input, range_for);
    const std::span<std::byte> reduced = rounds.begin().first(parts.front().size());
    reduce_into(how, parts, Stream(reduced), 0);
    const std::vector<Bytes>& results = rounds.share(reduced);
    for (size_t i = 0; i < results.size(); ++i) output.write(range_for(i).offset, results[i]);
  });
}

// Leaves the result both in `borrowed`, the other member's part, and in `output` from `offset` on.
void reduce_borrowed(const Reduction& how, size_t position, std::span<std::byte> borrowed,
                     const Stream& input, const Stream& output, size_t offset) {
  constexpr size_t kFitsInL1 = size_t{8} << 10;
  for_each_chunk(borrowed.size(), kFitsInL1, [&](size_t start, size_t length) {
    const std::span<std::byte> block = borrowed.subspan(start, length);
    premultiply(how, input, offset + start, length);
    input.for_each_run(offset + start, length, [&](Bytes own, size_t done) {
      const std::span<std::byte> other = block.subspan(done, own.size());
      std::array<const std::byte*, 2> sources{other.data(), other.data()};
      sources[position] = own.data();
      reduce(how, sources, other);
    });
    output.write(offset + start, block);
  });
}

// Each of two members lends the other a share in its outbox, and finds it reduced there. Only half
// of the bytes then pass through an outbox, and no core must take a line back from a reader.
void all_reduce_by_lending(Rounds& rounds, const Reduction& how, const Stream& input,
                           const Stream& output) {
  const size_t self = rounds.position();
  const size_t other = 1 - self;
  for_each_split_chunk(input.size(), 2, kSlotBytes, [&](const auto& range_for) {
    const Range range = range_for(other);
    premultiply(how, input, range.offset, range.length);
    const Bytes lent = share_chunk(rounds, input, range.offset, range.length)[self];
    reduce_borrowed(how, self, rounds.borrow(other), input, output, range_for(self).offset);
    rounds.share(rounds.begin().first(0));
    output.write(range.offset, lent);
  });
}

}  // namespace

void all_reduce(Rounds& rounds, const Reduction& how, const Stream& input, const Stream& output) {
  const bool is_large = input.size() > kSmallBytes;
  if (is_large && rounds.size() > 2) {
    all_reduce_by_shares(rounds, how, input, output);
  } else if (is_large && rounds.size() == 2 && rounds.can_borrow()) {
    all_reduce_by_lending(rounds, how, input, output);
  } else {
    for_each_chunk(input.size(), kSlotBytes, [&](size_t offset, size_t length) {
      premultiply(how, input, offset, length);
      reduce_into(how, share_chunk(rounds, input, offset, length), output, offset);
    });
  }
}

void broadcast(Rounds& rounds, size_t root, const Stream& input, const Stream& output) {
  for_each_chunk(output.size(), kSlotBytes, [&](size_t offset, size_t length) {
    output.write(offset,
                 share_chunk(rounds, input, offset, rounds.position() == root ? length : 0)[root]);
  });
}

void hand_out(Rounds& rounds, size_t giver, const Stream& data) {
  for_each_chunk(data.size(), kSlotBytes, [&](size_t offset, size_t length) {
    if (rounds.position() != giver) {
      data.write(offset, rounds.take(giver));
      return;
    }
    const std::span<std::byte> part = rounds.begin(kSlots).first(length);
    data.read(offset, part);
    rounds.give(part);
  });
}

// Among more than two, sharing the work is worth its second copy.
void reduce_to_first(Rounds& rounds, const Reduction& how, const Stream& input,
                     const Stream& output) {
  if (rounds.size() != 2) {
    all_reduce(rounds, how, input, output);
    return;
  }
  if (rounds.position() == 1) {
    hand_out(rounds, 1, input);
    return;
  }
  for_each_chunk(input.size(), kSlotBytes, [&](size_t offset, size_t length) {
    const Bytes other = rounds.take(1);
    input.for_each_run(offset, length, [&](Bytes own, size_t before) {
      output.for_each_run(offset + before, own.size(), [&](std::span<std::byte> run, size_t done) {
        reduce(how, std::array{own.data() + done, other.data() + before + done}, run);
      });
    });
  });
}

void all_gather(Rounds& rounds, const Stream& input, const Stream& output) {
  for_each_chunk(input.size(), kSlotBytes, [&](size_t offset, size_t length) {
    const std::vector<Bytes>& parts = share_chunk(rounds, input, offset, length);
    for (size_t i = 0; i < parts.size(); ++i) output.write((i * input.size()) + offset, parts[i]);
  });
}

void reduce_scatter(Rounds& rounds, const Reduction& how, const Stream& input,
                    const Stream& output) {
  for_each_chunk(output.size(), share_of_outbox(rounds), [&](size_t offset, size_t length) {
    const auto range_for = [&](size_t member) {
      return Range{(member * output.size()) + offset, length};
    };
    reduce_into(how, deal(rounds, input, range_for), output, offset);
  });
}

// Every member checks every pair, so all raise if any two disagree.
size_t agree_on_blocks(Rounds& rounds, const Call& call) {
  std::vector<int64_t> lengths = call.send_bytes;
  lengths.insert(lengths.end(), call.receive_bytes.begin(), call.receive_bytes.end());
  const Stream own(std::as_writable_bytes(std::span(lengths)));
  const std::vector<Bytes>& tables = share_chunk(rounds, own, 0, own.size());
  const auto entry = [&](size_t member, size_t index) {
    return reinterpret_cast<const int64_t*>(tables[member].data())[index];
  };
  int64_t longest = 0;
  for (size_t from = 0; from < rounds.size(); ++from) {
    for (size_t to = 0; to < rounds.size(); ++to) {
      const int64_t sent = entry(from, to);
      const int64_t expected = entry(to, rounds.size() + from);
      if (sent != expected) {
        rounds.give_up(explain_mismatch(call.members[from], sent, call.members[to], expected));
      }
      longest = std::max(longest, sent);
    }
  }
  return longest;
}

std::vector<Stream> cut_into_blocks(const Stream& whole, const std::vector<int64_t>& lengths) {
  std::vector<Stream> blocks;
  blocks.reserve(lengths.size());
  size_t offset = 0;
  for (const int64_t length : lengths)
    blocks.push_back(whole.part(std::exchange(offset, offset + length), length));
  return blocks;
}

void swap_blocks(Rounds& rounds, size_t longest, std::span<const Stream> sent,
                 std::span<const Stream> received) {
  const size_t share = share_of_outbox(rounds);
  for (size_t offset = 0; offset < longest; offset += share) {
    const std::span<std::byte> outbox = rounds.begin();
    const auto part_for = [&](size_t member) {
      return outbox.subspan(member * share, chunk(sent[member].size(), offset, share));
    };
    for (size_t i = 0; i < rounds.size(); ++i) sent[i].read(offset, part_for(i));
    const std::vector<Bytes>& parts = rounds.exchange(part_for);
    for (size_t i = 0; i < parts.size(); ++i) received[i].write(offset, parts[i]);
  }
}

void all_to_all(Rounds& rounds, const Call& call, const Stream& input, const Stream& output) {
  swap_blocks(rounds, agree_on_blocks(rounds, call), cut_into_blocks(input, call.send_bytes),
              cut_into_blocks(output, call.receive_bytes));
}

// A full part means that more follows, so lengths need no round of their own.
std::vector<std::string> gather_payloads(Rounds& rounds, std::string_view payload) {
  std::vector<std::string> payloads(rounds.size());
  for (bool more = true; std::exchange(more, false);) {
    const std::span<std::byte> outbox = rounds.begin();
    const size_t length = payload.copy(reinterpret_cast<char*>(outbox.data()), outbox.size());
    payload.remove_prefix(length);
    const std::vector<Bytes>& parts = rounds.share(outbox.first(length));
    for (size_t i = 0; i < parts.size(); ++i) {
      payloads[i].append(reinterpret_cast<const char*>(parts[i].data()), parts[i].size());
      more = more || parts[i].size() == outbox.size();
    }
  }
  return payloads;
}

}  // namespace lockstep::transport
