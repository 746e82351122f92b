#pragma once

// One linear's weight in a quantized checkpoint, whichever tool wrote it. docs/export.md has the layouts.

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "halfbyte/quantizer.h"

namespace halfbyte {

/// What a layout appends to a module's name.
struct TensorSuffixes {
  const char* codes;
  const char* scales;
  const char* outer_scale;
  const char* input_scale;
};

/// Its outer scales multiply.
inline constexpr TensorSuffixes kModelOptSuffixes{".weight", ".weight_scale", ".weight_scale_2",
                                                  ".input_scale"};
/// Its outer scales divide. MXFP8's codes are in ".weight" here too.
inline constexpr TensorSuffixes kCompressedTensorsSuffixes{".weight_packed", ".weight_scale",
                                                           ".weight_global_scale", ".input_global_scale"};
/// The scales of block-scaled FP8, and of SGLang's MXFP8. Despite the name they multiply.
inline constexpr const char* kInverseScalesSuffix = ".weight_scale_inv";

/// The rows and columns that share one scale of block-scaled FP8.
using Fp8Block = std::array<Index, 2>;

/// "a.b" for "a.b.weight".
std::string module_of(const std::string& tensor);

class StoredMatrix {
 public:
  /// A folder's tensor by name, or null.
  using Lookup = std::function<const StoredTensor*(const std::string& name)>;

  struct Wanted {
    std::string origin;  ///< Names the folder in errors.
    std::string module;
    Index rows = 0;
    Index cols = 0;
    Fp8Block fp8_block{};
  };

  /// Checks the types and shapes of a module's tensors, or gives nothing if it is not stored quantized.
  /// It looks up every tensor that belongs to the weight, so a caller can tell which are left over.
  static std::optional<StoredMatrix> find(const Lookup& lookup, const Wanted& wanted);

  /// NVFP4 or MXFP8. Nothing for FP8 under other scales, which can only be decoded.
  std::optional<Format> format() const { return format_; }
  std::vector<std::byte> read_codes() const { return codes_->read<std::byte>(0, codes_->bytes()); }
  std::vector<std::byte> read_scales() const { return scales_->read<std::byte>(0, scales_->bytes()); }
  float decode_scale() const { return decode_scale_; }

  /// Refuses codes and block scales that stand for NaN, and negative scales. It reads them all.
  void check_values() const;
  /// Fills `out` with whole rows from `first_row` on.
  void decode(Index first_row, std::span<float> out) const;

 private:
  explicit StoredMatrix(Wanted wanted) : wanted_(std::move(wanted)) {}

  const StoredTensor& need(const Lookup& lookup, const char* suffix) const;
  void expect(const StoredTensor& tensor, bool has_right_type, Index cols) const;
  void open_nvfp4(const Lookup& lookup, bool is_modelopt);
  void open_eight_bits(const Lookup& lookup);

  Wanted wanted_;
  std::optional<Format> format_;
  const StoredTensor* codes_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  Fp8Block block_{};  ///< The extent of one of `scales_`.
  float decode_scale_ = 1;
};

}  // namespace halfbyte
