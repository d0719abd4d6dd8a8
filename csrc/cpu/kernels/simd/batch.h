// The products of one call, and how threads share them.
#pragma once

#include <numeric>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

class Batch {
 public:
  // Some rows and columns of product `index`.
  struct Part {
    int64_t index, row, column;
    Sizes sizes;
  };

  explicit Batch(const FloatCall& call)
      : call_(call),
        given_(MatmulParameters::decode(call.parameters)),
        dims_(call.results[0].dims.first(call.results[0].dims.size() - 2)),
        sizes_{call.results[0].dims[dims_.size()], given_.depth, call.results[0].dims.back()} {}

  Sizes sizes() const { return sizes_; }
  int64_t count() const { return graph::product(dims_); }

  template <class Element>
  MatrixOf<Element> left(const Part& part) const {
    return matrix<Element>(call_.operands[0], given_.left_strides, part.index).from(part.row, 0);
  }
  template <class Element>
  MatrixOf<Element> right(const Part& part) const {
    return matrix<Element>(call_.operands[1], given_.right_strides, part.index)
        .from(0, part.column);
  }
  template <class Element>
  Element* out(const Part& part) const {
    return reinterpret_cast<Element*>(call_.results[0].data) +
           (((part.index * sizes_.rows) + part.row) * sizes_.columns) + part.column;
  }

  // Cuts fall between tiles of that size.
  template <class Visit>
  void for_each_part(int64_t tile_rows, int64_t tile_columns, const Visit& visit) const {
    const int64_t threads =
        call_.thread_count(call_.results[0].size() * sizes_.depth / kTermsPerElement);
    const int64_t cuts = threads / std::gcd(threads, count());
    const int64_t row_cuts = cuts_of_rows(cuts);
    const int64_t height = round_up(parts(sizes_.rows, row_cuts), tile_rows);
    const int64_t width = round_up(parts(sizes_.columns, cuts / row_cuts), tile_columns);
    const int64_t across = parts(sizes_.columns, width);
    const int64_t down = parts(sizes_.rows, height);
    call_.for_each(count() * down * across, threads > 1, [&](int64_t task) {
      const int64_t row = task / across % down * height;
      const int64_t column = task % across * width;
      visit(Part{task / (down * across),
                 row,
                 column,
                 {std::min(height, sizes_.rows - row), sizes_.depth,
                  std::min(width, sizes_.columns - column)}});
    });
  }

 private:
  // The strides are those of the batch's dims and then the matrix's own two.
  template <class Element>
  MatrixOf<Element> matrix(const Array& array, graph::IntSpan strides, int64_t index) const {
    const auto* data = reinterpret_cast<const Element*>(array.data);
    for (size_t dim = dims_.size(); dim-- > 1; index /= dims_[dim])
      data += (index % dims_[dim]) * strides[dim];
    return {data + (index * strides.front()), strides[dims_.size()], strides.back()};
  }

  // Into how many parts to cut the rows, if there are that many in all. A part reads all of its
  // rows of the left and its columns of the right, and so should be square.
  int64_t cuts_of_rows(int64_t total) const {
    const auto edges = [&](int64_t cuts) {
      return (sizes_.rows / cuts) + (sizes_.columns * cuts / total);
    };
    int64_t best = 1;
    for (int64_t cuts = 2; cuts <= total; ++cuts) {
      if (total % cuts == 0 && edges(cuts) <= edges(best)) best = cuts;
    }
    return best;
  }

  const FloatCall& call_;
  MatmulParameters given_;
  graph::IntSpan dims_;
  Sizes sizes_;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
