#include "ops/packed_sequences.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "ops/recurrent_layer.h"

namespace lockstep::ops {

using at::Tensor;

std::optional<Packing> Packing::of(const Tensor& data, const Tensor& batch_sizes) {
  if (data.dim() != 2 || !batch_sizes.is_cpu() || batch_sizes.scalar_type() != at::kLong ||
      batch_sizes.dim() != 1 || batch_sizes.numel() == 0 || !batch_sizes.is_contiguous()) {
    return std::nullopt;
  }
  const std::span sizes(batch_sizes.const_data_ptr<int64_t>(), batch_sizes.numel());
  if (!std::ranges::is_sorted(sizes, std::greater()) || sizes.back() < 1 ||
      std::reduce(sizes.begin(), sizes.end()) != data.size(0)) {
    return std::nullopt;
  }
  Packing packing;
  packing.steps_ = std::ssize(sizes);
  const int64_t batch = packing.batch_ = sizes.front();
  std::vector<int64_t> onwards;
  std::vector<int64_t> lasts(batch);
  for (int64_t step = 0; step < packing.steps_; ++step) {
    for (int64_t i = 0; i < sizes[step]; ++i) lasts[i] = onwards.emplace_back((step * batch) + i);
  }
  std::vector<int64_t> backwards = onwards;
  for (int64_t& place : backwards) place = lasts[place % batch] - (place / batch * batch);
  const auto upload = [&](at::IntArrayRef numbers) {
    return at::tensor(numbers).to(data.device());
  };
  packing.places_ = {upload(onwards), upload(backwards)};
  packing.lasts_ = upload(lasts);
  return packing;
}

std::vector<Tensor> Packing::run_layer(std::vector<Tensor> tensors, Recurrence kind,
                                       bool is_reversed, at::ScalarType factor_type) const {
  const Tensor& places = places_.at(is_reversed ? 1 : 0);
  const Tensor rows = tensors.front();
  Tensor padded = rows.new_zeros({steps_ * batch_, rows.size(1)}).index_copy(0, places, rows);
  if (kind == Recurrence::kLstm) {
    // One more feature marks the padding. It shuts the gate that admits and opens the one that
    // keeps, so the last cell is the one that the sequence ended with.
    constexpr double kSaturating = 3e4;
    Tensor& weight = tensors[3];
    const int64_t width = weight.size(0) / 4;
    Tensor column = weight.new_zeros({4 * width, 1});
    column.narrow(0, 0, width).fill_(-kSaturating);
    column.narrow(0, width, width).fill_(kSaturating);
    weight = at::cat({weight, column}, 1);
    padded = at::cat({padded, rows.new_ones({padded.size(0), 1}).index_fill(0, places, 0)}, 1);
  }
  tensors.front() = padded.view({steps_, batch_, -1});
  std::vector<Tensor> results = recurrent_layer(tensors, kind, factor_type);
  const Tensor hiddens = results.front().flatten(0, 1);
  results.front() = hiddens.index_select(0, lasts_);
  results.insert(results.begin(), hiddens.index_select(0, places));
  return results;
}

}  // namespace lockstep::ops
