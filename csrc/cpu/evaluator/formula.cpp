#include "cpu/evaluator/formula.h"

#include <algorithm>
#include <utility>

#include "heap/scratch.h"

namespace lockstep::cpu::evaluator {

bool suits_single_rows(const Axis& rows, const Axis& columns, int64_t width) {
  constexpr int64_t kLongRow = 96;
  const auto needs_no_packing = [&](int64_t row, int64_t column) {
    return column != 1 || row == 0 || row == width;
  };
  return width >= kLongRow && !std::ranges::equal(rows.strides, columns.strides, needs_no_packing);
}

TileComputer::TileComputer(const kernels::Loops& loops, const Formula& formula,
                           std::span<const Strided> leaves, const Axis& rows, const Axis& columns,
                           int64_t most)
    : loops_(loops), formula_(formula), registers_(formula.register_count + formula.fetched_count) {
  int64_t widest = formula.widest_bytes;
  leaves_.reserve(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    leaves_.push_back(
        {&leaves[i], byte_size(leaves[i].dtype), {rows.strides[i], columns.strides[i]}});
    widest = std::max(widest, leaves_.back().element_bytes);
  }
  // The odd line keeps the registers from sharing sets of the cache.
  register_bytes_ = ((most * widest / heap::kAlignment) + 1) * heap::kAlignment;
  thread_local heap::Scratch<std::byte> scratch;
  // What follows them is for counting in.
  memory_ = scratch.take((registers_.size() + sizeof(int64_t)) * register_bytes_);
  for (size_t i = leaves.size(); i < registers_.size(); ++i) registers_[i].tile = memory_of(i);
}

const std::byte* TileComputer::compute(IntSpan offsets, int64_t height, int64_t width,
                                       std::byte* out) {
  unfetched_out_ = out;
  unfetched_leaf_ = 0;
  tile_size_ = height * width;
  for (size_t i = 0; i < leaves_.size(); ++i) {
    registers_[i].tile = load(i, offsets[i], height, width);
    if (registers_[i].tile == out) unfetched_out_ = nullptr;
  }
  if (formula_.instructions.empty()) return registers_.front().tile;
  const Instruction& last = formula_.instructions.back();
  registers_[last.result] = {out != nullptr ? out : memory_of(last.result), -1};
  if (unfetched_out_ != nullptr) unfetched_out_ += tile_size_ * last.result_bytes;
  for (kernels::Register& each : std::span(registers_).last(formula_.fetched_count))
    each = {take_ahead(), -1};

  const int64_t done = formula_.is_chain() ? loops_.run_chain(formula_.instructions.data(),
                                                              registers_.data(), tile_size_)
                                           : 0;
  if (done < tile_size_) {
    for (const Instruction& each : formula_.instructions)
      each.run_loop(registers_.data(), done, tile_size_ - done);
  }
  return registers_[last.result].tile;
}

std::byte* TileComputer::take_ahead() {
  if (unfetched_out_ != nullptr) return std::exchange(unfetched_out_, nullptr);
  while (unfetched_leaf_ < leaves_.size()) {
    const size_t i = unfetched_leaf_++;
    if (registers_[i].tile != memory_of(i))
      return registers_[i].tile + (tile_size_ * leaves_[i].element_bytes);
  }
  return memory_;
}

std::byte* TileComputer::load(size_t index, int64_t offset, int64_t height, int64_t width) {
  Leaf& leaf = leaves_[index];
  const Strided& array = *leaf.array;
  offset += array.offset;
  const auto [row, column] = leaf.steps;
  const bool is_uniform = column == 0 && (row == 0 || height == 1);
  registers_[index].mask = is_uniform ? 0 : -1;
  if (!array.is_counter() && (column == 1 || width == 1) && (row == width || height == 1))
    return array.base + (offset * leaf.element_bytes);

  std::byte* const tile = memory_of(index);
  if (is_uniform && formula_.is_chain())
    width = std::min(std::exchange(height, 1) * width, kernels::kLongestPiece);
  const bool covers = row == 0 && column == 0 ? height * width <= leaf.height * leaf.width
                                              : width == leaf.width && height <= leaf.height;
  if (covers && offset == leaf.offset) return tile;
  leaf.offset = offset;
  leaf.height = height;
  leaf.width = width;
  if (!array.is_counter()) {
    loops_.copy(tile, {width, 1}, array.base + (offset * leaf.element_bytes), leaf.steps, height,
                width, leaf.element_bytes);
  } else if (array.dtype == DType::kI64 || array.dtype == DType::kU64) {
    loops_.count(reinterpret_cast<int64_t*>(tile), offset, leaf.steps, height, width);
  } else {
    auto* const numbers = reinterpret_cast<int64_t*>(memory_of(registers_.size()));
    loops_.count(numbers, offset, leaf.steps, height, width);
    loops_.convert(DType::kI64, array.dtype)(tile, numbers, nullptr, nullptr, height * width);
  }
  return tile;
}

}  // namespace lockstep::cpu::evaluator
