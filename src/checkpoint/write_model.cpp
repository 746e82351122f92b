#include "checkpoint/adapter_record.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/quantization_config.h"
#include "checkpoint/recipe_file.h"
#include "checkpoint/rounding_file.h"
#include "checkpoint/shard_writer.h"
#include "core/json.h"

namespace halfbyte {
namespace {

bool is_wide(const Model& model) { return model.precision.recipe().format == Format::kFp32; }

/// In the order in which they lie within the masters.
std::vector<TensorInfo> plain_tensors(const Model& model) {
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : model.parameters.all) {
    list_plain_tensors(model.config.names, parameter, is_wide(model) ? "F32" : "BF16", tensors);
  }
  return tensors;
}

}  // namespace

void list_plain_tensors(const TensorNames& names, const Parameter& parameter, const char* dtype,
                        std::vector<TensorInfo>& tensors) {
  if (names.saves_stacked && !parameter.stacked_name.empty()) {
    if (names.stacks_transposed)
      return tensors.push_back(
          {parameter.stacked_name, dtype, {parameter.experts, parameter.cols, parameter.rows}, true});
    return tensors.push_back(
        {parameter.stacked_name, dtype, {parameter.experts, parameter.rows, parameter.cols}});
  }
  for (Index expert = 0; expert < parameter.experts; ++expert) {
    for (const Part& part : parameter.parts)
      tensors.push_back({part.name_for(expert), dtype, parameter.shape_of(part)});
  }
}

void write_model_description(const std::filesystem::path& folder, const Model& model,
                             const std::string& quantization_config) {
  make_folder(folder);
  if (model.has_adapters()) return AdapterRecord::of(model).write(folder, model.precision.recipe());
  // Quantized weights are their own rounding.
  Recipe recipe = model.precision.recipe();
  if (model.is_calibrated() && quantization_config.empty()) {
    model.config.rounding->save(folder);
  } else {
    recipe.calibration_tokens = 0;
    std::filesystem::remove(folder / kRoundingFile);
  }
  write_recipe_file(folder, recipe);
  if (!model.config.generation_source.empty()) {
    write_text(folder / "generation_config.json", model.config.generation_source);
  }
  Json config = parse_json_object(model.config.source, "config.json");
  const char* dtype = is_wide(model) ? "float32" : "bfloat16";
  if (!config.contains("dtype")) config["torch_dtype"] = dtype;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = dtype;
    if (config.contains("text_config") && config["text_config"].contains(key))
      config["text_config"][key] = dtype;
  }
  config.erase("quantization_config");
  if (!quantization_config.empty()) config["quantization_config"] = Json::parse(quantization_config);
  std::filesystem::remove(folder / kModelOptConfigFile);
  write_text(folder / "config.json", config.dump(2) + "\n");
}

void write_model_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                        const MasterStream& masters, Index shard_bytes) {
  ShardWriter writer(folder, plain_tensors(model), shard_bytes, model.config.carried.get());
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    masters(id, [&](const Tensor& piece) { writer.append(backend, piece, !is_wide(model)); });
  }
  writer.commit();
  write_model_description(folder, model);
}

void write_model_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                        WeightSource& source, Index shard_bytes) {
  ShardWriter writer(folder, plain_tensors(model), shard_bytes, model.config.carried.get());
  Arena staging;
  for (const Parameter& parameter : model.parameters.all) {
    Tensor master;
    staging.build(
        backend,
        [&](Arena& arena) { master = arena.take("master", DType::kF32, parameter.rows, parameter.cols); },
        "saving " + parameter.name, "export it with --device cpu");
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      source.read(backend, parameter, expert, master);
      writer.append(backend, master, !is_wide(model));
    }
  }
  writer.commit();
  write_model_description(folder, model);
}

}  // namespace halfbyte
