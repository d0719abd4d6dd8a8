// Several elementwise loops as one. A piece of a few vectors goes through all the instructions in
// the processor's registers: each link takes it as arguments, and ends by jumping to the next.
//
// Loops alone store every result, and a store takes longer than most arithmetic. They also fetch
// nothing from memory while they compute.

#include <tuple>

#include "cpu/kernels/simd/halves.h"
#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using graph::Direction;
using graph::DType;
using graph::Primitive;

// As many as a call passes in registers.
constexpr size_t kVectors = 8;
constexpr int64_t kPiece = kVectors * kLanes;
static_assert(kPiece <= kLongestPiece);

template <class T>
using Packed [[gnu::vector_size(kLanes * sizeof(T))]] = T;

// A lane holds a 16-bit float as a float, and a byte as an integer.
template <class T>
[[gnu::always_inline]] inline Vector get(const T* from) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    IntVector lanes;
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = from[i];
    return std::bit_cast<Vector>(lanes);
  } else {
    return terms_at(Whole{0}, from);
  }
}

template <class T>
[[gnu::always_inline]] inline void put(T* to, Vector vector) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, vector);
  } else {
    const auto lanes = std::bit_cast<Packed<uint32_t>>(vector);
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto halves = __builtin_convertvector(lanes >> 16, Packed<uint16_t>);
      std::memcpy(to, &halves, sizeof(halves));
    } else {
      // In two steps, or else the compiler goes lane by lane.
      const auto bytes = __builtin_convertvector(__builtin_convertvector(lanes, Packed<uint16_t>),
                                                 Packed<uint8_t>);
      std::memcpy(to, &bytes, sizeof(bytes));
    }
  }
}

#if LOCKSTEP_LANES > 4
Vector get(const Half* from) {
  Halves halves;
  std::memcpy(&halves, from, sizeof(halves));
  return from_halves(halves);
}

void put(Half* to, Vector vector) {
  const Halves halves = to_halves(vector);
  std::memcpy(to, &halves, sizeof(halves));
}
#endif

using Piece = std::array<Vector, kVectors>;

template <class T>
[[gnu::always_inline]] inline void put_piece(T* to, const Piece& piece) {
#pragma GCC unroll 8
  for (size_t i = 0; i < kVectors; ++i) put(to + (i * kLanes), piece[i]);
}

#if LOCKSTEP_LANES == 8
// AVX2 narrows only two vectors at once, and each of their halves apart.
[[gnu::always_inline]] inline void put_piece(uint8_t* to, const Piece& piece) {
  const auto pair = [&](size_t i) {
    return _mm256_packus_epi32(__m256i(piece[i]), __m256i(piece[i + 1]));
  };
#pragma GCC unroll 2
  for (size_t i = 0; i < kVectors; i += 4) {
    const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pair(i), pair(i + 2)),
                                                      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    std::memcpy(to + (i * kLanes), &bytes, sizeof(bytes));
  }
}
#endif

template <class T>
T* elements(const Register& place, int64_t first) {
  return reinterpret_cast<T*>(place.at(first, sizeof(T)));
}

template <class Numbers>
struct Chain;

template <size_t... I>
struct Chain<std::index_sequence<I...>> {
  template <size_t>
  using Held = Vector;
  using Function = void (*)(const Instruction*, const Register*, int64_t, Held<I>...);

  [[gnu::always_inline]] static void go_to(const Instruction* next, const Register* registers,
                                           int64_t first, Held<I>... held) {
    reinterpret_cast<Function>(next->link)(next, registers, first, held...);
  }

  [[gnu::always_inline]] static void start(const Instruction* next, const Register* registers,
                                           int64_t first) {
    go_to(next, registers, first, Held<I>{}...);
  }

  static void through_loop(const Instruction* own, const Register* registers, int64_t first,
                           Held<I>... /*held*/) {
    own->run_loop(registers, first, kPiece);
    if (!own->is_last) start(own + 1, registers, first);
  }

  // Operand kHeld, if there is such a one, is the last link's result.
  template <size_t kHeld, class Operation, class Out, class... In>
  static void in_registers(const Instruction* own, const Register* registers, int64_t first,
                           Held<I>... held) {
    [&]<size_t... kPlace>(std::index_sequence<kPlace...>) __attribute__((always_inline)) {
      const std::tuple from{elements<In>(registers[own->operands[kPlace]], first)...};
      const auto result = [&](size_t i, Vector last) __attribute__((always_inline)) {
        return std::bit_cast<Vector>(
            Operation()((kPlace == kHeld ? last : get(std::get<kPlace>(from) + (i * kLanes)))...));
      };
      ((held = result(I, held)), ...);
    }(std::index_sequence_for<In...>());
    if (own->is_stored) {
      put_piece(elements<Out>(registers[own->result], first), {held...});
      if (own->is_last) return;
    }
    go_to(own + 1, registers, first, held...);
  }
};
using Pieces = Chain<std::make_index_sequence<kVectors>>;

template <class Out, class... In, class Operation>
Links links(Operation /*operation*/) {
  return []<size_t... kHeld>(std::index_sequence<kHeld...>) {
    return Links{reinterpret_cast<Link>(
        Pieces::in_registers<std::min(kHeld, sizeof...(In)), Operation, Out, In...>)...};
  }(std::make_index_sequence<std::tuple_size_v<Links>>());
}

IntVector bits(Vector x) { return std::bit_cast<IntVector>(x); }

IntVector rounded(Vector x) { return IntVector(bfloat16_bits<Packed<uint32_t>>(x)); }

template <class Compare>
std::pair<Loop, Links> comparison(Direction direction) {
  return {compare_loop(direction, DType::kF32),
          links<uint8_t, float, float>([](Vector a, Vector b) { return Compare()(a, b) & 1; })};
}

auto all_links() {
  using enum Primitive;
  const auto unary = [](Primitive primitive, auto operation) {
    return std::pair(elementwise_loop(primitive, DType::kF32, DType::kF32),
                     links<float, float>(operation));
  };
  const auto binary = [](Primitive primitive, auto operation) {
    return std::pair(elementwise_loop(primitive, DType::kF32, DType::kF32),
                     links<float, float, float>(operation));
  };
  const auto logical = [](Primitive primitive, auto operation) {
    return std::pair(elementwise_loop(primitive, DType::kBool, DType::kBool),
                     links<uint8_t, uint8_t, uint8_t>(operation));
  };
  return std::to_array<std::pair<Loop, Links>>({
      binary(kAdd, std::plus<>()),
      binary(kMultiply, std::multiplies<>()),
      binary(kSubtract, std::minus<>()),
      binary(kDivide, std::divides<>()),
      binary(kMax, Max()),
      binary(kMin, Min()),
      unary(kNegate, std::negate<>()),
      unary(kAbs, [](Vector x) { return bits(x) & INT32_MAX; }),
      comparison<std::less<>>(Direction::kLess),
      comparison<std::less_equal<>>(Direction::kLessOrEqual),
      comparison<std::greater<>>(Direction::kGreater),
      comparison<std::greater_equal<>>(Direction::kGreaterOrEqual),
      comparison<std::equal_to<>>(Direction::kEqual),
      comparison<std::not_equal_to<>>(Direction::kNotEqual),
      logical(kAnd, [](Vector a, Vector b) { return bits(a) & bits(b); }),
      logical(kOr, [](Vector a, Vector b) { return bits(a) | bits(b); }),
      {elementwise_loop(kSelect, DType::kF32, DType::kF32),
       links<float, uint8_t, float, float>(
           [](Vector test, Vector a, Vector b) { return bits(test) != 0 ? a : b; })},
      {elementwise_loop(kConvert, DType::kBool, DType::kF32),
       links<float, uint8_t>([](Vector x) { return __builtin_convertvector(bits(x), Vector); })},
      {elementwise_loop(kConvert, DType::kBF16, DType::kF32),
       links<float, BFloat16>([](Vector x) { return x; })},
      {elementwise_loop(kConvert, DType::kF32, DType::kBF16),
       links<BFloat16, float>([](Vector x) { return rounded(x); })},
      {round_to_bfloat16, links<float, float>([](Vector x) { return rounded(x); })},
#if LOCKSTEP_LANES > 4
      {elementwise_loop(kConvert, DType::kF16, DType::kF32),
       links<float, Half>([](Vector x) { return x; })},
      {elementwise_loop(kConvert, DType::kF32, DType::kF16),
       links<Half, float>([](Vector x) { return from_halves(nearest_halves(x)); })},
#endif
  });
}

}  // namespace

const Links* links_of(Loop loop) {
  static const auto all = all_links();
  const auto* const found = std::ranges::find(all, loop, &std::pair<Loop, Links>::first);
  return found != all.end() ? &found->second : nullptr;
}

Link link_through_loop() { return reinterpret_cast<Link>(Pieces::through_loop); }

int64_t run_chain(const Instruction* instructions, const Register* registers, int64_t count) {
  int64_t first = 0;
  for (; first + kPiece <= count; first += kPiece) Pieces::start(instructions, registers, first);
  return first;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
