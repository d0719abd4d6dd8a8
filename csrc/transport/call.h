// What one rank asks of the transport.
#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <chrono>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace lockstep::transport {

// A peer is lost or late, or the ranks disagree. The transport cannot be used afterwards.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Kind : uint8_t {
  kAllReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kSend,
  kReceive,
};

enum class ReduceOp : uint8_t { kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

// Ranks in the job, in the group's order.
using Ranks = std::vector<int>;

inline constexpr int kAnyRank = -1;

struct Call {
  // So that a call can be part of a program.
  std::vector<int64_t> encode() const;
  static Call decode(std::span<const int64_t> words);
  // Whether the call updates its input.
  bool is_in_place() const { return kind == Kind::kAllReduce || kind == Kind::kBroadcast; }
  // Each of these two is the same in all members. See Lane for the second.
  uint64_t group_key() const;
  uint64_t lane_key() const;

  Kind kind = Kind::kAllGather;
  // As the user would know the call: "all_reduce(sum) of f32[2,3]". Members must agree on it.
  std::string description;
  Ranks members;
  std::chrono::milliseconds timeout{0};

  c10::ScalarType dtype = c10::ScalarType::Byte;
  ReduceOp op = ReduceOp::kSum;
  // The root, or the other end of a send or receive.
  int peer = 0;
  int tag = 0;
  // Tells groups of the same members apart. It is 0 for the default group, and outside any group.
  int group = 0;
  // For kAllToAll, by member.
  std::vector<int64_t> send_bytes;
  std::vector<int64_t> receive_bytes;

  // For a kAllReduce of floats, which first multiplies this member's input by it, in place. It may
  // vary from run to run of a program, so `encode` leaves it out.
  std::optional<float> factor;

  // For a lowering that must know more of the other members than `encode` keeps. The longest block
  // of a kAllToAll, if every member knows it, and the pairs of one that is a permutation.
  std::optional<int64_t> longest_block;
  std::vector<int64_t> pairs;
};

// "rank 1", or "ranks 1, 2 and 5".
std::string name_ranks(const Ranks& ranks);

// The same in every process.
uint64_t fingerprint(std::string_view text, const Ranks& ranks = {});

}  // namespace lockstep::transport
