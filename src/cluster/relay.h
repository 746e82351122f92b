#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "backend/collective.h"
#include "cluster/messages.h"

namespace halfbyte {

/// The hatch between a trainer's task, which runs on a thread of its own and may block, and the calls that
/// carry its parcels, which must not wait for another rank.
class Relay {
 public:
  struct Outgoing {
    int addressee = 0;
    Bytes bytes{};
  };

  /// By the sender's rank.
  using Incoming = std::map<int, ByteView>;

  enum class Stance : std::uint8_t { kWorking, kAwaitsRound, kEnded };

  // For the task. Both throw once the relay is closed.

  /// Waits while too much lies uncollected.
  void send(Outgoing parcel);
  /// Waits until every rank has called this, and has `read` read what the others have sent to this one, where
  /// it lies. `read` must not use the relay.
  void end_round(const std::function<void(const Incoming&)>& read);

  // For the calls.

  void set_stance(Stance stance);
  /// Waits, for at most `seconds`, until the task stops working or has much to send.
  std::pair<Stance, std::vector<Outgoing>> collect(double seconds);
  /// Returns when the task has read them.
  void deliver(Incoming parcels);
  void close();

 private:
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_met);

  std::mutex mutex_;
  std::condition_variable changed_;
  Stance stance_ = Stance::kEnded;
  std::vector<Outgoing> outgoing_;
  Index outgoing_bytes_ = 0;
  std::optional<Incoming> incoming_;
  bool is_closed_ = false;
};

/// Collectives by way of parcels, for CPUs. An owner adds the others' tensors to its own in order of rank.
class RelayCollective final : public Collective {
 public:
  RelayCollective(Relay& relay, Rank rank) : Collective(rank), relay_(relay) {}

  void reduce(Backend& backend, std::span<const Owned> tensors) override;
  void broadcast(Backend& backend, std::span<const Owned> tensors) override;

 private:
  Relay& relay_;
};

}  // namespace halfbyte
