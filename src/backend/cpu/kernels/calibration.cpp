#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/product.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr int kFitBlock = FitRounding::kBlock;
/// Rows that share each pass over R.
constexpr Index kFitRows = 48;

void read_diagonal(const float* factor, Index size, Index first, FitRounding::Square& block) {
  for (int a = 0; a < kFitBlock; ++a)
    __builtin_memcpy(block[a], factor + (first + a) * size + first, sizeof block[a]);
}

/// Damps a Gram matrix, and replaces its upper triangle by R, 16 rows at a time.
void factorize(float* gram, Index size, float damping, Scratch& scratch) {
  float mean = 0;
  for (Index i = 0; i < size; ++i) mean += gram[i * size + i] / static_cast<float>(size);
  for (Index i = 0; i < size; ++i)
    gram[i * size + i] = FitRounding::damped(gram[i * size + i], mean, damping);
  auto* sums = scratch.take<float>(kFitBlock * size);
  clear(sums, kFitBlock * size);
  for (Index first = 0; first < size; first += kFitBlock) {
    if (first > 0) {
      multiply({.rows = kFitBlock,
                .cols = size - first,
                .depth = first,
                .a = gram + first,
                .a_stride = 1,
                .a_step = size,
                .b = gram + first,
                .b_stride = size,
                .c = sums + first,
                .c_stride = size});
    }
    float* rows = gram + first * size;
    for (int a = 0; a < kFitBlock; ++a)
      add_scaled(rows + a * size + first, sums + a * size + first, -1.0F, size - first);
    FitRounding::Square diagonal;
    read_diagonal(gram, size, first, diagonal);
    FitRounding::factor(diagonal);
    for (int a = 0; a < kFitBlock; ++a)
      __builtin_memcpy(rows + a * size + first, diagonal[a], sizeof diagonal[a]);
    for (Index j = first + kFitBlock; j < size; ++j) {
      float column[kFitBlock];
      for (int a = 0; a < kFitBlock; ++a) column[a] = rows[a * size + j];
      FitRounding::solve_column(diagonal, column);
      for (int a = 0; a < kFitBlock; ++a) rows[a * size + j] = column[a];
    }
  }
}

void fit_rows(const FitRounding& op, Index expert, Index first_row, Index rows, Scratch& scratch) {
  const Index size = op.x.cols;
  const float* factor = op.grams.row<float>(expert * size);
  const nvfp4::OuterScale outer = calibrated::outer_scale(*op.y.amax.row<float>(expert));
  auto* errors = scratch.take<float>(size * kFitRows);  // [column, row], as is the next.
  auto* later = scratch.take<float>(kFitBlock * kFitRows);
  clear(errors, size * kFitRows);
  clear(later, kFitBlock * kFitRows);
  for (Index first = size - kFitBlock; first >= 0; first -= kFitBlock) {
    if (const Index end = first + kFitBlock; end < size) {
      multiply({.rows = kFitBlock,
                .cols = kFitRows,
                .depth = size - end,
                .a = factor + first * size + end,
                .a_stride = size,
                .b = errors + end * kFitRows,
                .b_stride = kFitRows,
                .c = later,
                .c_stride = kFitRows});
    }
    FitRounding::Square diagonal;
    read_diagonal(factor, size, first, diagonal);
    for (Index row = 0; row < rows; ++row) {
      FitRounding::Block block{diagonal, outer};
      for (int i = 0; i < kFitBlock; ++i) {
        block.weights[i] = bf16_to_float(op.x.row<std::uint16_t>(first_row + row)[first + i]);
        block.later[i] = later[i * kFitRows + row];
      }
      const std::uint32_t scale = block.best_scale<FitRounding::kScales>();
      op.y.scales.row<std::uint8_t>(first_row + row)[first / kFitBlock] = static_cast<std::uint8_t>(scale);
      float own[kFitBlock];
      block.round(scale, op.y.offsets.row<std::int8_t>(first_row + row) + first, own);
      for (int i = 0; i < kFitBlock; ++i) errors[(first + i) * kFitRows + row] = own[i];
    }
  }
}

}  // namespace

void run(Workers& workers, const FitRounding& op) {
  const Index experts = op.damping.rows;
  const Index rows = op.x.rows / experts;
  const Index size = op.x.cols;
  workers.for_each(experts, experts * size * size * size / 50, [&](Index expert, Scratch& scratch) {
    float amax = 0;
    const std::uint16_t* weights = op.x.row<std::uint16_t>(expert * rows);
    for (Index i = 0; i < rows * size; ++i) amax = at_least(magnitude(bf16_to_float(weights[i])), amax);
    *op.y.amax.row<float>(expert) = amax;
    factorize(op.grams.row<float>(expert * size), size, *op.damping.row<float>(expert), scratch);
  });
  const Index parts = ceil_div(rows, kFitRows);
  workers.for_each(experts * parts, op.x.size() * (50 + size / 16), [&](Index task, Scratch& scratch) {
    const Index first = task % parts * kFitRows;
    fit_rows(op, task / parts, task / parts * rows + first, lesser(kFitRows, rows - first), scratch);
  });
}

void run(Workers& workers, const PackCalibrated& op) {
  const Index size = op.y.cols;
  const Index panels = op.y.scale_rows();
  workers.for_ranges(op.y.experts * panels, 4 * kPanel * size, [&](Index first, Index end, Scratch& scratch) {
    float* weights = take_row(scratch, size);
    float decode_scale = 0;
    const Encoded encoded{dense(scratch.take<std::uint8_t>(kPanel * size / 2), DType::kU8, kPanel, size / 2),
                          dense(scratch.take<std::uint8_t>(size), DType::kU8, kPanel, size / kFitBlock),
                          dense(&decode_scale, DType::kF32, 1, 1)};
    for (Index panel = first; panel < end; ++panel) {
      const Index expert = panel / panels;
      const Index top = panel % panels * kPanel;
      const nvfp4::OuterScale outer = calibrated::outer_scale(*op.rounding.amax.row<float>(expert));
      decode_scale = outer.decode;
      for (Index lane = 0; lane < lesser(kPanel, op.y.rows - top); ++lane) {
        const Index row = expert * op.y.rows + top + lane;
        read_row(op.x, row, weights);
        round_row(DType::kBf16, weights, size);
        for (Index col = 0; col < size; col += kFitBlock) {
          std::uint32_t codes[kFitBlock];
          encoded.scales.row<std::uint8_t>(lane)[col / kFitBlock] =
              static_cast<std::uint8_t>(calibrated::encode_block(
                  weights + col, op.rounding.offsets.row<std::int8_t>(row) + col,
                  op.rounding.scales.row<std::uint8_t>(row)[col / kFitBlock], outer, codes));
          for (int i = 0; i < kFitBlock; i += 2) {
            encoded.codes.row<std::uint8_t>(lane)[(col + i) / 2] =
                static_cast<std::uint8_t>(codes[i] | codes[i + 1] << 4);
          }
        }
      }
      import_panel(op.y, panel, encoded, 0);
    }
  });
}

void run(Workers& workers, const WeighRows& op) {
  const Index slots = op.positions ? op.positions.cols : 1;
  workers.for_ranges(
      op.residual.rows, op.residual.cols + slots * op.x.cols, [&](Index first, Index end, Scratch& scratch) {
        float* values = take_row(scratch, greater(op.residual.cols, op.x.cols));
        for (Index token = first; token < end; ++token) {
          read_row(op.residual, token, values);
          const float inverse = inverse_rms(values, op.residual.cols, 1e-12F);
          for (Index slot = 0; slot < slots; ++slot) {
            const Index row = op.positions ? op.positions.row<std::int32_t>(token)[slot] : token;
            read_row(op.x, op.is_sorted ? row : token, values);
            scale_row(values, values, inverse * (op.weights ? op.weights.row<float>(token)[slot] : 1.0F),
                      op.x.cols);
            write_row(op.y, row, values);
          }
        }
      });
}

void run(Workers& workers, const KlDivergence& op) {
  const Index count = op.p_logits.cols;
  workers.for_ranges(op.y.rows, 2 * count, [&](Index first, Index end, Scratch& scratch) {
    float* p = take_row(scratch, count);
    float* q = take_row(scratch, count);
    for (Index row = first; row < end; ++row) {
      read_row(op.p_logits, row, p);
      read_row(op.q_logits, row, q);
      const HeadResult of_p = op.p_results[row];
      const HeadResult of_q = op.q_results[row];
      *op.y.row<float>(row) = sum_over(count, [&](Floats sum, Index i) {
        const Floats log_p = (load(p + i) - of_p.peak) - of_p.log_total;
        const Floats log_q = (load(q + i) - of_q.peak) - of_q.log_total;
        return lanes_before(count, i) ? fma(exp(log_p), log_p - log_q, sum) : sum;
      });
    }
  });
}

void run(Workers& workers, const KlBackward& op) {
  const KlDivergence& kl = op.kl;
  const Index count = kl.p_logits.cols;
  workers.for_ranges(kl.y.rows, 2 * count, [&](Index first, Index end, Scratch& scratch) {
    float* p = take_row(scratch, count);
    float* q = take_row(scratch, count);
    for (Index row = first; row < end; ++row) {
      read_row(kl.p_logits, row, p);
      read_row(kl.q_logits, row, q);
      const HeadResult of_p = kl.p_results[row];
      const HeadResult of_q = kl.q_results[row];
      const float mean = *kl.y.row<float>(row);
      const float slope = *op.d_y.row<float>(row);
      for (Index i = 0; i < count; i += kLanes) {
        const Floats log_p = (load(p + i) - of_p.peak) - of_p.log_total;
        const Floats log_q = (load(q + i) - of_q.peak) - of_q.log_total;
        store(p + i, exp(log_p) * ((log_p - log_q) - mean) * slope);
      }
      write_row(op.d_p_logits, row, p);
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
