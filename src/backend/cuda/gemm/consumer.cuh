#pragma once

#include "backend/cuda/device/fp4.cuh"
#include "backend/cuda/gemm/tiles.cuh"

namespace halfbyte::cuda {

/// One group's share of a tile that has at most `Width` tokens.
template <typename T, int Width, bool Expands>
class Consumer {
 public:
  HB_DEVICE Consumer(const Job& product, const Tile& tile, int group)
      : product_(product), tile_(tile), group_(group), thread_(threadIdx.x % kGroupThreads) {}

  HB_DEVICE void run(typename T::Pipeline& ring) {
    float weight_scales[T::kSlices];
    if constexpr (T::kFormat == Format::kNvfp4) load_weight_scales(weight_scales);
    if constexpr (Expands) prefetch_factors();
    Shared stage = 0;
    HB_UNROLL
    for (auto& sums : sums_) Core::settle(sums);
#pragma unroll 1
    for (int first = 0; first < product_.sum_squares; first += T::kDepth) {
      stage = ring.take();
      const auto release_previous = [&] {
        if (first > 0) ring.release(2);
      };
      if constexpr (!T::kAsynchronous) {
        if constexpr (T::kTakesCodes) {
          multiply_codes(stage);
        } else {
          multiply_portably(stage);
        }
        if (first + T::kDepth < product_.sum_squares) ring.release();
      } else if constexpr (T::kFormat == Format::kBf16) {
        multiply_plain(stage);
        Core::template wait<1>();
        release_previous();
      } else {
        multiply_packed(stage, release_previous);
      }
    }
    Core::wait();
    HB_UNROLL
    for (auto& sums : sums_) Core::settle(sums);
    if constexpr (T::kFormat == Format::kNvfp4) apply_scales(stage, weight_scales);
    ring.release();
    if constexpr (Expands) await_earlier_kernels();
    HB_UNROLL
    for (int slice = 0; slice < T::kSlices; ++slice) {
      if constexpr (Expands) {
#pragma unroll 1
        for (const LowRank::Factor& factor : product_.expand) expand(factor, slice);
      }
      if (product_.bias) add_bias(slice);
      if (T::kWeightRows == Along::kOutput && product_.add_to_y) add_previous(slice);
      if (product_.y.dtype == DType::kF32) {
        store_wide(slice);
      } else if constexpr (T::kAsynchronous) {
        store_narrow(slice);
      } else {
        store_narrow_portably(slice);
      }
    }
  }

 private:
  using Core = Mma<T::kAsynchronous>;
  static constexpr int kOutputTokens = Width < T::kOutputTokens ? Width : T::kOutputTokens;

  HB_DEVICE Shared square(Shared stage, int slice, int panel) const {
    return stage + T::kWeightsOffset + ((group_ * T::kSlices + slice) * T::kDepth + panel) * T::kWeightBytes;
  }

  HB_DEVICE static Operand<Along::kSum> tokens(Shared stage, int panel, int step) {
    return {stage + panel * T::kPanelBytes, step};
  }

  HB_DEVICE int first_output(int slice) const {
    return (tile_.first_square + group_ * T::kSlices + slice) * T::kStrip;
  }
  HB_DEVICE int end_output() const {
    const int cols = static_cast<int>(product_.y.cols);
    return T::kStrips == 1 ? cols : min(cols, first_output(0) + T::kStrip);
  }
  HB_DEVICE int output_of(int slice, int sum) const {
    return first_output(slice) + thread_ / kWarp * 16 + lane_index() / 4 + sum / 2 % 2 * 8;
  }
  HB_DEVICE static int token_of(int sum) { return sum / 4 * 8 + lane_index() % 4 * 2 + sum % 2; }

  HB_DEVICE void multiply_plain(Shared stage) {
    Core::begin();
    HB_UNROLL
    for (int panel = 0; panel < T::kDepth; ++panel) {
      HB_UNROLL
      for (int step = 0; step < kPanelSteps; ++step) {
        HB_UNROLL
        for (int slice = 0; slice < T::kSlices; ++slice) {
          Core::add(sums_[slice], Operand<T::kWeightRows>(square(stage, slice, panel), step),
                    tokens(stage, panel, step));
        }
      }
    }
    Core::commit();
  }

  /// Each square is widened while the tensor cores work on the one before it.
  HB_DEVICE void multiply_packed(Shared stage, auto release_previous) {
    constexpr int kCount = T::kDepth * T::kSlices;
    static_assert(kCount % 2 == 0, "the two sets of fragments alternate across stages");
    const auto load = [&](int index) {
      return Packed<T::kFormat>::load(&at<std::byte>(square(stage, index % T::kSlices, index / T::kSlices)),
                                      thread_);
    };
    constexpr bool kLoadsAhead = T::kResidents <= 2;  // Otherwise the other blocks hide the latency.
    Packed<T::kFormat> next = load(0);
    HB_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const Packed<T::kFormat> packed = kLoadsAhead || index == 0 ? next : load(index);
      if (kLoadsAhead && index + 1 < kCount) next = load(index + 1);
      packed.widen(fragments_[index % 2]);
      Core::settle(fragments_[index % 2]);
      if (index == 0) {
        Core::wait();
        release_previous();
      }
      Core::begin();
      HB_UNROLL
      for (int step = 0; step < kPanelSteps; ++step) {
        Core::add(sums_[index % T::kSlices], fragments_[index % 2][step],
                  tokens(stage, index / T::kSlices, step));
      }
      Core::commit();
      Core::template wait<1>();
    }
  }

  /// `mma.sync` takes its operands from registers, and shared memory cannot fill them as fast as it uses
  /// them. So the tokens are read once for all slices.
  HB_DEVICE void multiply_portably(Shared stage) {
    HB_UNROLL
    for (int panel = 0; panel < T::kDepth; ++panel) {
      Fragment weights[T::kSlices][kPanelSteps];
      if constexpr (T::kFormat != Format::kBf16) {
        HB_UNROLL
        for (int slice = 0; slice < T::kSlices; ++slice)
          Packed<T::kFormat>::load(&at<std::byte>(square(stage, slice, panel)), thread_)
              .widen(weights[slice]);
      }
      HB_UNROLL
      for (int step = 0; step < kPanelSteps; ++step) {
        if constexpr (T::kFormat == Format::kBf16) {
          HB_UNROLL
          for (int slice = 0; slice < T::kSlices; ++slice)
            Operand<T::kWeightRows>(square(stage, slice, panel), step).load_own(weights[slice][step]);
        }
        tokens(stage, panel, step).template for_each_eight<Width>([&](int first, auto b0, auto b1) {
          HB_UNROLL
          for (int slice = 0; slice < T::kSlices; ++slice)
            Core::add_16x8(sums_[slice] + first / 2, weights[slice][step], b0, b1);
        });
      }
    }
  }

  /// A square's 64 codes of a token take the 32 bytes of one step of BF16, and load as that does.
  HB_DEVICE void multiply_codes(Shared stage) {
    static_assert(T::kSlices == 1);
#pragma unroll(T::kEmulated || Width > 64 ? 1 : T::kDepth)
    for (int index = 0; index < T::kDepth; ++index) {
      const fp4::Left weights = fp4::load_left(&at<std::byte>(square(stage, 0, index)), thread_);
      const Shared scales = stage + T::kPanelBytes + lane_index() / 4 * T::kBlockScaleBytes + 4 * index;
      tokens(stage, 0, index).template for_each_eight<Width>([&](int first, auto b0, auto b1) {
        fp4::add_16x8<T::kEmulated>(sums_[0] + first / 2, weights,
                                    {{b0, b1}, at<std::uint32_t>(scales + first * T::kBlockScaleBytes)});
      });
    }
  }

  HB_DEVICE void load_weight_scales(float (&scales)[T::kSlices]) const {
    const Matrix& weight = product_.weight;
    HB_UNROLL
    for (int slice = 0; slice < T::kSlices; ++slice) {
      const Index entry = min(Index{output_of(slice, 0) / Matrix::kScaleRows}, weight.scale_rows() - 1);
      scales[slice] = weight.outer[tile_.expert * weight.scale_rows() + entry];
    }
  }

  HB_DEVICE void apply_scales(Shared stage, const float (&weight_scales)[T::kSlices]) {
    constexpr float kGain = T::kTakesCodes ? 1 : Packed<Format::kNvfp4>::kGain;
    HB_UNROLL
    for (int first = 0; first < Width / 2; first += 4) {
      const float2 pair =
          product_.x_scales ? at<float2>(stage + T::kScalesOffset + 4 * token_of(first)) : float2{1, 1};
      HB_UNROLL
      for (int slice = 0; slice < T::kSlices; ++slice) {
        HB_UNROLL
        for (int sum = first; sum < first + 4; ++sum) {
          sums_[slice][sum] =
              (sums_[slice][sum] * kGain) * ((sum % 2 == 0 ? pair.x : pair.y) * weight_scales[slice]);
        }
      }
    }
  }

  /// The epilogue reads them from global memory, and should find them in L2.
  HB_DEVICE void prefetch_factors() const {
#pragma unroll 1
    for (const LowRank::Factor& factor : product_.expand) {
      const auto rank = static_cast<int>(factor.thin.cols);
      const int col = first_output(thread_ % T::kSlices) - factor.first;
      if (thread_ / T::kSlices < rank && col >= 0 && col < factor.weight.cols)
        prefetch_line(factor.weight.row<Bf16>(tile_.expert * rank + thread_ / T::kSlices) + col);
    }
  }

  /// An adapter's second product, 16 terms at a time. `mma.sync` lays its results out as `wgmma` does.
  HB_DEVICE void expand(const LowRank::Factor& factor, int slice) {
    const auto rank = static_cast<int>(factor.thin.cols);
    const auto width = static_cast<int>(factor.weight.cols);
    const int first = first_output(slice) + thread_ / kWarp * 16 - factor.first;
    if (first >= width || first + 16 <= 0) return;
    const auto pair_at = [](const Bf16* at) { return *reinterpret_cast<const std::uint32_t*>(at); };
    const Bf16* thin = factor.thin.row<Bf16>(tile_.first_row) + lane_index() % 4 * 2;
#pragma unroll 1
    for (int term = 0; term < rank; term += kStep) {
      const bool is_whole = term + kStep <= rank;
      const Bf16* row = factor.weight.row<Bf16>(tile_.expert * rank + term + lane_index() / 4);
      Fragment weights;
      HB_UNROLL
      for (int index = 0; index < 4; ++index) {
        const int col = first + index % 2 * 8 + lane_index() % 4 * 2;
        const bool exists = col >= 0 && col < width && (is_whole || index < 2);
        weights[index] = exists ? pair_at(row + index / 2 * 8 * width + col) : 0;
      }
      HB_UNROLL
      for (std::uint32_t& pair : weights) pair = transposed(pair);
      HB_UNROLL
      for (int token = 0; token < Width; token += 8) {
        const Bf16* own = thin + min(token + lane_index() / 4, tile_.rows - 1) * rank + term;
        float terms[4] = {};
        Core::add_16x8(terms, weights, pair_at(own), is_whole ? pair_at(own + 8) : 0);
        HB_UNROLL
        for (int index = 0; index < 4; ++index) sums_[slice][token / 2 + index] += terms[index];
      }
    }
  }

  HB_DEVICE void add_bias(int slice) {
    const int last = static_cast<int>(product_.y.cols) - 1;
    const float biases[] = {product_.bias[min(output_of(slice, 0), last)],
                            product_.bias[min(output_of(slice, 2), last)]};
    HB_UNROLL
    for (int sum = 0; sum < Width / 2; ++sum) sums_[slice][sum] += biases[sum / 2 % 2];
  }

  HB_DEVICE void add_previous(int slice) {
    for_own_results<Bf16>(slice,
                          [&](int sum, const Bf16& place) { sums_[slice][sum] += bf16_to_float(place); });
  }

  HB_DEVICE void store_wide(int slice) const {
    for_own_results<float>(slice, [&](int sum, float& place) { place = sums_[slice][sum]; });
  }

  /// Calls `f(sum, place)` for each of this thread's sums that has a place in y.
  template <typename Value>
  HB_DEVICE void for_own_results(int slice, auto f) const {
    const int cols_left = end_output() - output_of(slice, 0);
    const int rows_left = tile_.rows - token_of(0);
    const auto stride = static_cast<int>(product_.y.stride);
    Value* first = product_.y.row<Value>(tile_.first_row + token_of(0)) + output_of(slice, 0);
    HB_UNROLL
    for (int sum = 0; sum < Width / 2; ++sum) {
      const int row = sum / 4 * 8 + sum % 2;
      const int col = sum / 2 % 2 * 8;
      if (row < rows_left && col < cols_left) f(sum, (first + Index{row} * stride)[col]);
    }
  }

  /// Transposes through shared memory, so that each token's 64 outputs leave as one line.
  HB_DEVICE void store_narrow(int slice) const {
    const Shared panel = shared_base() + T::kOutputOffset + group_ * T::kOutputBytes;
    HB_UNROLL
    for (int first = 0; first < Width; first += kOutputTokens) {
      if (first >= tile_.rows) break;
      sync_group<T::kGroups>(group_);
      HB_UNROLL
      for (int token = 0; token < kOutputTokens; token += kStep) {
        Fragment pairs;
        to_fragment(pairs, sums_[slice], (first + token) / kStep);
        const int row = token + lane_index() / 16 * 8 + lane_index() % 8;
        store_transposed(panel + piece_offset(row, thread_ / kWarp * 2 + lane_index() / 8 % 2), pairs);
      }
      sync_group<T::kGroups>(group_);
      const int col = first_output(slice) + thread_ % 8 * 8;
#pragma unroll 1
      for (int token = thread_ / 8; token < kOutputTokens; token += kGroupThreads / 8) {
        if (first + token >= tile_.rows || col >= end_output()) break;
        store_eight(tile_.first_row + first + token, col,
                    at<uint4>(panel + piece_offset(token, thread_ % 8)));
      }
    }
  }

  /// Transposes in registers, which leaves all of shared memory to the ring. Neighbouring lanes then trade
  /// pairs, so that each has eight outputs of one token.
  HB_DEVICE void store_narrow_portably(int slice) const {
    const int col = first_output(slice) + thread_ / kWarp * 16 + lane_index() % 2 * 8;
    HB_UNROLL
    for (int first = 0; first < Width; first += kStep) {
      if (first >= tile_.rows) break;
      Fragment pairs;
      to_fragment(pairs, sums_[slice], first / kStep);
      HB_UNROLL
      for (std::uint32_t& pair : pairs) pair = transposed(pair);
      const uint4 bits = gather_eight(pairs);
      const int token = first + lane_index() % 4 / 2 * 8 + lane_index() / 4;
      if (token < tile_.rows && col < product_.y.cols) store_eight(tile_.first_row + token, col, bits);
    }
  }

  HB_DEVICE void store_eight(int row, int col, uint4 bits) const {
    Bf16* to = product_.y.row<Bf16>(row) + col;
    if (col + Eight::kSize <= product_.y.cols) {
      *reinterpret_cast<uint4*>(to) = bits;
    } else {
      store_ragged(to, bits, static_cast<int>(product_.y.cols) - col);
    }
  }

  const Job& product_;
  Tile tile_;
  int group_;
  int thread_;
  Fragment fragments_[2][kPanelSteps];
  float sums_[T::kSlices][Width / 2] = {};
};

}  // namespace halfbyte::cuda
