// Turns pending nodes into a cache key, and a key back into a graph.
//
// A program is compiled from its key alone, so whatever can change the program is in the key.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

using Key = std::vector<uint64_t>;

struct KeyHash {
  size_t operator()(const Key& key) const;
};

struct Trace {
  Key key;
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

Function decode(const Key& key);

}  // namespace lockstep::graph
