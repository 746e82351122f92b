#include "backend/cpu/scalar_ops.h"

#include <atomic>
#include <vector>

namespace halfbyte::cpu {

void run_scalar(Workers& workers, const Requantize& op) {
  constexpr Index kBlockCost = 300;
  if (op.y.size() == 0) return;
  std::vector<std::atomic<float>> amax(op.experts());
  const auto for_each_block = [&](const auto& visit) {
    workers.for_ranges(op.blocks(), kBlockCost, [&](Index first, Index end, Scratch&) {
      for (Index index = first; index < end; ++index) visit(RequantizedBlock(op, index));
    });
  };
  if (op.format == Format::kNvfp4) {
    for_each_block([&](const RequantizedBlock& block) {
      const float own = block.amax();
      float seen = amax[block.expert()];
      while (own > seen && !amax[block.expert()].compare_exchange_weak(seen, own)) {
      }
    });
  }
  for_each_block([&](RequantizedBlock block) { block.store(amax[block.expert()]); });
}

}  // namespace halfbyte::cpu
