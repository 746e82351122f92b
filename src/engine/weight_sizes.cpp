#include "engine/weight_sizes.h"

#include "backend/arena.h"

namespace halfbyte {

Index published_bytes(const Parameter& parameter, Format format) {
  if (parameter.is_vector()) return parameter.cols * size_of(DType::kF32);
  if (parameter.role == Role::kAdapter) return parameter.size() * bits_per_code(format) / 8;
  return Arena::measure([&](Arena& arena) {
    arena.take_matrix("", format, parameter.experts, parameter.rows, parameter.cols);
  });
}

Index weight_bytes(const Model& model, std::optional<int> only_layer) {
  Index bytes = 0;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (!only_layer || only_layer == parameter.layer)
      bytes += published_bytes(parameter, model.precision.format(id));
  }
  return bytes;
}

double decode_speedup(const Model& model, Index batch, Index context) {
  const auto step_bytes = [&](const Model& any) {
    auto bytes = static_cast<double>(batch) * any.cache.traffic(static_cast<double>(context));
    for (ParameterId id = 0; id < any.parameters.size(); ++id) {
      if (!any.parameters.is_multiplied(id) && any.parameters[id].role != Role::kAdapter) continue;
      bytes += any.parameters[id].share_read(static_cast<double>(batch)) *
               static_cast<double>(published_bytes(any.parameters[id], any.precision.format(id)));
    }
    return bytes;
  };
  return step_bytes(model.under(Recipe::named("bf16"))) / step_bytes(model);
}

}  // namespace halfbyte
