#include "cpu/evaluator/reduction.h"

#include <algorithm>
#include <complex>
#include <ranges>

#include "cpu/evaluator/elementwise.h"

namespace lockstep::cpu::evaluator {
namespace {

using kernels::kFoldLanes;

constexpr int64_t kBlockTerms = 1024 * kFoldLanes;
// How many results are worked on side by side.
constexpr int64_t kFewestAcross = 4;
constexpr int64_t kMostResults = 256;
constexpr int64_t kBytesOfLanes = kFoldLanes * kMostResults * sizeof(std::complex<double>) * 2;

class Reduction {
 public:
  // The last array takes each block's totals, and the others are leaves. `order` has all dims.
  Reduction(const Processor& processor, const Formula& formula, std::span<const Strided> arrays,
            IntSpan order, IntSpan kept, const graph::op::Reduce& how, const kernels::Folds& folds)
      : processor_(processor),
        formula_(formula),
        arrays_(arrays),
        folds_(folds),
        combine_(processor.loops.combine(how.combiner, folds.dtype)),
        store_(processor.loops.convert(folds.dtype, arrays.back().dtype)),
        grid_(axes_of(arrays, arrays.back().dims, kept, 1)),
        results_(take(grid_, grid_.size() - 1)),
        term_rows_(axes_of(arrays, arrays.back().dims, how.dims, 1)),
        term_count_(Cursor::places(term_rows_)),
        terms_(take(term_rows_, term_rows_.size() - 1)) {
    auto moving = std::views::reverse(order) |
                  std::views::filter([&](int64_t dim) { return arrays.back().dims[dim] > 1; });
    const bool results_are_inner = !moving.empty() && std::ranges::count(kept, moving.front()) > 0;
    is_across_ =
        results_.size >= kFewestAcross && (results_are_inner || terms_.size < 2 * kFoldLanes);
    const int64_t most = formula.tile_size();
    if (is_across_) {
      // Whole rows are read the fastest, but each thread needs some columns.
      const int64_t share = (results_.size / processor.threads_for(arrays.back().size())) + 1;
      const int64_t fitting = std::min(most, kBytesOfLanes / kFoldLanes / byte_size(folds.dtype));
      results_at_once_ = std::min(
          results_.size, results_are_inner ? std::clamp(share, kMostResults, fitting) : most / 16);
      terms_at_once_ = suits_single_rows(terms_, results_, results_at_once_)
                           ? 1
                           : std::min(terms_.size, most / results_at_once_);
    } else {
      terms_at_once_ = std::min(terms_.size, most);
      results_at_once_ = std::min({results_.size, most / terms_at_once_, kMostResults});
    }
    const int64_t result_count = Cursor::places(grid_) * results_.size;
    Axis blocks{(term_count_ + kBlockTerms - 1) / kBlockTerms, Words(arrays.size())};
    blocks.strides.back() = result_count;
    grid_.insert(grid_.begin(), std::move(blocks));
    grid_.push_back(results_.in_pieces(results_at_once_));
  }

  void run() const {
    processor_.for_each_share(Cursor::places(grid_), arrays_.back().size(),
                              [this](int64_t first, int64_t last) { run(first, last); });
  }

 private:
  void run(int64_t first, int64_t last) const {
    TileComputer computer(processor_.loops, formula_, arrays_.first(arrays_.size() - 1),
                          is_across_ ? terms_ : results_, is_across_ ? results_ : terms_,
                          results_at_once_ * terms_at_once_);
    alignas(64) std::array<std::byte, kBytesOfLanes> lanes;
    const int64_t lanes_used = is_across_ ? std::min(kFoldLanes, term_count_) : kFoldLanes;
    const Strided& totals = arrays_.back();
    const int64_t total_bytes = byte_size(totals.dtype);
    Cursor row(term_rows_, arrays_.size());
    Words offsets(arrays_.size());
    for (Cursor at(grid_, arrays_.size(), first); first < last; ++first, at.advance()) {
      const int64_t count = results_.piece_length(at.index().back(), results_at_once_);
      folds_.start(lanes.data(), lanes_used * count);
      int64_t term = at.index().front() * kBlockTerms;
      const int64_t end = std::min(term + kBlockTerms, term_count_);
      row.seek(term / terms_.size);
      for (int64_t column = term % terms_.size; term < end;) {
        const int64_t length = std::min({terms_.size - column, end - term, terms_at_once_});
        for (size_t i = 0; i < offsets.size(); ++i)
          offsets[i] = at.offsets()[i] + row.offsets()[i] + (column * terms_.strides[i]);
        if (is_across_) {
          folds_.across(lanes.data(), computer.compute(offsets, length, count), count, length,
                        term % kFoldLanes);
        } else {
          const std::byte* const tile = computer.compute(offsets, count, length);
          folds_.along(lanes.data(), tile, count, length, term % kFoldLanes, computer.take_ahead());
        }
        term += length;
        column += length;
        if (column < terms_.size) continue;
        column = 0;
        row.advance();
      }
      finish(lanes.data(), lanes_used, count);
      store_(totals.base + (at.offsets().back() * total_bytes), lanes.data(), nullptr, nullptr,
             count);
    }
  }

  void finish(std::byte* lanes, int64_t used, int64_t count) const {
    if (!is_across_) {
      folds_.finish_along(lanes, count);
      return;
    }
    for (int64_t half = kFoldLanes / 2; half > 0; used = std::min(used, half), half /= 2) {
      if (used > half) {
        combine_(lanes, lanes, lanes + (half * count * byte_size(folds_.dtype)), nullptr,
                 (used - half) * count);
      }
    }
  }

  const Processor& processor_;
  const Formula& formula_;
  std::span<const Strided> arrays_;
  const kernels::Folds& folds_;
  kernels::Loop combine_;
  kernels::Loop store_;
  // Over the blocks, and then the results, the innermost of them in pieces.
  Axes grid_;
  Axis results_;
  Axes term_rows_;
  int64_t term_count_;
  Axis terms_;
  // Whether a tile's rows run over results, and else they run over terms.
  bool is_across_;
  int64_t results_at_once_;
  int64_t terms_at_once_;
};

// The terms are taken in the order of `how.dims`, which may be any.
Strided reduce_in_order(const Processor& processor, const Formula& formula, Arrays& leaves,
                        IntSpan dims, IntSpan order, const graph::op::Reduce& how,
                        graph::Shape shape) {
  Words kept(order.begin(), order.end());
  std::erase_if(kept, [&](int64_t dim) { return std::ranges::count(how.dims, dim) > 0; });
  const int64_t terms = graph::product(dims) / shape.size();
  // Short sums need their innermost results side by side, which a picture's colours are too few
  // for.
  if (terms < 2 * kFoldLanes && kept.size() > 1 && dims[kept.end()[-2]] >= kFoldLanes &&
      dims[kept.back()] < kFewestAcross &&
      axes_of(leaves, dims, kept, 1).back().size < kFewestAcross)
    std::swap(kept.back(), kept.end()[-2]);
  Words result_order;
  for (const int64_t dim : kept)
    result_order.push_back(
        dim - std::ranges::count_if(how.dims, [&](int64_t each) { return each < dim; }));
  Strided result = Strided::allocate(shape.dtype(), shape.dims(), result_order);
  Strided totals{result.dtype, dims, Words(dims.size()), result.base};
  for (size_t i = 0; i < kept.size(); ++i)
    totals.strides[kept[i]] = result.strides[result_order[i]];

  const kernels::Folds folds = processor.loops.folds(how.combiner, shape.dtype());
  const int64_t blocks = (terms + kBlockTerms - 1) / kBlockTerms;
  const int64_t block_bytes = shape.size() * byte_size(folds.dtype);
  runtime::Memory partial;
  if (blocks > 1) {
    partial = runtime::Memory::on_host(blocks * block_bytes);
    totals.dtype = folds.dtype;
    totals.base = partial.host_data();
  }
  std::byte* const first = totals.base;
  leaves.push_back(std::move(totals));
  Reduction(processor, formula, leaves, order, kept, how, folds).run();
  if (blocks > 1) {
    const kernels::Loop combine = processor.loops.combine(how.combiner, folds.dtype);
    for (int64_t block = 1; block < blocks; ++block)
      combine(first, first, first + (block * block_bytes), nullptr, shape.size());
    processor.loops.convert(folds.dtype, result.dtype)(result.base, first, nullptr, nullptr,
                                                       shape.size());
  }
  return result;
}

// Whether neighbours in memory are terms of one result that come far apart in its order.
bool jumps_about(IntSpan dims, IntSpan order, IntSpan reduced) {
  constexpr int64_t kFewestElements = 1 << 12;
  // A few neighbours are quickly stepped over.
  constexpr int64_t kShortestJump = 5;
  const auto moves = [&](int64_t dim) { return dims[dim] > 1; };
  auto in_memory = std::views::reverse(order) | std::views::filter(moves);
  auto in_turn = std::views::reverse(reduced) | std::views::filter(moves);
  return graph::product(dims) >= kFewestElements &&
         std::ranges::binary_search(reduced, in_memory.front()) &&
         in_memory.front() != in_turn.front() && dims[in_memory.front()] >= kShortestJump;
}

}  // namespace

Strided reduce(const Processor& processor, const Formula& formula, Arrays& leaves, IntSpan dims,
               const graph::op::Reduce& how, graph::Shape shape) {
  const Words order = common_order(leaves, dims.size());
  // Integers give the same in any order.
  if (!is_float(real_type(shape.dtype()))) {
    Words as_they_lie = order;
    std::erase_if(as_they_lie,
                  [&](int64_t dim) { return !std::ranges::binary_search(how.dims, dim); });
    return reduce_in_order(processor, formula, leaves, dims, order, {how.combiner, as_they_lie},
                           shape);
  }
  // No copy may be larger than what is held already.
  if (!jumps_about(dims, order, how.dims) || !has_whole(leaves, dims.size()))
    return reduce_in_order(processor, formula, leaves, dims, order, how, shape);
  // A pass turns them in tiles, where the reduction would fetch a line for each term.
  const Words by_rows = row_major_order(dims.size());
  Arrays terms{apply(processor, formula, leaves, shape.dtype(), dims, by_rows)};
  const Formula as_they_are{.widest_bytes = static_cast<uint8_t>(byte_size(shape.dtype()))};
  return reduce_in_order(processor, as_they_are, terms, dims, by_rows, how, shape);
}

}  // namespace lockstep::cpu::evaluator
