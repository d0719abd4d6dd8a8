#include "cpu/kernels/simd/winograd.h"

#include <atomic>

#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// The sides of the weight, of a patch of targets, and of the patch of sources under that. A patch
// has a product for each point of the last.
constexpr int64_t kTaps = 3;
constexpr int64_t kTargets = 2;
constexpr int64_t kSources = 4;
constexpr int64_t kPoints = kSources * kSources;

template <size_t kLength>
using Line = std::array<Vector, kLength>;

// In one dim, the targets are to_targets(from_sources(x) * from_taps(w)).
Line<4> from_sources(const Line<4>& x) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}
Line<4> from_taps(const Line<3>& w) {
  return {w[0], (w[0] + w[2] + w[1]) / 2, (w[0] + w[2] - w[1]) / 2, w[2]};
}
Line<2> to_targets(const Line<4>& p) { return {p[0] + p[1] + p[2], p[1] - p[2] - p[3]}; }
// The transposes of the last two.
Line<4> from_targets(const Line<2>& y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }
Line<3> to_taps(const Line<4>& p) {
  const Vector middle = (p[1] + p[2]) / 2;
  return {p[0] + middle, (p[1] - p[2]) / 2, middle + p[3]};
}

// Transforms a square in both dims. `get` and `put` number its elements row by row.
template <size_t kFrom, size_t kTo, class Get, class Put>
[[gnu::always_inline]] inline void both_ways(Line<kTo> (*transform)(const Line<kFrom>&),
                                             const Get& get, const Put& put) {
  std::array<Line<kFrom>, kTo> rows;
#pragma GCC unroll 4
  for (size_t x = 0; x < kFrom; ++x) {
    Line<kFrom> column;
#pragma GCC unroll 4
    for (size_t y = 0; y < kFrom; ++y) column[y] = get((y * kFrom) + x);
    const Line<kTo> done = transform(column);
#pragma GCC unroll 4
    for (size_t y = 0; y < kTo; ++y) rows[y][x] = done[y];
  }
#pragma GCC unroll 4
  for (size_t y = 0; y < kTo; ++y) {
    const Line<kTo> done = transform(rows[y]);
#pragma GCC unroll 4
    for (size_t x = 0; x < kTo; ++x) put((y * kTo) + x, done[x]);
  }
}

// A matrix for each point, whose rows are whole vectors.
class Points {
 public:
  Points(int64_t rows, int64_t columns, Scratch& scratch)
      : row_stride_(columns <= kPanelWidth ? round_up(columns, kLanes) : odd_lines(columns)),
        stride_(odd_lines(rows * row_stride_)),
        data_(scratch.take(kPoints * stride_)) {}

  float* at(int64_t point, int64_t row = 0) const {
    return data_ + (point * stride_) + (row * row_stride_);
  }
  Matrix matrix(int64_t point) const { return {at(point), row_stride_}; }

  int64_t row_stride() const { return row_stride_; }

 private:
  int64_t row_stride_;
  int64_t stride_;
  float* data_;
};

// Patches are numbered through the batch, row by row.
struct Grid {
  Grid(int64_t batch, int64_t height, int64_t width)
      : down(parts(height, kTargets)),
        across(parts(width, kTargets)),
        count(batch * down * across) {}

  int64_t down, across, count;
};

// Some of the channels of a batch of images.
template <class Number>
struct Images {
  // Those of a patch with that side. `outside` stands for the ones that are not in the image.
  template <size_t kSide>
  std::array<Number*, kSide * kSide> pixels(const Grid& grid, int64_t patch,
                                            Number* outside) const {
    const auto [line, column] = std::div(patch, grid.across);
    const auto [image, row] = std::div(line, grid.down);
    std::array<Number*, kSide * kSide> found;
#pragma GCC unroll 16
    for (size_t i = 0; i < found.size(); ++i) {
      const int64_t y = (row * kTargets) - padding_y + static_cast<int64_t>(i / kSide);
      const int64_t x = (column * kTargets) - padding_x + static_cast<int64_t>(i % kSide);
      const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
      found[i] = is_inside ? data + (((((image * height) + y) * width) + x) * stride) : outside;
    }
    return found;
  }

  // Of the lines of pixels that `count` patches from `first` on reach, and no earlier one does.
  Lookahead lookahead(int64_t side, const Grid& grid, int64_t first, int64_t count) const {
    const auto lines_before = [&](int64_t patch) -> int64_t {
      if (patch == 0) return 0;
      const auto [image, row] =
          std::div((std::min(patch, grid.count) - 1) / grid.across, grid.down);
      return (image * height) + std::clamp<int64_t>((row * kTargets) - padding_y + side, 0, height);
    };
    const int64_t begin = lines_before(first);
    return {data + (begin * width * stride), stride, (lines_before(first + count) - begin) * width,
            channels};
  }

  Number* data;
  int64_t height, width, channels;
  // From one pixel to the next.
  int64_t stride;
  int64_t padding_y = 0, padding_x = 0;
};

// Each of `count` patches from `first` on becomes a row of the points.
template <size_t kSide, Line<kSources> (*transform)(const Line<kSide>&)>
void read_patches(const Images<const float>& images, const Grid& grid, int64_t first, int64_t count,
                  const Points points) {
  thread_local Scratch zeros;  // Never written.
  const int64_t two_patches_on = 2 * kTargets * images.stride;
  const float* outside = zeros.take(images.channels);
  for (int64_t row = 0; row < count; ++row) {
    const auto pixels = images.pixels<kSide>(grid, first + row, outside);
    along(images.channels, [&](auto part) __attribute__((always_inline)) {
      both_ways(
          transform,
          [&](size_t i) {
            if ((i % kSide) + kTargets >= kSide)
              __builtin_prefetch(pixels[i] + part.offset + two_patches_on);
            return part.get(pixels[i]);
          },
          [&](int64_t point, Vector x) { store(points.at(point, row) + part.offset, x); });
    });
  }
}

// The other way round. Returns whether all that it wrote is finite.
bool write_patches(const Points points, const Images<float>& images, const Grid& grid,
                   int64_t first, int64_t count) {
  std::array<float, kPanelWidth> outside;
  Vector zero_unless_lost{};
  for (int64_t row = 0; row < count; ++row) {
    const auto pixels = images.pixels<kTargets>(grid, first + row, outside.data());
    along(images.channels, [&](auto part) __attribute__((always_inline)) {
      Vector total{};
      both_ways(
          to_targets, [&](int64_t point) { return part.get(points.at(point, row)); },
          [&](size_t i, Vector y) {
            part.put(pixels[i], y);
            total += y * 0;
          });
      zero_unless_lost += total;
    });
  }
  return across(zero_unless_lost, std::plus<>()) == 0;
}

// A product for each point. The transforms are too quick to wait for memory, so this fetches what
// they will want.
void multiply_points(const Points& left, bool transposes_left, const Points& right, Sizes sizes,
                     const Points& out, bool accumulate, const Lookaheads& wanted) {
  sizes.columns = round_up(sizes.columns, kLanes);
  const int64_t turns = kPoints * turns_in(sizes.rows, sizes.depth, sizes.columns);
  fetched_meanwhile() = {wanted.left.spread_over(turns), wanted.right.spread_over(turns)};
  for (int64_t point = 0; point < kPoints; ++point) {
    multiply_in_cache(transposes_left ? left.matrix(point).transposed() : left.matrix(point),
                      right.matrix(point), sizes, out.at(point), out.row_stride(), accumulate);
  }
}

constexpr int64_t kSourcesAtOnce = 16;

// Into rows of the points from `first` on, for no more targets than a panel has.
void transform_weight(const Weight& weight, int64_t first, int64_t sources, int64_t targets,
                      const Points points) {
  const Panels panels(sources * weight.taps, targets);
  weight.from(first, 0).pack(panels, sources);
  for (int64_t row = 0; row < sources; ++row) {
    along(targets, [&](auto part) __attribute__((always_inline)) {
      const auto get = [&](int64_t tap) {
        const int64_t mirrored = weight.is_forward ? tap : weight.taps - 1 - tap;
        return part.get(panels.at((mirrored * sources) + row, 0));
      };
      both_ways(from_taps, get, [&](int64_t point, Vector x) {
        store(points.at(point, first + row) + part.offset, x);
      });
    });
  }
}

}  // namespace

bool suits_winograd(const Geometry& shape) {
  // As many multiply-adds as it takes to transform one channel of a patch, and one filter.
  constexpr double kOfAChannel = 180;
  constexpr double kOfAFilter = 400;
  const auto is_plain = [](const Axis& axis) {
    return axis.taps == kTaps && axis.stride == 1 && axis.dilation == 1;
  };
  if (!shape.z.is_point() || !is_plain(shape.y) || !is_plain(shape.x) ||
      std::min(shape.inputs, shape.outputs) < kLine)
    return false;
  // The plain way skips the padding.
  const auto terms_along = [](const Axis& axis) {
    double count = 0;
    for (int64_t i = 0; i < axis.output * kTaps; ++i)
      count += axis.input_at(i / kTaps, i % kTaps) >= 0 ? 1 : 0;
    return count;
  };
  const auto patches = static_cast<double>(Grid(shape.batch, shape.y.output, shape.x.output).count);
  const double of_a_patch = kPoints + (kOfAChannel / static_cast<double>(shape.inputs)) +
                            (kOfAChannel / static_cast<double>(shape.outputs));
  return (patches * of_a_patch) + kOfAFilter <
         static_cast<double>(shape.batch) * terms_along(shape.y) * terms_along(shape.x);
}

bool slide_by_winograd(const FloatCall& call, const Geometry& shape, const Weight& weight) {
  constexpr int64_t kMostPatches = 8 * kTileRows;
  // The weight's points are held for about this many pairs of channels at a time.
  constexpr int64_t kMostPairs = 1 << 16;
  // The sources are transformed again for each such block of targets.
  constexpr int64_t kFewestTargets = 128;
  const auto padding = [&](const Axis& axis) {
    return weight.is_forward ? axis.padding : kTaps - 1 - axis.padding;
  };
  const graph::IntSpan from = call.operands[0].dims.last(4);
  const graph::IntSpan to = call.results[0].dims.last(4);
  const Images<const float> source{
      call.in(0),       from[1],         from[2], from[3], pixel_stride(call.operands[0]),
      padding(shape.y), padding(shape.x)};
  const Grid grid(shape.batch, to[1], to[2]);
  const int64_t threads = thread_count(call, shape);
  const int64_t height =
      round_up(parts(grid.count, round_up(parts(grid.count, kMostPatches), threads)), kTileRows);
  const int64_t width =
      even_block(to[3], std::max(kMostPairs / source.channels, kFewestTargets), kPanelWidth);
  const int64_t groups = parts(source.channels, kSourcesAtOnce);
  thread_local std::vector<Scratch> for_weights;
  for_weights.resize(std::max<size_t>(for_weights.size(), width / kPanelWidth));
  std::atomic<bool> is_finite = true;

  for (int64_t start = 0; start < to[3] && is_finite; start += width) {
    const auto column_of = [&](int64_t panel) { return start + (panel * kPanelWidth); };
    const auto targets_of = [&](int64_t panel) {
      return std::min(kPanelWidth, to[3] - column_of(panel));
    };
    std::vector<Points> panels;
    for (int64_t i = 0; i < parts(std::min(width, to[3] - start), kPanelWidth); ++i)
      panels.emplace_back(source.channels, targets_of(i), for_weights[i]);
    call.for_each(std::ssize(panels) * groups, threads > 1, [&](int64_t task) {
      const auto [panel, group] = std::div(task, groups);
      const int64_t first = group * kSourcesAtOnce;
      transform_weight(weight.from(0, column_of(panel)), first,
                       std::min(kSourcesAtOnce, source.channels - first), targets_of(panel),
                       panels[panel]);
    });
    call.for_each(parts(grid.count, height), threads > 1, [&](int64_t task) {
      const int64_t first = task * height;
      const int64_t count = std::min(height, grid.count - first);
      thread_local Scratch for_sources, for_products;
      const Points sources(count, source.channels, for_sources);
      read_patches<kSources, from_sources>(source, grid, first, count, sources);
      for (int64_t panel = 0; panel < std::ssize(panels); ++panel) {
        const Points products(count, targets_of(panel), for_products);
        const Images<float> target{call.out(0) + column_of(panel), to[1], to[2], targets_of(panel),
                                   pixel_stride(call.results[0])};
        const int64_t next = panel + 1 == std::ssize(panels) ? height : 0;
        multiply_points(sources, false, panels[panel], {count, source.channels, target.channels},
                        products, false,
                        {target.lookahead(kTargets, grid, first, count),
                         source.lookahead(kSources, grid, first + count, next)});
        if (!write_patches(products, target, grid, first, count)) is_finite = false;
      }
    });
  }
  return is_finite;
}

void sum_taps_by_winograd(const Geometry& shape, const WeightBlock& block) {
  // It decides the order of the sums, and so must not depend on the block.
  constexpr int64_t kMostPatches = 96;
  const Images<const float> input{block.input,    shape.y.input,      shape.x.input,
                                  block.columns,  shape.input_stride, shape.y.padding,
                                  shape.x.padding};
  const Images<const float> grad{block.grad, shape.y.output, shape.x.output, block.rows,
                                 shape.output_stride};
  const Grid grid(shape.batch, grad.height, grad.width);
  const int64_t depth = even_block(grid.count, kMostPatches);
  thread_local Scratch for_inputs, for_grads, for_sums;
  const Points inputs(depth, block.columns, for_inputs);
  const Points grads(depth, block.rows, for_grads);
  const Points sums(block.rows, block.columns, for_sums);
  for (int64_t first = 0; first < grid.count; first += depth) {
    const int64_t count = std::min(depth, grid.count - first);
    read_patches<kSources, from_sources>(input, grid, first, count, inputs);
    read_patches<kTargets, from_targets>(grad, grid, first, count, grads);
    multiply_points(grads, true, inputs, {block.rows, count, block.columns}, sums, first > 0,
                    {input.lookahead(kSources, grid, first + count, depth),
                     grad.lookahead(kTargets, grid, first + count, depth)});
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    along(block.columns, [&](auto part) __attribute__((always_inline)) {
      both_ways(
          to_taps, [&](int64_t point) { return part.get(sums.at(point, row)); },
          [&](int64_t tap, Vector x) { part.put(block.of_tap(tap) + (row * block.columns), x); });
    });
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
