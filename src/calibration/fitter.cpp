#include "calibration/fitter.h"

#include <algorithm>

#include "core/check.h"
#include "layerwise/ends.h"

namespace halfbyte {
namespace {

/// Experts are fitted together up to this many weights.
constexpr Index kWeightsAtOnce = Index{1} << 26;

/// A Gram matrix from few rows is mostly noise, so it is drawn towards its diagonal, under which the fit is a
/// weighted search for scales. The slope gave the least held-out error on Granite-MoE's experts.
float damping_for(Index rows_seen, Index inputs) {
  return 0.01F + 0.6F * static_cast<float>(inputs) / static_cast<float>(std::max<Index>(rows_seen, 1));
}

std::vector<TensorInfo> all_tensors(const Model& model) {
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : model.parameters.all) {
    if (parameter.is_calibrated) std::ranges::copy(rounding_tensors(parameter), std::back_inserter(tensors));
  }
  return tensors;
}

std::array<Tensor, 3> tensors_of(const Rounding& rounding) {
  return {rounding.offsets, rounding.scales, rounding.amax};
}

Index experts_fitted_at_once(const Parameter& parameter) {
  return std::clamp<Index>(kWeightsAtOnce / (parameter.rows * parameter.cols), 1, parameter.experts);
}

FitRounding take_fit(Arena& arena, const Parameter& parameter, Index experts) {
  return {.x = arena.take("weights", DType::kBf16, experts * parameter.rows, parameter.cols),
          .damping = arena.take("damping", DType::kF32, experts, 1),
          .y = take_rounding(arena, parameter, experts)};
}

/// The rows that a layer's linear has just read, and what each weighs in the layer's output.
WeighRows input_of(ParameterId id, const LayerIds& ids, const LayerActivations& own) {
  if (id == ids.qkv.weight) return {.x = own.attention_input.plain};
  if (id == ids.output.weight) return {.x = own.attended.plain};
  if (id == ids.routed.gate_up.weight)
    return {own.mlp_input.plain, false, own.dispatch.positions, own.route_weights};
  if (id == ids.routed.down.weight)
    return {own.routed.hidden.plain, true, own.dispatch.positions, own.route_weights};
  return {.x = id == ids.direct.down.weight ? own.direct.hidden.plain : own.mlp_input.plain,
          .weights = own.shared_weight};
}

}  // namespace

/// The Gram matrix (GPTQ's Hessian) of a linear's inputs, for each expert.
struct Fitter::Gram {
  static std::vector<Gram> take_all(Arena& arena, const Model& model, int layer, Index batch_rows) {
    std::vector<Gram> grams;
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      const Parameter& parameter = model.parameters[id];
      if (parameter.layer != layer || !parameter.is_calibrated) continue;
      grams.push_back(
          {id, arena.take("gram", DType::kF32, parameter.experts * parameter.cols, parameter.cols),
           arena.take_rows("weighed", DType::kBf16, batch_rows * parameter.active_experts, parameter.cols),
           std::vector<Index>(parameter.experts)});
    }
    return grams;
  }

  /// `output` is that of the batch which `layer` has just run.
  void add(Backend& backend, const layerwise::Layer& layer, const Tensor& output) {
    const Parameter& parameter = layer.model().parameters[id];
    WeighRows rows = input_of(id, layer.model().parameters.layers[layer.index()], layer.activations());
    rows.residual = output;
    rows.y = weighed.top(output.rows * parameter.active_experts);
    const Tensor offsets = rows.positions ? layer.activations().dispatch.offsets : Tensor{};
    backend.run(rows);
    backend.run(LinearBackward{.d_y = rows.y,
                               .x = rows.y,
                               .offsets = offsets,
                               .weight = {Format::kBf16, parameter.experts, parameter.cols, parameter.cols},
                               .d_weight = sums});
    std::vector<std::int32_t> bounds(parameter.experts + 1, 0);
    bounds.back() = static_cast<std::int32_t>(rows.y.rows);
    if (offsets) download<std::int32_t>(backend, bounds, offsets.data);
    for (Index expert = 0; expert < parameter.experts; ++expert)
      rows_seen[expert] += bounds[expert + 1] - bounds[expert];
  }

  ParameterId id;
  Tensor sums;
  Tensor weighed;
  std::vector<Index> rows_seen;
};

Fitter::Fitter(Model model, const layerwise::Corpus& corpus, const std::filesystem::path& file)
    : model_(std::move(model)), corpus_(corpus), writer_(file, all_tensors(model_)) {}

Index Fitter::bytes(const Model& model, const layerwise::Corpus& corpus) {
  Index most = 0;
  for (const Parameter& parameter : model.parameters.all) {
    if (!parameter.is_calibrated) continue;
    most = std::max(most, Arena::measure([&](Arena& arena) {
                      const Index experts = experts_fitted_at_once(parameter);
                      Gram::take_all(arena, model, parameter.layer, corpus.batch_rows);
                      take_fit(arena, parameter, experts);
                      arena.take("the back end's scratch", DType::kF32, experts * parameter.rows,
                                 parameter.cols);
                    }));
  }
  return most + corpus.rows * model.config.hidden * size_of(DType::kBf16);
}

void Fitter::start(const layerwise::StreamedModel& streamed) {
  backend_ = &streamed.backend;
  arena_.build(
      *backend_,
      [&](Arena& arena) {
        stream_ = arena.take_rows("stream", DType::kBf16, corpus_.rows, model_.config.hidden);
      },
      "calibration's activations", "lower recipe.calibration_tokens");
  layerwise::Ends(streamed, corpus_, false).embed(stream_);
}

void Fitter::advance(layerwise::Layer& plain) {
  latest_.clear();
  const auto is_ahead = [&](const Parameter& parameter) {
    return parameter.is_calibrated && parameter.layer >= plain.index();
  };
  if (std::ranges::none_of(model_.parameters.all, is_ahead)) return;
  Arena arena;
  std::vector<Gram> grams;
  arena.build(
      *backend_,
      [&](Arena& from) { grams = Gram::take_all(from, model_, plain.index(), corpus_.batch_rows); },
      concat("calibrating layer ", plain.index()), "use a larger device");
  for (const Gram& gram : grams) backend_->zero(gram.sums.data, gram.sums.bytes());
  for (std::size_t batch = 0; batch < corpus_.batches.size(); ++batch) {
    const Tensor output = plain.forward(corpus_, batch, stream_);
    for (Gram& gram : grams) gram.add(*backend_, plain, output);
    layerwise::copy_rows(*backend_, corpus_.rows_in(stream_, batch), output);
  }
  for (const Gram& gram : grams) fit(plain.weights(), gram);
}

void Fitter::fit(const Weights& weights, const Gram& gram) {
  const Parameter& parameter = model_.parameters[gram.id];
  auto& fitted = latest_[parameter.name];
  const Index at_once = experts_fitted_at_once(parameter);
  Arena arena;
  for (Index first = 0; first < parameter.experts; first += at_once) {
    const Index count = std::min(at_once, parameter.experts - first);
    FitRounding op;
    arena.build(
        *backend_, [&](Arena& from) { op = take_fit(from, parameter, count); }, "fitting " + parameter.name,
        "use a larger device");
    op.grams = gram.sums.slice(first * parameter.cols, count * parameter.cols);
    std::vector<float> damping;
    for (const Index rows : std::span(gram.rows_seen).subspan(first, count))
      damping.push_back(damping_for(rows, parameter.cols));
    upload<float>(*backend_, op.damping.data, damping);
    backend_->run(Unpack{weights.matrix(gram.id).slice(first, count), op.x});
    backend_->run(op);
    for (std::size_t index = 0; const Tensor& tensor : tensors_of(op.y)) {
      std::vector<std::byte>& bytes = fitted[index++];
      bytes.resize(bytes.size() + tensor.bytes());
      download(*backend_, std::span(bytes).last(tensor.bytes()), tensor.data);
    }
  }
  for (const std::vector<std::byte>& bytes : fitted) writer_.append(bytes);
}

void Fitter::read(Backend& backend, const Parameter& parameter, Index first, const Rounding& out) const {
  for (std::size_t index = 0; const Tensor& tensor : tensors_of(out)) {
    const std::vector<std::byte>& bytes = latest_.at(parameter.name)[index++];
    backend.upload(tensor.data, bytes.data() + first * (std::ssize(bytes) / parameter.experts),
                   tensor.bytes());
  }
}

void Fitter::save(const std::filesystem::path& /*folder*/) const {
  ensure(false, "a rounding was saved before it was whole");
}

}  // namespace halfbyte
