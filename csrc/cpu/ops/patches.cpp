#include "cpu/ops/patches.h"

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

using graph::IntSpan;
using graph::Unknown;

constexpr Layout kLayout = Layout::kChannelsLast;

bool takes_large_patches(IntSpan image, IntSpan weight, const graph::Window& window) {
  constexpr int64_t kManyChannels = 16;
  // A smaller one does not repay its copy.
  constexpr int64_t kLargePatch = 128;
  for (size_t i = 0; i < window.stride.size(); ++i) {
    if (window.stride[i] != weight[i + 2] || image[i + 2] % weight[i + 2] != 0 ||
        window.padding[i] != 0 || window.dilation[i] != 1)
      return false;
  }
  return window.groups == 1 && image[1] < kManyChannels &&
         graph::product(weight.subspan(1)) >= kLargePatch;
}

class Patches {
 public:
  Patches(IntSpan image, IntSpan weight)
      : image_(image), cut_{image[0], image[1]}, pixels_{image[0]} {
    Ints within{1};
    for (size_t i = 2; i < image.size(); ++i) {
      order_.push_back(std::ssize(cut_));
      within.push_back(std::ssize(cut_) + 1);
      pixels_.push_back(image[i] / weight[i]);
      cut_.insert(cut_.end(), {pixels_.back(), weight[i]});
    }
    order_ = graph::joined(order_, within);
    pixels_.push_back(graph::product(weight.subspan(1)));
  }

  Ints dims_as_pixels() const {
    return graph::pick(pixels_,
                       graph::inverse_permutation(channels_last_order(std::ssize(pixels_))));
  }
  Value as_pixels(const Value& image) const {
    return from_layout(reshape(transpose(reshape(image, cut_), order_), pixels_), kLayout);
  }
  Value as_image(const Value& pixels) const {
    const Value in_order = reshape(to_layout(pixels, kLayout), graph::pick(cut_, order_));
    return reshape(transpose(in_order, graph::inverse_permutation(order_)), image_);
  }

 private:
  IntSpan image_;
  // [batch, channel, y, tap, x, tap], the order that puts a patch's dims last, and those as one.
  Ints cut_, order_{0}, pixels_;
};

}  // namespace

Value convolve_patches(Unknown unknown, const Value& first, const Value& second,
                       const graph::Window& window, IntSpan dims, Convolve pointwise) {
  const IntSpan weight = unknown == Unknown::kWeight ? dims : second.dims();
  const IntSpan image =
      unknown == Unknown::kInput ? dims : (unknown == Unknown::kOutput ? first : second).dims();
  if (!takes_large_patches(image, weight, window)) return {};
  const Patches patches(image, weight);
  const Ints ones(window.stride.size(), 1);
  const graph::Window point{ones, Ints(ones.size()), ones};
  const Ints flat = graph::joined(Ints{weight[0], graph::product(weight.subspan(1))}, ones);
  if (unknown == Unknown::kOutput)
    return pointwise(unknown, patches.as_pixels(first), reshape(second, flat), point, dims);
  if (unknown == Unknown::kWeight)
    return reshape(pointwise(unknown, first, patches.as_pixels(second), point, flat), dims);
  return patches.as_image(
      pointwise(unknown, first, reshape(second, flat), point, patches.dims_as_pixels()));
}

}  // namespace lockstep::cpu
