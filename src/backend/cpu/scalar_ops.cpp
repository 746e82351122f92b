#include "backend/cpu/scalar_ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "backend/cpu/layout.h"

namespace halfbyte::cpu {
namespace {

void put(const Tensor& tensor, Index row, Index col, float value) {
  if (tensor.dtype == DType::kF32) {
    tensor.row<float>(row)[col] = value;
  } else {
    tensor.row<std::uint16_t>(row)[col] = float_to_bf16(value);
  }
}

float look_up(const Matrix& table, Index token, Index col) {
  const Index lane = token % kPanel;
  if (table.format == Format::kFp32) {
    return panel_of<Fp32Tile>(table, 0, token / kPanel)[col / kTile].values[col % kTile][lane];
  }
  const std::uint32_t pair =
      panel_of<Bf16Tile>(table, 0, token / kPanel)[col / kTile].pairs[col % kTile / 2][lane];
  return bf16_to_float(static_cast<std::uint16_t>(pair >> (16 - col % 2 * 16)));
}

/// One row of a quantized `Matrix`, and the same row in the checkpoint layout.
struct CodeRow {
  CodeRow(const Matrix& packed, const Encoded& encoded, Index row, Index encoded_row)
      : matrix(packed),
        expert(row / packed.rows),
        panel(row % packed.rows / kPanel),
        lane(row % packed.rows % kPanel),
        codes(encoded.codes.row<std::uint8_t>(encoded_row)),
        scales(encoded.scales.row<std::uint8_t>(encoded_row)) {}

  std::uint32_t& word(Index col) const {
    return panel_of<Nvfp4Tile>(matrix, expert, panel)[col / kTile].codes[col % kTile / 16][col / 8 % 2][lane];
  }

  std::uint8_t& element(Index col) const {
    return panel_of<Mxfp8Tile>(matrix, expert, panel)[col / kTile].elements[col % kTile][lane];
  }

  std::uint8_t& scale(Index block) const {
    return matrix.format == Format::kNvfp4
               ? panel_of<Nvfp4Tile>(matrix, expert, panel)[block / 4].scales[block % 4][lane]
               : panel_of<Mxfp8Tile>(matrix, expert, panel)[block / 2].scales[block % 2][lane];
  }

  void export_row() const {
    for (Index block = 0; block < matrix.cols / block_size(matrix.format); ++block)
      scales[block] = scale(block);
    if (matrix.format == Format::kMxfp8) {
      for (Index col = 0; col < matrix.cols; ++col) codes[col] = element(col);
      return;
    }
    for (Index col = 0; col < matrix.cols; col += 8) {
      std::uint32_t in_order = 0;
      for (int i = 0; i < 8; ++i) in_order |= (word(col) >> Nvfp4Tile::shift(i) & 15U) << 4 * i;
      std::memcpy(codes + col / 2, &in_order, sizeof in_order);
    }
  }

  void import_row() const {
    for (Index block = 0; block < matrix.cols / block_size(matrix.format); ++block)
      scale(block) = scales[block];
    if (matrix.format == Format::kMxfp8) {
      for (Index col = 0; col < matrix.cols; ++col) element(col) = codes[col];
      return;
    }
    for (Index col = 0; col < matrix.cols; col += 8) {
      std::uint32_t in_order = 0;
      std::uint32_t packed = 0;
      std::memcpy(&in_order, codes + col / 2, sizeof in_order);
      for (int i = 0; i < 8; ++i) packed |= (in_order >> 4 * i & 15U) << Nvfp4Tile::shift(i);
      word(col) = packed;
    }
  }

  const Matrix& matrix;
  Index expert;
  Index panel;
  Index lane;
  std::uint8_t* codes;
  std::uint8_t* scales;
};

}  // namespace

void run_scalar(Workers& workers, const Embed& op) {
  workers.for_ranges(op.y.rows, 3 * op.y.cols, [&](Index first, Index end, Scratch&) {
    for (Index row = first; row < end; ++row) {
      const Index token = *op.batch.tokens.row<std::int32_t>(row);
      for (Index col = 0; col < op.y.cols; ++col)
        put(op.y, row, col, look_up(op.table, token, col) * op.multiplier);
    }
  });
}

void run_scalar(Workers& workers, const RotaryFactors& op) {
  const Index half = op.frequencies.cols;
  workers.for_ranges(op.y.rows, 30 * half, [&](Index first, Index end, Scratch&) {
    for (Index row = first; row < end; ++row) {
      const auto position = static_cast<float>(*op.batch.positions.row<std::int32_t>(row));
      auto* factors = op.y.row<float>(row);
      for (Index i = 0; i < half; ++i) {
        const float angle = position * op.frequencies.row<float>()[i];
        factors[i] = std::cos(angle) * op.gain;
        factors[half + i] = std::sin(angle) * op.gain;
      }
    }
  });
}

void run_scalar(Workers& /*workers*/, const CopyPages& op) {
  for (void* store : {op.kv.keys, op.kv.values}) {
    for (int head = 0; head < op.kv.heads; ++head) {
      const Tensor slots = head_of(op.kv, store, head);
      for (const PageCopy& copy : op.copies) {
        const Tensor from = slots.slice(Index{copy.from} * kPageTokens, copy.tokens);
        std::memmove(slots.slice(Index{copy.to} * kPageTokens, copy.tokens).data, from.data, from.bytes());
      }
    }
  }
}

void run_scalar(Workers& /*workers*/, const RoundToBf16& op) {
  std::transform(op.x.row<float>(), op.x.row<float>() + op.x.size(), op.y.row<float>(),
                 [](float value) { return round_to_bf16(value); });
}

void run_scalar(Workers& workers, const ExportCodes& op) {
  workers.for_ranges(op.x.experts * op.x.rows, op.x.cols, [&](Index first, Index end, Scratch&) {
    for (Index row = first; row < end; ++row) {
      const CodeRow codes(op.x, op.y, row, row);
      codes.export_row();
      if (op.x.format == Format::kNvfp4 && row < op.y.decode_scale.rows) {
        *op.y.decode_scale.row<float>(row) = outer_scale_of(op.x, codes.expert, codes.panel);
      }
    }
  });
}

void import_panel(const Matrix& y, Index panel, const Encoded& x, Index first_row) {
  const Index panel_bytes = y.expert_bytes() / y.scale_rows();
  std::memset(static_cast<std::byte*>(y.data) + panel * panel_bytes, 0, panel_bytes);
  const Index top = panel % y.scale_rows() * kPanel;
  const Index rows = std::min<Index>(kPanel, y.rows - top);
  for (Index lane = 0; lane < rows; ++lane)
    CodeRow(y, x, panel / y.scale_rows() * y.rows + top + lane, first_row + lane).import_row();
  if (y.format != Format::kNvfp4) return;
  y.outer[panel] = rows > 0 ? *x.decode_scale.row<float>(x.decode_scale.rows == 1 ? 0 : first_row) : 0;
}

void run_scalar(Workers& workers, const ImportCodes& op) {
  const Matrix& y = op.y;
  workers.for_ranges(y.experts * y.scale_rows(), kPanel * y.cols, [&](Index first, Index end, Scratch&) {
    for (Index panel = first; panel < end; ++panel) {
      import_panel(y, panel, op.x, panel / y.scale_rows() * y.rows + panel % y.scale_rows() * kPanel);
    }
  });
}

void run_scalar(Workers& workers, const FillNormal& op) {
  workers.for_ranges(op.y.size(), 60, [&](Index first, Index end, Scratch&) {
    for (Index i = first; i < end; ++i)
      put(op.y, 0, i, op.mean + op.deviation * op.key.child(op.first + i).normal());
  });
}

void sort_routes(const Route& op, Scratch& scratch) {
  const auto* chosen = op.chosen.row<std::int32_t>();
  auto* offsets = op.dispatch.offsets.row<std::int32_t>();
  std::fill_n(offsets, op.experts + 1, 0);
  for (Index slot = 0; slot < op.chosen.size(); ++slot) ++offsets[chosen[slot] + 1];
  for (int expert = 0; expert < op.experts; ++expert) offsets[expert + 1] += offsets[expert];
  auto* next = scratch.take<std::int32_t>(op.experts);
  std::copy_n(offsets, op.experts, next);
  for (std::int32_t token = 0; token < op.chosen.rows; ++token) {
    for (Index slot = token * op.chosen.cols; slot < (token + 1) * op.chosen.cols; ++slot) {
      const std::int32_t row = next[chosen[slot]]++;
      op.dispatch.positions.row<std::int32_t>()[slot] = row;
      *op.dispatch.tokens.row<std::int32_t>(row) = token;
    }
  }
}

float least_kept_score(const float* scores, const float* weights, Index count, const HeadQuery& query,
                       Scratch& scratch) {
  struct Candidate {
    float score;
    float weight;
  };
  const auto is_higher = [](const Candidate& a, const Candidate& b) { return a.score > b.score; };
  const auto mass = [](const Candidate* from, const Candidate* to) {
    double total = 0;
    for (; from != to; ++from) total += from->weight;
    return total;
  };
  auto* first = scratch.take<Candidate>(count);
  Candidate* end = first + count;
  for (Index i = 0; i < count; ++i) first[i] = {scores[i], weights[i]};

  float least = -std::numeric_limits<float>::infinity();
  if (query.top_k > 0 && query.top_k < count) {
    std::nth_element(first, first + query.top_k - 1, end, is_higher);
    least = first[query.top_k - 1].score;
    end = std::partition(first + query.top_k, end,
                         [&](const Candidate& other) { return other.score == least; });
  }
  if (query.top_p >= 1) return least;

  // Halves the range that holds the candidate at which the mass reaches top-p, without sorting it.
  double missing = query.top_p * mass(first, end);
  while (end - first > 1) {
    Candidate* middle = first + (end - first) / 2;
    std::nth_element(first, middle, end, is_higher);
    if (const double upper = mass(first, middle); upper >= missing) {
      end = middle;
    } else {
      missing -= upper;
      first = middle;
    }
  }
  return first->score;
}

}  // namespace halfbyte::cpu
