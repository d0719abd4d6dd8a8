// SplitMix64: a 64-bit state that grows by a fixed step for each number, which is a hash of it.
#pragma once

#include <cstdint>
#include <functional>

namespace lockstep::graph {
class Value;
}

namespace lockstep::graph::splitmix {

// The published constants.
inline constexpr uint64_t kStep = 0x9e3779b97f4a7c15U;
inline constexpr uint64_t kFirstMultiplier = 0xbf58476d1ce4e5b9U;
inline constexpr uint64_t kSecondMultiplier = 0x94d049bb133111ebU;

// `T` is a number on the host or a graph value, and `number` makes one from a constant.
template <class T, class Number = std::identity>
T mix(T state, Number number = {}) {
  state = (state ^ (state >> number(30))) * number(kFirstMultiplier);
  state = (state ^ (state >> number(27))) * number(kSecondMultiplier);
  return state ^ (state >> number(31));
}

// The numbers at those `places` from the one whose state is `first`. All are u64.
Value bits_at(const Value& first, const Value& places);
// Their top 24 bits, as an f32 in [0, 1).
Value uniform_at(const Value& first, const Value& places);

}  // namespace lockstep::graph::splitmix
