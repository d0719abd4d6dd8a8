#include "graph/shape.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <functional>
#include <mutex>
#include <numeric>
#include <unordered_map>

namespace lockstep::graph {
namespace {

using enum DType;
// clang-format off
constexpr DTypeTable<std::string_view> kNames{
    {kBool, "bool"},
    {kI8, "i8"}, {kI16, "i16"}, {kI32, "i32"}, {kI64, "i64"},
    {kU8, "u8"}, {kU16, "u16"}, {kU32, "u32"}, {kU64, "u64"},
    {kF16, "f16"}, {kBF16, "bf16"}, {kF32, "f32"}, {kF64, "f64"},
    {kC64, "c64"}, {kC128, "c128"}};
// clang-format on

}  // namespace

std::string_view name(DType type) { return type == kToken ? "token" : kNames[type]; }

DType real_type(DType type) {
  if (!is_complex(type)) return type;
  return type == DType::kC64 ? DType::kF32 : DType::kF64;
}

Shape::Shape() {
  static const Shape token(DType::kToken, {});
  record_ = token.record_;
}

Shape::Shape(DType dtype, IntSpan dims) {
  struct Table {
    std::mutex mutex;
    std::unordered_multimap<uint64_t, Record> records;
  };
  // Never freed: the launch thread may use shapes while static objects are destroyed.
  static Table& table = *[] {
    // A background compile may be in here when the process forks.
    pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); },
                   [] { table.mutex.unlock(); });
    return new Table;
  }();

  auto hash = static_cast<uint64_t>(dtype);
  for (const int64_t dim : dims) hash = (hash + 1) * 0x9e3779b97f4a7c15U + dim;

  const std::scoped_lock lock(table.mutex);
  for (auto [entry, end] = table.records.equal_range(hash); entry != end; ++entry) {
    if (entry->second.dtype == dtype && std::ranges::equal(entry->second.dims, dims)) {
      record_ = &entry->second;
      return;
    }
  }
  record_ = &table.records.emplace(hash, Record{dtype, {dims.begin(), dims.end()}, product(dims)})
                 ->second;
}

std::string Shape::text() const {
  return std::string(name(dtype())) + "[" + join(dims(), ",") + "]";
}

int64_t product(IntSpan numbers) {
  return std::accumulate(numbers.begin(), numbers.end(), int64_t{1}, std::multiplies<>());
}

Ints range(int64_t first, int64_t last) {
  Ints numbers(std::max<int64_t>(last - first, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Ints pick(IntSpan numbers, IntSpan positions) {
  Ints picked;
  picked.reserve(positions.size());
  for (const int64_t position : positions) picked.push_back(numbers[position]);
  return picked;
}

Ints other_dims(int64_t rank, IntSpan dims) {
  Ints others;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) others.push_back(dim);
  }
  return others;
}

Ints row_major_strides(IntSpan dims) {
  Ints strides(dims.size(), 1);
  for (int64_t dim = std::ssize(dims) - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * dims[dim];
  return strides;
}

Ints inverse_permutation(IntSpan permutation) {
  Ints inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

Ints joined(IntSpan front, IntSpan back) {
  Ints both(front.begin(), front.end());
  both.insert(both.end(), back.begin(), back.end());
  return both;
}

std::string join(IntSpan numbers, std::string_view separator) {
  std::string text;
  for (const int64_t number : numbers) {
    if (!text.empty()) text += separator;
    text += std::to_string(number);
  }
  return text;
}

}  // namespace lockstep::graph
