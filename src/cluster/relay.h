#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "backend/collective.h"
#include "cluster/messages.h"

namespace halfbyte {

/// A mailbox between a trainer's two threads. The task's thread may block on other ranks. The thread that
/// answers the driver's calls must not, so it only collects and delivers the task's blobs.
class Relay {
 public:
  struct Outgoing {
    int destination = 0;
    Bytes bytes{};
  };

  /// By the sender's rank.
  using Incoming = std::map<int, ByteView>;

  enum class State : std::uint8_t { kWorking, kAwaitsRound, kEnded };

  // For the task's thread. Both throw once the relay is closed.

  /// Blocks while too many bytes wait to be collected.
  void send(Outgoing blob);
  /// A barrier: waits until every rank has called this, then passes `read` views of what the others have sent
  /// to this one. `read` must not use the relay.
  void end_round(const std::function<void(const Incoming&)>& read);

  // For the thread that answers calls.

  void set_state(State state);
  /// Waits, for at most `seconds`, until the task stops working or has much to send.
  std::pair<State, std::vector<Outgoing>> collect(double seconds);
  /// Returns when the task has read them.
  void deliver(Incoming blobs);
  void close();

 private:
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_met);

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::kEnded;
  std::vector<Outgoing> outgoing_;
  Index outgoing_bytes_ = 0;
  std::optional<Incoming> incoming_;
  bool is_closed_ = false;
};

/// Reduce and broadcast through the driver's transport, for CPUs. An owner adds the others' tensors to its
/// own in order of rank.
class RelayCollective final : public Collective {
 public:
  RelayCollective(Relay& relay, Rank rank) : Collective(rank), relay_(relay) {}

  void reduce(Backend& backend, std::span<const Owned> tensors) override;
  void broadcast(Backend& backend, std::span<const Owned> tensors) override;

 private:
  Relay& relay_;
};

}  // namespace halfbyte
