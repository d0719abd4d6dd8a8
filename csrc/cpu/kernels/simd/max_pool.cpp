// Max pooling. Forward a vector runs along the channels.

#include "cpu/kernels/simd/matmul.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

Geometry geometry_of(const FloatCall& call, const Array& input, const Array& output) {
  const auto given = encoding::decode<PoolParameters>(call.parameters);
  return {given.steps, input, std::array{given.height, given.width}, output};
}

// `visit` takes an output pixel's image, y and x, and its number in the batch.
template <class Visit>
void for_each_pixel(const FloatCall& call, const Visit& visit) {
  const Array& targets = call.results[0];
  const int64_t height = targets.dims[1];
  const int64_t width = targets.dims[2];
  call.for_each_row(targets.dims[0] * height, width * targets.dims[3], [&](int64_t line) {
    const auto [image, y] = std::div(line, height);
    for (int64_t x = 0; x < width; ++x) visit(image, y, x, (line * width) + x);
  });
}

// The first of some positions, and the one after the last.
struct Span {
  int64_t begin, end;
};

Span inputs_under(const Axis& axis, int64_t output) {
  const int64_t first = (output * axis.stride) - axis.padding;
  return {std::max<int64_t>(first, 0), std::min(first + axis.taps, axis.input)};
}

// An index is an i64, whose upper half is zero. So a part of a row of them is two parts of a row of
// floats.
template <class Part>
void put_places(Part part, int64_t* row, IntVector places) {
  const auto bits = std::bit_cast<Vector>(places);
  const std::array halves{
      shuffle(bits, Vector{}, [](int64_t i) { return i % 2 == 0 ? i / 2 : kLanes; }),
      shuffle(bits, Vector{}, [](int64_t i) { return i % 2 == 0 ? (kLanes + i) / 2 : kLanes; })};
  for (int64_t half = 0; half < 2; ++half) {
    Part each = part;
    each.offset = (2 * part.offset) + (half * kLanes);
    if constexpr (std::is_same_v<Part, Tail>)
      each.count = std::clamp<int64_t>((2 * part.count) - (half * kLanes), 0, kLanes);
    each.put(reinterpret_cast<float*>(row), halves[half]);
  }
}

template <class Element>
void pool(const FloatCall& call) {
  const Geometry shape = geometry_of(call, call.operands[0], call.results[0]);
  const int64_t channels = shape.inputs;
  for_each_pixel(call, [&](int64_t image, int64_t y, int64_t x, int64_t pixel) {
    const Span down = inputs_under(shape.y, y);
    const Span across = inputs_under(shape.x, x);
    const Element* const input =
        call.in<Element>(0) + (image * shape.y.input * shape.x.input * channels);
    along(channels, [&](auto part) {
      Vector best = splat(-kInfinity);
      IntVector places =
          IntVector{} + static_cast<int32_t>((down.begin * shape.x.input) + across.begin);
      for (int64_t row = down.begin; row < down.end; ++row) {
        for (int64_t place = (row * shape.x.input) + across.begin;
             place < (row * shape.x.input) + across.end; ++place) {
          const Vector each = terms_at(part, input + (place * channels));
          const IntVector wins = (each > best) | (each != each);
          best = wins != 0 ? each : best;
          places = wins != 0 ? static_cast<int32_t>(place) : places;
        }
      }
      put_terms(part, call.out<Element>(0) + (pixel * channels), best);
      put_places(part, call.out<int64_t>(1) + (pixel * channels), places);
    });
  });
}

// A task has some channels of one image.
template <class Element>
void unpool(const FloatCall& call) {
  const Geometry shape = geometry_of(call, call.results[0], call.operands[0]);
  const int64_t channels = shape.inputs;
  const int64_t area = shape.input_area();
  const int64_t wanted = call.task_count(call.results[0].size());
  const int64_t width = round_up(parts(channels, parts(wanted, shape.batch)), kLine);
  const int64_t across = parts(channels, width);
  call.for_each(shape.batch * across, wanted > 1, [&](int64_t task) {
    const int64_t image = task / across;
    const int64_t first = task % across * width;
    const int64_t count = std::min(width, channels - first);
    Element* const out = call.out<Element>(0) + (image * area * channels) + first;
    Target sums{};
    if constexpr (std::is_same_v<Element, float>) {
      sums = {out, channels};
    } else {
      thread_local Scratch scratch;
      sums = {scratch.take(area * count), count};
    }
    for (int64_t place = 0; place < area; ++place)
      along(count, [&](auto part) { part.put(sums.at(place), Vector{}); });
    for (int64_t pixel = image * shape.output_area(); pixel < (image + 1) * shape.output_area();
         ++pixel) {
      const Element* const grads = call.in<Element>(0) + (pixel * channels) + first;
      const int64_t* const places = call.in<int64_t>(1) + (pixel * channels) + first;
      for (int64_t i = 0; i < count; ++i) {
        if (places[i] >= 0 && places[i] < area) sums.at(places[i])[i] += widened(grads[i]);
      }
    }
    for (int64_t place = 0; !std::is_same_v<Element, float> && place < area; ++place) {
      along(count, [&](auto part) {
        put_terms(part, out + (place * channels), part.get(sums.at(place)));
      });
    }
  });
}

}  // namespace

void max_pool(const FloatCall& call) {
  (call.operands[0].dtype == graph::DType::kBF16 ? pool<BFloat16> : pool<float>)(call);
}

void max_pool_backward(const FloatCall& call) {
  (call.operands[0].dtype == graph::DType::kBF16 ? unpool<BFloat16> : unpool<float>)(call);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
