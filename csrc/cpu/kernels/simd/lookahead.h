// Fetches the rows that a kernel will read or write next into the L2 cache. It goes a few lines at
// a time, within the products. A dozen at once would take all the buffers through which those get
// their own operands, and stall them for as long as memory takes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

class Lookahead {
 public:
  Lookahead() = default;
  // Of no rows, if either size is not positive.
  template <class Element>
  Lookahead(const Element* first, int64_t stride, int64_t rows, int64_t length)
      : row_(reinterpret_cast<const std::byte*>(first)),
        stride_(stride * int64_t{sizeof(Element)}),
        row_bytes_(length * int64_t{sizeof(Element)}),
        rows_(length > 0 ? rows : 0) {}

  // One that is done after that many calls of `fetch`, unless those set a limit.
  Lookahead spread_over(int64_t turns) const {
    Lookahead paced = *this;
    const int64_t lines = rows_ * ((row_bytes_ + kLineBytes - 1) / kLineBytes);
    paced.pace_ = turns > 1 ? (lines + turns - 1) / turns : lines;
    return paced;
  }

  bool is_done() const { return rows_ <= 0; }

  void fetch(int64_t most_lines = INT64_MAX) {
    for (int64_t lines = std::min(pace_, most_lines); lines > 0 && rows_ > 0; --lines) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      offset_ += kLineBytes;
      if (offset_ < row_bytes_) continue;
      offset_ = 0;
      row_ += stride_;
      --rows_;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;

  const std::byte* row_ = nullptr;
  int64_t stride_ = 0, row_bytes_ = 0, rows_ = 0, offset_ = 0, pace_ = 1;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
