#include "trainer/state.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace halfbyte {

Leanness StateLayout::leanness_of(const Parameter& parameter) const {
  return parameter.role == Role::kExpert && parameter.cols % mxfp8::kBlock == 0 ? leanness : Leanness{};
}

bool StateLayout::can_offload(const Parameter& parameter) {
  return !parameter.is_vector() && parameter.cols % 4 == 0;
}

void StateLayout::shard(const ParameterTable& table, Rank among) {
  std::vector<ParameterId> order(table.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](ParameterId id) { return table[id].size(); });
  std::vector<Index> shares(among.count);
  owners.resize(table.size());
  for (const ParameterId id : order) {
    owners[id] = static_cast<int>(std::ranges::min_element(shares) - shares.begin());
    shares[owners[id]] += table[id].is_trainable ? table[id].size() : 0;
  }
  rank = among.index;
}

ParameterState::ParameterState(Arena& device, Arena& bulk, const Parameter& parameter, OptimizerKind kind,
                               Leanness leanness, bool is_owned) {
  if (!parameter.is_trainable) return;
  const Index rows = parameter.experts * parameter.rows;
  const Index cols = parameter.cols;
  gradient =
      device.take(parameter.name + ".gradient", leanness.gradients ? DType::kBf16 : DType::kF32, rows, cols);
  if (!is_owned) return;
  if (parameter.is_calibrated) rounding = take_rounding(bulk, parameter, parameter.experts);
  const auto take_master = [&](const char* suffix, DType dtype) {
    bulk.take(parameter.name + suffix, dtype, rows, cols);
    return saved_masters.emplace_back(bulk.buffers().back()).tensor;
  };
  const auto take_moment = [&](Arena& arena, const char* suffix, DType dtype, Index down, Index across) {
    arena.take(parameter.name + suffix, dtype, down, across);
    return saved_moments.emplace_back(arena.buffers().back()).tensor;
  };
  master = leanness.masters
               ? Floats{take_master(".master.high", DType::kBf16), take_master(".master.low", DType::kU8)}
               : Floats{take_master(".master", DType::kF32)};
  if (kind == OptimizerKind::kSgd) return;
  if (leanness.first_moment) {
    first_moment = take_moment(bulk, ".first_moment.codes", DType::kU8, rows, cols);
    first_scales = take_moment(device, ".first_moment.scales", DType::kU8, rows, cols / mxfp8::kBlock);
  } else {
    first_moment = take_moment(bulk, ".first_moment", DType::kF32, rows, cols);
  }
  if (leanness.second_moment) {
    factors = {take_moment(device, ".second_moment.rows", DType::kF32, parameter.experts, parameter.rows),
               take_moment(device, ".second_moment.columns", DType::kF32, parameter.experts, cols),
               device.take(parameter.name + ".means", DType::kF32, parameter.experts, 1)};
  } else {
    second_moment = take_moment(bulk, ".second_moment", DType::kF32, rows, cols);
  }
}

StateBytes measure_state(const Parameter& parameter, const StateLayout& layout) {
  Arena device;
  Arena bulk;
  const ParameterState state(device, bulk, parameter, layout.kind, layout.leanness_of(parameter));
  return {state.gradient.bytes(), device.bytes() - state.gradient.bytes(), bulk.bytes()};
}

}  // namespace halfbyte
