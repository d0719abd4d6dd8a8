#include "cpu/evaluator/integer_sort.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace lockstep::cpu::evaluator {
namespace {

struct Entry {
  uint64_t key;
  int64_t origin;
};

void sort_by_insertion(std::span<Entry> entries) {
  for (size_t next = 1; next < entries.size(); ++next) {
    const Entry entry = entries[next];
    size_t place = next;
    for (; place > 0 && entries[place - 1].key > entry.key; --place)
      entries[place] = entries[place - 1];
    entries[place] = entry;
  }
}

// Deals them into buckets that divide the range of their keys evenly, and then sorts each of those.
// Keys that are few or evenly spread need a pass or two. `room` is as long.
void sort_by_buckets(std::span<Entry> entries, std::span<Entry> room) {
  constexpr size_t kFew = 16;
  // The ends of more buckets would not stay in the cache.
  constexpr int kMostBits = 11;
  if (entries.size() <= kFew) return sort_by_insertion(entries);
  uint64_t least = UINT64_MAX;
  uint64_t greatest = 0;
  for (const Entry& entry : entries) {
    least = std::min(least, entry.key);
    greatest = std::max(greatest, entry.key);
  }
  if (least == greatest) return;
  const int bits = std::min<int>(std::bit_width(entries.size()), kMostBits);
  const int shift = std::max<int>(std::bit_width(greatest - least), bits) - bits;
  const auto bucket_of = [&](const Entry& entry) { return (entry.key - least) >> shift; };
  std::vector<size_t> ends(((greatest - least) >> shift) + 1);
  for (const Entry& entry : entries) ++ends[bucket_of(entry)];
  const bool are_all_small = std::ranges::max(ends) <= kFew;
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), size_t{0});
  for (const Entry& entry : entries) room[ends[bucket_of(entry)]++] = entry;
  std::ranges::copy(room, entries.begin());
  if (shift == 0) return;
  if (are_all_small) return sort_by_insertion(entries);
  for (size_t start = 0; const size_t end : ends) {
    sort_by_buckets(entries.subspan(start, end - start), room.subspan(start, end - start));
    start = end;
  }
}

// Of an unsigned type, whatever the elements' is.
template <class Bits>
void sort_as(const Processor& processor, const kernels::Array& x, const graph::op::Sort& how,
             Bits* sorted, int64_t* origins) {
  constexpr Bits kAll = std::numeric_limits<Bits>::max();
  // With those bits flipped, the elements are in the order of unsigned numbers.
  const Bits flipped = (is_signed(x.dtype) ? kAll - (kAll / 2) : 0) ^ (how.descending ? kAll : 0);
  const int64_t length = x.dims[how.dim];
  const int64_t step = graph::product(x.dims.subspan(how.dim + 1));
  const auto* const elements = reinterpret_cast<const Bits*>(x.data);
  processor.for_each_share(x.size() / length, 8 * x.size(), [&](int64_t first, int64_t last) {
    const auto memory = std::make_unique_for_overwrite<Entry[]>(2 * length);
    const std::span entries(memory.get(), length);
    for (int64_t row = first; row < last; ++row) {
      const int64_t start = (row / step * length * step) + (row % step);
      for (int64_t i = 0; i < length; ++i)
        entries[i] = {static_cast<Bits>(elements[start + (i * step)] ^ flipped), i};
      sort_by_buckets(entries, {memory.get() + length, entries.size()});
      for (int64_t i = 0; i < length; ++i) {
        sorted[start + (i * step)] = static_cast<Bits>(entries[i].key ^ flipped);
        origins[start + (i * step)] = entries[i].origin;
      }
    }
  });
}

}  // namespace

void sort_integers(const Processor& processor, const kernels::Array& x, const graph::op::Sort& how,
                   const kernels::Array& sorted, const kernels::Array& origins) {
  const auto sort = [&]<class Bits>(Bits) {
    sort_as(processor, x, how, reinterpret_cast<Bits*>(sorted.data),
            reinterpret_cast<int64_t*>(origins.data));
  };
  switch (byte_size(x.dtype)) {
    case 1: return sort(uint8_t{});
    case 2: return sort(uint16_t{});
    case 4: return sort(uint32_t{});
    default: return sort(uint64_t{});
  }
}

}  // namespace lockstep::cpu::evaluator
