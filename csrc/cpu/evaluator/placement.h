// The nodes that put elements in new places. Every result has elements. Indices that are out of
// range are clamped or dropped as StableHLO says.
#pragma once

#include "cpu/evaluator/processor.h"
#include "cpu/evaluator/strided.h"

namespace lockstep::cpu::evaluator {

// In all of these, `dims` are the result's.
Strided pad(const Processor& processor, const Strided& x, const Strided& fill, IntSpan dims,
            IntSpan low);
Strided dynamic_slice(const Processor& processor, Strided x, IntSpan dims,
                      std::span<Strided> starts);
Strided strided_view(const Processor& processor, Strided x, Strided first_row,
                     const graph::op::Strided& how, IntSpan dims);
Strided dynamic_update_slice(const Processor& processor, Strided x, const Strided& update,
                             std::span<Strided> starts);
// These two take an array of indices for each indexed dim, and not the join of them.
Strided gather(const Processor& processor, Strided x, std::span<Strided> indices, IntSpan dims,
               IntSpan indexed);
// Updates of one element are applied in the order of their indices.
Strided scatter(const Processor& processor, Strided x, std::span<Strided> indices, Strided updates,
                const graph::op::Scatter& how);

// Before an update of the first operand. If only some small views of that keep it from being
// overwritten, they get memory of their own. They are among the other operands and the `values`.
void copy_out_small_views(const Processor& processor, std::span<Strided> operands,
                          std::span<Strided> values);

}  // namespace lockstep::cpu::evaluator
