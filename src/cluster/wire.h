#pragma once

// How values travel between processes: a format version, the value, and a checksum of both. A value is plain
// bytes, a standard container of values, or a struct for which `fields` returns a tuple of references.

#include <cstring>
#include <optional>
#include <ranges>
#include <span>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "core/numeric.h"

namespace halfbyte {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

/// Copied as they lie in memory, so both ends must run the same release.
template <typename T>
concept PlainBytes = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && !std::ranges::view<T> &&
                     !requires(T& value) { fields(value); };

class Encoder {
 public:
  Encoder();

  template <typename T>
  void put(const T& value) {
    if constexpr (PlainBytes<T>) {
      append(&value, sizeof value);
    } else if constexpr (std::ranges::range<T>) {
      put(std::ssize(value));
      if constexpr (PlainBytes<std::ranges::range_value_t<T>>) {
        append(value.data(), std::span(value).size_bytes());
      } else {
        for (const auto& element : value) put(element);
      }
    } else if constexpr (requires { value.has_value(); }) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (requires { value.index(); }) {
      put(value.index());
      std::visit([&](const auto& held) { put(held); }, value);
    } else {
      std::apply([&](const auto&... field) { (put(field), ...); }, fields(const_cast<T&>(value)));
    }
  }

  Index size() const { return std::ssize(bytes_); }
  /// Makes room for `count` more bytes, and for the checksum.
  void reserve(std::size_t count);
  /// Ends the message, and starts another.
  Bytes seal();

 private:
  void append(const void* data, std::size_t count);

  Bytes bytes_;
};

/// Throws std::runtime_error for a message that is damaged, or from another release.
class Decoder {
 public:
  explicit Decoder(ByteView message);

  /// A `ByteView` is read as a view of the message.
  template <typename T>
  void get(T& value) {
    if constexpr (PlainBytes<T>) {
      std::memcpy(&value, take(1, sizeof value).data(), sizeof value);
    } else if constexpr (std::is_same_v<T, ByteView>) {
      value = take(get<Index>(), 1);
    } else if constexpr (std::ranges::range<T>) {
      get_elements(value);
    } else if constexpr (requires { value.has_value(); }) {
      if (get<bool>()) get(value.emplace());
    } else if constexpr (requires { value.index(); }) {
      get_alternative(value, get<std::size_t>());
    } else {
      std::apply([&](auto&... field) { (get(field), ...); }, fields(value));
    }
  }

  template <typename T>
  T get() {
    T value{};
    get(value);
    return value;
  }

  bool is_done() const { return rest_.empty(); }

 private:
  template <typename T>
  void get_elements(T& container) {
    using Element = std::ranges::range_value_t<T>;
    const auto count = get<Index>();
    if constexpr (PlainBytes<Element>) {
      const ByteView bytes = take(count, sizeof(Element));
      container.resize(count);
      if (count > 0) std::memcpy(container.data(), bytes.data(), bytes.size());
    } else {
      for (Index index = 0; index < count; ++index) get(container.emplace_back());
    }
  }

  template <std::size_t kIndex = 0, typename T>
  void get_alternative(T& variant, std::size_t index) {
    if constexpr (kIndex == std::variant_size_v<T>) {
      fail("names an unknown kind of value");
    } else if (index == kIndex) {
      get(variant.template emplace<kIndex>());
    } else {
      get_alternative<kIndex + 1>(variant, index);
    }
  }

  ByteView take(Index count, Index size);
  [[noreturn]] static void fail(const char* fault);

  ByteView rest_;
};

template <typename T>
Bytes encode(const T& value) {
  Encoder encoder;
  encoder.put(value);
  return encoder.seal();
}

/// One view after another, each to be read as a `ByteView`. They are copied just once.
Bytes encode_each(std::span<const ByteView> views);

template <typename T>
T decode(ByteView message) {
  return Decoder(message).get<T>();
}

}  // namespace halfbyte
