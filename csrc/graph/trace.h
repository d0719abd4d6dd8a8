// Turns pending nodes into a key, and the data that a run of it takes.
#pragma once

#include "graph/key.h"

namespace lockstep::graph {

struct Trace {
  Key key;
  // When each record's node was made. Running them in that order needs no more memory than eager.
  std::vector<uint64_t> births;
  int64_t op_count = 0;
  std::vector<std::shared_ptr<Data>> arguments;
  std::vector<uint64_t> scalars;
  // Every result of the traced nodes that something else still refers to.
  Values outputs;
};

// Traces what the pending `roots` need. An argument is donated if only the traced nodes refer to
// it.
Trace trace(std::span<const Value> roots);

// Makes each of the trace's outputs a leaf with the given contents, so that no node runs twice.
void commit(const Trace& trace, std::span<const std::shared_ptr<Data>> contents);

}  // namespace lockstep::graph
