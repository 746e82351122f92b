#include "layerwise/sweep.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>

#include "settings/fields.h"

namespace halfbyte::layerwise {
namespace {

/// For backward: each layer's input, the last one's output, and the gradient.
std::vector<Tensor> take_streams(Arena& arena, const ModelConfig& config, Index rows, bool for_backward) {
  std::vector<Tensor> streams(for_backward ? config.depth() + 2 : 1);
  for (Tensor& stream : streams) stream = arena.take_rows("stream", DType::kBf16, rows, config.hidden);
  return streams;
}

/// Equal for models that run this layer alike.
std::string key_of(const Model& model, int layer) {
  std::string key;
  bool quantizes = false;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    if (model.parameters[id].layer != layer) continue;
    key += name_of(model.precision.format(id));
    quantizes = quantizes || is_quantized(model.precision.format(id));
  }
  Recipe how = model.precision.recipe();  // Without the fields that choose what to quantize.
  how.keep.clear();
  how.eight_bit.clear();
  how.keep_first_layers = how.keep_last_layers = 0;
  return key + (quantizes ? Settings{.recipe = how}.to_json() : std::string(name_of(how.kv_format)));
}

/// Both are [tokens, top_k].
Index count_flips(std::span<const std::int32_t> reference, std::span<const std::int32_t> own, Index top_k) {
  Index flips = 0;
  for (Index at = 0; at < std::ssize(reference); ++at) {
    const auto experts = own.subspan(at / top_k * top_k, top_k);
    flips += std::ranges::find(experts, reference[at]) == experts.end() ? 1 : 0;
  }
  return flips;
}

}  // namespace

Sweep::Sweep(const StreamedModel& streamed, const Corpus& corpus, std::span<const Recipe> recipes,
             bool for_backward)
    : streamed_(streamed),
      corpus_(corpus),
      for_backward_(for_backward),
      ends_(streamed, corpus, for_backward),
      divergences_(recipes.size()) {
  const ModelConfig& config = streamed.plain.config;
  for (const Recipe& recipe : recipes) lanes_.push_back({Model(config, recipe)});
  const auto layout = [&](Arena& arena) {
    for (Lane& lane : lanes_) lane.streams = take_streams(arena, config, corpus.rows, for_backward);
  };
  arena_.build(streamed.backend, layout, "the activations of every token", "use fewer tokens");
  ends_.embed(input(0, 0));
  for (std::size_t recipe = 1; recipe < size(); ++recipe) {
    copy_rows(streamed.backend, input(recipe, 0), input(0, 0));
  }
}

Index Sweep::bytes(const ModelConfig& config, const Corpus& corpus, Index recipes, bool for_backward) {
  return recipes *
         Arena::measure([&](Arena& arena) { take_streams(arena, config, corpus.rows, for_backward); });
}

const Tensor& Sweep::input(std::size_t recipe, int layer) const {
  return lanes_[recipe].streams[for_backward_ ? layer : 0];
}

/// Returns the experts that each row chose.
std::vector<std::int32_t> Sweep::run(Layer& layer, std::size_t recipe) {
  std::vector<std::int32_t> routes;
  for (std::size_t batch = 0; batch < corpus_.batches.size(); ++batch) {
    const Tensor output = layer.forward(batch, input(recipe, layer.index()));
    copy_rows(streamed_.backend, corpus_.rows_in(input(recipe, layer.index() + 1), batch), output);
    if (const Tensor chosen = layer.activations().chosen.top(output.rows)) {
      routes.resize(routes.size() + chosen.size());
      download(streamed_.backend, std::span(routes).last(chosen.size()), chosen.data);
    }
  }
  return routes;
}

void Sweep::advance(Layer& plain) {
  const int index = plain.index();
  std::map<std::string, std::vector<std::size_t>> users;
  for (std::size_t recipe = 0; recipe < size(); ++recipe) {
    users[key_of(model(recipe), index)].push_back(recipe);
  }
  std::vector<std::vector<std::int32_t>> routes(size());
  for (const auto& [key, recipes] : users) {
    std::optional<Layer> quantized;
    if (recipes.front() > 0) quantized.emplace(plain, model(recipes.front()));
    std::map<std::size_t, std::size_t> successors;
    for (const std::size_t recipe : recipes) {
      std::size_t& leader = lanes_[recipe].leader;
      leader = successors.try_emplace(leader, recipe).first->second;
      if (leader == recipe) {
        routes[recipe] = run(quantized ? *quantized : plain, recipe);
      } else {
        copy_rows(streamed_.backend, input(recipe, index + 1), input(leader, index + 1));
      }
    }
  }
  for (Lane& lane : lanes_)
    lane.flips += count_flips(routes[0], routes[lane.leader], lane.model.config.layers[index].mlp.top_k);
}

void Sweep::compare(std::size_t batch) {
  std::vector<Tensor> outputs;
  for (std::size_t recipe = 0; recipe < size(); ++recipe) {
    outputs.push_back(input(recipe, streamed_.plain.config.depth()));
  }
  ends_.compare(batch, outputs, divergences_);
}

double Sweep::routing_flips(std::size_t recipe) const {
  const Index choices = corpus_.rows * streamed_.plain.config.routes_per_token();
  if (choices == 0) return std::numeric_limits<double>::quiet_NaN();
  return static_cast<double>(lanes_[recipe].flips) / static_cast<double>(choices);
}

}  // namespace halfbyte::layerwise
