#include "core/checksum.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace halfbyte::test {
namespace {

std::string checksum_in_pieces(std::span<const std::byte> bytes, std::size_t piece) {
  Checksum checksum;
  for (std::size_t first = 0; first < bytes.size(); first += piece)
    checksum.add(bytes.subspan(first, std::min(piece, bytes.size() - first)));
  return checksum.text();
}

// Checkpoints store it, so it can never change. For n bytes of 255 the sums are 255 n and 255 n (n + 1) / 2.
TEST(ChecksumTest, TheLargestBytesGiveTheClosedForm) {
  const std::vector bytes(1'000'000, std::byte{255});
  EXPECT_EQ(checksum_in_pieces(bytes, bytes.size()), "000000000f32fdc0000073f5efcef6e0");
}

TEST(ChecksumTest, PiecesOfAnySizeGiveWhatSingleBytesDo) {
  std::vector<std::byte> bytes(10'000);
  for (std::size_t index = 0; index < bytes.size(); ++index) bytes[index] = std::byte(index * index / 7);
  for (const std::size_t piece : {255, 256, 257, 1000, 10'000})
    EXPECT_EQ(checksum_in_pieces(bytes, piece), checksum_in_pieces(bytes, 1)) << piece;
}

}  // namespace
}  // namespace halfbyte::test
