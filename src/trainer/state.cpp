#include "trainer/state.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace halfbyte {
namespace {

/// One of the two, unless the parameter is frozen.
std::pair<Tensor, Int8Gradient> take_gradient(Arena& arena, const Parameter& parameter, Leanness lean) {
  if (!parameter.is_trainable) return {};
  const auto take = [&](const char* suffix, DType dtype, Index cols) {
    return arena.take(parameter.name + suffix, dtype, parameter.experts * parameter.rows, cols);
  };
  if (!lean.int8_gradients)
    return {take(".gradient", lean.gradients ? DType::kBf16 : DType::kF32, parameter.cols), {}};
  return {{},
          {take(".gradient.codes", DType::kU8, parameter.cols),
           take(".gradient.scales", DType::kBf16, parameter.cols / int8::kBlock)}};
}

}  // namespace

Leanness StateLayout::leanness_of(const Parameter& parameter) const {
  if (parameter.role == Role::kAdapter) return {.gradients = leanness.gradients && parameter.experts > 1};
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
  if (!parameter.is_trainable || !is_owned) return;
  const Index rows = parameter.experts * parameter.rows;
  const Index cols = parameter.cols;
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

Gradients::Gradients(Arena& arena, std::span<const Parameter> parameters, const StateLayout& layout) {
  Index largest = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.is_trainable && layout.leanness_of(parameter).int8_gradients)
      largest = std::max(largest, parameter.size());
  }
  const Tensor buffer = largest > 0 ? arena.take("gradient", DType::kBf16, 1, largest) : Tensor{};
  buffer_bytes = buffer.bytes();
  for (const Parameter& parameter : parameters) {
    const auto [tensor, sum] = take_gradient(arena, parameter, layout.leanness_of(parameter));
    tensors.push_back(parameter.is_trainable && layout.leanness_of(parameter).int8_gradients
                          ? dense(buffer.data, DType::kBf16, sum.codes.rows, sum.codes.cols)
                          : tensor);
    int8_sums.push_back(sum);
  }
}

Index Gradients::measure(const ParameterTable& table, const StateLayout& layout) {
  return Arena::measure([&](Arena& arena) { const Gradients gradients(arena, table.all, layout); });
}

StateBytes measure_state(const Parameter& parameter, const StateLayout& layout) {
  Arena device;
  Arena bulk;
  const ParameterState state(device, bulk, parameter, layout.kind, layout.leanness_of(parameter));
  return {
      Arena::measure([&](Arena& arena) { take_gradient(arena, parameter, layout.leanness_of(parameter)); }),
      device.bytes(), bulk.bytes()};
}

}  // namespace halfbyte
