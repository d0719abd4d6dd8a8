// A join copies its parts, and its reader then passes over the copy. A rotary embedding does both
// for each half of a head, and so does the gradient of whatever was cut into chunks. Such a pair
// takes one pass if the reader is applied to each part, and its result computed where the join puts
// it.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// Whether it is worth computing the parts where they belong.
bool is_large_join(const graph::Record& record);

// The records, with each join of a few large parts put off until after the formula that reads it,
// and each stack until after its transpose.
std::vector<graph::Record> with_joins_put_off(std::vector<graph::Record> records,
                                              const kernels::Loops& loops, Plan& plan);

}  // namespace lockstep::cpu::evaluator
