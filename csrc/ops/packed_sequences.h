// A PackedSequence as a padded one, so that a recurrent layer can take it in one sweep.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/recurrence.h"

namespace lockstep::ops {

class Packing {
 public:
  // None unless `batch_sizes` describes the rows of `data`.
  static std::optional<Packing> of(const at::Tensor& data, const at::Tensor& batch_sizes);

  int64_t batch() const { return batch_; }

  // As recurrent_layer, with the input and the first result packed. The results that follow are the
  // last states. If `is_reversed`, each sequence is read from its own end.
  std::vector<at::Tensor> run_layer(std::vector<at::Tensor> tensors, Recurrence kind,
                                    bool is_reversed, at::ScalarType factor_type) const;

 private:
  int64_t steps_ = 0;
  int64_t batch_ = 0;
  // Among the steps of all sequences: for each direction, those of the rows, and each sequence's
  // last.
  std::array<at::Tensor, 2> places_;
  at::Tensor lasts_;
};

}  // namespace lockstep::ops
