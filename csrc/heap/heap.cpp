#include "heap/heap.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "heap/holes.h"

namespace lockstep::heap {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLeastGrowth = 8 * kHugePage;
// malloc has a quicker way for smaller blocks.
constexpr size_t kSmallestKept = 1024;

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// It lies just before a block's data. That also keeps arrays whose size is a power of two from
// sharing their sets of the cache.
struct Header {
  std::byte* start;
  // 0 for a block of malloc's.
  size_t kept_bytes;
};
static_assert(sizeof(Header) <= alignof(std::max_align_t));

std::atomic<bool> keeps_pages{false};
std::atomic<bool> has_lost_pages{false};

bool is_keeping() { return keeps_pages && !has_lost_pages; }

// Its whole pages, which stay mapped.
void give_back(Holes::Stretch hole) {
  void* first = hole.data();
  size_t bytes = hole.size();
  if (std::align(kHugePage, kHugePage, first, bytes) != nullptr)
    madvise(first, bytes - (bytes % kHugePage), MADV_DONTNEED);
}

class Pages {
 public:
  Pages() {
    pthread_atfork(nullptr, nullptr, [] { has_lost_pages = true; });
  }

  std::byte* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    std::byte* const start = holes_.take(bytes);
    return start != nullptr || !grow(bytes) ? start : holes_.take(bytes);
  }

  void put(Holes::Stretch freed) noexcept try {
    const std::scoped_lock lock(mutex_);
    holes_.put(freed);
  } catch (const std::bad_alloc&) {
    // With no room for its record the hole is lost, but its pages need not be.
    give_back(freed);
  }

  void shrink() {
    const std::scoped_lock lock(mutex_);
    std::ranges::for_each(holes_.of_at_least(kHugePage), give_back);
  }

  size_t free_bytes() {
    const std::scoped_lock lock(mutex_);
    size_t total = 0;
    for (const Holes::Stretch hole : holes_.of_at_least(0)) total += hole.size();
    return total;
  }

 private:
  bool grow(size_t least) {
    const size_t bytes = round_up(least, kLeastGrowth);
    void* const start =
        mmap(end_, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return false;
    madvise(start, bytes, MADV_HUGEPAGE);
    madvise(start, bytes, MADV_DONTFORK);
    // Such a hole was mostly this very value's in the last step, until small ones took a part of
    // it. They would never touch the rest.
    for (const Holes::Stretch hole : holes_.of_at_least(std::max(least / 4, kLeastGrowth))) {
      if (hole.data() + hole.size() != start) give_back(hole);
    }
    holes_.add({static_cast<std::byte*>(start), bytes});
    end_ = static_cast<std::byte*>(start) + bytes;
    grown_ += bytes;
    // What malloc holds free, such as a model that has moved to the device, cannot serve here. Its
    // search takes long, so it is made ever more rarely.
    if (grown_ > trimmed_at_ + (trimmed_at_ / 4)) {
      malloc_trim(0);
      trimmed_at_ = grown_;
    }
    return true;
  }

  std::mutex mutex_;
  Holes holes_;
  size_t grown_ = 0, trimmed_at_ = 0;
  // Where new pages are asked for: far from all else, so that they follow on.
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only a hint.
  std::byte* end_ = reinterpret_cast<std::byte*>(size_t{1} << 45);
};

// Never freed, since static objects hold blocks.
Pages& pages() {
  static Pages& instance = *new Pages;
  return instance;
}

}  // namespace

// aligned_alloc is several times slower than malloc, and splinters its heap.
void* allocate(size_t bytes) {
  const bool is_kept = bytes >= kSmallestKept && is_keeping();
  const size_t room = round_up(bytes, kAlignment) + kAlignment;
  auto* const start = is_kept ? pages().take(room) : static_cast<std::byte*>(std::malloc(room));
  if (start == nullptr) return nullptr;
  std::byte* const data = start + kAlignment - (reinterpret_cast<uintptr_t>(start) % kAlignment);
  new (data - sizeof(Header)) Header{start, is_kept ? room : 0};
  return data;
}

void release(void* data) noexcept {
  if (data == nullptr || has_lost_pages) return;
  const auto [start, kept_bytes] = static_cast<const Header*>(data)[-1];
  kept_bytes > 0 ? pages().put({start, kept_bytes}) : std::free(start);
}

void keep_pages() { keeps_pages = true; }

void shrink() {
  if (is_keeping()) pages().shrink();
}

size_t free_bytes() { return is_keeping() ? pages().free_bytes() : 0; }

}  // namespace lockstep::heap
