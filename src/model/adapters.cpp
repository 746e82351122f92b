#include "model/adapters.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <thread>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr double kNewAdaptersAlpha = 32;

/// Adds scale * B^T * A to one expert's rows of a weight.
struct LowRankUpdate {
  static void add_row(const void* closure, Index row, int /*thread*/) {
    const auto& [a, b, rank, scale, weight] = *static_cast<const LowRankUpdate*>(closure);
    std::vector<float> sums(weight.cols);
    for (Index k = 0; k < rank; ++k) {
      const float factor = b[k * weight.rows + row];
      for (Index col = 0; col < weight.cols; ++col) sums[col] += factor * a[k * weight.cols + col];
    }
    for (Index col = 0; col < weight.cols; ++col) weight.row<float>(row)[col] += scale * sums[col];
  }

  const float* a;
  const float* b;
  Index rank;
  float scale;
  Tensor weight;
};

}  // namespace

const Adapter& adapter_with(const ParameterTable& table, const Parameter& factor) {
  const auto found = std::ranges::find_if(table.adapters, [&](const Adapter& each) {
    return table[each.a].name == factor.name || table[each.b].name == factor.name;
  });
  ensure(found != table.adapters.end(), factor.name, " is no adapter's factor");
  return *found;
}

std::vector<AdapterSpec> new_adapters(const ModelConfig& config, const LoraSettings& settings) {
  const ParameterTable table(config);
  std::set<std::string> idle(settings.targets.begin(), settings.targets.end());
  const auto is_target = [&](const std::string& tensor) {
    bool is_named = settings.targets.empty();
    for (const std::string& pattern : settings.targets) {
      if (pattern != "all-linear" && !is_named_by(tensor, pattern)) continue;  // That is PEFT's word.
      is_named = true;
      idle.erase(pattern);
    }
    return is_named;
  };
  std::vector<AdapterSpec> specs;
  for (ParameterId id = 0; id < table.size() && settings.rank > 0; ++id) {
    const Parameter& weight = table[id];
    if (!weight.is_linear()) continue;
    const bool is_stacked = !weight.stacked_name.empty();
    const bool is_named_whole = is_stacked && is_target(weight.stacked_name);
    std::vector<int> parts;
    std::string named;
    std::string left_out;
    for (int part = 0; part < std::ssize(weight.parts); ++part) {
      for (Index expert = 0; expert < weight.experts; ++expert) {
        const std::string name = weight.parts[part].name_for(expert);
        (is_target(name) || is_named_whole ? named : left_out) = name;
      }
      if (named == weight.parts[part].name_for(weight.experts - 1)) parts.push_back(part);
    }
    if (is_stacked && !named.empty()) {
      require(left_out.empty(), "lora.targets names ", named, " but not ", left_out,
              "; a layer's experts are one matrix, with gate and up together, so name both or neither");
      parts = {AdapterSpec::kEveryPart};
    }
    for (const int part : parts)
      specs.push_back({id, part, settings.rank, settings.alpha > 0 ? settings.alpha : kNewAdaptersAlpha});
  }
  if (settings.rank > 0 && !idle.empty()) {
    refuse("lora.targets: \"", *idle.begin(), "\" matches no linear of attention or an MLP; names look like ",
           table[table.final_norm - 1].parts[0].name_for(0));
  }
  return specs;
}

void NewAdapters::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  backend.zero(out.data, out.bytes());
  const Adapter& adapter = adapter_with(table_, parameter);
  if (table_[adapter.a].name != parameter.name) return;
  for (Index expert = 0; expert < out.rows / parameter.rows; ++expert) {
    backend.run(FillNormal{.key = key_.child(adapter.a).child(first + expert),
                           .deviation = 1 / std::sqrt(3 * static_cast<float>(parameter.cols)),
                           .y = out.slice(expert * parameter.rows, adapter.rank)});
  }
}

MergedWeights::MergedWeights(std::unique_ptr<const Model> adapted, std::unique_ptr<WeightSource> base,
                             std::unique_ptr<WeightSource> factors)
    : adapted_(std::move(adapted)),
      base_(std::move(base)),
      factors_(std::move(factors)),
      threads_(std::max(1, static_cast<int>(std::thread::hardware_concurrency()))) {}

std::span<const Adapter> MergedWeights::adapters_of(const Parameter& parameter) const {
  const ParameterTable& table = adapted_->parameters;
  const auto found = std::ranges::find(table.all, parameter.name, &Parameter::name);
  return table.adapters_of(static_cast<ParameterId>(found - table.all.begin()));
}

std::vector<float> MergedWeights::read_factor(Backend& backend, ParameterId id, Index first, Index count) {
  const Parameter& factor = adapted_->parameters[id];
  Arena arena;
  Tensor staged;
  arena.build(
      backend,
      [&](Arena& from) { staged = from.take("factor", DType::kF32, count * factor.rows, factor.cols); },
      "merging an adapter", "free some memory");
  factors_->read(backend, factor, first, staged);
  std::vector<float> values(staged.size());
  download<float>(backend, values, staged.data);
  if (adapted_->precision.activation_type() == DType::kBf16) {
    for (float& value : values) value = round_to_bf16(value);
  }
  return values;
}

void MergedWeights::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  base_->read(backend, parameter, first, out);
  const Index count = out.rows / parameter.rows;
  for (const Adapter& adapter : adapters_of(parameter)) {
    const std::vector<float> a = read_factor(backend, adapter.a, first, count);
    const std::vector<float> b = read_factor(backend, adapter.b, first, count);
    const Index outputs = adapted_->parameters[adapter.b].cols;
    std::vector<float> values(outputs * parameter.cols);
    for (Index expert = 0; expert < count; ++expert) {
      auto* rows = out.row<float>(expert * parameter.rows + adapter.first_output);
      download<float>(backend, values, rows);
      const LowRankUpdate update{&a[expert * std::ssize(a) / count], &b[expert * std::ssize(b) / count],
                                 adapter.rank, static_cast<float>(adapter.alpha / adapter.rank),
                                 dense(values.data(), DType::kF32, outputs, parameter.cols)};
      threads_.run(outputs, &LowRankUpdate::add_row, &update);
      upload<float>(backend, rows, values);
    }
  }
}

bool MergedWeights::read_codes(Backend& backend, const Parameter& parameter, const Matrix& out) {
  return adapters_of(parameter).empty() && base_->read_codes(backend, parameter, out);
}

}  // namespace halfbyte
