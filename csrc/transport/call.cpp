#include "transport/call.h"

namespace lockstep::transport {
namespace {

template <class Items>
void append_list(std::vector<int64_t>& words, const Items& items) {
  words.push_back(std::ssize(items));
  words.insert(words.end(), items.begin(), items.end());
}

template <class Items>
void take_list(std::span<const int64_t>& words, Items& items) {
  const auto list = words.subspan(1, words[0]);
  items.assign(list.begin(), list.end());
  words = words.subspan(1 + list.size());
}

}  // namespace

std::vector<int64_t> Call::encode() const {
  std::vector<int64_t> words{static_cast<int64_t>(kind),
                             timeout.count(),
                             static_cast<int64_t>(dtype),
                             static_cast<int64_t>(op),
                             peer,
                             tag};
  append_list(words, description);
  append_list(words, members);
  append_list(words, send_bytes);
  append_list(words, receive_bytes);
  return words;
}

Call Call::decode(std::span<const int64_t> words) {
  Call call{.kind = static_cast<Kind>(words[0]),
            .timeout = std::chrono::milliseconds(words[1]),
            .dtype = static_cast<c10::ScalarType>(words[2]),
            .op = static_cast<ReduceOp>(words[3]),
            .peer = static_cast<int>(words[4]),
            .tag = static_cast<int>(words[5])};
  words = words.subspan(6);
  take_list(words, call.description);
  take_list(words, call.members);
  take_list(words, call.send_bytes);
  take_list(words, call.receive_bytes);
  return call;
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
