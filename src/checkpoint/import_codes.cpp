// The part of `FolderWeights` that hands a checkpoint's own codes to the back end.

#include <algorithm>

#include "checkpoint/model_folder.h"
#include "core/check.h"

namespace halfbyte {

bool FolderWeights::read_codes(Backend& backend, const Parameter& parameter, const Matrix& out) {
  const auto mxfp4 = transposed_.find(parameter.name);
  const bool is_mxfp4 =
      mxfp4 != transposed_.end() && out.format == Format::kNvfp4 && mxfp4->second.is_exact_in_nvfp4();
  for (Index expert = 0; expert < parameter.experts && !is_mxfp4; ++expert) {
    for (const Part& part : parameter.parts) {
      const StoredMatrix* stored = quantized(part, expert);
      if (stored == nullptr || stored->format() != out.format) return false;
    }
  }
  Arena staging;
  Encoded encoded;
  staging.build(
      backend, [&](Arena& arena) { encoded = take_encoded(arena, out); }, "loading " + parameter.name,
      "use a smaller model");
  for (Index expert = 0; expert < parameter.experts; ++expert) {
    std::vector<float> decode_scales;
    for (const Part& part : parameter.parts) {
      if (is_mxfp4) {
        float decode_scale = 0;
        upload<std::uint8_t>(backend, encoded.codes.data, mxfp4->second.read_codes(expert));
        upload<std::uint8_t>(backend, encoded.scales.data,
                             mxfp4->second.read_nvfp4_scales(expert, decode_scale));
        decode_scales.assign(part.size, decode_scale);
        continue;
      }
      const StoredMatrix& stored = *quantized(part, expert);
      const Index row = std::ssize(decode_scales);
      require(row % Matrix::kScaleRows == 0 || decode_scales.back() == stored.decode_scale(), origin_, ": \"",
              part.name_for(expert), "\" has an outer scale of its own, but starts at row ", row,
              " of its product, which is no multiple of ", Matrix::kScaleRows, "; use the bf16 recipe");
      stored.check_values();
      upload<std::byte>(backend, encoded.codes.row<std::byte>(row), stored.read_codes());
      upload<std::byte>(backend, encoded.scales.row<std::byte>(row), stored.read_scales());
      decode_scales.resize(row + part.size, stored.decode_scale());
    }
    if (encoded.decode_scale) upload<float>(backend, encoded.decode_scale.data, decode_scales);
    backend.run(ImportCodes{encoded, out.slice(expert, 1)});
  }
  backend.synchronize();
  return true;
}

}  // namespace halfbyte
