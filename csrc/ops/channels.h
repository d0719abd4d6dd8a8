// The passes over an input that batch norm and group norm share. Each has a statistic for every
// channel, or for every channel of every sample. The input is never reshaped, and so may stay
// channels-last.
#pragma once

#include "graph/node.h"

namespace lockstep::ops {

// Checks the dtype that the parameters share, which may be f32 beside a 16-bit input, and returns
// it.
graph::DType parameter_dtype(const graph::Value& input,
                             std::initializer_list<graph::Value> parameters);
// The same, and checks their dims too.
graph::DType parameter_dtype(const graph::Value& input, graph::IntSpan dims,
                             std::initializer_list<graph::Value> parameters);

graph::Value inverse_std_of(const graph::Value& variance, double epsilon);

class Channels {
 public:
  // `x` is [sample, channel, ...], and has been widened.
  Channels(graph::Value x, bool is_per_sample);

  const graph::Value& x() const { return x_; }
  // Those of a statistic.
  const graph::Ints& dims() const { return dims_; }
  // The terms of each.
  double count() const;
  graph::Value spread(const graph::Value& statistic) const;

  // The mean and the variance.
  graph::Values moments() const;
  // The sums of `grad`, and of its products with the input less `centre`.
  graph::Values gradient_sums(const graph::Value& grad, const graph::Value& centre) const;
  // (x - centre) * scale
  graph::Value scaled(const graph::Value& centre, const graph::Value& scale) const;

 private:
  graph::Value x_;
  graph::Ints dims_;
  graph::Ints reduced_;
};

}  // namespace lockstep::ops
