#include "heap/holes.h"

#include <memory>
#include <utility>

namespace lockstep::heap {
namespace {

std::byte* end_of(Holes::Stretch stretch) { return stretch.data() + stretch.size(); }

}  // namespace

std::byte* Holes::take(size_t bytes) {
  if (const auto fitting = by_size_.lower_bound({bytes, nullptr}); fitting != by_size_.end()) {
    const auto [size, start] = *fitting;
    by_size_.erase(fitting);
    by_start_.erase(start);
    insert(start + bytes, start + size);
    return start;
  }
  return top_.size() < bytes ? nullptr : std::exchange(top_, top_.subspan(bytes)).data();
}

void Holes::put(Stretch freed) {
  std::byte* start = freed.data();
  std::byte* end = end_of(freed);
  const auto after = by_start_.lower_bound(start);
  if (after != by_start_.begin()) {
    if (const auto before = std::prev(after); before->first + before->second == start) {
      start = before->first;
      erase(before);
    }
  }
  if (after != by_start_.end() && after->first == end) {
    end += after->second;
    erase(after);
  }
  if (end == top_.data()) {
    top_ = {start, end_of(top_)};
  } else {
    insert(start, end);
  }
}

void Holes::add(Stretch fresh) {
  const Stretch old = std::exchange(top_, fresh);
  if (!old.empty()) put(old);
}

std::vector<Holes::Stretch> Holes::take_pages(size_t page_bytes) {
  add({});
  by_size_.clear();
  std::vector<Stretch> pages;
  for (const auto& [start, size] : std::exchange(by_start_, {})) {
    void* first = start;
    size_t room = size;
    const bool has_page = std::align(page_bytes, page_bytes, first, room) != nullptr;
    const Stretch whole(static_cast<std::byte*>(first), has_page ? room - (room % page_bytes) : 0);
    insert(start, whole.data());
    insert(end_of(whole), start + size);
    if (has_page) pages.push_back(whole);
  }
  return pages;
}

void Holes::insert(std::byte* start, const std::byte* end) {
  if (start == end) return;
  by_start_.emplace(start, end - start);
  by_size_.emplace(end - start, start);
}

void Holes::erase(ByStart::iterator hole) {
  by_size_.erase({hole->second, hole->first});
  by_start_.erase(hole);
}

}  // namespace lockstep::heap
