// The collectives. Messages of any size stream through the fixed outbox, and each takes at least
// one round, so that even an empty one is checked and is a barrier.
#pragma once

#include "transport/reduction.h"
#include "transport/rounds.h"

namespace lockstep::transport {

// For these two, `input` and `output` may be the same memory.
void all_reduce(Rounds& rounds, const Reduction& how, const Stream& input, const Stream& output);
void broadcast(Rounds& rounds, size_t root, const Stream& input, const Stream& output);

void all_gather(Rounds& rounds, const Stream& input, const Stream& output);
void reduce_scatter(Rounds& rounds, const Reduction& how, const Stream& input,
                    const Stream& output);
void all_to_all(Rounds& rounds, const Call& call, const Stream& input, const Stream& output);
// Its parts. The first checks the members' lengths, and returns the longest block.
size_t agree_on_blocks(Rounds& rounds, const Call& call);
std::vector<Stream> cut_into_blocks(const Stream& whole, const std::vector<int64_t>& lengths);
void swap_blocks(Rounds& rounds, size_t longest, std::span<const Stream> sent,
                 std::span<const Stream> received);

// Stages of a call among members of one host. They are no barriers, and only the first member gets
// the result of the second.
void hand_out(Rounds& rounds, size_t giver, const Stream& data);
void reduce_to_first(Rounds& rounds, const Reduction& how, const Stream& input,
                     const Stream& output);

// Every member's payload. Their lengths may differ.
std::vector<std::string> gather_payloads(Rounds& rounds, std::string_view payload);

}  // namespace lockstep::transport
