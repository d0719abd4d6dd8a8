// A graph as a list of words. It holds all that can change a program, so it serves as a cache key.
//
// It is a list of records, each after those of its operands. Results are numbered in order.
//   op, n, n operands, n, n attributes, n, n times {shape, flag}
// The flag of an argument (kData) says that it is donated, and any other that it is an output. An
// argument's only attribute is its tiling, if it has one.
#pragma once

#include <bit>

#include "graph/function.h"

namespace lockstep::graph {

using Key = Ints;

struct KeyHash {
  size_t operator()(const Key& key) const;
};

// One node, read where it lies in its key.
class Record {
 public:
  Record(const int64_t* start, int32_t first_result) : start_(start), first_result_(first_result) {}

  Op op() const { return static_cast<Op>(*start_); }
  // The numbers of results.
  IntSpan operands() const { return list_at(start_ + 1); }
  IntSpan words() const { return list_at(std::to_address(operands().end())); }
  template <class Attributes>
  Attributes as() const {
    return encoding::decode<Attributes>(words());
  }
  bool applies(Primitive primitive) const {
    return op() == Op::kElementwise && as<op::Elementwise>().primitive == primitive;
  }

  int32_t first_result() const { return first_result_; }
  int32_t result_count() const { return static_cast<int32_t>(*results()); }
  Shape shape(int32_t result = 0) const {
    return std::bit_cast<Shape>(results()[(2 * result) + 1]);
  }
  bool is_flagged(int32_t result = 0) const { return results()[(2 * result) + 2] != 0; }
  bool has_effect() const { return shape(result_count() - 1).dtype() == DType::kToken; }

  const int64_t* end() const { return results() + (2 * *results()) + 1; }

 private:
  static IntSpan list_at(const int64_t* length) {
    return {length + 1, static_cast<size_t>(*length)};
  }
  const int64_t* results() const { return std::to_address(words().end()); }

  const int64_t* start_;
  int32_t first_result_;
};

// They point into the key.
std::vector<Record> records_of(const Key& key);

// The same in every process, whereas a key holds the addresses of its shapes and texts.
size_t portable_hash(const Key& key);

// The `id` of each result is its number.
Function decode(const Key& key);

}  // namespace lockstep::graph
