#include "model/weights.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr Index kStagingElements = Index{1} << 24;
constexpr float kFilterDeviation = 0.5F;  ///< Four such taps keep a signal's size.
constexpr float kDominantDeviation = 4;
constexpr float kRouterFalloff = 3;  ///< The last expert's row is exp(-this) of the first one's size.

Index experts_at_once(const Parameter& parameter) {
  return std::clamp<Index>(kStagingElements / (parameter.rows * parameter.cols), 1, parameter.experts);
}

}  // namespace

bool can_borrow(const Model& model, const Model& base, ParameterId id) {
  return !base.parameters[id].is_trainable && model.precision.format(id) == base.precision.format(id);
}

Encoded take_encoded(Arena& arena, const Matrix& matrix) {
  const Format format = matrix.format;
  return {arena.take("codes", DType::kU8, matrix.rows, matrix.cols * bits_per_code(format) / 8),
          arena.take("scales", DType::kU8, matrix.rows, matrix.cols / block_size(format)),
          format == Format::kNvfp4 ? arena.take("decode_scale", DType::kF32, matrix.rows, 1) : Tensor{}};
}

float RandomWeights::deviation_of(const Parameter& parameter) const {
  if (parameter.role == Role::kFilter) return kFilterDeviation;
  if (parameter.role == Role::kEmbedding && routes_ != RandomRoutes::kPlain) return kDominantDeviation;
  return parameter.is_vector() ? 0.0F : deviation_;
}

void RandomWeights::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  RandomKey key = key_;
  for (const char character : parameter.name) key = key.child(static_cast<unsigned char>(character));
  const FillNormal all{.key = key,
                       .first = first * parameter.rows * parameter.cols,
                       .mean = parameter.role == Role::kNorm && !parameter.is_centred ? 1.0F : 0.0F,
                       .deviation = deviation_of(parameter),
                       .y = out};
  if (routes_ != RandomRoutes::kSkewed || parameter.role != Role::kRouter) return backend.run(all);
  for (Index row = 0; row < out.rows; ++row) {
    const float size = std::exp(-kRouterFalloff * static_cast<float>(row) / static_cast<float>(out.rows));
    backend.run(FillNormal{key, row * out.cols, 0, size * deviation_, out.slice(row, 1)});
  }
}

Weights::Staging::Staging(Arena& arena, const Model& model) {
  Index size = 0;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    if (model.precision.has_square_blocks(id) || model.precision.backward(id) == BackwardMode::kQuantized) {
      size = std::max(size, model.parameters[id].rows * model.parameters[id].cols);
    }
  }
  if (size == 0) return;
  values = arena.take("staging.values", DType::kBf16, 1, size);
  codes = arena.take("staging.codes", DType::kU8, 1, size / 2);
  scales = arena.take("staging.scales", DType::kU8, 1, size / nvfp4::kBlock);
  outer = arena.take("staging.outer", DType::kF32, 2, 1);
}

Index Weights::measure_staging(const Model& model) {
  return Arena::measure([&](Arena& arena) { const Staging staging(arena, model); });
}

Weights::Weights(Backend& backend, const Model& model, bool for_backward, std::optional<int> only_layer)
    : backend_(backend), model_(model) {
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    if (!only_layer || only_layer == model.parameters[id].layer) held_.push_back(id);
  }
  allocate(for_backward);
}

Weights::Weights(Backend& backend, const Model& model, const Weights& base)
    : backend_(backend), model_(model) {
  std::vector<ParameterId> borrowed;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    (can_borrow(model, base.model_, id) ? borrowed : held_).push_back(id);
  }
  allocate(false);
  for (const ParameterId id : borrowed) views_[id] = base.views_[id];
}

void Weights::allocate(bool for_backward) {
  arena_.build(
      backend_, [&](Arena& arena) { lay_out(arena, for_backward); }, "the weights",
      "use a smaller model, or a recipe that quantizes more of it");
  staging_arena_.build(
      backend_, [&](Arena& arena) { staging_ = Staging(arena, model_); }, "publishing",
      "use a smaller model");
  for (std::size_t index = 0; index < rotary_frequencies_.size(); ++index) {
    upload<float>(backend_, rotary_frequencies_[index].data, model_.config.rotaries[index].frequencies);
  }
}

void Weights::lay_out(Arena& arena, bool for_backward) {
  const ParameterTable& table = model_.parameters;
  views_.assign(table.size(), {});
  rotary_frequencies_.clear();
  for (const RotarySpec& rotary : model_.config.rotaries) {
    rotary_frequencies_.push_back(arena.take("rotary", DType::kF32, 1, std::ssize(rotary.frequencies)));
  }
  const auto take = [&](ParameterId id, const char* suffix, Format format) {
    return arena.take_matrix(table[id].name + suffix, format, table[id].experts, table[id].rows,
                             table[id].cols);
  };
  for (const ParameterId id : held_) {
    if (table[id].is_vector()) {
      views_[id].vector = arena.take(table[id].name, DType::kF32, 1, table[id].cols);
    } else if (table[id].role == Role::kAdapter) {
      views_[id].factor = arena.take(table[id].name, model_.precision.activation_type(),
                                     table[id].experts * table[id].rows, table[id].cols);
    } else {
      views_[id].forward = take(id, "", model_.precision.format(id));
    }
  }
  for (const ParameterId id : held_) {
    if (for_backward && model_.precision.has_backward_copy(id))
      views_[id].plain = take(id, ".plain", Format::kBf16);
  }
}

void Weights::publish(ParameterId id, const Tensor& master, const Rounding& rounding, Index first) {
  const Views& views = views_[id];
  if (views.factor) {
    backend_.run(Convert{{master}, {views.factor.slice(first * model_.parameters[id].rows, master.rows)}});
  } else if (!views.vector) {
    const Index count = master.rows / views.forward.rows;
    const Matrix forward = views.forward.slice(first, count);
    const PrecisionPlan& precision = model_.precision;
    if (model_.parameters[id].is_calibrated && forward.format == Format::kNvfp4) {
      ensure(static_cast<bool>(rounding), model_.parameters[id].name, " is published without its rounding");
      backend_.run(PackCalibrated{master, rounding, forward});
    } else if (precision.has_square_blocks(id)) {
      pack_squares(master, forward);
    } else {
      backend_.run(Pack{master, precision.recipe().four_over_six, forward});
    }
    if (!views.plain) return;
    const Matrix plain = views.plain.slice(first, count);
    precision.backward(id) == BackwardMode::kQuantized ? pack_columns(master, forward.format, plain)
                                                       : backend_.run(Pack{master, {}, plain});
  } else if (model_.precision.format(id) == Format::kFp32) {
    backend_.copy(views.vector.data, master.data, master.bytes());
  } else {
    backend_.run(RoundToBf16{master, views.vector});
  }
}

Tensor Weights::rounded_expert(const Tensor& master, const Matrix& to, Index expert) {
  const Tensor rounded = dense(staging_.values.data, DType::kBf16, to.rows, to.cols);
  backend_.run(Convert{{master.slice(expert * to.rows, to.rows)}, {rounded}});
  return rounded;
}

void Weights::pack_squares(const Tensor& master, const Matrix& to) {
  const Encoded encoded{dense(staging_.codes.data, DType::kU8, to.rows, to.cols / 2),
                        dense(staging_.scales.data, DType::kU8, to.rows, to.cols / nvfp4::kBlock),
                        staging_.outer.top(1)};
  const Quantizer quantizer{Format::kNvfp4, Scope::kTile16, model_.precision.recipe().four_over_six};
  for (Index expert = 0; expert < to.experts; ++expert) {
    backend_.run(
        Quantize{rounded_expert(master, to, expert), quantizer, encoded, staging_.outer.slice(1, 1)});
    backend_.run(ImportCodes{encoded, to.slice(expert, 1)});
  }
}

/// The input's gradient sums along the outputs, so a quantized backward wants blocks that run that way.
void Weights::pack_columns(const Tensor& master, Format format, const Matrix& to) {
  for (Index expert = 0; expert < to.experts; ++expert) {
    const Tensor values = rounded_expert(master, to, expert);
    backend_.run(Requantize{.x = values, .format = format, .down_columns = true, .y = values});
    backend_.run(Pack{values, {}, to.slice(expert, 1)});
  }
}

void Weights::load(WeightSource& source) {
  load_frozen(source);
  load_trainable(source);
}

void Weights::load_if(WeightSource& source, bool is_trainable) {
  std::vector<ParameterId> ids = held_;
  std::erase_if(ids, [&](ParameterId id) { return model_.parameters[id].is_trainable != is_trainable; });
  // Host memory is committed as it is written, so the largest staging buffers come while most is untouched.
  const ParameterTable& table = model_.parameters;
  std::ranges::stable_sort(ids, std::greater(),
                           [&](ParameterId id) { return table[id].rows * table[id].cols; });
  for (const ParameterId id : ids) load(source, id);
}

void Weights::load(WeightSource& source, ParameterId id, const RoundingSource* rounding) {
  const bool has_plain = static_cast<bool>(views_[id].plain);
  if (!has_plain && adopt_codes(source, id)) return;
  const Parameter& parameter = model_.parameters[id];
  const Index at_once = experts_at_once(parameter);
  if (rounding == nullptr) rounding = model_.config.rounding.get();
  Arena staging;
  Tensor master;
  Rounding rounded;
  for (Index first = 0; first < parameter.experts; first += at_once) {
    const Index count = std::min(at_once, parameter.experts - first);
    const auto layout = [&](Arena& arena) {
      master = arena.take("staging", DType::kF32, count * parameter.rows, parameter.cols);
      if (parameter.is_calibrated) rounded = take_rounding(arena, parameter, count);
    };
    if (master.rows != count * parameter.rows)
      staging.build(backend_, layout, "loading the weights", "use a smaller model");
    source.read(backend_, parameter, first, master);
    if (rounded) rounding->read(backend_, parameter, first, rounded);
    publish(id, master, rounded, first);
  }
  backend_.synchronize();
  if (has_plain) adopt_codes(source, id);
}

void Weights::adopt_codes(WeightSource& source) {
  for (const ParameterId id : held_) {
    if (model_.parameters[id].is_trainable) adopt_codes(source, id);
  }
}

bool Weights::adopt_codes(WeightSource& source, ParameterId id) {
  return is_quantized(model_.precision.format(id)) &&
         source.read_codes(backend_, model_.parameters[id], views_[id].forward);
}

std::vector<Tensor> Weights::storage(ParameterId id, bool for_backward) const {
  const Views& views = views_[id];
  if (views.vector) return {views.vector};
  if (views.factor) return {views.factor};
  const auto bytes_of = [](const Matrix& matrix) {
    return dense(matrix.data, DType::kU8, matrix.experts, matrix.expert_bytes());
  };
  const Matrix& forward = views.forward;
  std::vector<Tensor> tensors = {bytes_of(forward)};
  if (forward.outer != nullptr)
    tensors.push_back(dense(forward.outer, DType::kF32, forward.experts, forward.scale_rows()));
  if (for_backward && views.plain) tensors.push_back(bytes_of(views.plain));
  return tensors;
}

void Weights::read(ParameterId id, Index first, const Tensor& out) const {
  if (views_[id].vector) return backend_.copy(out.data, views_[id].vector.data, out.bytes());
  if (views_[id].factor)
    return backend_.run(Convert{{factor(id).slice(first * model_.parameters[id].rows, out.rows)}, {out}});
  backend_.run(Unpack{matrix(id).slice(first, out.rows / matrix(id).rows), out});
}

void Weights::copy_from(const Weights& other) {
  ensure(&model_ == &other.model_, "weights copied from another model's");
  for (const ParameterId id : held_) {
    if (!std::ranges::binary_search(other.held_, id)) continue;
    const std::vector<Tensor> from = other.storage(id, false);
    for (std::size_t index = 0; const Tensor& to : storage(id, false))
      backend_.copy(to.data, from[index++].data, to.bytes());
  }
  version_ = other.version_;
}

}  // namespace halfbyte
