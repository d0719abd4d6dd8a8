#include "pjrt/compile_options.h"

#include <iterator>
#include <sstream>

#include "pjrt/protobuf.h"

namespace lockstep::pjrt {
namespace {

using protobuf::field;

// OptionOverrideProto.
std::string override_value(const Options::mapped_type& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return field(1, *text);
  if (const auto* flag = std::get_if<bool>(&value)) return field(2, *flag ? 1 : 0);
  if (const auto* integer = std::get_if<int64_t>(&value)) return field(3, *integer);
  return protobuf::real_field(4, std::get<double>(value));
}

// DeviceAssignmentProto: replica_count, computation_count, computation_devices.
std::string assignment(const Launching& launching) {
  const int64_t count = std::ssize(launching.devices);
  std::string ids;
  for (const int id : launching.devices)
    ids += launching.is_partitioned ? field(3, field(1, id)) : field(1, id);
  if (launching.is_partitioned) return field(1, 1) + field(2, count) + ids;
  return field(1, count) + field(2, 1) + field(3, ids);
}

constexpr const char* kDevices = "// devices:";
constexpr const char* kFreeOutputs = "// partitioned, with free outputs:";

std::string line_of(const std::string& label, const std::vector<int>& numbers) {
  std::string line = label + " ";
  for (const int number : numbers) line += (line.back() == ' ' ? "" : " ") + std::to_string(number);
  return line + "\n";
}

std::vector<int> numbers_in(const std::string& line) {
  std::istringstream numbers(line.substr(line.find(':') + 1));
  return {std::istream_iterator<int>(numbers), {}};
}

}  // namespace

std::string serialize_compile_options(const Launching& launching, const Options& overrides) {
  const bool is_portable = launching.devices.empty();
  const int64_t count = is_portable ? 1 : std::ssize(launching.devices);
  // ExecutableBuildOptionsProto: device_ordinal, num_replicas, num_partitions,
  // use_spmd_partitioning, device_assignment, allow_spmd_sharding_propagation_to_output.
  // An omitted number would count as 0, and debug_options would replace all of XLA's defaults.
  std::string build = field(1, -1);
  build += launching.is_partitioned ? field(4, 1) + field(5, count) + field(6, 1)
                                    : field(4, count) + field(5, 1);
  if (!is_portable) build += field(9, assignment(launching));
  for (const int is_free : launching.free_outputs) build += field(12, is_free);
  // CompileOptionsProto: parameter_is_tupled_arguments, executable_build_options,
  // compile_portable_executable.
  std::string options = field(2, launching.tuples_arguments ? 1 : 0) + field(3, build) +
                        field(4, is_portable ? 1 : 0);
  for (const auto& [name, value] : overrides) {
    options += field(7, field(1, name) + field(2, override_value(value)));
  }
  return options;
}

std::string heading_of(const Launching& launching) {
  return line_of(kDevices, launching.devices) +
         (launching.is_partitioned ? line_of(kFreeOutputs, launching.free_outputs) : "");
}

Launching launching_in(const std::string& stablehlo) {
  std::istringstream lines(stablehlo);
  Launching launching;
  for (std::string line; std::getline(lines, line) && line.starts_with("//");) {
    if (line.starts_with(kDevices)) launching.devices = numbers_in(line);
    if (!line.starts_with(kFreeOutputs)) continue;
    launching.is_partitioned = true;
    launching.free_outputs = numbers_in(line);
  }
  return launching;
}

}  // namespace lockstep::pjrt
