#include "heap/holes.h"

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

std::vector<Holes::Stretch> Holes::of_at_least(size_t bytes) const {
  std::vector<Stretch> found;
  for (auto hole = by_size_.lower_bound({bytes, nullptr}); hole != by_size_.end(); ++hole)
    found.emplace_back(hole->second, hole->first);
  if (top_.size() >= bytes) found.push_back(top_);
  return found;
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
