// The kernels that are made of matrix products.

#include <algorithm>
#include <cstring>

#include "cpu/kernels/fixture.h"

namespace lockstep::cpu::kernels {
namespace {

INSTANTIATE_TEST_SUITE_P(Each, Kernels, testing::Values("DEFAULT", "AVX2", "AVX512"),
                         [](const auto& each) { return each.param; });

// The strides are of a batch, of rows and of columns.
Doubles multiplied(const Floats& left, const Floats& right, const Ints& dims,
                   const MatmulParameters& given) {
  Doubles sums(graph::product(dims));
  const auto& [depth, left_strides, right_strides] = given;
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const int64_t matrix = i / (dims[1] * dims[2]);
    const float* row =
        &left.data[(matrix * left_strides[0]) + (i / dims[2] % dims[1] * left_strides[1])];
    const float* column =
        &right.data[(matrix * right_strides[0]) + (i % dims[2] * right_strides[2])];
    for (int64_t k = 0; k < depth; ++k)
      sums[i] += double{row[k * left_strides[2]]} * column[k * right_strides[1]];
  }
  return sums;
}

TEST_P(Kernels, Matmul) {
  for (int round = -12; round < 48; ++round) {
    // The last ones are split among threads.
    const bool is_large = round >= 45;
    int64_t batch = is_large ? 1 : one_of({1, 2});
    int64_t rows = is_large ? (round == 47 ? 37 : 2) : one_of({1, 5, 6, 13, 103});
    int64_t depth = is_large ? 261 : one_of({1, 7, 16, 35, 64, 83});
    int64_t columns = is_large ? (round == 47 ? 270 : 530) : one_of({1, 4, 17, 64, 67});
    if (round < 0) {  // A lane for each product.
      batch = one_of({16, 21, 45});
      for (int64_t* side : {&rows, &depth, &columns}) *side = one_of({1, 3, 4, 9});
    }
    const Ints left_strides =
        (round & 1) != 0 ? Ints{rows * depth, depth, 1} : Ints{rows * depth, 1, rows};
    const Ints right_strides =
        (round & 2) != 0 ? Ints{depth * columns, columns, 1} : Ints{depth * columns, 1, depth};
    Floats left = noise({batch * rows * depth});
    Floats right = noise({batch * depth * columns});
    Floats product({batch, rows, columns});
    const MatmulParameters parameters{depth, left_strides, right_strides};
    call(kMatmul, {&left, &right}, {&product}, parameters.encode());
    expect_near(product, multiplied(left, right, product.dims, parameters));
  }
}

// Wide products copy such rows, and narrow ones read such columns where they lie.
TEST_P(Kernels, MatmulOfALeftWhoseRowsOrColumnsArePagesApart) {
  constexpr int64_t kPage = 1024;
  for (int round = 0; round < 12; ++round) {
    const bool has_rows = round % 2 == 0;
    const int64_t rows = one_of({25, 31, 38});
    const int64_t depth = one_of({13, 67, 301});
    const int64_t columns = has_rows ? one_of({530, 771}) : one_of({9, 15, 16, 17});
    const Ints strides = has_rows ? Ints{0, kPage, 1} : Ints{0, 1, kPage};
    Floats left = noise({((rows - 1) * strides[1]) + ((depth - 1) * strides[2]) + 1});
    // A whole tile of zeros, which is left out.
    if (round % 4 == 0) std::fill_n(left.data.begin(), 12 * kPage, 0);
    Floats right = noise({depth, columns});
    Floats product({1, rows, columns});
    const Ints right_strides{0, columns, 1};
    const MatmulParameters parameters{depth, strides, right_strides};
    call(kMatmul, {&left, &right}, {&product}, parameters.encode());
    expect_near(product, multiplied(left, right, product.dims, parameters));
  }
}

TEST_P(Kernels, ThinMatmul) {
  for (int round = 0; round < 24; ++round) {
    const int64_t rows = round + 1;
    const int64_t depth = one_of({1, 21, 83});
    const int64_t columns = one_of({24, 27, 70});
    const Ints strides = round % 2 == 0 ? Ints{columns, 1} : Ints{1, depth};
    Floats left = noise({rows, depth});
    Floats right = noise({depth * columns});
    Floats pairs = as_bfloat16(right);
    Floats product({rows, columns});
    call(kThinMatmul, {&left, round % 3 == 0 ? &right : &pairs}, {&product},
         MatmulParameters{depth, Ints{depth, 1}, strides}.encode());

    Doubles expected(product.data.size());
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      for (int64_t k = 0; k < depth; ++k)
        expected[i] += double{left.data[(i / columns * depth) + k]} *
                       right.data[(k * strides[0]) + (i % columns * strides[1])];
    }
    expect_near(product, expected);
  }
}

// Small whole numbers, whose sums even bfloat16 holds exactly.
TEST_P(Kernels, MatmulInBFloat16) {
  if (!has_bfloat16_products(GetParam())) GTEST_SKIP() << "there is no such kernel";
  for (int round = 0; round < 32; ++round) {
    // The last ones have several blocks, and are split among threads.
    const bool is_large = round >= 28;
    const int64_t rows = is_large ? 75 : one_of({1, 8, 13, 37});
    const int64_t depth = is_large ? 550 + round : one_of({1, 2, 7, 32, 67});
    const int64_t columns = is_large ? 70 : one_of({1, 17, 32, 67});
    const Ints left_strides = (round & 1) != 0 ? Ints{depth, 1} : Ints{1, rows};
    const Ints right_strides = (round & 2) != 0 ? Ints{columns, 1} : Ints{1, depth};
    Floats left = whole_numbers({rows * depth});
    std::fill_n(left.data.begin(), left.data.size() / 3, 0);
    Floats right = whole_numbers({depth * columns});
    Floats bias = whole_numbers({columns});
    Floats sums({rows, columns});
    Floats product = as_bfloat16(sums);
    Floats narrow_left = as_bfloat16(left);
    Floats narrow_right = as_bfloat16(right);
    call(kMatmulBFloat16, {&narrow_left, (round & 4) != 0 ? &right : &narrow_right, &bias},
         {&product}, MatmulParameters{depth, left_strides, right_strides}.encode());

    for (int64_t i = 0; i < rows * columns; ++i) {
      sums.data[i] = bias.data[i % columns];
      for (int64_t k = 0; k < depth; ++k) {
        sums.data[i] += left.data[(i / columns * left_strides[0]) + (k * left_strides[1])] *
                        right.data[(k * right_strides[0]) + (i % columns * right_strides[1])];
      }
    }
    EXPECT_EQ(std::memcmp(product.data.data(), as_bfloat16(sums).data.data(), 2 * rows * columns),
              0)
        << round;
  }
}

Doubles convolved(const Inputs& given, const Ints& image, const Ints& taps, const Ints& output,
                  const ConvolutionParameters& window) {
  Doubles sums(graph::product(output));
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const int64_t pixel = i / output[3];
    for (int64_t tap = 0; tap < taps[2] * taps[3]; ++tap) {
      const int64_t y = (pixel / output[2] % output[1] * window.y.stride) - window.y.padding +
                        (tap / taps[3] * window.y.dilation);
      const int64_t x = (pixel % output[2] * window.x.stride) - window.x.padding +
                        (tap % taps[3] * window.x.dilation);
      if (y < 0 || y >= image[1] || x < 0 || x >= image[2]) continue;
      const int64_t sample = pixel / (output[1] * output[2]);
      const double* under = &given[0][((((sample * image[1]) + y) * image[2]) + x) * image[3]];
      const double* weight = &given[1][(i % output[3] * taps[1] * taps[2] * taps[3]) + tap];
      for (int64_t k = 0; k < image[3]; ++k) sums[i] += under[k] * weight[k * taps[2] * taps[3]];
    }
  }
  return sums;
}

struct ConvolutionKernels {
  const char* output;
  const char* input_gradient;
  const char* weight_gradient;
};
constexpr ConvolutionKernels kDense{kConvolution, kConvolutionInputGradient,
                                    kConvolutionWeightGradient};

class Convolutions : public Kernels {
 protected:
  // The output and both gradients.
  void expect_convolves(Floats& image, Floats& weight, Floats& output,
                        const ConvolutionParameters& window, const Oracle& oracle,
                        const ConvolutionKernels& kernels = kDense) {
    Floats grad = noise(output.dims);
    Floats of_image(image.dims);
    Floats of_weight(weight.dims);
    const Ints parameters = encoding::encode(window);
    call(kernels.output, {&image, &weight}, {&output}, parameters);
    call(kernels.input_gradient, {&grad, &weight}, {&of_image}, parameters);
    call(kernels.weight_gradient, {&grad, &image}, {&of_weight}, parameters);
    expect_near(output, oracle({image.wide(), weight.wide()}));
    expect_gradients(oracle, {image.wide(), weight.wide()}, grad.wide(),
                     {of_image.wide(), of_weight.wide()});
  }
};

INSTANTIATE_TEST_SUITE_P(Each, Convolutions, testing::Values("DEFAULT", "AVX2", "AVX512"),
                         [](const auto& each) { return each.param; });

TEST_P(Convolutions, OfImages) {
  for (int round = 0; round < 17; ++round) {
    ConvolutionParameters window{{one_of({1, 3}), one_of({0, 2}), one_of({1, 2})},
                                 {one_of({1, 2}), one_of({0, 1, 3}), one_of({1, 2})}};
    Floats image = noise({one_of({1, 2}), 5, 7, one_of({1, 3, 17, 33})});
    Floats weight = noise({one_of({1, 7, 18}), image.dims[3], one_of({1, 3}), one_of({1, 2, 3})});
    if (round == 12) {  // Split among threads.
      window = {{1, 1}, {1, 1}};
      image = noise({2, 10, 11, 17});
      weight = noise({67, 17, 3, 3});
    }
    if (round == 13) {  // The weight's gradient is summed in parts.
      window = {};
      image = noise({3, 38, 38, 16});
      weight = noise({2, 16, 1, 2}, 0.1);
    }
    if (round >= 14) {  // Winograd's way, with half a patch at the edges.
      window = {{1, 1}, {1, round - 14}};
      image = noise({2, 15, 17 - (round % 2), round == 15 ? 67 : 29});
      weight = noise({round == 16 ? 67 : 35, image.dims[3], 3, 3}, 0.1);
    }
    const auto count = [](int64_t size, int64_t taps, int64_t stride, int64_t padding,
                          int64_t dilation) {
      return ((size + (2 * padding) - ((taps - 1) * dilation) - 1) / stride) + 1;
    };
    Floats output(
        {image.dims[0],
         count(image.dims[1], weight.dims[2], window.y.stride, window.y.padding, window.y.dilation),
         count(image.dims[2], weight.dims[3], window.x.stride, window.x.padding, window.x.dilation),
         weight.dims[0]});
    const Oracle oracle = [&](const Inputs& given) {
      return convolved(given, image.dims, weight.dims, output.dims, window);
    };
    expect_convolves(image, weight, output, window, oracle);
  }
}

// A volume's oracle is the sum of its planes' convolutions, for each tap along z.
TEST_P(Convolutions, OfVolumes) {
  for (int round = 0; round < 6; ++round) {
    const int64_t stride = 1 + (round % 2);
    const ConvolutionParameters window{{1, 1}, {1, 0}, {stride, 1}};
    const int64_t inputs = round < 2 ? 3 : 17;
    const int64_t outputs = one_of({2, 19});
    Floats volume = noise({1, 3, 4, 7, inputs});
    Floats weight = noise({outputs, inputs, 2, 2, 3});
    Floats output({1, (3 / stride) + 1, 3, 7, outputs});
    const Oracle oracle = [&](const Inputs& given) {
      Doubles sums(output.data.size());
      const int64_t plane = 21 * outputs;
      for (int64_t tap = 0; tap < 2; ++tap) {
        Doubles flat(outputs * inputs * 6);
        for (int64_t i = 0; i < std::ssize(flat); ++i)
          flat[i] = given[1][(((i / 6 * 2) + tap) * 6) + (i % 6)];
        const Doubles planes = convolved({given[0], flat}, {3, 4, 7, inputs},
                                         {outputs, inputs, 2, 3}, {3, 3, 7, outputs}, window);
        for (int64_t i = 0; i < std::ssize(sums); ++i) {
          const int64_t z = (i / plane * stride) - 1 + tap;
          if (z >= 0 && z < 3) sums[i] += planes[(z * plane) + (i % plane)];
        }
      }
      return sums;
    };
    expect_convolves(volume, weight, output, window, oracle);
  }
}

// The float32 kernels, which the tests above check, are its oracle. Small whole numbers have exact
// sums.
TEST_P(Kernels, ConvolutionInBFloat16) {
  if (!has_bfloat16_products(GetParam())) GTEST_SKIP() << "there is no such kernel";
  for (int round = 0; round < 12; ++round) {
    const int64_t stride = one_of({1, 2});
    const int64_t taps = one_of({1, 3});
    const Ints parameters =
        encoding::encode(ConvolutionParameters{{stride, taps / 2}, {stride, taps / 2}});
    Floats image = whole_numbers({one_of({1, 2, 3}), 7, 9, one_of({2, 18, 70})});
    Floats weight = whole_numbers({one_of({2, 34, 66}), image.dims[3], taps, taps});
    Floats grad =
        whole_numbers({image.dims[0], (6 / stride) + 1, (8 / stride) + 1, weight.dims[0]});
    Floats narrow_image = as_bfloat16(image);
    Floats narrow_grad = as_bfloat16(grad);
    const auto expect_image = [&](const char* kernel, Floats& source, const char* oracle,
                                  Floats& wide, const Ints& dims) {
      Floats expected(dims);
      Floats found = as_bfloat16(expected);
      call(kernel, {&source, &weight}, {&found}, parameters);
      call(oracle, {&wide, &weight}, {&expected}, parameters);
      EXPECT_EQ(std::memcmp(found.data.data(), as_bfloat16(expected).data.data(),
                            2 * expected.data.size()),
                0)
          << round;
    };
    expect_image(kConvolutionBFloat16, narrow_image, kConvolution, image, grad.dims);
    expect_image(kConvolutionInputGradientBFloat16, narrow_grad, kConvolutionInputGradient, grad,
                 image.dims);
    Floats found(weight.dims);
    Floats expected(weight.dims);
    call(kConvolutionWeightGradientBFloat16, {&narrow_grad, &narrow_image}, {&found}, parameters);
    call(kConvolutionWeightGradient, {&grad, &image}, {&expected}, parameters);
    EXPECT_EQ(found.data, expected.data) << round;
  }
}

// The ends come from the user's data, and are checked only after the kernel has run.
TEST_P(Kernels, GroupedMatmulStaysWithinItsArrays) {
  constexpr int64_t kLength = 11;
  Floats ends({4});
  ends.dtype = graph::DType::kI32;
  std::ranges::transform(std::array{-3, 4, 2, 1000}, ends.data.begin(),
                         [](int32_t end) { return std::bit_cast<float>(end); });
  Floats left({kLength, kLength}, 1);
  Floats batch({4, kLength, 3}, 1);
  Floats matrix({kLength, 3}, 1);
  const Ints parameters = MatmulParameters{kLength, Ints{kLength, 1}, Ints{3, 1}}.encode();
  Floats by_rows(matrix.dims);
  call(kGroupedMatmul, {&left, &batch, &ends}, {&by_rows}, parameters);
  expect_near(by_rows, Doubles(by_rows.data.size(), kLength));
  Floats by_depth(batch.dims);
  call(kGroupedMatmul, {&left, &matrix, &ends}, {&by_depth}, parameters);
  Doubles expected;
  for (const double terms : {0, 4, 0, 7})
    expected.insert(expected.end(), matrix.data.size(), terms);
  expect_near(by_depth, expected);
}

// A dense convolution, with a weight that is zero between different groups.
Oracle in_groups(const Ints& image, const Ints& weight, const Ints& output,
                 const ConvolutionParameters& window) {
  return [=](const Inputs& given) {
    const int64_t channels = image.back();
    const int64_t width = weight[0];
    const int64_t taps = weight[1] * weight[2];
    Doubles dense(channels * channels * taps);
    for (int64_t i = 0; i < width * taps * channels; ++i) {
      const int64_t to = i % channels;
      const int64_t from = (to / width * width) + (i / channels / taps);
      dense[(((to * channels) + from) * taps) + (i / channels % taps)] = given[1][i];
    }
    return convolved({given[0], dense}, image, {channels, channels, weight[1], weight[2]}, output,
                     window);
  };
}

TEST_P(Convolutions, Depthwise) {
  for (int round = 0; round < 200; ++round) {
    const auto steps = [&] {
      return ConvolutionParameters::Steps{one_of({1, 1, 2, 3}), one_of({0, 1, 2, 5}),
                                          one_of({1, 1, 2, 3})};
    };
    ConvolutionParameters window{steps(), steps()};
    const int64_t channels = round == 0 ? 19 : one_of({1, 2, 3, 5, 8, 21});
    Floats image = noise({2, one_of({1, 5}), one_of({1, 4, 9, 23, 70}), channels});
    Floats weight = noise({1, one_of({1, 2, 3}), one_of({1, 2, 3, 5, 7, 9}), channels});
    if (round == 0) {  // Split among threads.
      window = {{1, 2, 2}, {1, 1, 1}};
      image = noise({2, 81, 81, channels});
      weight = noise({1, 3, 3, channels});
    }
    const auto length = [&](int dim, const ConvolutionParameters::Steps& along) {
      const int64_t room =
          image.dims[dim] + (2 * along.padding) - ((weight.dims[dim] - 1) * along.dilation);
      return (room + along.stride - 1) / along.stride;
    };
    const Ints dims{2, length(1, window.y), length(2, window.x), channels};
    if (std::ranges::min(dims) <= 0) continue;
    Floats output(dims);
    SCOPED_TRACE(round);
    expect_convolves(image, weight, output, window,
                     in_groups(image.dims, weight.dims, dims, window),
                     {kDepthwise, kDepthwiseInputGradient, kDepthwiseWeightGradient});
  }
}

TEST_P(Convolutions, NarrowGroups) {
  for (int round = 0; round < 36; ++round) {
    const int64_t width = 2 << (round % 3);
    if (!has_narrow_groups(GetParam(), width)) continue;
    // The last are split among threads, by their pixels and then by their channels.
    const int64_t side = round < 30 ? one_of({5, 11}) : round < 33 ? 37 : 9;
    const int64_t channels = round < 33 ? width * one_of({2, 3, 4, 5}) : 72;
    const int64_t stride = round < 30 ? one_of({1, 2, 4}) : 1;
    const ConvolutionParameters window{{1, 2, 2}, {stride, 1, 1}};
    Floats image = noise({2, side, side, channels});
    Floats weight = noise({width, 3, 3, channels});
    Floats output({2, ((side - 1) / stride) + 1, side, channels});
    SCOPED_TRACE(round);
    const Oracle oracle = in_groups(image.dims, weight.dims, output.dims, window);
    expect_convolves(image, weight, output, window, oracle,
                     {kNarrowGroups, kNarrowGroupsInputGradient, kNarrowGroupsWeightGradient});
  }
}

TEST_P(Convolutions, WideGroups) {
  for (int round = 0; round < 8; ++round) {
    // In the last two the threads share each group, and then take whole groups.
    const int64_t groups = round < 6 ? one_of({2, 3}) : round - 4;
    const int64_t side = round < 6 ? 5 : 14;
    const int64_t inputs = round < 6 ? one_of({3, 16, 21}) : 29;
    const int64_t outputs = round < 6 ? one_of({2, 17}) : 35;
    const int64_t stride = round < 6 ? one_of({1, 2}) : 1;
    const ConvolutionParameters window{{1, 1}, {stride, 1}};
    Floats image = noise({2, side, side, groups * inputs});
    Floats weight = noise({groups * outputs, inputs, 3, 3}, 0.3);
    Floats output({2, ((side - 1) / stride) + 1, side, groups * outputs});
    const Oracle oracle = [&](const Inputs& given) {
      const int64_t filter = inputs * 9;
      Doubles dense(groups * given[1].size());
      for (int64_t to = 0; to < groups * outputs; ++to)
        std::copy_n(&given[1][to * filter], filter,
                    &dense[((to * groups) + (to / outputs)) * filter]);
      return convolved({given[0], dense}, image.dims, {groups * outputs, groups * inputs, 3, 3},
                       output.dims, window);
    };
    expect_convolves(image, weight, output, window, oracle,
                     {kWideGroups, kWideGroupsInputGradient, kWideGroupsWeightGradient});
  }
}

// One sample with two heads. `given` is the query, the key, the value and a mask of [query, key].
struct Attention {
  Doubles operator()(const Inputs& given) const {
    const auto start = [&](bool are_inner, int64_t head, int64_t position, int64_t length) {
      return width * (are_inner ? (position * 2) + head : (head * length) + position);
    };
    Doubles output(given[0].size());
    for (int64_t row = 0; row < 2 * queries; ++row) {
      const int64_t query = row % queries;
      const int64_t own = start(kind.heads_are_inner, row / queries, query, queries);
      double total = 0;
      for (int64_t key = 0; key < (kind.is_causal ? std::min(query + 1, keys) : keys); ++key) {
        const int64_t other = start(kind.key_heads_are_inner, row / queries, key, keys);
        const double product =
            std::inner_product(&given[0][own], &given[0][own] + width, &given[1][other], 0.0);
        const double weight = std::exp((0.5 * product) + given[3][(query * keys) + key]);
        total += weight;
        for (int64_t i = 0; i < width; ++i) output[own + i] += weight * given[2][other + i];
      }
      for (int64_t i = 0; i < width; ++i) output[own + i] /= total;
    }
    return output;
  }

  AttentionParameters kind;
  int64_t queries, keys, width;
};

TEST_P(Kernels, Attention) {
  for (int round = 0; round < 9; ++round) {
    // The last has enough queries for its keys to be brought together.
    const Attention oracle{{(round & 1) != 0, (round & 2) != 0, round % 3 != 0},
                           round == 8 ? 131 : one_of({1, 1, 7, 67}),
                           one_of({1, 18, 67}),
                           one_of({3, 16, 21})};
    const auto heads = [&](bool are_inner, int64_t length) {
      return noise(are_inner ? Ints{1, length, 2, oracle.width} : Ints{1, 2, length, oracle.width});
    };
    Floats query = heads(oracle.kind.heads_are_inner, oracle.queries);
    Floats key = heads(oracle.kind.key_heads_are_inner, oracle.keys);
    Floats value = heads(oracle.kind.key_heads_are_inner, oracle.keys);
    Floats grad = heads(oracle.kind.heads_are_inner, oracle.queries);
    Floats scale({}, 0.5);
    Floats kept({}, 1);
    Floats draws({2}, 0);
    Floats mask({1, 1, oracle.queries, oracle.keys}, 0);
    Floats output(query.dims);
    Floats log_totals({1, 2, oracle.queries});
    std::vector slopes{Floats(query.dims), Floats(key.dims), Floats(value.dims)};
    std::vector forward{&query, &key, &value, &scale, &kept, &draws};
    std::vector backward{&query, &key, &value, &scale, &kept, &draws, &grad, &output, &log_totals};
    if ((round & 4) != 0) {
      mask = noise(mask.dims);
      for (int64_t i = 0; i < std::ssize(mask.data); ++i) {
        if (i % oracle.keys > 11 + (i / oracle.keys)) mask.data[i] = -INFINITY;
      }
      forward.push_back(&mask);
      backward.push_back(&mask);
    }
    std::vector<Floats> narrow;
    for (Floats* each : {&query, &key, &value, &grad}) narrow.push_back(as_bfloat16(*each));
    call(kAttention, forward, {&output, &log_totals}, encoding::encode(oracle.kind));
    call(kAttentionBackward, backward, {&slopes[0], &slopes[1], &slopes[2]},
         encoding::encode(oracle.kind));

    const Inputs inputs{query.wide(), key.wide(), value.wide(), mask.wide()};
    expect_near(output, oracle(inputs));
    expect_gradients(oracle, inputs, grad.wide(),
                     {slopes[0].wide(), slopes[1].wide(), slopes[2].wide()});
    if (!has_bfloat16_products(GetParam())) continue;

    // The same in bfloat16, against those.
    constexpr double kRounding = 0x1p-6;
    for (size_t i = 0; i < 3; ++i) forward[i] = backward[i] = &narrow[i];
    Floats rough(query.dims);
    call(kAttention, forward, {&rough, &log_totals}, encoding::encode(oracle.kind));
    expect_near(rough, output.wide(), kRounding);
    Floats narrow_output = as_bfloat16(rough);
    backward[attention_operand::kGrad] = &narrow[3];
    backward[attention_operand::kOutput] = &narrow_output;
    std::vector roughs{Floats(query.dims), Floats(key.dims), Floats(value.dims)};
    call(kAttentionBackward, backward, {&roughs[0], &roughs[1], &roughs[2]},
         encoding::encode(oracle.kind));
    for (size_t i = 0; i < 3; ++i) expect_near(roughs[i], slopes[i].wide(), kRounding);
  }
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// `given` is the input's share of the gates, the first hidden, and the first cell or the bias.
// Returns every hidden, and for an LSTM then the last cell.
struct Recurrence {
  Doubles operator()(const Inputs& given) const {
    const int64_t length = (is_lstm ? 4 : 3) * width;
    Doubles hiddens = given[1];
    Doubles cell = is_lstm ? given[2] : Doubles();
    for (int64_t row = 0; row < steps * batch; ++row) {
      Doubles fed = is_lstm ? Doubles(length) : given[2];
      for (int64_t i = 0; i < length * width; ++i)
        fed[i / width] += weight[i] * hiddens[(row * width) + (i % width)];
      for (int64_t i = 0; i < width; ++i) {
        const auto own = [&](int64_t gate) {
          return given[0][(row * length) + (gate * width) + i];
        };
        const auto both = [&](int64_t gate) { return own(gate) + fed[(gate * width) + i]; };
        if (is_lstm) {
          double& kept = cell[(row % batch * width) + i];
          kept = (sigmoid(both(1)) * kept) + (sigmoid(both(0)) * std::tanh(both(2)));
          hiddens.push_back(sigmoid(both(3)) * std::tanh(kept));
        } else {
          const double fresh = std::tanh(own(2) + (sigmoid(both(0)) * fed[(2 * width) + i]));
          hiddens.push_back(fresh + (sigmoid(both(1)) * (hiddens[(row * width) + i] - fresh)));
        }
      }
    }
    hiddens.erase(hiddens.begin(), hiddens.begin() + (batch * width));
    hiddens.insert(hiddens.end(), cell.begin(), cell.end());
    return hiddens;
  }

  bool is_lstm;
  int64_t steps, batch, width;
  Doubles weight;
};

TEST_P(Kernels, Recurrence) {
  for (int round = 0; round < 10; ++round) {
    const bool is_lstm = round % 2 == 0;
    // The weight is then packed once, in several blocks.
    const bool is_large = round >= 8;
    const int64_t steps = is_large ? 8 : one_of({1, 3, 9});
    const int64_t batch = one_of({1, 7});
    const int64_t width = is_large ? 91 : one_of({1, 5, 16, 21});
    const int64_t length = (is_lstm ? 4 : 3) * width;
    Floats gates = noise({steps, batch, length});
    Floats weight = noise({length, width}, is_large ? 0.2 : 0.5);
    Floats transposed({width, length});
    for (int64_t i = 0; i < length * width; ++i)
      transposed.data[(i % width * length) + (i / width)] = weight.data[i];
    Floats first = noise({batch, width});
    Floats cell_or_bias = noise(is_lstm ? first.dims : Ints{length});
    const Inputs inputs{gates.wide(), first.wide(), cell_or_bias.wide()};
    const Recurrence oracle{is_lstm, steps, batch, width, weight.wide()};

    Floats hiddens({steps, batch, width});
    Floats trace(hiddens.dims);
    call(is_lstm ? kLstm : kGru, {&gates, &transposed, &first, &cell_or_bias},
         {&gates, &hiddens, &trace});
    expect_near(hiddens, oracle(inputs));

    Floats grad = noise(hiddens.dims);
    Floats of_gates(gates.dims);
    Floats of_first(first.dims);
    Floats of_third(is_lstm ? first.dims : gates.dims);
    Doubles slope = grad.wide();
    Doubles third(inputs[2].size());
    if (is_lstm) {
      Floats of_last = noise(first.dims);
      slope.insert(slope.end(), of_last.data.begin(), of_last.data.end());
      call(kLstmBackward, {&grad, &weight, &gates, &trace, &cell_or_bias, &of_last},
           {&of_gates, &of_first, &of_third});
    } else {
      Floats earlier = hiddens;
      std::copy(hiddens.data.begin(), hiddens.data.end() - (batch * width),
                std::ranges::copy(first.data, earlier.data.begin()).out);
      call(kGruBackward, {&grad, &weight, &gates, &trace, &earlier},
           {&of_gates, &of_first, &of_third});
    }
    for (size_t i = 0; i < of_third.data.size(); ++i) third[i % third.size()] += of_third.data[i];
    expect_gradients(oracle, inputs, slope, {of_gates.wide(), of_first.wide(), third});
  }
}

TEST_P(Kernels, RecurrenceOfOneGate) {
  for (int round = 0; round < 6; ++round) {
    const bool rectifies = round % 2 == 0;
    const int64_t batch = one_of({1, 7});
    const int64_t width = one_of({1, 16, 21});
    Floats hiddens = noise({one_of({1, 9}), batch, width});
    Floats weight = noise({width, width}, 0.3);
    Floats transposed(weight.dims);
    for (int64_t i = 0; i < width * width; ++i)
      transposed.data[(i % width * width) + (i / width)] = weight.data[i];
    Floats first = noise({batch, width});
    const Inputs inputs{hiddens.wide(), first.wide()};
    const Oracle oracle = [&](const Inputs& given) {
      Doubles all = given[0];
      for (int64_t i = 0; i < std::ssize(all); ++i) {
        const int64_t row = i / width;
        const double* before = row < batch ? &given[1][row * width] : &all[(row - batch) * width];
        const double sum =
            std::inner_product(before, before + width, &weight.data[i % width * width], all[i]);
        all[i] = rectifies ? std::max(sum, 0.0) : std::tanh(sum);
      }
      return all;
    };
    const Ints parameters = encoding::encode(RnnParameters{rectifies});
    call(kRnn, {&hiddens, &transposed, &first}, {&hiddens}, parameters);
    expect_near(hiddens, oracle(inputs));

    Floats grad = noise(hiddens.dims);
    Floats of_gates(hiddens.dims);
    Floats of_first(first.dims);
    call(kRnnBackward, {&grad, &weight, &hiddens}, {&of_gates, &of_first}, parameters);
    expect_gradients(oracle, inputs, grad.wide(), {of_gates.wide(), of_first.wide()});
  }
}

}  // namespace
}  // namespace lockstep::cpu::kernels
