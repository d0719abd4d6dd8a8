#include "runtime/partitioning.h"

#include <algorithm>
#include <charconv>

#include "pjrt/protobuf.h"

namespace lockstep::runtime {
namespace {

using graph::Ints;
using graph::Split;
using graph::Tiling;
using pjrt::protobuf::Message;

// The fields of XLA's messages that are read here.
namespace of_sharding {
constexpr int kType = 1, kCounts = 3, kDevices = 4, kElements = 5, kIotaDims = 9, kIotaOrder = 10;
constexpr int64_t kTuple = 2, kTiled = 3, kManual = 4;
}  // namespace of_sharding
namespace of_module {
constexpr int kInConfig = 1, kComputations = 3, kOutputSharding = 12;
constexpr int kInstructions = 2, kOpcode = 2, kShape = 3, kMetadata = 7, kOpName = 2;
}  // namespace of_module
namespace of_shape {
constexpr int kElementType = 2, kDims = 3, kElements = 4;
}  // namespace of_shape

// A list may be given as a count that is reshaped and then transposed.
Ints devices_of(const Message& sharding) {
  const Ints dims = sharding.integers(of_sharding::kIotaDims);
  if (dims.empty()) return sharding.integers(of_sharding::kDevices);
  const Ints strides = graph::row_major_strides(dims);
  Ints devices{0};
  for (const int64_t dim : sharding.integers(of_sharding::kIotaOrder)) {
    Ints longer;
    for (const int64_t device : devices) {
      for (int64_t i = 0; i < dims.at(dim); ++i) longer.push_back(device + (i * strides[dim]));
    }
    devices = std::move(longer);
  }
  return devices;
}

const Tiling* tiling_from(const Message& sharding, int64_t rank, int64_t devices) {
  const int64_t type = sharding.integer(of_sharding::kType);
  if (type == of_sharding::kManual) return Tiling::manual();
  if (type != of_sharding::kTiled) return Tiling::whole(rank, devices);
  const Ints counts = sharding.integers(of_sharding::kCounts);
  const Ints strides = graph::row_major_strides(counts);
  const Ints order = devices_of(sharding);
  std::vector<Split> splits;
  for (int64_t dim = 0; dim < rank; ++dim) {
    Split& split = splits.emplace_back(Split{counts.at(dim), Ints(devices)});
    for (int64_t place = 0; place < devices; ++place)
      split.parts.at(order.at(place)) = place / strides[dim] % split.count;
  }
  return Tiling::of(std::move(splits), devices);
}

int64_t bytes_of(const Message& shape) {
  // By XLA's PrimitiveType.
  constexpr std::array kSizes{0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2, 0, 16};
  const auto type = static_cast<size_t>(shape.integer(of_shape::kElementType));
  int64_t bytes = (type < kSizes.size() ? kSizes.at(type) : 1) *
                  graph::product(shape.integers(of_shape::kDims));
  for (const Message& element : shape.messages(of_shape::kElements)) bytes += bytes_of(element);
  return bytes;
}

// One that runs beside other work has a start and an end, of which the end has only the result.
std::optional<Partitioning::Collective> collective_from(const Message& instruction) {
  constexpr std::array<std::string_view, 5> kKinds{"all-gather", "all-reduce", "all-to-all",
                                                   "collective-permute", "reduce-scatter"};
  std::string_view kind = instruction.bytes(of_module::kOpcode);
  if (kind.ends_with("-done")) kind.remove_suffix(std::string_view("-done").size());
  if (std::ranges::count(kKinds, kind) == 0) return std::nullopt;
  const std::string_view name = instruction.message(of_module::kMetadata).bytes(of_module::kOpName);
  int64_t origin = -1;
  std::from_chars(name.begin(), name.end(), origin);
  return {{std::string(kind), bytes_of(instruction.message(of_module::kShape)), origin}};
}

}  // namespace

Partitioning Partitioning::read(std::string_view module, std::span<const graph::Shape> outputs,
                                int64_t devices) {
  const Message whole = Message(module).message(of_module::kInConfig);
  const Message root = whole.message(of_module::kOutputSharding);
  const std::vector<Message> shardings = root.integer(of_sharding::kType) == of_sharding::kTuple
                                             ? root.messages(of_sharding::kElements)
                                             : std::vector(outputs.size(), root);
  Partitioning found;
  for (size_t i = 0; i < outputs.size(); ++i)
    found.outputs.push_back(tiling_from(shardings.at(i), outputs[i].rank(), devices));
  for (const Message& computation : whole.messages(of_module::kComputations)) {
    for (const Message& instruction : computation.messages(of_module::kInstructions)) {
      if (auto collective = collective_from(instruction))
        found.collectives.push_back(std::move(*collective));
    }
  }
  return found;
}

}  // namespace lockstep::runtime
