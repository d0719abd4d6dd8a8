// Passes that write each element of an array once: formulas and copies.
#pragma once

#include "cpu/evaluator/formula.h"
#include "cpu/evaluator/processor.h"

namespace lockstep::cpu::evaluator {

// As `common_order`, but row-major where that would give rows of a few elements, such as the
// colours of a channels-last image.
Words order_of_formula(std::span<const Strided> leaves, IntSpan dims);

// The result lies in that order, in a spare leaf's memory if it can. It has elements.
Strided apply(const Processor& processor, const Formula& formula, Arrays& leaves, DType dtype,
              IntSpan dims, IntSpan order);

// The last array gets the formula of the others. It has elements.
struct Assignment {
  Formula formula;
  Arrays arrays;
};

// A little of each at a time, since the parts of a join tend to read and write the same lines.
void compute_in_turns(const Processor& processor, std::span<const Assignment> assignments,
                      IntSpan order);

// `from` may have rank 0.
void copy(const Processor& processor, const Strided& from, const Strided& to);

// These copy only if they must.
Strided dense(const Processor& processor, Strided x, IntSpan order);
inline Strided row_major(const Processor& processor, Strided x) {
  const Words order = row_major_order(x.dims.size());
  return dense(processor, std::move(x), order);
}
// Row-major and spare.
Strided writable(const Processor& processor, Strided x);
Strided reshape(const Processor& processor, Strided x, IntSpan dims);
// Row-major, in i64.
Strided as_indices(const Processor& processor, Strided x);

}  // namespace lockstep::cpu::evaluator
