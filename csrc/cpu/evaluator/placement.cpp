#include "cpu/evaluator/placement.h"

#include <algorithm>
#include <cstring>

#include "cpu/evaluator/elementwise.h"

namespace lockstep::cpu::evaluator {
namespace {

using kernels::kNowhere;

Words clamped_starts(const Processor& processor, std::span<Strided> starts, IntSpan outer,
                     IntSpan inner) {
  Words numbers(starts.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    const Strided start = as_indices(processor, std::move(starts[i]));
    numbers[i] = std::clamp(*reinterpret_cast<const int64_t*>(start.data()), int64_t{0},
                            outer[i] - inner[i]);
  }
  return numbers;
}

// `count` of them, from `start` on. They are in `room` unless they follow each other already.
const int64_t* in_a_row(const Processor& processor, const Strided& indices, int64_t start,
                        int64_t step, int64_t count, std::vector<int64_t>& room) {
  start += indices.offset;
  if (!indices.is_counter() && (step == 1 || count == 1))
    return reinterpret_cast<const int64_t*>(indices.base) + start;
  room.resize(std::max<size_t>(room.size(), count));
  if (indices.is_counter()) {
    processor.loops.count(room.data(), start, {0, step}, 1, count);
  } else {
    processor.loops.copy(reinterpret_cast<std::byte*>(room.data()), {0, 1},
                         indices.base + (start * sizeof(int64_t)), {0, step}, 1, count,
                         sizeof(int64_t));
  }
  return room.data();
}

// Where some indices point in an array. `first` numbers the first of them among all `total`, in
// their row-major order.
struct Offsets {
  std::span<const int64_t> values;
  int64_t first, total;
};

// Visits them in order, so few at a time that they stay in the cache.
template <class Visit>
void for_each_offsets(const Processor& processor, std::span<Strided> indices, const Strided& x,
                      IntSpan indexed, bool clamps, const Visit& visit) {
  for (Strided& each : indices) {
    if (each.dtype != DType::kI64) each = as_indices(processor, std::move(each));
  }
  const IntSpan dims = indices.front().dims;
  const int64_t total = graph::product(dims);
  Axes rows = axes_of(indices, dims, row_major_order(dims.size()), 1);
  const Axis columns = take(rows, rows.size() - 1);
  const auto fill = [&](int64_t first, std::span<int64_t> rest) {
    std::vector<int64_t> room;
    int64_t column = first % columns.size;
    for (Cursor at(rows, indices.size(), first / columns.size); !rest.empty(); at.advance()) {
      const auto row = rest.first(std::min(columns.size - column, std::ssize(rest)));
      const auto add = [&](size_t part, std::span<int64_t> to) {
        const int64_t dim = indexed[part];
        const int64_t step = columns.strides[part];
        const int64_t start = at.offsets()[part] + (column * step);
        processor.loops.add_steps(
            to, in_a_row(processor, indices[part], start, step, std::ssize(to), room),
            x.dims[dim] - 1, x.strides[dim], clamps);
      };
      // Most are coordinates of the row as a whole.
      row.front() = 0;
      for (size_t part = 0; part < indices.size(); ++part) {
        if (columns.strides[part] == 0) add(part, row.first(1));
      }
      std::ranges::fill(row, int64_t{row.front()});
      for (size_t part = 0; part < indices.size(); ++part) {
        if (columns.strides[part] != 0) add(part, row);
      }
      rest = rest.subspan(row.size());
      column = 0;
    }
  };
  constexpr int64_t kForEachThread = 1 << 15;
  std::vector<int64_t> offsets(std::min(total, kForEachThread * processor.threads_for(total)));
  for (int64_t done = 0; done < total; done += std::ssize(offsets)) {
    const auto some = std::span(offsets).first(std::min(std::ssize(offsets), total - done));
    processor.for_each_share(std::ssize(some), 2 * std::ssize(some),
                             [&](int64_t first, int64_t last) {
                               fill(done + first, some.subspan(first, last - first));
                             });
    visit(Offsets{some, done, total});
  }
}

// What one index selects: runs of adjacent elements, at the places of some axes.
struct Window {
  Window(const Strided& x, IntSpan indexed, size_t index_rank) {
    Words dims = common_order({&x, 1}, x.dims.size());
    std::erase_if(dims, [&](int64_t dim) { return std::ranges::count(indexed, dim) > 0; });
    size_t outer = dims.size();
    for (; outer > 0; --outer) {
      const int64_t dim = dims[outer - 1];
      if (x.dims[dim] != 1 && x.strides[dim] != run) break;
      run *= x.dims[dim];
    }
    axes = axes_of({&x, 1}, x.dims, IntSpan(dims).first(outer), 0);
    for (const int64_t dim : dims) {
      const auto is_earlier = [&](int64_t other) { return other < dim; };
      order.push_back(index_rank + std::ranges::count_if(dims, is_earlier));
    }
    const Words of_indices = row_major_order(index_rank);
    order.insert(order.begin() + static_cast<ptrdiff_t>(outer), of_indices.begin(),
                 of_indices.end());
  }

  // `visit` takes the offset of a run in `x`, and its number among those of all indices. `first`
  // and `last` count only those of `offsets`. Either way the index changes fastest.
  template <class Visit>
  void for_each_run(Offsets offsets, int64_t first, int64_t last, Visit visit) const {
    const int64_t count = std::ssize(offsets.values);
    int64_t place = first / count;
    for (Cursor at(axes, 1, place); place * count < last; ++place, at.advance()) {
      const int64_t start = at.offsets().front();
      const int64_t number = (place * offsets.total) + offsets.first;
      const int64_t end = std::min(count, last - (place * count));
      for (int64_t i = std::max<int64_t>(first - (place * count), 0); i < end; ++i) {
        if (offsets.values[i] != kNowhere) visit(start + offsets.values[i], number + i);
      }
    }
  }

  // The same, but a run of a cache line or more is fetched from `x` while a few before it are
  // visited.
  template <class Visit>
  void fetch_each_run(const Strided& x, Offsets offsets, int64_t first, int64_t last,
                      Visit visit) const {
    constexpr int64_t kLine = 64;
    const int64_t bytes = byte_size(x.dtype);
    const int64_t fetched = std::min(run * bytes, 16 * kLine);
    if (fetched < kLine || Cursor::places(axes) > 1)
      return for_each_run(offsets, first, last, visit);
    const int64_t lead = 2 + (64 * kLine / (fetched + kLine));
    const std::byte* const data = x.data();
    for_each_run(offsets, first, last, [&](int64_t offset, int64_t number) {
      const int64_t next = offsets.values[std::min(number - offsets.first + lead, last - 1)];
      for (int64_t i = 0; i < fetched && next != kNowhere; i += kLine)
        __builtin_prefetch(data + (next * bytes) + i, 0, 2);
      visit(offset, number);
    });
  }

  Axes axes;
  int64_t run = 1;
  // Of the gathered array's dims. The runs then follow each other by their numbers.
  Words order;
};

// Calls `visit` with the bytes of an element and of a run, as constants if that is one element.
template <class Visit>
void with_sizes(int64_t bytes, int64_t run, const Visit& visit) {
  const auto as_both = [&](auto size) { visit(size, size); };
  switch (run == 1 ? bytes : 0) {
    case 1: return as_both(std::integral_constant<int64_t, 1>());
    case 2: return as_both(std::integral_constant<int64_t, 2>());
    case 4: return as_both(std::integral_constant<int64_t, 4>());
    case 8: return as_both(std::integral_constant<int64_t, 8>());
    default: return visit(bytes, run * bytes);
  }
}

// Combines the `updates` that belong to `offsets` into `x`, or else overwrites with them.
void scatter_at(const Processor& processor, const Strided& x, const Window& window,
                const Offsets& offsets, const Strided& updates,
                std::optional<graph::Combiner> combiner) {
  const int64_t bytes = byte_size(x.dtype);
  const int64_t count = std::ssize(offsets.values);
  const std::byte* const from = updates.data();
  std::byte* const to = x.data();
  // Indices may repeat, so threads share out only the places of the window.
  const auto share_out = [&](const auto& work) {
    const int64_t places = Cursor::places(window.axes);
    processor.for_each_share(places, places * count * window.run, work);
  };
  const auto update_with = [&](auto element_bytes, auto run_bytes, auto update) {
    share_out([&](int64_t first, int64_t last) {
      window.fetch_each_run(x, offsets, first * count, last * count,
                            [=](int64_t offset, int64_t number) {
                              update(to + (offset * element_bytes), from + (number * run_bytes));
                            });
    });
  };
  if (combiner && window.run == 1) {
    const kernels::ScatterLoop loop = processor.loops.scatter(*combiner, x.dtype);
    share_out([&](int64_t first, int64_t last) {
      for (Cursor at(window.axes, 1, first); first < last; ++first, at.advance()) {
        loop(to + (at.offsets().front() * bytes),
             from + (((first * offsets.total) + offsets.first) * bytes), offsets.values.data(),
             count);
      }
    });
  } else if (combiner) {
    update_with(
        bytes, window.run * bytes,
        [combine = processor.loops.combine(*combiner, x.dtype), run = window.run](
            std::byte* old, const std::byte* more) { combine(old, old, more, nullptr, run); });
  } else {
    with_sizes(bytes, window.run, [&](auto element_bytes, auto run_bytes) {
      update_with(element_bytes, run_bytes, [=](std::byte* old, const std::byte* update) {
        std::memcpy(old, update, run_bytes);
      });
    });
  }
}

// In the order in which it lies, if it is spare.
Strided updatable(const Processor& processor, Strided x) {
  if (x.is_spare()) return x;
  return writable(processor, std::move(x));
}

}  // namespace

Strided pad(const Processor& processor, const Strided& x, const Strided& fill, IntSpan dims,
            IntSpan low) {
  Strided result = Strided::allocate(x.dtype, dims, common_order({&x, 1}, dims.size()));
  copy(processor, fill, result);
  // A negative padding crops.
  Words from(dims.size());
  Words to(dims.size());
  Words sizes(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) {
    from[i] = std::max<int64_t>(-low[i], 0);
    to[i] = std::max<int64_t>(low[i], 0);
    sizes[i] = std::max<int64_t>(std::min(x.dims[i] - from[i], dims[i] - to[i]), 0);
  }
  copy(processor, slice(x, sizes, from), slice(result, sizes, to));
  return result;
}

Strided dynamic_slice(const Processor& processor, Strided x, IntSpan dims,
                      std::span<Strided> starts) {
  const Words numbers = clamped_starts(processor, starts, x.dims, dims);
  return slice(std::move(x), dims, numbers);
}

Strided strided_view(const Processor& processor, Strided x, Strided first_row,
                     const graph::op::Strided& how, IntSpan dims) {
  first_row = as_indices(processor, std::move(first_row));
  x = row_major(processor, std::move(x));
  x.offset += *reinterpret_cast<const int64_t*>(first_row.data()) * how.row_length;
  x.dims = dims;
  x.strides.assign(how.strides.begin(), how.strides.end());
  return x;
}

Strided dynamic_update_slice(const Processor& processor, Strided x, const Strided& update,
                             std::span<Strided> starts) {
  const Words numbers = clamped_starts(processor, starts, x.dims, update.dims);
  Strided result = updatable(processor, std::move(x));
  copy(processor, update, slice(result, update.dims, numbers));
  return result;
}

Strided gather(const Processor& processor, Strided x, std::span<Strided> indices, IntSpan dims,
               IntSpan indexed) {
  if (x.is_counter()) x = row_major(processor, std::move(x));
  const Window window(x, indexed, indices.front().dims.size() - 1);
  Strided result = Strided::allocate(x.dtype, dims, window.order);
  const int64_t bytes = byte_size(x.dtype);
  const std::byte* const from = x.data();
  std::byte* const to = result.data();
  for_each_offsets(processor, indices, x, indexed, true, [&](const Offsets& offsets) {
    const int64_t runs = Cursor::places(window.axes) * std::ssize(offsets.values);
    with_sizes(bytes, window.run, [&](auto element_bytes, auto run_bytes) {
      processor.for_each_share(runs, runs * window.run, [&](int64_t first, int64_t last) {
        window.fetch_each_run(x, offsets, first, last, [=](int64_t offset, int64_t number) {
          std::memcpy(to + (number * run_bytes), from + (offset * element_bytes), run_bytes);
        });
      });
    });
  });
  return result;
}

Strided scatter(const Processor& processor, Strided x, std::span<Strided> indices, Strided updates,
                const graph::op::Scatter& how) {
  const size_t index_rank = indices.front().dims.size() - 1;
  // One that has no order of its own, as zeros have not, takes that of its updates.
  if (x.repeats_elements() && how.dims.size() == 1 && index_rank == 1) {
    const int64_t indexed = how.dims.front();
    Words order = common_order({&updates, 1}, x.dims.size());
    for (int64_t& dim : order) dim = dim == 0 ? indexed : dim - (dim <= indexed ? 1 : 0);
    x = dense(processor, std::move(x), order);
  }
  Strided result = updatable(processor, std::move(x));
  const Window window(result, how.dims, index_rank);
  updates = dense(processor, std::move(updates), window.order);
  for_each_offsets(processor, indices, result, how.dims, false, [&](const Offsets& offsets) {
    scatter_at(processor, result, window, offsets, updates, how.combiner);
  });
  return result;
}

void copy_out_small_views(const Processor& processor, std::span<Strided> operands,
                          std::span<Strided> values) {
  // Looking at a value takes as long as copying that many bytes.
  constexpr int64_t kLook = 32;
  const std::shared_ptr<Block>& block = operands.front().block;
  if (block.use_count() < 2 || block->bytes < kLook * std::ssize(values)) return;
  std::vector<Strided*> views;
  int64_t bytes = 0;
  for (const std::span<Strided> others : {operands.subspan(1), values}) {
    for (Strided& other : others) {
      if (other.block == block)
        bytes += views.emplace_back(&other)->size() * byte_size(other.dtype);
    }
  }
  if (bytes >= block->bytes || block.use_count() != 1 + std::ssize(views)) return;
  for (Strided* view : views) *view = writable(processor, std::move(*view));
}

}  // namespace lockstep::cpu::evaluator
