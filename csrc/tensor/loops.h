// Loops whose bodies are written on tensors. A body is called once. It must read nothing on the
// host that depends on the pass, and change no tensor from outside.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/body.h"

namespace lockstep::tensor {

using Tensors = std::vector<at::Tensor>;

// As graph::loop, or with `has_condition` as graph::loop_while. The body gets the index and then
// the carried tensors.
Tensors loop(int64_t passes, const Tensors& initial,
             const std::function<Tensors(const Tensors&)>& body, bool has_condition,
             bool checks_indices);

// A loop over the first dim of some tensors. A pass gets the carried tensors and a row of each of
// those, and returns the next carried ones, rows of the results, and terms of sums.
struct Scan {
  // `given` has the carried tensors, those with rows, and then what the body captured.
  Tensors run(const Tensors& given) const;

  graph::Body body;
  int64_t passes;
  size_t carried;
  size_t row_inputs;
  size_t sums = 0;
  bool is_reversed = false;
};

// What the recording of one pass has made.
struct Pass {
  // The carried tensors, and then rows.
  Tensors outputs;
  // Placeholders for the gradients of the carried outputs that have one, and then of such rows.
  // They are made after the outputs.
  Tensors seeds;
  // Of the same carried inputs, of some rows, and of some tensors from outside.
  Tensors gradients;
  size_t carried_gradients;
  size_t outside_gradients;
};

struct Scanned {
  Tensors results;
  // If the pass has gradients. It takes the carried seeds, the other seeds' rows, and `saved`.
  std::optional<Scan> backward;
  Tensors saved;
};

Scanned scan(const Tensors& carried, const Tensors& rows,
             const std::function<Pass(const Tensors&)>& record);

// For Pass::seeds.
at::Tensor placeholder_like(const at::Tensor& tensor);
// False once a body has written to the placeholder that it was given.
bool is_placeholder(const at::Tensor& tensor);

}  // namespace lockstep::tensor
