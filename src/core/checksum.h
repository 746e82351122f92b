#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace halfbyte {

/// Fletcher's two running sums over bytes, modulo 2^64. It finds accidents, not forgeries.
class Checksum {
 public:
  static constexpr std::size_t kDigits = 32;

  void add(std::span<const std::byte> bytes);
  /// `kDigits` hexadecimal digits.
  std::string text() const;

 private:
  std::uint64_t sum_ = 0;
  std::uint64_t sum_of_sums_ = 0;
};

}  // namespace halfbyte
