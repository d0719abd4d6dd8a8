// The statistics of batch norm and group norm. Each kernel reads its input from memory once, since
// a block of pixels stays in the cache for its second sum.

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"
#include "cpu/kernels/simd/sum.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Two rows of sums for each block of each sample's pixels. The whole batch may be one sample.
class Blocks {
 public:
  explicit Blocks(const FloatCall& call)
      : width(call.results[0].dims.back()),
        samples(call.results[0].size() / width),
        pixels(call.operands[0].size() / call.results[0].size()),
        count(parts(pixels, kSummedRows)),
        call_(call),
        sums_(2 * samples * count * width) {}

  int64_t rows_in(int64_t block) const {
    return std::min(kSummedRows, pixels - (block * kSummedRows));
  }

  // Of all the sample's blocks.
  std::span<float> sums(int64_t which, int64_t sample) {
    return std::span(sums_).subspan(((which * samples) + sample) * count * width, count * width);
  }

  // Calls `visit` with a block's sample, where it starts in the input, its rows, and its sums.
  template <class Visit>
  void for_each(const Visit& visit) {
    call_.for_each_row(samples * count, kSummedRows * width, [&](int64_t task) {
      const int64_t sample = task / count;
      const int64_t block = task % count;
      visit(sample, ((sample * pixels) + (block * kSummedRows)) * width, rows_in(block),
            &sums(0, sample)[block * width], &sums(1, sample)[block * width]);
    });
  }

  const int64_t width, samples, pixels, count;

 private:
  const FloatCall& call_;
  std::vector<float> sums_;
};

template <class Element>
void moments(const FloatCall& call) {
  Blocks blocks(call);
  const int64_t width = blocks.width;
  blocks.for_each(
      [&](int64_t /*sample*/, int64_t start, int64_t rows, float* means, float* spreads) {
        const Element* const x = call.in<Element>(0) + start;
        // From the first pixel, so that the mean of equal numbers is that number.
        const auto origin = [&](auto part) {
          const Vector first = terms_at(part, x);
          return first * 0 == 0 ? first : Vector{};
        };
        add_rows(rows, width, means,
                 [&](int64_t row, auto part) { return terms_at(part, x + row) - origin(part); });
        along(width, [&](auto part) {
          part.put(means, origin(part) + (part.get(means) / static_cast<float>(rows)));
        });
        add_rows(rows, width, spreads, [&](int64_t row, auto part) {
          const Vector centred = terms_at(part, x + row) - part.get(means);
          return centred * centred;
        });
      });

  const auto pixels = static_cast<double>(blocks.pixels);
  for (int64_t sample = 0; sample < blocks.samples; ++sample) {
    const std::span<const float> means = blocks.sums(0, sample);
    const std::span<const float> spreads = blocks.sums(1, sample);
    std::vector<double> mean(width);
    std::vector<double> variance(width);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const auto rows = static_cast<double>(blocks.rows_in(block));
      for (int64_t i = 0; i < width; ++i) mean[i] += rows * means[(block * width) + i];
    }
    for (double& each : mean) each /= pixels;
    for (int64_t block = 0; block < blocks.count; ++block) {
      const auto rows = static_cast<double>(blocks.rows_in(block));
      for (int64_t i = 0; i < width; ++i) {
        const double distance = means[(block * width) + i] - mean[i];
        variance[i] += spreads[(block * width) + i] + (rows * distance * distance);
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      call.out(0)[(sample * width) + i] = static_cast<float>(mean[i]);
      call.out(1)[(sample * width) + i] = static_cast<float>(variance[i] / pixels);
    }
  }
}

template <class Element>
void gradient_sums(const FloatCall& call) {
  Blocks blocks(call);
  const int64_t width = blocks.width;
  blocks.for_each([&](int64_t sample, int64_t start, int64_t rows, float* plain, float* products) {
    const Element* const grad = call.in<Element>(0) + start;
    const Element* const x = call.in<Element>(1) + start;
    const float* const centre = call.in(2) + (sample * width);
    add_rows(rows, width, products, [&](int64_t row, auto part) {
      return terms_at(part, grad + row) * (terms_at(part, x + row) - part.get(centre));
    });
    add_rows(rows, width, plain,
             [&](int64_t row, auto part) { return terms_at(part, grad + row); });
  });
  for (int64_t sample = 0; sample < blocks.samples; ++sample) {
    for (const int which : {0, 1})
      add_up(blocks.sums(which, sample),
             {call.out(which) + (sample * width), static_cast<size_t>(width)});
  }
}

}  // namespace

void channel_moments(const FloatCall& call) {
  (call.operands[0].dtype == graph::DType::kBF16 ? moments<BFloat16> : moments<float>)(call);
}

void channel_gradient_sums(const FloatCall& call) {
  (call.operands[0].dtype == graph::DType::kBF16 ? gradient_sums<BFloat16>
                                                 : gradient_sums<float>)(call);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
