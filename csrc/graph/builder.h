// Leaves, and the primitives that move, reduce and index data. Arithmetic is in arithmetic.h.
//
// Callers validate the user's arguments. A violated precondition here is a bug in Lockstep, and
// throws std::logic_error while the user's line is still on the stack.
#pragma once

#include <array>

#include "graph/node.h"

namespace lockstep::graph {

Value data(Shape shape, std::shared_ptr<Data> contents);
Value parameter(Shape shape, const Tiling* tiling = nullptr);
Value token();

// A number that may differ from step to step without a new compile. `bits` holds its
// representation in `dtype`, in the low bytes.
Value scalar(DType dtype, uint64_t bits);
Value index_scalar(int64_t number);

// A number that is part of the program's structure.
Value constant(DType dtype, double number);
Value integer_constant(DType dtype, int64_t number);
Value zeros(Shape shape);
// Whether it is pending, and a view of the number 0.
bool is_zeros(const Value& x);
Value iota(Shape shape, int64_t dim);

Value reshape(const Value& x, IntSpan dims);
Value flatten(const Value& x);
Value transpose(const Value& x, IntSpan permutation);
Value reverse(const Value& x, IntSpan dims);

// Dim i of `x` becomes dim `placement[i]` of the result; `placement` must ascend.
Value broadcast_in_dims(const Value& x, IntSpan dims, IntSpan placement);
// By NumPy's rule.
Value broadcast(const Value& x, IntSpan dims);

Value slice(const Value& x, IntSpan starts, IntSpan sizes);
Value narrow(const Value& x, int64_t dim, int64_t start, int64_t size);
Value dynamic_slice(const Value& x, const Values& starts, IntSpan sizes);
Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts);
Value pad(const Value& x, const Value& fill, IntSpan low, IntSpan high);
Value concatenate(const Values& parts, int64_t dim);
// Puts equally shaped values side by side along a new last dim.
Value stack_last(const Values& parts);

// Reads the bytes of a vector as a vector of another type.
Value reinterpret(const Value& vector, DType dtype);

Value neutral_element(Combiner combiner, DType dtype);
Value reduce(Combiner combiner, const Value& x, IntSpan dims);
inline Value sum(const Value& x, IntSpan dims) { return reduce(Combiner::kSum, x, dims); }

// Repeats the result of a reduction over `dims` until it has the dims of `like`.
Value unreduce(const Value& reduced, const Value& like, IntSpan dims);

// The leading `batch_rank` dims are shared. The result has them, then the left's free dims, then
// the right's.
Value dot(const Value& left, const Value& right, int64_t batch_rank, int64_t left_dim,
          int64_t right_dim, Precision precision = Precision::kFull);

// `indices[i]` selects along `dims[i]`, and all indices have one shape. The result has that shape,
// then the other dims of `x`. XLA clamps a bad index silently: pass users' through check_index.
Value gather(const Value& x, const Values& indices, IntSpan dims);

// The inverses of gather: `updates` has the shape that it would return.
Value scatter(const Value& x, const Values& indices, IntSpan dims, const Value& updates);
Value scatter_reduce(Combiner combiner, const Value& x, const Values& indices, IntSpan dims,
                     const Value& updates);
inline Value scatter_add(const Value& x, const Values& indices, IntSpan dims,
                         const Value& updates) {
  return scatter_reduce(Combiner::kSum, x, indices, dims, updates);
}

// Returns `indices`. If one lies outside [lowest, highest], everything computed from the result
// fails with an error that names the op `blamed`, which must have static storage.
Value check_index(const Value& indices, int64_t lowest, int64_t highest, const char* blamed);

// Returns `x`, which fails likewise with `message` unless `condition` holds throughout.
Value check_that(const Value& x, const Value& condition, const char* message);

// A stable sort in which NaN is greatest. Returns the sorted values and where each came from.
std::array<Value, 2> sort(const Value& x, int64_t dim, bool descending);

// The discrete Fourier transform of a complex value along its last dim, unscaled.
Value fft(const Value& x);

Value barrier(const Value& x);

// See op::CustomCall.
Values custom_call(const char* target, Values operands, std::span<const Shape> results,
                   IntSpan parameters = {}, int64_t in_place = 0);

}  // namespace lockstep::graph
