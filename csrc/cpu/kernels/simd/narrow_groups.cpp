// Convolution in groups that lie within a vector. Their width is a power of two, so channel c has
// the partners c ^ turn. Each turn is then a depthwise convolution, whose sums alone change lanes.

#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/tiles.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Calls `visit` with each number below kCount, as a constant.
template <int64_t kCount, class Visit>
[[gnu::always_inline]] inline void unrolled(const Visit& visit) {
  [&]<int64_t... I>(std::integer_sequence<int64_t, I...>) __attribute__((always_inline)) {
    (visit(std::integral_constant<int64_t, I>()), ...);
  }(std::make_integer_sequence<int64_t, kCount>());
}

// Lane i gets lane i ^ kTurn.
template <int64_t kTurn>
[[gnu::always_inline]] inline Vector turned(Vector vector) {
  return shuffle(vector, vector, [](int64_t lane) { return lane ^ kTurn; });
}

// For a later vector of channels. The processor does not foresee reads of one line of each pixel.
void fetch_next_line(auto part, const float* pixel) {
  __builtin_prefetch(pixel + part.offset + kLine, 0, 2);
}

// A tile has four turns of so many pixels or taps. Its sums fill most of the vector registers.
constexpr int64_t kFew = kTileRows * kTileVectors / 4;

// Some pixels of a region, few enough to stay in the cache from one vector of channels to the next.
struct Bunch {
  const Pattern* pattern;
  std::span<const Pixel> pixels;
};

template <int64_t kWidth>
class Groups {
 public:
  Groups(const FloatCall& call, const Array& input, const Array& weight, const Array& output,
         bool forward)
      : call_(call),
        shape_(call, input, window_between(weight), output),
        channels_(shape_.inputs),
        forward_(forward),
        regions_(find_regions(shape_, forward)) {
    constexpr int64_t kMostPixels = 48;
    for (Region& region : regions_) {
      for (auto& [tap, offset] : region.pattern) tap *= kTapSize, offset *= channels_;
      for (auto& [target, source] : region.pixels) target *= channels_, source *= channels_;
      const int64_t count = std::ssize(region.pixels);
      for (int64_t first = 0; first < count; first += kMostPixels) {
        bunches_.push_back(
            {&region.pattern,
             std::span(region.pixels).subspan(first, std::min(kMostPixels, count - first))});
      }
    }
  }

  void slide() const {
    thread_local Scratch room;
    float* const factors = room.take(arranged_size());
    for_each_tap([&](auto part, int64_t arranged, int64_t given) {
      Tap tap;
      for (int64_t i = 0; i < kWidth; ++i)
        tap[i] = part.get(call_.in(1) + given + (i * row_size()));
      swap_inputs_with_turns(tap);
      if (forward_) turn_each(tap);
      std::memcpy(factors + arranged, &tap, sizeof(tap));
    });
    for_each_task([&](int64_t /*share*/, auto part, const Bunch& bunch) {
      slide_over(bunch, part, factors + place_of(part), call_.in(0), call_.out(0));
    });
  }

  void sum_weight_gradient() const {
    const auto size = static_cast<size_t>(arranged_size());
    Scratch room;
    float* const shares = room.take(share_count() * arranged_size());
    for_each_task([&](int64_t share, auto part, const Bunch& bunch) {
      static constexpr auto kAdders = []<size_t... I>(std::index_sequence<I...>) {
        return std::array{&add_gradient<I + 1, decltype(part)>...};
      }(std::make_index_sequence<kFew>());
      const int64_t taps = std::ssize(*bunch.pattern);
      for (int64_t tap = 0; tap < taps; tap += kFew) {
        kAdders[std::min(kFew, taps - tap) - 1](&(*bunch.pattern)[tap], bunch.pixels, part,
                                                call_.in(1), call_.in(0),
                                                shares + (share * size) + place_of(part));
      }
    });
    if (share_count() > 1) add_up({shares, share_count() * size}, {shares, size});
    for_each_tap([&](auto part, int64_t arranged, int64_t given) {
      Tap tap;
      std::memcpy(&tap, shares + arranged, sizeof(tap));
      turn_each(tap);
      swap_inputs_with_turns(tap);
      for (int64_t i = 0; i < kWidth; ++i)
        part.put(call_.out(0) + given + (i * row_size()), tap[i]);
    });
  }

 private:
  // The factors of a vector of channels, by their input within the group or else by turn.
  using Tap = std::array<Vector, kWidth>;
  static constexpr int64_t kTapSize = kWidth * kLanes;
  static constexpr int64_t kTurns = std::min<int64_t>(kWidth, 4);

  // It undoes itself. The lanes are outputs before and after.
  static void swap_inputs_with_turns(Tap& tap) {
#pragma GCC unroll 4
    for (int32_t bit = 1; bit < kWidth; bit *= 2) {
      const IntVector swaps = (kLaneNumbers & bit) != 0;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kWidth; ++i) {
        if ((i & bit) != 0) continue;
        const Vector low = std::exchange(tap[i], swaps ? tap[i + bit] : tap[i]);
        tap[i + bit] = swaps ? low : tap[i + bit];
      }
    }
  }

  // Takes the lanes from outputs to inputs, or back.
  static void turn_each(Tap& tap) {
    unrolled<kWidth>([&](auto turn) { tap[turn] = turned<turn()>(tap[turn]); });
  }

  template <class Part>
  static void slide_over(const Bunch& bunch, Part part, const float* factors, const float* sources,
                         float* targets) {
    const int64_t count = std::ssize(bunch.pixels);
    // The pixels before have read the other taps' sources.
    const int64_t last_offset = bunch.pattern->empty() ? 0 : bunch.pattern->back().second;
    for (int64_t first = 0; first < count; first += kFew) {
      // The last pixel fills the last tile.
      const auto pixel = [&](int64_t i) { return bunch.pixels[std::min(first + i, count - 1)]; };
      std::array<const float*, kFew> from;
      unrolled<kFew>([&](auto i) {
        from[i] = sources + pixel(i).source;
        fetch_next_line(part, from[i] + last_offset);
        fetch_next_line(part, targets + pixel(i).target);
      });
      std::array<Vector, kFew> totals;
      unrolled<kWidth / kTurns>([&](auto round) __attribute__((always_inline)) {
        constexpr int64_t kFirstTurn = round() * kTurns;
        Vector sums[kTurns][kFew] = {};
        for (const auto& [tap, offset] : *bunch.pattern) {
          Vector x[kFew];
          unrolled<kFew>([&](auto i) { x[i] = part.get(from[i] + offset); });
          unrolled<kTurns>([&](auto turn) {
            const Vector factor = load(factors + tap + ((kFirstTurn + turn) * kLanes));
            unrolled<kFew>([&](auto i) { sums[turn][i] += factor * x[i]; });
          });
        }
        unrolled<kFew>([&](auto i) {
          Vector sum = sums[0][i] + turned<1>(sums[1][i]);
          if constexpr (kTurns > 2) sum += turned<2>(sums[2][i] + turned<1>(sums[3][i]));
          totals[i] = round == 0 ? sum : totals[i] + turned<kFirstTurn>(sum);
        });
      });
      unrolled<kFew>([&](auto i) { part.put(targets + pixel(i).target, totals[i]); });
    }
  }

  template <int64_t kTaps, class Part>
  static void add_gradient(const Pattern::value_type* taps, std::span<const Pixel> pixels,
                           Part part, const float* sources, const float* grads, float* totals) {
    std::array<const float*, kTaps> from;
    unrolled<kTaps>([&](auto i) { from[i] = sources + taps[i].second; });
    unrolled<kWidth / kTurns>([&](auto round) __attribute__((always_inline)) {
      constexpr int64_t kFirstTurn = round() * kTurns;
      Vector sums[kTurns][kTaps] = {};
      for (const auto& [target, source] : pixels) {
        if (round == 0) {
          fetch_next_line(part, from.back() + source);
          fetch_next_line(part, grads + target);
        }
        Vector x[kTaps];
        unrolled<kTaps>([&](auto i) { x[i] = part.get(from[i] + source); });
        // In the order of a Gray code, so that one register takes the turns in place.
        Vector grad = turned<kFirstTurn>(part.get(grads + target));
        unrolled<kTurns>([&](auto step) {
          if constexpr (step() > 0) grad = turned<step() & -step()>(grad);
          unrolled<kTaps>([&](auto i) { sums[step ^ (step / 2)][i] += grad * x[i]; });
        });
      }
      unrolled<kTaps * kTurns>([&](auto i) {
        float* const total =
            totals + taps[i / kTurns].first + ((kFirstTurn + (i % kTurns)) * kLanes);
        store(total, load(total) + sums[i % kTurns][i / kTurns]);
      });
    });
  }

  // Factors are arranged as [vector of source channels, tap, turn, lane], so that those of a
  // bunch's pass stay in the L1 cache.
  int64_t arranged_size() const { return round_up(channels_, kLanes) * shape_.taps * kWidth; }
  int64_t place_of(auto part) const { return part.offset * shape_.taps * kWidth; }
  // Of the weight.
  int64_t row_size() const { return shape_.taps * channels_; }

  // `visit` gets a part of the channels, its tap's place in that arrangement, and that of the tap
  // in the weight.
  template <class Visit>
  void for_each_tap(const Visit& visit) const {
    along(channels_, [&](auto part) {
      for (int64_t tap = 0; tap < shape_.taps; ++tap)
        visit(part, place_of(part) + (tap * kTapSize), tap * channels_);
    });
  }

  // The number decides the order of the weight's sums, and so must not depend on the threads.
  int64_t share_count() const {
    return std::min({parts(shape_.output_pixels(), 512), std::ssize(bunches_), int64_t{32}});
  }

  // A task is a share of the bunches. Whole pixels are read the fastest, so it takes only a block
  // of their channels if threads would else be idle.
  template <class Visit>
  void for_each_task(const Visit& visit) const {
    const int64_t shares = share_count();
    const int64_t elements = shape_.output_pixels() * arranged_size() / kTermsPerElement;
    const int64_t blocks = parts(call_.task_count(elements), shares);
    const int64_t width = round_up(parts(channels_, blocks), kLine);
    const int64_t tasks = shares * parts(channels_, width);
    call_.for_each_row(tasks, elements / tasks, [&](int64_t task) {
      const auto [share, block] = std::div(task, tasks / shares);
      const int64_t count = std::ssize(bunches_);
      for (int64_t i = count * share / shares; i < count * (share + 1) / shares; ++i) {
        along(std::min(width, channels_ - (block * width)), [&](auto part) {
          part.offset += block * width;
          visit(share, part, bunches_[i]);
        });
      }
    });
  }

  const FloatCall& call_;
  Geometry shape_;
  int64_t channels_;
  // Whether the sources are the input's channels, and else the output's.
  bool forward_;
  // They count floats of the images and of the arranged factors, and not pixels and taps.
  std::vector<Region> regions_;
  std::vector<Bunch> bunches_;
};

template <class Work>
void in_groups(const FloatCall& call, const Array& input, const Array& weight, const Array& output,
               bool forward, const Work& work) {
  const int64_t width = weight.dims.front();
  if (width == 2) {
    work(Groups<2>(call, input, weight, output, forward));
  } else if (width == 4) {
    work(Groups<4>(call, input, weight, output, forward));
  } else if constexpr (kLanes >= 8) {
    work(Groups<8>(call, input, weight, output, forward));
  }
}

}  // namespace

void narrow_groups(const FloatCall& call) {
  in_groups(call, call.operands[0], call.operands[1], call.results[0], true,
            [](const auto& groups) { groups.slide(); });
}

void narrow_groups_input_gradient(const FloatCall& call) {
  in_groups(call, call.results[0], call.operands[1], call.operands[0], false,
            [](const auto& groups) { groups.slide(); });
}

void narrow_groups_weight_gradient(const FloatCall& call) {
  in_groups(call, call.operands[1], call.results[0], call.operands[0], true,
            [](const auto& groups) { groups.sum_weight_gradient(); });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
