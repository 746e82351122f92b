#include "core/checksum.h"

#include <array>
#include <iomanip>

#include "core/check.h"

namespace halfbyte {

namespace {

/// A block is this many rows of this many lanes. With so few rows, a lane's two sums fit in 16 bits.
constexpr std::size_t kRows = 16;
constexpr std::size_t kLanes = 16;
constexpr std::size_t kBlock = kRows * kLanes;

}  // namespace

void Checksum::add(std::span<const std::byte> bytes) {
  for (; bytes.size() >= kBlock; bytes = bytes.subspan(kBlock)) {
    std::array<std::uint16_t, kLanes> sums{};
    std::array<std::uint16_t, kLanes> sums_of_sums{};
    for (std::size_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 1  // Unrolled, it would not be vectorized.
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        sums[lane] += std::to_integer<std::uint16_t>(bytes[row * kLanes + lane]);
        sums_of_sums[lane] += sums[lane];
      }
    }
    std::uint32_t sum = 0;
    std::uint32_t weighted = 0;
    for (std::uint32_t lane = 0; lane < kLanes; ++lane) {
      sum += sums[lane];
      weighted += std::uint32_t{kLanes} * sums_of_sums[lane] - lane * sums[lane];
    }
    sum_of_sums_ += sum_ * kBlock + weighted;
    sum_ += sum;
  }
  for (const std::byte byte : bytes) {
    sum_ += std::to_integer<std::uint64_t>(byte);
    sum_of_sums_ += sum_;
  }
}

std::string Checksum::text() const {
  return concat(std::hex, std::setfill('0'), std::setw(kDigits / 2), sum_, std::setw(kDigits / 2),
                sum_of_sums_);
}

}  // namespace halfbyte
