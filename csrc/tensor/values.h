// Between ATen tensors and graph values.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "graph/node.h"

namespace lockstep::tensor {

// The calling thread's device. While an op runs, it is that of the op's tensors.
c10::Device current_device();

// None for the dtypes that programs cannot compute with, such as the 8-bit floats.
std::optional<graph::DType> find_dtype(at::ScalarType type);
graph::DType to_dtype(at::ScalarType type);
at::ScalarType to_scalar_type(graph::DType dtype);

// The dtype of a tensor's values. One that programs lack is carried as unsigned integers.
graph::DType dtype_of(const at::Tensor& tensor);
graph::Shape shape_of(const at::Tensor& tensor);

// As in "f32[2,3]".
std::string type_text(const at::Tensor& tensor);
// As in "f32[2,3] on cpu".
std::string describe(const at::Tensor& tensor);

// A program argument that holds `number`, cast as C++ casts.
graph::Value scalar(const at::Scalar& number, graph::DType dtype);
// The same, but with eager's error if the number does not fit.
graph::Value checked_scalar(const at::Scalar& number, graph::DType dtype);

// `tensor` is on the device, or is a CPU tensor of rank 0.
graph::Value read(const at::Tensor& tensor);

// `value` has the tensor's shape and dtype.
void write(const at::Tensor& tensor, const graph::Value& value);

// A new contiguous tensor, so that a lowering can pass a value to another op.
at::Tensor holding(const graph::Value& value);

// See Storage::read_pieces.
graph::Values read_pieces(const at::Tensor& tensor);
void write_pieces(const at::Tensor& tensor, std::span<const graph::Value> pieces);

}  // namespace lockstep::tensor
