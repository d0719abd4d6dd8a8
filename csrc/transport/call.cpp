#include "transport/call.h"

#include "encoding/words.h"

namespace lockstep::transport {

std::vector<int64_t> Call::encode() const {
  encoding::Writer writer;
  constexpr size_t kMostOtherWords = 32;
  writer.words.reserve(description.size() + kMostOtherWords);
  writer.put(kind, description, members, timeout, dtype, op, peer, tag, group, send_bytes,
             receive_bytes);
  return std::move(writer.words);
}

Call Call::decode(std::span<const int64_t> words) {
  encoding::Reader reader(words);
  return {.kind = reader.take<Kind>(),
          .description = reader.take<std::string>(),
          .members = reader.take<Ranks>(),
          .timeout = reader.take<std::chrono::milliseconds>(),
          .dtype = reader.take<c10::ScalarType>(),
          .op = reader.take<ReduceOp>(),
          .peer = reader.take<int>(),
          .tag = reader.take<int>(),
          .group = reader.take<int>(),
          .send_bytes = reader.take<std::vector<int64_t>>(),
          .receive_bytes = reader.take<std::vector<int64_t>>()};
}

uint64_t Call::group_key() const { return fingerprint(std::to_string(group), members); }

// A lane keeps its memory, so a program that makes group after group comes back to earlier lanes.
uint64_t Call::lane_key() const {
  constexpr int kLanesOfSameMembers = 64;
  return group == 0 ? fingerprint({})
                    : fingerprint(std::to_string(group % kLanesOfSameMembers), members);
}

std::string name_ranks(const Ranks& ranks) {
  constexpr size_t kShown = 8;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == kShown) return text + " and " + std::to_string(ranks.size() - i) + " more";
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += std::to_string(ranks[i]);
  }
  return text;
}

// FNV-1a.
uint64_t fingerprint(std::string_view text, const Ranks& ranks) {
  uint64_t hash = 0xcbf29ce484222325U;
  const auto add = [&](uint64_t unit) { hash = (hash ^ unit) * 0x100000001b3U; };
  for (const char letter : text) add(static_cast<unsigned char>(letter));
  for (const int rank : ranks) add(256 + rank);
  return hash;
}

}  // namespace lockstep::transport
