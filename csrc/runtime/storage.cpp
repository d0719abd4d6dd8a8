#include "runtime/storage.h"

#include <algorithm>

#include "graph/builder.h"
#include "graph/view_positions.h"

namespace lockstep::runtime {
namespace {

using graph::DType;
using graph::Value;
using graph::Values;
using graph::View;

// Each segment is an argument of every program that reads them all.
constexpr size_t kMaxSegments = 2048;

// Those of a buffer that is filled row by row would make a new program of each read.
bool are_few_and_adjacent(std::span<const Segment> segments, const Segment& merged) {
  constexpr size_t kFew = 16;
  int64_t bytes = 0;
  for (const Segment& segment : segments) bytes += segment.value.shape().bytes();
  return segments.size() <= kFew && bytes == merged.value.shape().bytes();
}

bool holds_elements_of(const Segment& segment, DType dtype) {
  return segment.value.dtype() == dtype && segment.begin % byte_size(dtype) == 0;
}

bool lie_within(std::span<const Segment> segments, int64_t begin, int64_t end) {
  return segments.empty() || (segments.front().begin >= begin && segments.back().end() <= end);
}

// A vector of `unit` over [begin, end), which must contain the segments.
Value join(std::span<const Segment> segments, int64_t begin, int64_t end, DType unit) {
  Values parts;
  const auto fill_until = [&](int64_t position) {
    if (position > begin)
      parts.push_back(graph::zeros({unit, {(position - begin) / byte_size(unit)}}));
  };
  for (const Segment& segment : segments) {
    fill_until(segment.begin);
    parts.push_back(reinterpret(flatten(segment.value), unit));
    begin = segment.end();
  }
  fill_until(end);
  return concatenate(parts, 0);
}

// A slice of what is stored may move from step to step, as a batch does through its data.
bool fixes_offsets(const Value& memory) {
  return Storage::keeps_tilings.load(std::memory_order_relaxed) && memory.is_pending();
}

void keep_tiling(const Segment& old, Segment& next) {
  const graph::Tiling* tiling = tiling_of(old.value);
  if (tiling == nullptr || old.begin != next.begin || old.value.size() != next.value.size() ||
      old.value.dtype() != next.value.dtype())
    return;
  next.value = reshape(next.value, old.value.dims());
  if (tiling_of(next.value) != tiling) next.value = tile(next.value, tiling);
}

}  // namespace

Value Storage::read(const View& view) {
  if (marks_.empty()) return read_unmarked(view);
  const Value value = read_unmarked(view);
  const graph::Tiling* given = mark(view);
  return given == nullptr || given == tiling_of(value) ? value : tile(value, given);
}

Value Storage::read_unmarked(const View& view) {
  if (const graph::SparseRows* sparse = sparse_rows(view)) return sparse->whole();
  if (const auto segment = segment_holding(view)) {
    return read_view(segment->value, view.relative_to(segment->begin),
                     fixes_offsets(segment->value));
  }
  const Segments near = overlapping(view.begin(), view.end());
  if (near.empty()) return graph::zeros({view.dtype, view.sizes});
  const Segment merged = merge(view.begin(), view.end(), view.dtype);
  // A loaded checkpoint arrives as bytes, which should be converted once and not in every step.
  const bool is_loaded = near.size() == 1 && near[0].value.dtype() == DType::kU8 &&
                         view.dtype != DType::kBool && near[0].begin == merged.begin &&
                         near[0].end() == merged.end();
  const bool is_as_written = std::ranges::all_of(
      near, [&](const Segment& old) { return holds_elements_of(old, view.dtype); });
  if (is_loaded || (is_as_written && !are_few_and_adjacent(near, merged))) replace(near, merged);
  return read_view(merged.value, view.relative_to(merged.begin));
}

const graph::SparseRows* Storage::sparse_rows(const View& view) const {
  const bool is_table = sparse_ && view.dtype == sparse_->shape.dtype() && view.offset == 0 &&
                        std::ranges::equal(view.sizes, sparse_->shape.dims()) &&
                        view.is_contiguous();
  return is_table ? sparse_.get() : nullptr;
}

bool Storage::write_sparse(const View& view, const Value& value) {
  std::optional<graph::SparseRows> sparse = graph::SparseRows::of(value);
  if (has_been_sparse_ && graph::SparseRows::suits(value.shape()) && is_zeros(value))
    sparse = {.shape = value.shape(), .was_zeroed = true};
  if (!sparse || !is_all(view) || !view.is_contiguous()) return false;
  segments_ = {{0, sparse->whole()}};
  sparse_ = std::make_unique<graph::SparseRows>(*std::move(sparse));
  has_been_sparse_ = true;
  return true;
}

void Storage::write(const View& view, const Value& value) {
  if (write_sparse(view, value)) return;
  const Segments old = overlapping(view.begin(), view.end());
  const bool has_room = !old.empty() || segments_.size() < kMaxSegments;
  if (has_room && lie_within(old, view.begin(), view.end()) && view.is_dense()) {
    replace(old,
            {view.begin(), view.is_contiguous() ? value : transpose(value, view.memory_order())});
    return;
  }
  std::optional<Segment> target = segment_holding(view);
  if (!target) target = merge(0, std::max(bytes_, view.end()), view.dtype);
  const View within = view.relative_to(target->begin);
  // Positions would run across the tiles of a partitioned value.
  Value updated = keeps_tilings ? Value() : scatter_within_view(target->value, within, value);
  if (!updated) updated = write_view(target->value, within, value, fixes_offsets(target->value));
  replace(overlapping(target->begin, target->end()), {target->begin, std::move(updated)});
}

std::optional<Segment> Storage::segment_holding(const View& view) const {
  const int64_t end = view.end();
  const Segments found = overlapping(view.begin(), end);
  if (found.size() == 1 && found[0].begin <= view.begin() && found[0].end() >= end &&
      holds_elements_of(found[0], view.dtype)) {
    return found[0];
  }
  return std::nullopt;
}

Values Storage::read_pieces(const View& view) {
  Values pieces;
  int64_t position = view.begin();
  if (view.is_contiguous()) {
    for (const Segment& segment : overlapping(position, view.end())) {
      if (segment.begin != position || segment.value.dtype() != view.dtype) return {read(view)};
      pieces.push_back(segment.value);
      position = segment.end();
    }
  }
  return position == view.end() ? pieces : Values{read(view)};
}

void Storage::write_pieces(const View& view, std::span<const Value> pieces) {
  if (!view.is_contiguous()) {
    write(view, pieces.front());
    return;
  }
  int64_t offset = view.offset;
  for (const Value& piece : pieces) {
    write({view.dtype, piece.dims(), graph::row_major_strides(piece.dims()), offset}, piece);
    offset += piece.size();
  }
}

bool Storage::is_all(const View& view) const {
  return view.begin() == 0 && view.end() >= bytes_ && view.is_dense();
}

const graph::Tiling* Storage::tiling(const View& view) const {
  if (const graph::Tiling* given = mark(view)) return given;
  const std::optional<Segment> segment = segment_holding(view);
  if (!segment || !view.is_dense() || segment->value.size() != graph::product(view.sizes))
    return nullptr;
  const graph::Ints order = view.memory_order();
  return transposed(
      reshaped(tiling_of(segment->value), segment->value.dims(), graph::pick(view.sizes, order)),
      graph::inverse_permutation(order));
}

const graph::Tiling* Storage::mark(const View& view) const {
  const auto found = std::ranges::find(marks_, encoding::encode(view), &Mark::view);
  return found != marks_.end() ? found->tiling : nullptr;
}

void Storage::set_mark(const View& view, const graph::Tiling* tiling) {
  graph::Ints words = encoding::encode(view);
  std::erase_if(marks_, [&](const Mark& old) { return old.view == words; });
  if (tiling != nullptr) marks_.push_back({std::move(words), tiling});
}

void Storage::reset(Value value) {
  marks_.clear();
  sparse_.reset();
  segments_ = {{0, std::move(value)}};
}

void Storage::resize(int64_t bytes) {
  bytes_ = bytes;
  sparse_.reset();
  std::erase_if(segments_, [&](const Segment& segment) { return segment.begin >= bytes; });
}

void Storage::append_pending(Values& values) const {
  if (sparse_) {
    for (const Value& part : {sparse_->indices, sparse_->rows}) {
      if (part && part.is_pending()) values.push_back(part);
    }
    return;
  }
  for (const Segment& segment : segments_) {
    if (segment.value.is_pending()) values.push_back(segment.value);
  }
}

Storage::Segments Storage::overlapping(int64_t begin, int64_t end) const {
  const auto first = std::ranges::upper_bound(segments_, begin, {}, &Segment::end);
  return {first, std::ranges::lower_bound(first, segments_.end(), end, {}, &Segment::begin)};
}

// One segment of `dtype` that covers at least [begin, end) and splits no existing segment that
// overlaps that range.
Segment Storage::merge(int64_t begin, int64_t end, DType dtype) const {
  const Segments near = overlapping(begin, end);
  const bool same_type =
      std::ranges::all_of(near, [&](const Segment& old) { return holds_elements_of(old, dtype); });
  const int64_t size = byte_size(dtype);
  if (!near.empty()) {
    begin = std::min(begin, near.front().begin);
    end = std::max(end, near.back().end());
  }
  // Rounding outwards can only add bytes that lie outside the range that was asked for.
  begin = begin / size * size;
  end = (end + size - 1) / size * size;
  return {begin, reinterpret(join(near, begin, end, same_type ? dtype : DType::kU8), dtype)};
}

void Storage::replace(Segments old, Segment segment) {
  sparse_.reset();
  const auto first = segments_.begin() + (old.data() - segments_.data());
  if (old.size() == 1) {
    if (keeps_tilings.load(std::memory_order_relaxed)) keep_tiling(*first, segment);
    *first = std::move(segment);
  } else {
    segments_.insert(segments_.erase(first, first + std::ssize(old)), std::move(segment));
  }
}

}  // namespace lockstep::runtime
