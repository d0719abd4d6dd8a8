#include "transport/reduction.h"

#include <algorithm>
#include <array>
#include <complex>
#include <functional>

#include "transport/prefetch.h"

namespace lockstep::transport {
namespace {

using c10::ScalarType;

struct Job {
  std::span<const std::byte* const> sources;
  std::span<std::byte> result;
  int divisor;
};

template <class T>
constexpr bool kIsComplex =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

// `Wide` is the type in which elements of type `T` are combined.
template <class T, class Wide, class Combine, class Finish = std::identity>
void fold(const Job& job, Combine combine, Finish finish = {}) {
  constexpr size_t kBlockBytes = 4 * kCacheLine;
  constexpr size_t kBlock = kBlockBytes / sizeof(T);
  const size_t count = job.result.size() / sizeof(T);
  const size_t last = job.sources.size() - 1;
  std::array<Wide, kBlock> partial;
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t length = std::min(kBlock, count - start);
    const auto source = [&](size_t i) {
      return reinterpret_cast<const T*>(job.sources[i]) + start;
    };
    for (size_t i = 0; i <= last; ++i) {
      for (size_t at = 0; at < kBlock; at += kCacheLine / sizeof(T))
        prefetch_ahead_of(source(i) + at);
    }
    const T* first = source(0);
    T* out = reinterpret_cast<T*>(job.result.data()) + start;
    if (last == 1) {
      const T* second = source(1);
      for (size_t i = 0; i < length; ++i)
        out[i] = static_cast<T>(finish(combine(Wide(first[i]), Wide(second[i]))));
      continue;
    }
    if (last == 0) {
      std::copy_n(first, length, partial.begin());
    } else {
      const T* second = source(1);
      for (size_t i = 0; i < length; ++i) partial[i] = combine(Wide(first[i]), Wide(second[i]));
    }
    for (size_t next = 2; next <= last; ++next) {
      const T* more = source(next);
      for (size_t i = 0; i < length; ++i) partial[i] = combine(partial[i], Wide(more[i]));
    }
    for (size_t i = 0; i < length; ++i) out[i] = static_cast<T>(finish(partial[i]));
  }
}

template <class T, class Wide = T>
void reduce_as(ReduceOp op, const Job& job) {
  // Integers wrap around, which C++ promises only for unsigned ones that are not promoted.
  using Unsigned = std::conditional_t<(sizeof(T) > 4), uint64_t, uint32_t>;
  using Ring = std::conditional_t<std::is_integral_v<T>, Unsigned, Wide>;
  if (op == ReduceOp::kSum) fold<T, Ring>(job, std::plus<Ring>());
  if (op == ReduceOp::kProduct) fold<T, Ring>(job, std::multiplies<Ring>());
  if (op == ReduceOp::kAverage) {
    using Quotient = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, int, Wide>;
    fold<T, Ring>(job, std::plus<Ring>(), [divisor = static_cast<Quotient>(job.divisor)](Ring sum) {
      return static_cast<Quotient>(static_cast<Wide>(sum)) / divisor;
    });
  }
  if constexpr (!kIsComplex<T>) {
    // A NaN fails every comparison, and must win from either side.
    if (op == ReduceOp::kMin)
      fold<T, Wide>(job, [](Wide a, Wide b) { return b < a || b != b ? b : a; });
    if (op == ReduceOp::kMax)
      fold<T, Wide>(job, [](Wide a, Wide b) { return b > a || b != b ? b : a; });
  }
}

void reduce_bits(ReduceOp op, const Job& job) {
  if (op == ReduceOp::kAnd) fold<uint8_t, uint8_t>(job, std::bit_and<uint8_t>());
  if (op == ReduceOp::kOr) fold<uint8_t, uint8_t>(job, std::bit_or<uint8_t>());
  if (op == ReduceOp::kXor) fold<uint8_t, uint8_t>(job, std::bit_xor<uint8_t>());
}

bool is_bitwise(ReduceOp op) {
  return op == ReduceOp::kAnd || op == ReduceOp::kOr || op == ReduceOp::kXor;
}

void reduce_bools(ReduceOp op, const Job& job) {
  reduce_bits(op == ReduceOp::kSum || op == ReduceOp::kMax ? ReduceOp::kOr : ReduceOp::kAnd, job);
}

using Reducer = void (*)(ReduceOp, const Job&);

Reducer find_reducer(ReduceOp op, ScalarType dtype) {
  const auto exact = [&](Reducer arithmetic) { return is_bitwise(op) ? reduce_bits : arithmetic; };
  const auto real = [&](Reducer arithmetic) { return is_bitwise(op) ? nullptr : arithmetic; };
  const auto complex = [&](Reducer arithmetic) {
    return op == ReduceOp::kMin || op == ReduceOp::kMax ? nullptr : real(arithmetic);
  };
  switch (dtype) {
    case ScalarType::Bool: return op == ReduceOp::kAverage ? nullptr : exact(reduce_bools);
    case ScalarType::Byte: return exact(reduce_as<uint8_t>);
    case ScalarType::UInt16: return exact(reduce_as<uint16_t>);
    case ScalarType::UInt32: return exact(reduce_as<uint32_t>);
    case ScalarType::UInt64: return exact(reduce_as<uint64_t>);
    case ScalarType::Char: return exact(reduce_as<int8_t>);
    case ScalarType::Short: return exact(reduce_as<int16_t>);
    case ScalarType::Int: return exact(reduce_as<int32_t>);
    case ScalarType::Long: return exact(reduce_as<int64_t>);
    case ScalarType::Half: return real(reduce_as<c10::Half, float>);
    case ScalarType::BFloat16: return real(reduce_as<c10::BFloat16, float>);
    case ScalarType::Float: return real(reduce_as<float>);
    case ScalarType::Double: return real(reduce_as<double>);
    case ScalarType::ComplexFloat: return complex(reduce_as<std::complex<float>>);
    case ScalarType::ComplexDouble: return complex(reduce_as<std::complex<double>>);
    default: return nullptr;
  }
}

}  // namespace

bool can_reduce(ReduceOp op, ScalarType dtype) { return find_reducer(op, dtype) != nullptr; }

void premultiply(const Reduction& how, const Stream& input, size_t offset, size_t length) {
  if (!how.factor) return;
  const float factor = *how.factor;
  input.for_each_run(offset, length, [factor](std::span<std::byte> run, size_t /*done*/) {
    constexpr size_t kLine = kCacheLine / sizeof(float);
    std::span numbers(reinterpret_cast<float*>(run.data()), run.size() / sizeof(float));
    for (; numbers.size() >= kLine; numbers = numbers.subspan(kLine)) {
      prefetch_ahead_of(numbers.data());
      for (float& number : numbers.first<kLine>()) number *= factor;
    }
    for (float& number : numbers) number *= factor;
  });
}

void reduce(const Reduction& how, std::span<const std::byte* const> sources,
            std::span<std::byte> result) {
  const Reducer reducer = find_reducer(how.op, how.dtype);
  if (reducer == nullptr) throw Error("this reduce op does not apply to this dtype");
  reducer(how.op, {sources, result, how.divisor});
}

}  // namespace lockstep::transport
