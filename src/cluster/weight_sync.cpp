#include "cluster/weight_sync.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr Index kSegmentBytes = Index{1} << 22;
constexpr Index kPieceBytes = Index{1} << 26;

/// A BF16 value, or four NVFP4 codes. A small update moves few of them, but some in nearly every longer
/// block.
using Word = std::uint16_t;

/// Skips words that stay, and sets the next.
struct Change {
  std::uint16_t skip;
  Word word;
};

/// A piece is a list of these.
struct Patch {
  Index segment = 0;
  Version version = 0;
  std::optional<Version>
      base{};  ///< With one, `bytes` are the changes to it. Otherwise they are the segment.
  ByteView bytes{};

  friend auto fields(Patch& self) { return std::tie(self.segment, self.version, self.base, self.bytes); }
};

std::vector<Segment> segments_of(const Model& model, const Weights& weights) {
  std::vector<Segment> segments;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    if (!model.parameters[id].is_trainable) continue;
    for (const Tensor& tensor : weights.storage(id, false)) {
      for (Index first = 0; first < tensor.bytes(); first += kSegmentBytes) {
        segments.push_back(
            {id, tensor.row<std::byte>() + first, std::min(kSegmentBytes, tensor.bytes() - first)});
      }
    }
  }
  return segments;
}

template <typename T>
T load(ByteView bytes, std::size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

/// Nothing, if the changes would take more bytes than `now` does.
std::optional<std::vector<Change>> changes_between(ByteView before, ByteView now) {
  using Run = std::uint64_t;  // Most are equal, and are passed at once.
  constexpr std::size_t kMostSkip = std::numeric_limits<std::uint16_t>::max();
  std::vector<Change> changes;
  std::size_t next = 0;
  for (std::size_t first = 0; first < now.size(); first += sizeof(Run)) {
    const std::size_t end = std::min(first + sizeof(Run), now.size());
    if (end - first == sizeof(Run) && load<Run>(before, first) == load<Run>(now, first)) continue;
    for (std::size_t at = first; at < end; at += sizeof(Word)) {
      if (load<Word>(before, at) == load<Word>(now, at)) continue;
      while (next <= at) {  // A long gap is bridged by words that stay as they are.
        const std::size_t skip = std::min((at - next) / sizeof(Word), kMostSkip);
        next += skip * sizeof(Word);
        changes.push_back({static_cast<std::uint16_t>(skip), load<Word>(now, next)});
        next += sizeof(Word);
      }
    }
    if (changes.size() * sizeof(Change) >= now.size()) return std::nullopt;
  }
  return changes;
}

void apply_changes(ByteView changes, std::span<std::byte> bytes) {
  std::size_t next = 0;
  for (std::size_t at = 0; at + sizeof(Change) <= changes.size(); at += sizeof(Change)) {
    const auto [skip, word] = load<Change>(changes, at);
    next += skip * sizeof(Word);
    ensure(next + sizeof(Word) <= bytes.size(), "a change to the weights lies outside its segment");
    std::memcpy(&bytes[next], &word, sizeof word);
    next += sizeof(Word);
  }
}

/// Gathers patches into pieces of a size that suits a transport.
class Packer {
 public:
  explicit Packer(const WeightSender::Sink& sink) : sink_(sink) {}

  void add(const Patch& patch) {
    if (piece_.size() >= kPieceBytes) finish();
    piece_.put(patch);
  }

  void finish() { sink_(piece_.seal()); }

 private:
  const WeightSender::Sink& sink_;
  Encoder piece_;
};

}  // namespace

WeightSender::WeightSender(Backend& backend, const Model& model, const Weights& weights,
                           const StateLayout& layout)
    : backend_(backend), weights_(weights), version_(weights.version()) {
  const std::vector<Segment> segments = segments_of(model, weights);
  for (Index number = 0; number < std::ssize(segments); ++number) {
    const Segment& segment = segments[number];
    if (!layout.owns(segment.parameter)) continue;
    copies_.push_back({number, segment, Bytes(segment.bytes)});
    download<std::byte>(backend, copies_.back().bytes, segment.data);
  }
}

void WeightSender::send_changes(const Sink& sink) {
  const Version base = std::exchange(version_, weights_.version());
  Packer packer(sink);
  Bytes now;
  for (Copy& copy : copies_) {
    now.resize(copy.bytes.size());
    download<std::byte>(backend_, now, copy.segment.data);
    if (const auto changes = changes_between(copy.bytes, now)) {
      packer.add({copy.number, version_, base, std::as_bytes(std::span(*changes))});
    } else {
      packer.add({copy.number, version_, std::nullopt, now});
    }
    std::ranges::copy(now, copy.bytes.begin());
  }
  packer.finish();
}

void WeightSender::send_full(const Sink& sink) const {
  Packer packer(sink);
  for (const Copy& copy : copies_) packer.add({copy.number, version_, std::nullopt, copy.bytes});
  packer.finish();
}

WeightReceiver::WeightReceiver(Backend& backend, const Model& model, Weights& weights)
    : backend_(backend), weights_(weights) {
  for (const Segment& segment : segments_of(model, weights)) copies_.push_back({segment});
  const auto lay_out = [&](Arena& /*device*/, Arena& host) {
    for (Copy& copy : copies_) copy.bytes = host.take_array<std::byte>("segment", copy.segment.bytes);
  };
  Arena unused;
  Arena::build_pair(backend, unused, host_, lay_out, "the weights as they arrive", "use a smaller model");
}

void WeightReceiver::take(ByteView piece) {
  for (Decoder decoder(piece); !decoder.is_done();) {
    const auto patch = decoder.get<Patch>();
    Copy& copy = copies_.at(patch.segment);
    const std::span bytes(copy.bytes, copy.segment.bytes);
    if (patch.base) {
      ensure(copy.version == patch.base, "changes to version ", *patch.base, " came to a sampler without it");
      apply_changes(patch.bytes, bytes);
    } else {
      ensure(patch.bytes.size() == bytes.size(), "weights came that are laid out for another model");
      std::ranges::copy(patch.bytes, bytes.begin());
    }
    copy.version = patch.version;
    copy.has_changed |= !patch.bytes.empty();
  }
}

void WeightReceiver::swap_to(Version version) {
  ensure(std::ranges::all_of(copies_, [&](const Copy& copy) { return copy.version == version; }), "version ",
         version, " of the weights has not all arrived");
  for (Copy& copy : copies_) {
    if (std::exchange(copy.has_changed, false))
      backend_.upload(copy.segment.data, copy.bytes, copy.segment.bytes);
  }
  backend_.synchronize();  // The host's copy is pinned, so a GPU may still be reading it.
  weights_.set_version(version);
}

}  // namespace halfbyte
