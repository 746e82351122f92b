#include "backend/arena.h"

#include <algorithm>
#include <iomanip>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr Index kAlignment = 256;
constexpr Index kRowMultiple = 8;
constexpr Index kMostBytes = Index{1} << 50;

}  // namespace

Index Arena::measure(const Layout& layout) {
  Arena arena;
  layout(arena);
  return arena.used_;
}

void Arena::build(Backend& backend, const Layout& layout, const std::string& purpose,
                  const std::string& mend) {
  clear();
  const Index bytes = measure(layout);
  const Index available = backend.free_bytes();
  if (bytes > available) {
    refuse("no room for ", purpose, ": that takes ", show_bytes(bytes), ", and ", backend.description(),
           " has ", show_bytes(available), " free; ", mend);
  }
  base_ = static_cast<std::byte*>(backend.allocate(std::max(bytes, kAlignment)));
  backend_ = &backend;
  layout(*this);
}

void Arena::build_pair(Backend& backend, Arena& device, Arena& host,
                       const std::function<void(Arena&, Arena&)>& layout, const std::string& purpose,
                       const std::string& mend) {
  host.clear();
  const Index host_bytes = measure([&](Arena& arena) {
    Arena other;
    layout(other, arena);
  });
  if (host_bytes > 0) host.base_ = static_cast<std::byte*>(backend.allocate_on_host(host_bytes));
  host.backend_ = &backend;
  const auto both = [&](Arena& arena) {
    host.used_ = 0;
    host.buffers_.clear();
    layout(arena, host);
  };
  device.build(backend, both, purpose, mend);
}

void Arena::place(std::span<std::byte> memory, const Layout& layout) {
  clear();
  base_ = memory.data();
  layout(*this);
  ensure(used_ <= std::ssize(memory), "a layout is larger than the memory that it was given");
}

void Arena::clear() {
  if (base_ != nullptr && backend_ != nullptr) backend_->release(base_);
  backend_ = nullptr;
  base_ = nullptr;
  used_ = 0;
  buffers_.clear();
}

Tensor Arena::take(std::string name, DType dtype, Index rows, Index cols) {
  require(rows <= (kMostBytes - used_) / std::max<Index>(cols * size_of(dtype), 1), name, " of ", rows, " x ",
          cols, " is beyond any device's memory");
  const Tensor tensor = dense(base_ == nullptr ? nullptr : base_ + used_, dtype, rows, cols);
  used_ += round_up(tensor.bytes(), kAlignment);
  buffers_.push_back({std::move(name), tensor});
  return tensor;
}

Tensor Arena::take_rows(std::string name, DType dtype, Index rows, Index cols) {
  take(std::move(name), dtype, rows, round_up(cols, kRowMultiple));
  buffers_.back().tensor.cols = cols;
  return buffers_.back().tensor;
}

Matrix Arena::take_matrix(const std::string& name, Format format, Index experts, Index rows, Index cols) {
  Matrix matrix{format, experts, rows, cols};
  matrix.data = take(name, DType::kU8, experts, matrix.expert_bytes()).data;
  if (format == Format::kNvfp4) {
    matrix.outer = take(name + ".outer", DType::kF32, experts, matrix.scale_rows()).row<float>();
  }
  return matrix;
}

void Arena::overlay(std::initializer_list<std::function<void()>> phases) {
  const Index start = used_;
  Index end = start;
  for (const auto& phase : phases) {
    used_ = start;
    phase();
    end = std::max(end, used_);
  }
  used_ = end;
}

std::string show_bytes(Index bytes) {
  const bool large = bytes >= Index{1} << 30;
  return concat(std::fixed, std::setprecision(1), static_cast<double>(bytes) / (large ? 0x1p30 : 0x1p20),
                large ? " GiB" : " MiB");
}

}  // namespace halfbyte
