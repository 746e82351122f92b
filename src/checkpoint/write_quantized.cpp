#include <algorithm>

#include "checkpoint/quantized_folder.h"
#include "checkpoint/shard_writer.h"

namespace halfbyte {
namespace {

/// Lists a folder's tensors, and then writes them in that order.
class Exporter {
 public:
  Exporter(Backend& backend, const Model& model, const Weights& weights, const QuantizedFolder& options)
      : backend_(backend),
        model_(model),
        weights_(weights),
        options_(options),
        is_modelopt_(options.layout == QuantizedLayout::kModelOpt),
        is_nvfp4_(model.precision.recipe().format == Format::kNvfp4),
        has_input_scales_(is_nvfp4_ && options.declares_activations(model.precision.recipe())) {}

  std::vector<TensorInfo> tensors() const {
    std::vector<TensorInfo> all;
    for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
      const Parameter& parameter = model_.parameters[id];
      if (!is_exported_as_codes(model_, id)) {
        list_plain_tensors(model_.config.names, parameter, "BF16", all);
        continue;
      }
      for (Index expert = 0; expert < parameter.experts; ++expert) {
        for (const Part& part : parameter.parts)
          list_quantized(all, module_of(part.name_for(expert)), part.size, parameter.cols);
      }
    }
    return all;
  }

  void write(ShardWriter& writer) {
    for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
      if (model_.parameters[id].is_vector()) {
        writer.append(backend_, weights_.vector(id), true);
      } else if (is_exported_as_codes(model_, id)) {
        write_quantized(writer, id);
      } else {
        write_plain(writer, weights_.matrix(id));
      }
    }
  }

 private:
  void list_quantized(std::vector<TensorInfo>& all, const std::string& module, Index rows, Index cols) const {
    const TensorSuffixes& suffixes = is_modelopt_ ? kModelOptSuffixes : kCompressedTensorsSuffixes;
    if (!is_nvfp4_) {
      all.push_back({module + ".weight", "F8_E4M3", {rows, cols}});
      all.push_back({module + suffixes.scales, "U8", {rows, cols / mxfp8::kBlock}});
      return;
    }
    const std::vector<Index> one_number(is_modelopt_ ? 0 : 1, 1);
    all.push_back({module + suffixes.codes, "U8", {rows, cols / 2}});
    all.push_back({module + suffixes.scales, "F8_E4M3", {rows, cols / nvfp4::kBlock}});
    all.push_back({module + suffixes.outer_scale, "F32", one_number});
    if (has_input_scales_) all.push_back({module + suffixes.input_scale, "F32", one_number});
  }

  void stage(const Arena::Layout& layout) {
    staging_.build(backend_, layout, "exporting a matrix", "export it with --device cpu");
  }

  void write_plain(ShardWriter& writer, const Matrix& matrix) {
    Tensor values;
    stage([&](Arena& arena) { values = arena.take("values", DType::kBf16, matrix.rows, matrix.cols); });
    for (Index expert = 0; expert < matrix.experts; ++expert) {
      backend_.run(Unpack{matrix.slice(expert, 1), values});
      writer.append(backend_, values);
    }
  }

  void write_quantized(ShardWriter& writer, ParameterId id) {
    const Matrix& matrix = weights_.matrix(id);
    Encoded encoded;
    stage([&](Arena& arena) { encoded = take_encoded(arena, matrix); });
    std::vector<float> decode_scales(matrix.rows);
    for (Index expert = 0; expert < matrix.experts; ++expert) {
      backend_.run(ExportCodes{matrix.slice(expert, 1), encoded});
      if (is_nvfp4_) download<float>(backend_, decode_scales, encoded.decode_scale.data);
      for (Index row = 0; const Part& part : model_.parameters[id].parts) {
        writer.append(backend_, encoded.codes.slice(row, part.size));
        writer.append(backend_, encoded.scales.slice(row, part.size));
        if (is_nvfp4_) write_scale(writer, decode_scales[row]);
        if (has_input_scales_) write_scale(writer, input_decode_scale(id));
        row += part.size;
      }
    }
  }

  float input_decode_scale(ParameterId id) const {
    if (options_.input_amax.empty()) return 1;
    return nvfp4::outer_scale(options_.input_amax[id], {.enabled = false}).decode;
  }

  /// A decode scale of ours is a float's reciprocal, and so it survives two more.
  void write_scale(ShardWriter& writer, float decode_scale) const {
    const float stored = is_modelopt_ ? decode_scale : std::min(1.0F / decode_scale, kFloatMax);
    writer.append(std::as_bytes(std::span(&stored, 1)));
  }

  Backend& backend_;
  const Model& model_;
  const Weights& weights_;
  const QuantizedFolder& options_;
  bool is_modelopt_;
  bool is_nvfp4_;
  bool has_input_scales_;
  Arena staging_;
};

}  // namespace

bool QuantizedFolder::declares_activations(const Recipe& recipe) const {
  const bool is_modelopt = layout == QuantizedLayout::kModelOpt;
  const bool is_wanted = recipe.activation_scope != ActivationScope::kNone;
  if (recipe.format == Format::kMxfp8) return is_wanted || is_modelopt;  // ModelOpt has no W8A16.
  return is_wanted && (is_modelopt || !input_amax.empty());
}

void write_quantized_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                            const Weights& weights, const QuantizedFolder& options) {
  Exporter exporter(backend, model, weights, options);
  ShardWriter writer(folder, exporter.tensors(), options.shard_bytes, model.config.carried.get());
  exporter.write(writer);
  writer.commit();
  write_quantized_description(folder, model, options);
}

}  // namespace halfbyte
