// Protobuf's wire format. Two dozen fields of XLA's do not justify linking the library.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::pjrt::protobuf {

std::string field(int number, int64_t value);
std::string field(int number, const std::string& bytes);
std::string real_field(int number, double value);

// It points into its bytes. An absent field reads as zero or empty.
class Message {
 public:
  explicit Message(std::string_view bytes = {});

  // Packed or not.
  std::vector<int64_t> integers(int number) const;
  int64_t integer(int number) const;
  std::string_view bytes(int number) const;
  std::vector<Message> messages(int number) const;
  Message message(int number) const { return Message(bytes(number)); }

 private:
  // A varint is kept as its bytes, which makes it a packed list of one.
  std::vector<std::pair<int, std::string_view>> fields_;
};

}  // namespace lockstep::pjrt::protobuf
