// Numbers, lists and plain structs as 64-bit words, which is how a node carries its attributes.
#pragma once

#include <bit>
#include <chrono>
#include <cstdint>
#include <optional>
#include <ranges>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

namespace lockstep::encoding {

// References to all fields of a struct. The compiler lists them, so none can be left out of a key.
template <class Struct>
auto fields_of(Struct& whole) {
  using Plain = std::remove_const_t<Struct>;
  if constexpr (requires { Plain{{}, {}, {}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e, f, g] = whole;
    return std::tie(a, b, c, d, e, f, g);
  } else if constexpr (requires { Plain{{}, {}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e, f] = whole;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (requires { Plain{{}, {}, {}, {}, {}}; }) {
    auto& [a, b, c, d, e] = whole;
    return std::tie(a, b, c, d, e);
  } else if constexpr (requires { Plain{{}, {}, {}, {}}; }) {
    auto& [a, b, c, d] = whole;
    return std::tie(a, b, c, d);
  } else if constexpr (requires { Plain{{}, {}, {}}; }) {
    auto& [a, b, c] = whole;
    return std::tie(a, b, c);
  } else if constexpr (requires { Plain{{}, {}}; }) {
    auto& [a, b] = whole;
    return std::tie(a, b);
  } else if constexpr (!std::is_empty_v<Plain>) {
    auto& [a] = whole;
    return std::tie(a);
  } else {
    return std::tie();
  }
}

template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;

// A list is its length and then its items. A pointer is its address, so it must be to something
// with static storage.
template <class Words = std::vector<int64_t>>
class Writer {
 public:
  template <class... Items>
  void put(const Items&... items) {
    (put_one(items), ...);
  }

  Words words;

 private:
  template <class T>
  void put_one(const T& item) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      words.push_back(static_cast<int64_t>(item));
    } else if constexpr (std::is_pointer_v<T> || std::is_same_v<T, double>) {
      words.push_back(std::bit_cast<int64_t>(item));
    } else if constexpr (std::is_same_v<T, std::chrono::milliseconds>) {
      put(item.count());
    } else if constexpr (Optional<T>) {
      put(item.has_value());
      if (item) put(*item);
    } else if constexpr (std::ranges::sized_range<T>) {
      put(std::ranges::size(item));
      for (const typename T::value_type each : item) put(each);
    } else {
      std::apply([this](const auto&... fields) { this->put(fields...); }, fields_of(item));
    }
  }
};

// A span that it returns points into the words.
class Reader {
 public:
  explicit Reader(std::span<const int64_t> words) : next_(words.data()) {}

  template <class T = int64_t>
  T take() {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      return static_cast<T>(*next_++);
    } else if constexpr (std::is_pointer_v<T> || std::is_same_v<T, double>) {
      return std::bit_cast<T>(*next_++);
    } else if constexpr (std::is_same_v<T, std::chrono::milliseconds>) {
      return T(take());
    } else if constexpr (Optional<T>) {
      return take<bool>() ? T(take<typename T::value_type>()) : T();
    } else if constexpr (std::is_same_v<T, std::span<const int64_t>>) {
      const auto count = take<size_t>();
      next_ += count;
      return {next_ - count, count};
    } else if constexpr (std::ranges::sized_range<T>) {
      T items;
      const auto count = take<size_t>();
      items.reserve(count);
      for (size_t i = 0; i < count; ++i) items.push_back(take<typename T::value_type>());
      return items;
    } else {
      T whole{};
      std::apply(
          [this]<class... Field>(Field&... fields) { ((fields = this->take<Field>()), ...); },
          fields_of(whole));
      return whole;
    }
  }

 private:
  const int64_t* next_;
};

template <class Words = std::vector<int64_t>, class T>
Words encode(const T& item) {
  Writer<Words> writer;
  writer.put(item);
  return std::move(writer.words);
}

template <class T>
T decode(std::span<const int64_t> words) {
  return Reader(words).take<T>();
}

}  // namespace lockstep::encoding
