#include "tools/bench/measure.h"

#include <algorithm>
#include <atomic>

#include "rl/statistics.h"
#include "tools/bench/bench.h"

namespace halfbyte::bench {
namespace {

/// Draws the start of an F32 row and repeats it: a CPU takes many seconds to draw a gigabyte.
void fill_with_noise(Backend& backend, const Tensor& row) {
  auto* values = row.row<float>(0);
  const Index drawn = std::min(row.cols, Index{1} << 20);
  backend.run(FillNormal{.y = dense(values, DType::kF32, 1, drawn)});
  for (Index done = drawn; done < row.cols; done *= 2) {
    backend.copy(values + done, values, std::min(done, row.cols - done) * size_of(DType::kF32));
  }
}

}  // namespace

double median_seconds(Backend& backend, const std::function<void()>& work, int rounds) {
  std::vector<double> times;
  for (int round = 0; round <= rounds; ++round) {
    backend.synchronize();
    const Stopwatch watch;
    work();
    backend.synchronize();
    if (round > 0) times.push_back(watch.seconds());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double replayed_seconds(Backend& backend, const std::function<void()>& ops) {
  constexpr double kRoundSeconds = 0.01;
  constexpr std::uint64_t kKeyFamily = std::uint64_t{1} << 62;
  static std::atomic<std::uint64_t> count = 0;
  const std::uint64_t key = RandomKey(kKeyFamily + ++count).bits();
  const double once = median_seconds(backend, [&] { backend.replay(key, ops); }, 3);
  const int repeats = static_cast<int>(kRoundSeconds / once) + 1;
  const auto round = [&] {
    for (int repeat = 0; repeat < repeats; ++repeat) backend.replay(key, ops);
  };
  return median_seconds(backend, round) / repeats;
}

Tokens random_tokens(RandomKey key, int count, int vocabulary) {
  Tokens tokens;
  for (int index = 0; index < count; ++index)
    tokens.push_back(static_cast<Token>(key.child(index).bits() % vocabulary));
  return tokens;
}

void make_adapters_count(Engine& engine) {
  constexpr float kTrainedDeviation = 0.01F;
  if (!engine.model().has_adapters()) return;
  for (const Adapter& adapter : engine.model().parameters.adapters) {
    engine.backend().run(FillNormal{.key = RandomKey(adapter.b),
                                    .deviation = kTrainedDeviation,
                                    .y = engine.weights().factor(adapter.b)});
  }
  engine.sync_sampler(KvOnUpdate::kRecompute);
}

double copy_bandwidth(Backend& backend) {
  const Index values = std::min(Index{1} << 28, backend.free_bytes() / 16);
  Tensor halves;
  Arena arena;
  arena.build(
      backend, [&](Arena& a) { halves = a.take("copy", DType::kF32, 2, values); }, "a copy",
      "free some memory");
  fill_with_noise(backend, halves.top(1));
  const Index bytes = halves.top(1).bytes();
  const int copies = backend.is_gpu() ? 16 : 1;  // Not replayed: a graph's copy is slower than the memory is.
  const auto round = [&] {
    for (int copy = 0; copy < copies; ++copy) backend.copy(halves.row<float>(1), halves.data, bytes);
  };
  double best = 0;  // A limit should err on the high side.
  for (int attempt = 0; attempt < 5; ++attempt) {
    best = std::max(best, 2.0 * copies * static_cast<double>(bytes) / median_seconds(backend, round, 1));
  }
  return best;
}

}  // namespace halfbyte::bench
