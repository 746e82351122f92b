#pragma once

#include "checkpoint/stored_matrix.h"
#include "model/parameters.h"

namespace halfbyte {

/// A layer's experts as gpt-oss stores them: in one tensor of [experts, inputs, outputs], or in MXFP4 as
/// "<name>_blocks" of [experts, outputs, inputs / 32, 16] and "<name>_scales".
class TransposedExperts {
 public:
  /// Checks the types and shapes, or gives nothing if the folder has neither form.
  static std::optional<TransposedExperts> find(const StoredMatrix::Lookup& lookup, const std::string& origin,
                                               const Parameter& parameter);

  /// One expert's [outputs, inputs].
  void read(Index expert, std::vector<float>& values) const;

  /// MXFP4 has NVFP4's codes, and its powers of two are E4M3 scales if they lie close enough together.
  bool is_exact_in_nvfp4() const;
  /// One expert in that form.
  std::vector<std::uint8_t> read_codes(Index expert) const;
  std::vector<std::uint8_t> read_nvfp4_scales(Index expert, float& decode_scale) const;

 private:
  Index blocks() const;
  std::vector<std::uint8_t> read_exponents(Index expert) const;

  std::string origin_;
  Index rows_ = 0;
  Index cols_ = 0;
  const StoredTensor* values_ = nullptr;  ///< Plain ones, or codes.
  const StoredTensor* scales_ = nullptr;  ///< Null for plain ones.
};

}  // namespace halfbyte
