#include "cluster/relay.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

/// About the most that one message carries, and that one round of a collective covers.
constexpr Index kMessageBytes = Index{1} << 28;

/// Takes the leading tensors that make a round.
std::span<const Owned> take_round(std::span<const Owned>& tensors) {
  std::size_t count = 0;
  for (Index bytes = 0; count < tensors.size() && bytes < kMessageBytes; ++count)
    bytes += tensors[count].tensor.bytes();
  return std::exchange(tensors, tensors.subspan(count)).first(count);
}

ByteView view_of(const Tensor& tensor) {
  return {tensor.row<std::byte>(), static_cast<std::size_t>(tensor.bytes())};
}

/// This rank's copies of the tensors that `owner` owns.
Bytes pack(std::span<const Owned> tensors, int owner) {
  std::vector<ByteView> copies;
  for (const Owned& owned : tensors) {
    if (owned.owner == owner) copies.push_back(view_of(owned.tensor));
  }
  return encode_each(copies);
}

ByteView next_copy(Decoder& decoder, const Tensor& tensor) {
  const auto bytes = decoder.get<ByteView>();
  ensure(std::ssize(bytes) == tensor.bytes(), "the trainers' tensors differ in size");
  return bytes;
}

/// Sums in FP32, and rounds once. It goes by short runs, so that each loop vectorizes.
template <typename Element>
void add_copies(const Tensor& tensor, std::span<const ByteView> copies, auto widen, auto narrow) {
  constexpr Index kRun = 1024;
  std::array<float, kRun> sums{};
  for (Index first = 0; first < tensor.size(); first += kRun) {
    const std::span own(tensor.row<Element>() + first, std::min(kRun, tensor.size() - first));
    std::ranges::transform(own, sums.begin(), widen);
    for (const ByteView copy : copies) {
      for (std::size_t index = 0; index < own.size(); ++index) {
        Element value;
        std::memcpy(&value, copy.data() + (first + index) * sizeof value, sizeof value);
        sums[index] += widen(value);
      }
    }
    std::ranges::transform(std::span(sums).first(own.size()), own.begin(), narrow);
  }
}

/// Adds the other ranks' copies to each of the tensors that `rank` owns.
void add_blobs(std::span<const Owned> tensors, Rank rank, const Relay::Incoming& blobs) {
  std::vector<Decoder> others;
  for (const auto& [sender, blob] : blobs) others.emplace_back(blob);
  ensure(std::ssize(others) == rank.count - 1, "a trainer's gradients are missing");
  for (const auto& [tensor, owner] : tensors) {
    if (owner != rank.index) continue;
    std::vector<ByteView> copies;
    for (Decoder& other : others) copies.push_back(next_copy(other, tensor));
    if (tensor.dtype == DType::kBf16) {
      add_copies<std::uint16_t>(
          tensor, copies, [](std::uint16_t bits) { return bf16_to_float(bits); },
          [](float sum) { return float_to_bf16(sum); });
    } else {
      add_copies<float>(tensor, copies, std::identity(), std::identity());
    }
  }
}

}  // namespace

void Relay::wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_met) {
  changed_.notify_all();
  changed_.wait(lock, [&] { return is_closed_ || is_met(); });
  if (is_closed_) throw std::runtime_error("the trainer was closed");
}

void Relay::send(Outgoing blob) {
  std::unique_lock lock(mutex_);
  outgoing_bytes_ += std::ssize(blob.bytes);
  outgoing_.push_back(std::move(blob));
  wait_until(lock, [&] { return outgoing_bytes_ < kMessageBytes; });
}

void Relay::end_round(const std::function<void(const Incoming&)>& read) {
  std::unique_lock lock(mutex_);
  state_ = State::kAwaitsRound;
  wait_until(lock, [&] { return incoming_.has_value(); });
  const Incoming blobs = std::exchange(incoming_, std::nullopt).value_or(Incoming{});
  changed_.notify_all();
  read(blobs);  // With the lock held, which keeps `deliver` from returning.
}

void Relay::set_state(State state) {
  const std::scoped_lock lock(mutex_);
  state_ = state;
  changed_.notify_all();
}

std::pair<Relay::State, std::vector<Relay::Outgoing>> Relay::collect(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [&] { return state_ != State::kWorking || outgoing_bytes_ >= kMessageBytes; });
  outgoing_bytes_ = 0;
  changed_.notify_all();
  return {state_, std::exchange(outgoing_, {})};
}

void Relay::deliver(Incoming blobs) {
  std::unique_lock lock(mutex_);
  ensure(state_ == State::kAwaitsRound, "a round ended that this trainer was not in");
  incoming_ = std::move(blobs);
  state_ = State::kWorking;
  wait_until(lock, [&] { return !incoming_; });
}

void Relay::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

void RelayCollective::reduce(Backend& backend, std::span<const Owned> tensors) {
  ensure(!backend.is_gpu(), "a relay reads tensors where they lie, so they must be the host's");
  while (rank().count > 1 && !tensors.empty()) {
    const std::span<const Owned> round = take_round(tensors);
    for (int owner = 0; owner < rank().count; ++owner) {
      if (owner != rank().index) relay_.send({owner, pack(round, owner)});
    }
    relay_.end_round([&](const Relay::Incoming& blobs) { add_blobs(round, rank(), blobs); });
  }
}

void RelayCollective::broadcast(Backend& backend, std::span<const Owned> tensors) {
  ensure(!backend.is_gpu(), "a relay reads tensors where they lie, so they must be the host's");
  while (rank().count > 1 && !tensors.empty()) {
    const std::span<const Owned> round = take_round(tensors);
    relay_.send({kOtherTrainers, pack(round, rank().index)});
    relay_.end_round([&](const Relay::Incoming& blobs) {
      std::map<int, Decoder> others;
      for (const auto& [sender, blob] : blobs) others.try_emplace(sender, blob);
      for (const auto& [tensor, owner] : round) {
        if (owner != rank().index) upload(backend, tensor.data, next_copy(others.at(owner), tensor));
      }
    });
  }
}

}  // namespace halfbyte
