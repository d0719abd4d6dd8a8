#include "cpu/ops/patches.h"

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

using graph::IntSpan;
using graph::Unknown;

constexpr Layout kLayout = Layout::kChannelsLast;

// The window's side in each dim that it cuts into equal pieces, or spans, and 1 in the others.
Ints patch_of(IntSpan image, IntSpan weight, const graph::Window& window) {
  Ints patch;
  for (size_t i = 0; i < window.stride.size(); ++i) {
    const auto [size, side] = std::pair(image[i + 2], weight[i + 2]);
    const bool tiles = side == size || (side == window.stride[i] && size % side == 0);
    patch.push_back(tiles && window.padding[i] == 0 && window.dilation[i] == 1 ? side : 1);
  }
  return patch;
}

// Moves a patch's dims to its channels. That is [first, channel, y, side, x, side] to
// [first, y, x, channel, side, side], whose last dims then count as one.
class Folding {
 public:
  Folding(IntSpan dims, IntSpan patch) : dims_(dims), cut_{dims[0], dims[1]}, folded_{dims[0]} {
    Ints within{1};
    for (size_t i = 0; i < patch.size(); ++i) {
      order_.push_back(std::ssize(cut_));
      within.push_back(std::ssize(cut_) + 1);
      folded_.push_back(dims[i + 2] / patch[i]);
      cut_.insert(cut_.end(), {folded_.back(), patch[i]});
    }
    order_ = graph::joined(order_, within);
    folded_.push_back(dims[1] * graph::product(patch));
  }

  Ints folded_dims() const {
    return graph::pick(folded_,
                       graph::inverse_permutation(channels_last_order(std::ssize(folded_))));
  }
  Value fold(const Value& x) const {
    return from_layout(reshape(transpose(reshape(x, cut_), order_), folded_), kLayout);
  }
  Value unfold(const Value& x) const {
    const Value in_order = reshape(to_layout(x, kLayout), graph::pick(cut_, order_));
    return reshape(transpose(in_order, graph::inverse_permutation(order_)), dims_);
  }

 private:
  IntSpan dims_;
  Ints cut_, order_{0}, folded_;
};

}  // namespace

Value convolve_patches(Unknown unknown, const Value& first, const Value& second,
                       const graph::Window& window, IntSpan dims, Convolve convolve) {
  constexpr int64_t kManyChannels = 16;
  // A smaller one does not repay its copy.
  constexpr int64_t kLargePatch = 96;
  const IntSpan weight = unknown == Unknown::kWeight ? dims : second.dims();
  const IntSpan image =
      unknown == Unknown::kInput ? dims : (unknown == Unknown::kOutput ? first : second).dims();
  if (window.groups > 1 || image[1] >= kManyChannels) return {};
  const Ints patch = patch_of(image, weight, window);
  if (image[1] * graph::product(patch) < kLargePatch) return {};
  graph::Window rest = window;
  for (size_t i = 0; i < patch.size(); ++i) rest.stride[i] = patch[i] > 1 ? 1 : rest.stride[i];
  const Folding images(image, patch);
  const Folding weights(weight, patch);
  if (unknown == Unknown::kOutput)
    return convolve(unknown, images.fold(first), weights.fold(second), rest, dims);
  if (unknown == Unknown::kInput)
    return images.unfold(
        convolve(unknown, first, weights.fold(second), rest, images.folded_dims()));
  return weights.unfold(convolve(unknown, first, images.fold(second), rest, weights.folded_dims()));
}

}  // namespace lockstep::cpu
