#include "cluster/wire.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "core/check.h"
#include "core/checksum.h"

namespace halfbyte {
namespace {

/// Raise it with any change to a value that travels.
constexpr std::uint32_t kVersion = 1;
constexpr std::size_t kChecksumBytes = Checksum::kDigits;

Bytes checksum_of(ByteView bytes) {
  Checksum checksum;
  checksum.add(bytes);
  const std::string text = checksum.text();
  const ByteView digits = std::as_bytes(std::span(text));
  return {digits.begin(), digits.end()};
}

/// Faulting in small pages takes longer than filling them.
void prefer_huge_pages(void* data, std::size_t count) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, count) != nullptr)
    madvise(data, count / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

Encoder::Encoder() { put(kVersion); }

void Encoder::append(const void* data, std::size_t count) {
  const auto* first = static_cast<const std::byte*>(data);
  bytes_.insert(bytes_.end(), first, first + count);
}

void Encoder::reserve(std::size_t count) {
  bytes_.reserve(bytes_.size() + count + kChecksumBytes);
  prefer_huge_pages(bytes_.data(), bytes_.capacity());
}

Bytes Encoder::seal() {
  const Bytes checksum = checksum_of(bytes_);
  append(checksum.data(), checksum.size());
  return std::exchange(*this, {}).bytes_;
}

Bytes encode_each(std::span<const ByteView> views) {
  std::size_t count = 0;
  for (const ByteView view : views) count += sizeof(Index) + view.size();
  Encoder encoder;
  encoder.reserve(count);
  for (const ByteView view : views) encoder.put(view);
  return encoder.seal();
}

Decoder::Decoder(ByteView message) : rest_(message) {
  if (message.size() < kChecksumBytes) fail("is cut short");
  rest_ = message.first(message.size() - kChecksumBytes);
  if (!std::ranges::equal(checksum_of(rest_), message.last(kChecksumBytes)))
    fail("does not match its checksum");
  if (get<std::uint32_t>() != kVersion) fail("is from another release of Halfbyte");
}

ByteView Decoder::take(Index count, Index size) {
  if (count < 0 || count > std::ssize(rest_) / size) fail("is cut short");
  const ByteView bytes = rest_.first(count * size);
  rest_ = rest_.subspan(bytes.size());
  return bytes;
}

void Decoder::fail(const char* fault) { throw std::runtime_error(concat("a message ", fault)); }

}  // namespace halfbyte
