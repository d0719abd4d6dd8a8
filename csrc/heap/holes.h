// The free stretches of a heap. It never touches their memory.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <vector>

namespace lockstep::heap {

class Holes {
 public:
  using Stretch = std::span<std::byte>;

  // The start of the smallest hole that fits, or null. The top comes last, so that a page is first
  // touched only when nothing else will do.
  std::byte* take(size_t bytes);
  // It joins the holes that it touches.
  void put(Stretch freed);
  // New memory, which becomes the top or extends it.
  void add(Stretch fresh);
  // The top is among them.
  std::vector<Stretch> of_at_least(size_t bytes) const;

 private:
  using ByStart = std::map<std::byte*, size_t>;

  void insert(std::byte* start, const std::byte* end);
  void erase(ByStart::iterator hole);

  ByStart by_start_;
  std::set<std::pair<size_t, std::byte*>> by_size_;
  // It is in neither of those.
  Stretch top_;
};

}  // namespace lockstep::heap
