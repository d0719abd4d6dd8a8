// Interpolation and padding. Each line of the result is summed down the source's columns, and then
// along itself. A vector runs along the channels.

#include <numeric>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

struct Tap {
  int64_t source;
  float weight;
};

// The taps of each target along one dim.
class Taps {
 public:
  // For a dim that images of one line do not have.
  Taps() : taps_{{0, 1}}, starts_{0, 1} {}

  Taps(const FloatCall& call, size_t dim) : starts_(call.results[0].dims[dim] + 1) {
    const bool is_transposed =
        encoding::decode<ResamplingParameters>(call.parameters).is_transposed;
    const int64_t inputs = (is_transposed ? call.results : call.operands)[0].dims[dim];
    const Array& weights = call.operands[2 * dim];
    const auto for_each_tap = [&](const auto& visit) {
      for (int64_t output = 0; output < weights.dims[1]; ++output) {
        for (int64_t i = output; i < weights.size(); i += weights.dims[1]) {
          const int64_t input = call.in<int64_t>((2 * dim) - 1)[i];
          const float weight = call.in(2 * dim)[i];
          if (weight == 0) continue;
          if (input < 0 || input >= inputs) throw std::logic_error("a tap lies outside its image");
          visit(is_transposed ? input : output, Tap{is_transposed ? output : input, weight});
        }
      }
    };
    for_each_tap([&](int64_t target, Tap /*tap*/) { ++starts_[target + 1]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    taps_.resize(starts_.back());
    std::vector<int64_t> ends = starts_;
    for_each_tap([&](int64_t target, Tap tap) { taps_[ends[target]++] = tap; });
  }

  int64_t target_count() const { return std::ssize(starts_) - 1; }
  std::span<const Tap> of(int64_t target) const {
    return std::span(taps_).subspan(starts_[target], starts_[target + 1] - starts_[target]);
  }

 private:
  std::vector<Tap> taps_;
  std::vector<int64_t> starts_;
};

// Those take no arithmetic, which would flush denormals.
bool only_copy(std::span<const Tap> taps) { return taps.size() == 1 && taps.front().weight == 1; }

// The sources are rows of that length.
template <class From, class To>
void add_up_rows(std::span<const Tap> taps, const From* sources, int64_t length, To* target) {
  if (only_copy(taps)) {
    const From* const row = sources + (taps.front().source * length);
    along(length, [&](auto part) { put_terms(part, target, terms_at(part, row)); });
    return;
  }
  along(length, [&](auto part) {
    Vector sum{};
    for (const auto [source, weight] : taps)
      sum += terms_at(part, sources + (source * length)) * weight;
    put_terms(part, target, sum);
  });
}

template <class Element>
void resample_as(const FloatCall& call) {
  const graph::IntSpan from = call.operands[0].dims;
  const Taps down = from.size() == 4 ? Taps(call, 1) : Taps();
  const Taps across(call, from.size() - 2);
  const int64_t channels = from.back();
  const int64_t source_line = graph::product(from.last(2));
  const int64_t target_line = across.target_count() * channels;
  const int64_t length = std::max(source_line, target_line);
  call.for_each_row(from[0] * down.target_count(), length, [&](int64_t line) {
    const auto [sample, y] = std::div(line, down.target_count());
    const Element* const image = call.in<Element>(0) + (sample * graph::product(from.subspan(1)));
    const auto finish = [&](const auto* pixels) {
      Element* target = call.out<Element>(0) + (line * target_line);
      for (int64_t x = 0; x < across.target_count(); ++x, target += channels)
        add_up_rows(across.of(x), pixels, channels, target);
    };
    if (only_copy(down.of(y))) {
      finish(image + (down.of(y).front().source * source_line));
      return;
    }
    thread_local Scratch scratch;
    float* const sums = scratch.take(source_line);
    add_up_rows(down.of(y), image, source_line, sums);
    finish(sums);
  });
}

}  // namespace

void resample(const FloatCall& call) {
  (call.operands[0].dtype == graph::DType::kBF16 ? resample_as<BFloat16>
                                                 : resample_as<float>)(call);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
