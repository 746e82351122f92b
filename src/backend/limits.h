#pragma once

// The shapes that the GPU's kernels can run. `check_gpu_shapes` holds a model to them before it loads.

namespace halfbyte::gpu {

inline constexpr int kWidthMultiple = 8;
inline constexpr int kMaxWidth = 49152;
inline constexpr int kHeadDimMultiple = 16;
inline constexpr int kMaxHeadDim = 256;
inline constexpr int kNarrowHeadDim = 128;  ///< The most for INT8 keys and values, and for DeltaNet's heads.
inline constexpr int kMaxTaps = 4;
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxVocabulary = 1 << 21;

}  // namespace halfbyte::gpu
