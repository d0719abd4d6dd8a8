// Numbers and lists as 64-bit words, which is how a node carries its attributes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::encoding {

class Writer {
 public:
  template <class... Numbers>
  void put(Numbers... numbers) {
    (words.push_back(static_cast<int64_t>(numbers)), ...);
  }

  template <class Items>
  void put_list(const Items& items) {
    put(items.size());
    for (const auto item : items) put(item);
  }

  std::vector<int64_t> words;
};

class Reader {
 public:
  explicit Reader(std::span<const int64_t> words) : next_(words.begin()) {}

  template <class Number = int64_t>
  Number take() {
    return static_cast<Number>(*next_++);
  }

  template <class Items = std::vector<int64_t>>
  Items take_list() {
    Items items;
    const auto count = take<size_t>();
    items.reserve(count);
    for (size_t i = 0; i < count; ++i) items.push_back(take<typename Items::value_type>());
    return items;
  }

 private:
  std::span<const int64_t>::iterator next_;
};

}  // namespace lockstep::encoding
