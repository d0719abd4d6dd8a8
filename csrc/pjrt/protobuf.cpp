#include "pjrt/protobuf.h"

#include <algorithm>
#include <array>
#include <bit>

namespace lockstep::pjrt::protobuf {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string tag(int number, WireType type) { return varint(number << 3 | type); }

std::string_view take(std::string_view& bytes, size_t count) {
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(taken.size());
  return taken;
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; !bytes.empty() && shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take(bytes, 1).front());
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

size_t take_length(std::string_view& bytes, uint64_t type) {
  if (type == kLengthDelimited) return take_varint(bytes);
  if (type != kVarint) return type == kFixed32 ? sizeof(float) : sizeof(double);
  std::string_view rest = bytes;
  take_varint(rest);
  return bytes.size() - rest.size();
}

}  // namespace

std::string field(int number, int64_t value) {
  return tag(number, kVarint) + varint(static_cast<uint64_t>(value));
}

std::string field(int number, const std::string& bytes) {
  return tag(number, kLengthDelimited) + varint(bytes.size()) + bytes;
}

std::string real_field(int number, double value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(double)>>(value);
  return tag(number, kFixed64) + std::string(bytes.begin(), bytes.end());
}

Message::Message(std::string_view bytes) {
  while (!bytes.empty()) {
    const uint64_t head = take_varint(bytes);
    const size_t length = take_length(bytes, head & 7U);
    fields_.emplace_back(static_cast<int>(head >> 3), take(bytes, length));
  }
}

std::vector<int64_t> Message::integers(int number) const {
  std::vector<int64_t> all;
  for (auto [each, bytes] : fields_) {
    while (each == number && !bytes.empty())
      all.push_back(static_cast<int64_t>(take_varint(bytes)));
  }
  return all;
}

int64_t Message::integer(int number) const {
  std::string_view found = bytes(number);
  return static_cast<int64_t>(take_varint(found));
}

std::string_view Message::bytes(int number) const {
  const auto found =
      std::ranges::find(fields_, number, [](const auto& each) { return each.first; });
  return found != fields_.end() ? found->second : std::string_view();
}

std::vector<Message> Message::messages(int number) const {
  std::vector<Message> all;
  for (const auto& [each, bytes] : fields_) {
    if (each == number) all.emplace_back(bytes);
  }
  return all;
}

}  // namespace lockstep::pjrt::protobuf
