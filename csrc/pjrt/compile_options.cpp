#include "pjrt/compile_options.h"

#include <array>
#include <bit>

namespace lockstep::pjrt {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string tag(int number, WireType type) { return varint(number << 3 | type); }

std::string field(int number, int64_t value) {
  return tag(number, kVarint) + varint(static_cast<uint64_t>(value));
}

std::string field(int number, const std::string& bytes) {
  return tag(number, kLengthDelimited) + varint(bytes.size()) + bytes;
}

// OptionOverrideProto.
std::string override_value(const Options::mapped_type& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return field(1, *text);
  if (const auto* flag = std::get_if<bool>(&value)) return field(2, *flag ? 1 : 0);
  if (const auto* integer = std::get_if<int64_t>(&value)) return field(3, *integer);
  const auto bytes = std::bit_cast<std::array<char, sizeof(double)>>(std::get<double>(value));
  return tag(4, kFixed64) + std::string(bytes.begin(), bytes.end());
}

}  // namespace

std::string serialize_compile_options(const Launching& launching, const Options& overrides) {
  const std::vector<int>& replicas = launching.replicas;
  const int64_t count = replicas.empty() ? 1 : std::ssize(replicas);
  // ExecutableBuildOptionsProto: device_ordinal, num_replicas, num_partitions, device_assignment.
  // An omitted number would count as 0, and debug_options would replace all of XLA's defaults.
  std::string build = field(1, -1) + field(4, count) + field(5, 1);
  if (!replicas.empty()) {
    std::string ids;
    for (const int id : replicas) ids += field(1, id);
    // DeviceAssignmentProto: replica_count, computation_count, computation_devices.
    build += field(9, field(1, count) + field(2, 1) + field(3, ids));
  }
  // CompileOptionsProto: parameter_is_tupled_arguments, executable_build_options,
  // compile_portable_executable.
  std::string options = field(2, launching.tuples_arguments ? 1 : 0) + field(3, build) +
                        field(4, replicas.empty() ? 1 : 0);
  for (const auto& [name, value] : overrides) {
    options += field(7, field(1, name) + field(2, override_value(value)));
  }
  return options;
}

}  // namespace lockstep::pjrt
