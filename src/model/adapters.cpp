#include "model/adapters.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/check.h"

namespace halfbyte {

std::vector<AdapterSpec> new_adapters(const ModelConfig& config, const LoraSettings& settings) {
  const ParameterTable table(config);
  std::set<std::string> idle(settings.targets.begin(), settings.targets.end());
  const auto is_target = [&](const std::string& tensor) {
    bool is_named = settings.targets.empty();
    for (const std::string& pattern : settings.targets) {
      if (!is_named_by(tensor, pattern)) continue;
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
    for (int part = 0; part < std::ssize(weight.parts); ++part) {
      if (is_target(weight.parts[part].name_for(0)) || is_named_whole) parts.push_back(part);
    }
    if (is_stacked && parts.size() == weight.parts.size()) parts = {AdapterSpec::kEveryPart};
    for (const int part : parts) specs.push_back({id, part, settings.rank, settings.alpha});
  }
  if (settings.rank > 0 && !idle.empty()) {
    refuse("lora.targets: \"", *idle.begin(), "\" matches no linear of attention or an MLP; names look like ",
           table[table.final_norm - 1].parts[0].name_for(0));
  }
  return specs;
}

void NewAdapters::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  backend.zero(out.data, out.bytes());
  const auto adapter = std::ranges::find(table_.adapters, parameter.name,
                                         [&](const Adapter& each) { return table_[each.a].name; });
  if (adapter == table_.adapters.end()) return;
  for (Index expert = 0; expert < out.rows / parameter.rows; ++expert) {
    backend.run(FillNormal{.key = key_.child(adapter->a).child(first + expert),
                           .deviation = 1 / std::sqrt(3 * static_cast<float>(parameter.cols)),
                           .y = out.slice(expert * parameter.rows, adapter->rank)});
  }
}

}  // namespace halfbyte
