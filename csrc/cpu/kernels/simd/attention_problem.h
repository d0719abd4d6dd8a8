// A call of attention: its sizes, and where each head's rows lie.
#pragma once

#include "cpu/kernels/simd/attention_mask.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

inline int64_t heads_of(const Array& array, bool are_inner) {
  return array.dims[are_inner ? 2 : 1];
}
inline int64_t length_of(const Array& array, bool are_inner) {
  return array.dims[are_inner ? 1 : 2];
}

// Some of an array's rows.
struct HeadRows {
  template <class Element>
  MatrixOf<Element> read() const {
    return {reinterpret_cast<const Element*>(array.data) + offset, stride};
  }
  Target target() const { return {reinterpret_cast<float*>(array.data) + offset, stride}; }
  Lookahead lookahead(int64_t rows) const {
    const int64_t bytes = byte_size(array.dtype);
    return {array.data + (offset * bytes), stride * bytes, rows, array.dims[3] * bytes};
  }

  const Array& array;
  int64_t offset, stride;
};

inline HeadRows rows_in(const Array& array, bool heads_are_inner, int64_t head, int64_t first) {
  const int64_t count = heads_of(array, heads_are_inner);
  const auto stride_of = [&](size_t dim) {
    return array.strides.empty() ? graph::product(array.dims.subspan(dim + 1)) : array.strides[dim];
  };
  const int64_t stride = stride_of(heads_are_inner ? 1 : 2);
  const int64_t start =
      (head / count * stride_of(0)) + (head % count * stride_of(heads_are_inner ? 2 : 1));
  return {array, start + (first * stride), stride};
}

// What all the heads of a call share.
struct Problem {
  using enum attention_operand::Place;

  Problem(const FloatCall& given, size_t place_of_mask)
      : call(given),
        kind(encoding::decode<AttentionParameters>(call.parameters)),
        heads(heads_of(call.operands[kQuery], kind.heads_are_inner)),
        queries(length_of(call.operands[kQuery], kind.heads_are_inner)),
        keys(length_of(call.operands[kKey], kind.key_heads_are_inner)),
        width(call.operands[kQuery].dims[3]),
        value_width(call.operands[kValue].dims[3]),
        widest(round_up(std::max(width, value_width), 2 * kLanes)),
        scale(*call.in(kScale)),
        kept(*call.in(kKept)),
        mask(call, place_of_mask < call.operands.size() ? &call.operands[place_of_mask] : nullptr,
             kind.is_causal, queries, keys) {}

  // Heads are numbered as the query's, through all samples.
  int64_t head_count() const { return call.operands[kQuery].dims[0] * heads; }
  bool is_worth_sharing() const {
    return call.task_count(head_count() * queries * keys * width / kTermsPerElement) > 1;
  }

  // How many heads of the query have one head of an array that is laid out as the key.
  int64_t sharing_of(const Array& array) const {
    return heads / heads_of(array, kind.key_heads_are_inner);
  }
  // A head's rows from `first` on, in an array that is laid out as the query is, or the key.
  HeadRows query_rows(const Array& array, int64_t head, int64_t first) const {
    return rows_in(array, kind.heads_are_inner, head, first);
  }
  HeadRows key_rows(const Array& array, int64_t head, int64_t first = 0) const {
    return rows_in(array, kind.key_heads_are_inner, head / sharing_of(array), first);
  }

  // For the block of queries from `first` on, the rows that it writes in the end, and then those
  // that the next block starts with. None are more than a tile's.
  std::vector<Lookahead> wanted_after(int64_t head, int64_t first) const {
    const bool is_backward = call.results.size() > kValue;
    std::vector<Lookahead> wanted;
    const auto want_queries = [&](const Array& array) {
      wanted.push_back(query_rows(array, head, first).lookahead(std::min(kSide, queries - first)));
    };
    want_queries(call.results[0]);
    first += kSide;
    if (first >= queries) first = 0, ++head;
    if (head == head_count()) return wanted;
    want_queries(call.operands[kQuery]);
    if (is_backward) {
      want_queries(call.operands[kGrad]);
      want_queries(call.operands[kOutput]);
    }
    if (first > 0 || head % sharing_of(call.operands[kKey]) != 0) return wanted;
    // More would not stay in the cache until then.
    constexpr int64_t kMostKeys = 4 * kSide;
    for (int64_t key = 0; key < std::min(keys, kMostKeys); key += kSide) {
      const auto want_keys = [&](const Array& array) {
        wanted.push_back(key_rows(array, head, key).lookahead(std::min(kSide, keys - key)));
      };
      for (const size_t place : {kKey, kValue}) {
        want_keys(call.operands[place]);
        if (is_backward) want_keys(call.results[place]);
      }
    }
    return wanted;
  }

  const FloatCall& call;
  AttentionParameters kind;
  int64_t heads, queries, keys, width, value_width, widest;
  float scale, kept;
  AttentionMask mask;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
