// The kernels that pass over their arrays once or twice.

#include <algorithm>
#include <cstring>

#include "cpu/kernels/fixture.h"

namespace lockstep::cpu::kernels {
namespace {

// Rows and their length. The last is split among threads.
constexpr std::array<std::array<int64_t, 2>, 5> kTables{
    {{1, 1}, {3, 9}, {2, 16}, {2, 1030}, {3600, 37}}};

TEST_P(Kernels, Sum) {
  for (const Ints& dims : {Ints{1, 40'001, 1}, {3, 5, 1}, {2, 131, 19}, {1, 3600, 37}}) {
    Floats terms = noise(dims);
    Floats sums({dims[0], dims[2]});
    call(kSum, {&terms}, {&sums}, encoding::encode(SumParameters{dims[1], dims[2]}));
    Doubles expected(sums.data.size());
    for (int64_t i = 0; i < std::ssize(terms.data); ++i)
      expected[(i / (dims[1] * dims[2]) * dims[2]) + (i % dims[2])] += terms.data[i];
    expect_near(sums, expected);
  }
}

TEST_P(Kernels, Softmax) {
  for (const auto [rows, length] : kTables) {
    for (const Softmax kind : {Softmax::kPlain, Softmax::kSafe, Softmax::kLog}) {
      const Oracle oracle = [&](const Inputs& given) {
        Doubles y = given[0];
        for (double* row = y.data(); row != y.data() + y.size(); row += length) {
          double total = 0;
          for (int64_t i = 0; i < length; ++i) total += std::exp(row[i]);
          for (int64_t i = 0; i < length; ++i)
            row[i] = kind == Softmax::kLog ? row[i] - std::log(total) : std::exp(row[i]) / total;
        }
        return y;
      };
      Floats x = noise({rows, length}, 3);
      Floats grad = noise(x.dims);
      Floats y(x.dims);
      Floats slope(x.dims);
      call(kSoftmax, {&x}, {&y}, encoding::encode(kind));
      call(kSoftmaxBackward, {&grad, &y}, {&slope}, encoding::encode(kind));
      expect_near(y, oracle({x.wide()}));
      expect_gradients(oracle, {x.wide()}, grad.wide(), {slope.wide()});
    }
  }
}

TEST_P(Kernels, SoftmaxBackwardOfOneNumberInEachRow) {
  constexpr int64_t kLength = 21;
  // The last two are out of range, and count for nothing.
  const Ints places{0, 20, 7, 21, -1};
  Floats numbers = noise({5});
  Floats y = noise({5, kLength});
  Floats as_floats({10});
  std::memcpy(as_floats.data.data(), places.data(), places.size() * sizeof(int64_t));
  Floats slope(y.dims);
  call(kSoftmaxBackward, {&numbers, &y, &as_floats}, {&slope}, encoding::encode(Softmax::kLog));
  Doubles expected(y.data.size());
  for (int64_t i = 0; i < 3 * kLength; ++i) {
    const int64_t row = i / kLength;
    expected[i] =
        numbers.data[row] * ((i % kLength == places[row] ? 1 : 0) - std::exp(double{y.data[i]}));
  }
  expect_near(slope, expected);
}

TEST_P(Kernels, LayerNormAndRmsNorm) {
  for (size_t which = 0; which < 2 * kTables.size(); ++which) {
    const auto [rows, length] = kTables.at(which / 2);
    const bool centres = which % 2 == 0;
    const Oracle oracle = [&](const Inputs& given) {
      Doubles y = given[0];
      const auto count = static_cast<double>(length);
      for (double* row = y.data(); row != y.data() + y.size(); row += length) {
        const double mean = centres ? std::accumulate(row, row + length, 0.0) / count : 0;
        const double variance =
            (std::inner_product(row, row + length, row, 0.0) / count) - (mean * mean);
        for (int64_t i = 0; i < length; ++i)
          row[i] = ((row[i] - mean) / std::sqrt(variance + 0.125) * given[1][i]) + given[2][i];
      }
      return y;
    };
    Floats x = noise({rows, length});
    Floats grad = noise(x.dims);
    Floats weight = noise({length});
    Floats bias = noise({length});
    Floats epsilon({}, 0.125);
    Floats y(x.dims);
    Floats mean({rows});
    Floats inverse_std({rows});
    std::vector slopes{Floats(x.dims), Floats({length}), Floats({length})};
    call(kLayerNorm, {&x, &weight, &bias, &epsilon}, {&y, &mean, &inverse_std},
         encoding::encode(centres));
    call(kLayerNormBackward, {&grad, &x, &mean, &inverse_std, &weight},
         {&slopes[0], &slopes[1], &slopes[2]}, encoding::encode(centres));
    const Inputs inputs{x.wide(), weight.wide(), bias.wide()};
    expect_near(y, oracle(inputs));
    expect_gradients(oracle, inputs, grad.wide(),
                     {slopes[0].wide(), slopes[1].wide(), slopes[2].wide()});
  }
}

TEST_P(Kernels, TopK) {
  for (const auto [rows, length] : kTables) {
    for (const int64_t count : {int64_t{1}, (length + 19) / 20, length}) {
      const bool descends = one_of({0, 1}) == 1;
      Floats x = noise({rows, length}, 40);
      for (float& number : x.data) number = std::round(number);
      Floats firsts({rows, count});
      Floats as_floats({2 * rows * count});
      call(kTopK, {&x}, {&firsts, &as_floats}, encoding::encode(descends));
      Ints places(firsts.data.size());
      std::memcpy(places.data(), as_floats.data.data(), places.size() * sizeof(int64_t));
      for (int64_t row = 0; row < rows; ++row) {
        const float* const given = &x.data[row * length];
        Ints order = graph::range(0, length);
        std::ranges::sort(order, {},
                          [&](int64_t i) { return std::pair(descends ? -given[i] : given[i], i); });
        for (int64_t i = 0; i < count; ++i) {
          ASSERT_EQ(places[(row * count) + i], order[i]);
          ASSERT_EQ(firsts.data[(row * count) + i], given[order[i]]);
        }
      }
    }
  }
}

TEST_P(Kernels, Channels) {
  for (const auto [pixels, channels] : kTables) {
    Floats x = noise({2, pixels, channels});
    Floats grad = noise(x.dims);
    std::vector found(4, Floats({2, channels}));
    call(kChannelMoments, {&x}, {&found[0], &found[1]});
    call(kChannelGradientSums, {&grad, &x, &found[0]}, {&found[2], &found[3]});

    Inputs expected(4, Doubles(2 * channels));
    const auto count = static_cast<double>(pixels);
    const auto place = [&](int64_t i) {
      return (i / (pixels * channels) * channels) + (i % channels);
    };
    for (int64_t i = 0; i < std::ssize(x.data); ++i) expected[0][place(i)] += x.data[i] / count;
    for (int64_t i = 0; i < std::ssize(x.data); ++i) {
      const double centred = x.data[i] - expected[0][place(i)];
      expected[1][place(i)] += centred * centred / count;
      expected[2][place(i)] += grad.data[i];
      expected[3][place(i)] += grad.data[i] * centred;
    }
    for (size_t i = 0; i < found.size(); ++i) expect_near(found[i], expected[i]);
  }
}

TEST_P(Kernels, Optimizers) {
  // Updates a short and a long parameter. `expected` gets one element of each list, with the
  // gradient last, and updates the others.
  const auto check = [&](const char* name, size_t lists, const std::vector<float>& numbers,
                         const Ints& parameters, const std::function<void(Doubles&)>& expected) {
    std::vector<Floats> arrays;
    for (size_t list = 0; list <= lists; ++list) {
      for (const int64_t size : {7, 140'001}) arrays.push_back(noise({size}));
    }
    for (size_t i = 4; lists == 3 && i < 6; ++i) {
      for (float& exp_avg_sq : arrays[i].data) exp_avg_sq += 2;
    }
    const std::vector<Floats> before = arrays;
    for (const float number : numbers) arrays.emplace_back(Ints(), number);
    std::vector<Floats*> operands;
    operands.reserve(arrays.size());
    for (Floats& each : arrays) operands.push_back(&each);
    call(name, operands, {operands.begin(), operands.begin() + (2 * lists)}, parameters);

    Doubles element(lists + 1);
    for (size_t which = 0; which < 2; ++which) {
      Inputs after(lists, Doubles(before[which].data.size()));
      for (size_t i = 0; i < after[0].size(); ++i) {
        for (size_t list = 0; list <= lists; ++list)
          element[list] = before[(2 * list) + which].data[i];
        expected(element);
        for (size_t list = 0; list < lists; ++list) after[list][i] = element[list];
      }
      for (size_t list = 0; list < lists; ++list)
        expect_near(arrays[(2 * list) + which], after[list]);
    }
  };
  check(kAdam, 3, {-1, 0.1, 0.9, 0.2, 0.7, 0.3, 0.5, 0.6, 0.01}, {}, [](Doubles& x) {
    const double grad = (0.1 * x[0]) - x[3];
    x[1] = (0.8 * x[1]) + (0.2 * grad);
    x[2] = (0.7 * x[2]) + (0.3 * grad * grad);
    x[0] = (0.9 * x[0]) - (0.5 * x[1] / ((std::sqrt(x[2]) / 0.6) + 0.01));
  });
  check(kSgd, 1, {1, 0, 0.5, 0, 1, 0}, encoding::encode(SgdParameters{false, false}),
        [](Doubles& x) { x[0] -= 0.5 * x[1]; });
  check(kSgd, 2, {1, 0, 0.5, 0.9, 0.7, 0}, encoding::encode(SgdParameters{true, true}),
        [](Doubles& x) {
          x[1] = (0.9 * x[1]) + (0.7 * x[2]);
          x[0] -= 0.5 * (x[2] + (0.9 * x[1]));
        });
}

TEST_P(Kernels, AnUpdateScalesItsGradients) {
  std::vector weights{noise({301}), noise({70'002})};
  std::vector grads{noise({301}), noise({70'002})};
  Floats narrow = as_bfloat16(grads[1]);
  Floats widened(grads[1].dims);
  Inputs updated{weights[0].wide(), weights[1].wide()};
  Inputs scaled{grads[0].wide(), grads[1].wide()};
  for (size_t which = 0; which < 2; ++which) {
    for (size_t i = 0; i < scaled[which].size(); ++i) {
      scaled[which][i] *= 0.25;
      updated[which][i] -= 0.5 * scaled[which][i];
    }
  }
  std::vector<Floats> numbers;
  for (const float number : {0.25F, 1.0F, 0.0F, 0.5F, 0.0F, 1.0F, 0.0F})
    numbers.emplace_back(Ints(), number);
  std::vector operands{&weights[0], &weights[1], &grads[0], &narrow};
  for (Floats& number : numbers) operands.push_back(&number);
  call(kSgd, operands, {&weights[0], &weights[1], &grads[0], &widened},
       encoding::encode(SgdParameters{false, false}));

  for (size_t which = 0; which < 2; ++which) expect_near(weights[which], updated[which]);
  expect_near(grads[0], scaled[0]);
  expect_near(widened, scaled[1]);
}

// Windows of 3×3 with a stride of 2 and a padding of 1.
TEST_P(Kernels, MaxPool) {
  const Ints parameters = encoding::encode(PoolParameters{3, 3, {{2, 1}, {2, 1}}});
  // Threads share the channels of the last.
  for (const int64_t channels : {1, 8, 16, 27, 1900}) {
    Floats image = noise({2, 5, 7, channels});
    Floats grad = noise({2, 3, 4, channels});
    Floats output(grad.dims);
    Floats places({2 * std::ssize(grad.data)});
    places.dims = grad.dims;
    places.dtype = graph::DType::kI64;
    Floats of_image(image.dims);
    call(kMaxPool, {&image}, {&output, &places}, parameters);
    call(kMaxPoolBackward, {&grad, &places}, {&of_image}, parameters);

    const Oracle oracle = [&](const Inputs& given) {
      Doubles greatest(grad.data.size(), -INFINITY);
      for (int64_t i = 0; i < std::ssize(greatest); ++i) {
        const auto [pixel, channel] = std::div(i, channels);
        for (int64_t place = 0; place < 35; ++place) {
          if (std::abs((place / 7) - (pixel / 4 % 3 * 2)) <= 1 &&
              std::abs((place % 7) - (pixel % 4 * 2)) <= 1)
            greatest[i] =
                std::max(greatest[i], given[0][(((pixel / 12 * 35) + place) * channels) + channel]);
        }
      }
      return greatest;
    };
    expect_near(output, oracle({image.wide()}), 0);
    expect_gradients(oracle, {image.wide()}, grad.wide(), {of_image.wide()});
  }
}

TEST_P(Kernels, Resample) {
  // Output i is 2 parts of input i % size, and i % 3 parts of the last input.
  const auto taps = [](int64_t size, int64_t outputs) {
    Floats positions({4 * outputs}, 0);
    positions.dims = {2, outputs};
    positions.dtype = graph::DType::kI64;
    Floats weights({2, outputs}, 2);
    for (int64_t i = 0; i < outputs; ++i) {
      positions.data[2 * i] = std::bit_cast<float>(static_cast<int32_t>(i % size));
      positions.data[2 * (outputs + i)] = std::bit_cast<float>(static_cast<int32_t>(size - 1));
      weights.data[outputs + i] = static_cast<float>(i % 3);
    }
    return std::pair(positions, weights);
  };
  auto [down, down_weights] = taps(5, 3);
  auto [across, across_weights] = taps(4, 9);
  for (const int64_t channels : {1, 8, 16, 27}) {
    Floats image = noise({2, 5, 4, channels});
    Floats grad = noise({2, 3, 9, channels});
    Floats output(grad.dims);
    Floats of_image(image.dims);
    for (const bool is_transposed : {false, true}) {
      call(kResample,
           {is_transposed ? &grad : &image, &down, &down_weights, &across, &across_weights},
           {is_transposed ? &of_image : &output},
           encoding::encode(ResamplingParameters{is_transposed}));
    }

    const Oracle oracle = [&](const Inputs& given) {
      Doubles sums(grad.data.size());
      for (int64_t i = 0; i < std::ssize(sums); ++i) {
        const int64_t pixel = i / channels;
        const auto along_line = [&](int64_t y) {
          const double* line = &given[0][(((pixel / 27 * 5) + y) * 4 * channels) + (i % channels)];
          return (2 * line[pixel % 9 % 4 * channels]) +
                 (static_cast<double>(pixel % 3) * line[3 * channels]);
        };
        const int64_t y = pixel / 9 % 3;
        sums[i] = (2 * along_line(y)) + (static_cast<double>(y) * along_line(4));
      }
      return sums;
    };
    expect_near(output, oracle({image.wide()}));
    expect_gradients(oracle, {image.wide()}, grad.wide(), {of_image.wide()});
  }
}

}  // namespace
}  // namespace lockstep::cpu::kernels
