// Convolution in groups that lie within a vector. Their width is a power of two, so channel c has
// the partners c ^ turn. Each turn is then a depthwise convolution, whose sums alone change lanes.

#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/tiles.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Calls `visit` with a pattern, and a span of a fixed number of its pixels. A share takes the same
// part of each region, which is about the same part of the batch.
template <class Visit>
void for_each_few(std::span<const Region> regions, int64_t share, int64_t shares,
                  const Visit& visit) {
  constexpr size_t kFew = 4;
  for (const Region& region : regions) {
    const int64_t count = parts(std::ssize(region.pixels), kFew);
    for (int64_t few = count * share / shares; few < count * (share + 1) / shares; ++few) {
      const std::span<const Pixel> pixels = std::span(region.pixels).subspan(few * kFew);
      if (pixels.size() >= kFew) {
        visit(region.pattern, pixels.first<kFew>());
        continue;
      }
      for (const Pixel& pixel : pixels) visit(region.pattern, std::span<const Pixel, 1>(&pixel, 1));
    }
  }
}

// Where each pixel's `end` starts.
template <class Number, size_t kCount>
auto places(Number* image, int64_t channels, std::span<const Pixel, kCount> pixels,
            int64_t Pixel::* end) {
  std::array<Number*, kCount> found;
  for (size_t i = 0; i < kCount; ++i) found[i] = image + (pixels[i].*end * channels);
  return found;
}

// These share their loads of the image, and their sums fill half of the registers.
constexpr int64_t kTurnsAtOnce = kLanes == 16 ? 4 : 2;

// Lane i gets lane i ^ turn.
Vector turned(Vector vector, int64_t turn) {
  const IntVector from = kLaneNumbers ^ static_cast<int32_t>(turn);
#if LOCKSTEP_LANES == 16
  return _mm512_maskz_permutexvar_ps(0xffff, std::bit_cast<__m512i>(from), vector);
#elif LOCKSTEP_LANES == 8
  return _mm256_permutevar8x32_ps(vector, std::bit_cast<__m256i>(from));
#else
  return Vector{vector[from[0]], vector[from[1]], vector[from[2]], vector[from[3]]};
#endif
}

// For the next task. The processor does not foresee reads of one line of each pixel.
void fetch_next_line(auto part, const auto& pixels) {
  for (const float* pixel : pixels) __builtin_prefetch(pixel + part.offset + kLine, 0, 2);
}

class Groups {
 public:
  Groups(const FloatCall& call, const Array& input, const Array& weight, const Array& output,
         bool forward)
      : call_(call),
        shape_(call, input, window_between(weight), output),
        channels_(shape_.inputs),
        turns_(weight.dims.front()),
        forward_(forward),
        regions_(find_regions(shape_, forward)) {}

  void slide() const {
    Scratch room;
    float* const factors = room.take(arranged_size());
    for_each_factor([&](int64_t place, int64_t given) { factors[place] = call_.in(1)[given]; });
    for_each_task([&](int64_t /*share*/, auto part, const Pattern& pattern, auto pixels) {
      const auto sources = places(call_.in(0), channels_, pixels, &Pixel::source);
      const auto targets = places(call_.out(0), channels_, pixels, &Pixel::target);
      fetch_next_line(part, sources);
      fetch_next_line(part, targets);
      std::array<Vector, sources.size()> totals{};
      for (int64_t turn = 0; turn < turns_; turn += kTurnsAtOnce) {
        std::array<std::array<Vector, sources.size()>, kTurnsAtOnce> sums{};
        for (const auto& [tap, offset] : pattern) {
          const float* const factor = factors + place_of(part.offset, tap, turn);
          for (size_t i = 0; i < sources.size(); ++i) {
            const Vector x = part.get(sources[i] + (offset * channels_));
            for (int64_t t = 0; t < kTurnsAtOnce; ++t)
              sums[t][i] += load(factor + (t * kLanes)) * x;
          }
        }
        for (int64_t t = 0; t < kTurnsAtOnce; ++t) {
          for (size_t i = 0; i < sources.size(); ++i) totals[i] += turned(sums[t][i], turn + t);
        }
      }
      for (size_t i = 0; i < targets.size(); ++i) part.put(targets[i], totals[i]);
    });
  }

  void sum_weight_gradient() const {
    const auto size = static_cast<size_t>(arranged_size());
    Scratch room;
    float* const shares = room.take(share_count(shape_) * arranged_size());
    for_each_task([&](int64_t share, auto part, const Pattern& pattern, auto pixels) {
      const auto sources = places(call_.in(1), channels_, pixels, &Pixel::source);
      const auto targets = places(call_.in(0), channels_, pixels, &Pixel::target);
      fetch_next_line(part, sources);
      fetch_next_line(part, targets);
      for (int64_t turn = 0; turn < turns_; turn += kTurnsAtOnce) {
        std::array<std::array<Vector, targets.size()>, kTurnsAtOnce> grads;
        for (size_t i = 0; i < targets.size(); ++i) {
          const Vector grad = part.get(targets[i]);
          for (int64_t t = 0; t < kTurnsAtOnce; ++t) grads[t][i] = turned(grad, turn + t);
        }
        for (const auto& [tap, offset] : pattern) {
          float* const kept = shares + (share * size) + place_of(part.offset, tap, turn);
          std::array<Vector, kTurnsAtOnce> sums{};
          for (size_t i = 0; i < sources.size(); ++i) {
            const Vector x = part.get(sources[i] + (offset * channels_));
            for (int64_t t = 0; t < kTurnsAtOnce; ++t) sums[t] += grads[t][i] * x;
          }
          for (int64_t t = 0; t < kTurnsAtOnce; ++t)
            store(kept + (t * kLanes), load(kept + (t * kLanes)) + sums[t]);
        }
      }
    });
    std::vector<float> total(size);
    add_up({shares, share_count(shape_) * size}, total);
    for_each_factor([&](int64_t place, int64_t given) { call_.out(0)[given] = total[place]; });
  }

 private:
  // Factors are arranged as [vector of source channels, tap, turn, lane], so that those of a task
  // stay in the L1 cache.
  int64_t arranged_size() const { return round_up(channels_, kLanes) * shape_.taps * turns_; }
  int64_t place_of(int64_t first_channel, int64_t tap, int64_t turn) const {
    return (first_channel * shape_.taps * turns_) + (((tap * turns_) + turn) * kLanes);
  }

  // `visit` gets a factor's place in that arrangement, and in the weight.
  template <class Visit>
  void for_each_factor(const Visit& visit) const {
    const int64_t length = shape_.taps * channels_;
    for (int64_t tap = 0; tap < shape_.taps; ++tap) {
      along(channels_, [&](auto part) {
        for (int64_t turn = 0; turn < turns_; ++turn) {
          const int64_t place = place_of(part.offset, tap, turn);
          for (int64_t lane = 0; lane < part.count; ++lane) {
            const int64_t source = part.offset + lane;
            const int64_t input = forward_ ? source : source ^ turn;
            visit(place + lane,
                  ((input & (turns_ - 1)) * length) + (tap * channels_) + (input ^ turn));
          }
        }
      });
    }
  }

  // A task is a vector of channels in a share of the pixels.
  template <class Visit>
  void for_each_task(const Visit& visit) const {
    const int64_t shares = share_count(shape_);
    const int64_t vectors = parts(channels_, kLanes);
    const int64_t terms = shape_.output_pixels() * arranged_size();
    call_.for_each_row(
        shares * vectors, terms / kTermsPerElement / (shares * vectors), [&](int64_t task) {
          const int64_t share = task / vectors;
          const int64_t first = task % vectors * kLanes;
          const auto walk = [&](auto part) {
            for_each_few(regions_, share, shares, [&](const Pattern& pattern, auto pixels) {
              visit(share, part, pattern, pixels);
            });
          };
          first + kLanes <= channels_ ? walk(Whole{first}) : walk(Tail{first, channels_ - first});
        });
  }

  const FloatCall& call_;
  Geometry shape_;
  int64_t channels_;
  int64_t turns_;
  // Whether the sources are the input's channels, and else the output's.
  bool forward_;
  std::vector<Region> regions_;
};

}  // namespace

void narrow_groups(const FloatCall& call) {
  Groups(call, call.operands[0], call.operands[1], call.results[0], true).slide();
}

void narrow_groups_input_gradient(const FloatCall& call) {
  Groups(call, call.results[0], call.operands[1], call.operands[0], false).slide();
}

void narrow_groups_weight_gradient(const FloatCall& call) {
  Groups(call, call.operands[1], call.results[0], call.operands[0], true).sum_weight_gradient();
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
