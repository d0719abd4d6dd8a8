// Sums of float32 rows by their indices, as of an embedding's gradient, a bag of embeddings or a
// graph's messages. The rows are read where they lie, and never gathered into an array first.
#pragma once

#include "cpu/evaluator/plan.h"
#include "cpu/evaluator/processor.h"

namespace lockstep::cpu::evaluator {

// The records, in which such a scatter may take in the gather of its rows and their product with
// weights. Its operands are then the table, the indices, the rows' source, their places in that,
// and any weights.
std::vector<graph::Record> with_rows_read_in_place(std::vector<graph::Record> records, Plan& plan);

// Whether `sum_rows` takes the scatter, as it must one of those. It gives the bits of `scatter`.
bool sums_rows(const graph::Record& scatter, const Arrays& operands);
Strided sum_rows(const Processor& processor, Arrays& operands);

}  // namespace lockstep::cpu::evaluator
