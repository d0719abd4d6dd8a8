// Element types and array shapes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::graph {

using Ints = std::vector<int64_t>;
using IntSpan = std::span<const int64_t>;

// clang-format off
enum class DType : uint8_t {
  kBool,
  kI8, kI16, kI32, kI64,
  kU8, kU16, kU32, kU64,
  kF16, kBF16, kF32, kF64,
  kC64, kC128,
  kToken,  // Carries no data; it orders side effects.
};
// clang-format on

// Holds an entry for each dtype before kToken. A list that leaves one out does not compile.
template <class Entry>
class DTypeTable {
 public:
  static constexpr size_t kCount = static_cast<size_t>(DType::kToken);

  consteval DTypeTable(std::initializer_list<std::pair<DType, Entry>> rows) {
    std::array<int, kCount> listed{};
    for (const auto& [dtype, entry] : rows) {
      entries_.at(static_cast<size_t>(dtype)) = entry;
      ++listed.at(static_cast<size_t>(dtype));
    }
    for (const int times : listed) {
      if (times != 1) throw std::logic_error("a table lists each dtype once");
    }
  }

  const Entry& operator[](DType dtype) const { return entries_.at(static_cast<size_t>(dtype)); }
  std::optional<DType> find(const Entry& entry) const {
    for (size_t i = 0; i < kCount; ++i) {
      if (entries_[i] == entry) return static_cast<DType>(i);
    }
    return std::nullopt;
  }

 private:
  std::array<Entry, kCount> entries_{};
};

constexpr bool is_signed(DType type) { return type >= DType::kI8 && type <= DType::kI64; }
constexpr bool is_integer(DType type) { return type >= DType::kI8 && type <= DType::kU64; }
constexpr bool is_float(DType type) { return type >= DType::kF16 && type <= DType::kF64; }
constexpr bool is_complex(DType type) { return type == DType::kC64 || type == DType::kC128; }

inline int64_t byte_size(DType type) {
  using enum DType;
  // clang-format off
  static constexpr DTypeTable<uint8_t> kBytes{
      {kBool, 1},
      {kI8, 1}, {kI16, 2}, {kI32, 4}, {kI64, 8},
      {kU8, 1}, {kU16, 2}, {kU32, 4}, {kU64, 8},
      {kF16, 2}, {kBF16, 2}, {kF32, 4}, {kF64, 8},
      {kC64, 8}, {kC128, 16}};
  // clang-format on
  return type == kToken ? 0 : kBytes[type];
}

std::string_view name(DType type);

// The type of a complex number's parts; any other type is its own.
DType real_type(DType type);

// The type that arithmetic on `type` is carried out in: f32 for the 16-bit floats.
constexpr DType math_type(DType type) {
  return type == DType::kF16 || type == DType::kBF16 ? DType::kF32 : type;
}

// Shapes are interned, so copying, comparing and keying one costs a word.
class Shape {
 public:
  // A token's.
  Shape();
  Shape(DType dtype, IntSpan dims);
  Shape(DType dtype, std::initializer_list<int64_t> dims) : Shape(dtype, IntSpan(dims)) {}

  DType dtype() const { return record_->dtype; }
  const Ints& dims() const { return record_->dims; }
  int64_t rank() const { return std::ssize(record_->dims); }
  int64_t size() const { return record_->size; }
  int64_t bytes() const { return size() * byte_size(dtype()); }
  Shape with(DType dtype) const { return dtype == this->dtype() ? *this : Shape(dtype, dims()); }

  // As in "f32[32,128]".
  std::string text() const;

  bool operator==(const Shape&) const = default;

 private:
  struct Record {
    DType dtype;
    Ints dims;
    int64_t size;
  };

  const Record* record_;
};

int64_t product(IntSpan numbers);

// first, first + 1, ..., last - 1.
Ints range(int64_t first, int64_t last);

// numbers[i] for each i in `positions`.
Ints pick(IntSpan numbers, IntSpan positions);

// The dimensions below `rank` that are not in `dims`, in order.
Ints other_dims(int64_t rank, IntSpan dims);

Ints row_major_strides(IntSpan dims);
Ints inverse_permutation(IntSpan permutation);
Ints joined(IntSpan front, IntSpan back);
std::string join(IntSpan numbers, std::string_view separator);

}  // namespace lockstep::graph
