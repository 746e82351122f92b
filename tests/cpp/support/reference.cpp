#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/format.h"

namespace halfbyte::test {
namespace {

float amax_of(const float* values, Index count) {
  float amax = 0;
  for (Index i = 0; i < count; ++i) amax = std::max(amax, std::abs(values[i]));
  return amax;
}

/// Through a softmax, row by row.
Values softmax_backward(const Values& weights, Values d) {
  for (Index row = 0; row < d.rows; ++row) {
    double mean = 0;
    for (Index col = 0; col < d.cols; ++col) mean += weights(row, col) * d(row, col);
    for (Index col = 0; col < d.cols; ++col) d(row, col) = weights(row, col) * (d(row, col) - mean);
  }
  return d;
}

struct AttentionHead {
  static constexpr double kHidden = -std::numeric_limits<double>::infinity();

  AttentionHead(const Values& qkv, const AttentionShape& shape, Index head, const Values& sinks)
      : query_column(head * shape.head_dim),
        key_column(shape.query_width() + head / (shape.heads / shape.kv_heads) * shape.head_dim),
        value_column(key_column + shape.kv_width()),
        scale(shape.multiplier > 0 ? shape.multiplier : 1 / std::sqrt(shape.head_dim)),
        queries(qkv.columns(query_column, shape.head_dim)),
        keys(qkv.columns(key_column, shape.head_dim)),
        values(qkv.columns(value_column, shape.head_dim)),
        weights(product(queries * scale, keys.transposed())) {
    for (Index row = 0; row < qkv.rows; ++row) {
      for (Index col = 0; col < qkv.rows; ++col) {
        if (col > row || (shape.window > 0 && col <= row - shape.window)) weights(row, col) = kHidden;
      }
    }
    Values with_sink(qkv.rows, qkv.rows + 1, sinks.rows > 0 ? sinks(0, head) : kHidden);
    with_sink.paste(0, 0, weights);
    weights = softmax(with_sink).columns(0, qkv.rows);
  }

  Index query_column;
  Index key_column;
  Index value_column;
  double scale;
  Values queries;
  Values keys;
  Values values;
  Values weights;
};

}  // namespace

Values quantized(const Values& x, const Quantizer& quantizer) {
  const std::vector<float> all(x.data.begin(), x.data.end());
  const float overall = amax_of(all.data(), std::ssize(all));
  const Index size = block_size(quantizer.format);
  Values y(x.rows, x.cols);
  for (Index row = 0; row < x.rows; ++row) {
    const float amax = quantizer.scope == Scope::kRow ? amax_of(&all[row * x.cols], x.cols) : overall;
    const nvfp4::OuterScale outer = nvfp4::outer_scale(amax, quantizer.four_over_six);
    for (Index first = 0; first < x.cols; first += size) {
      const float* block = &all[row * x.cols + first];
      if (quantizer.format == Format::kMxfp8) {
        const std::uint32_t scale = mxfp8::scale_byte(amax_of(block, size));
        for (Index i = 0; i < size; ++i)
          y(row, first + i) = mxfp8::decode(mxfp8::encode(block[i], scale), scale);
      } else {
        const nvfp4::BlockScale scale = nvfp4::choose_scale(block, outer, quantizer.four_over_six);
        for (Index i = 0; i < size; ++i)
          y(row, first + i) = nvfp4::decode(nvfp4::encode(block[i], scale), scale.byte, outer.decode);
      }
    }
  }
  return y;
}

Values published(const Values& weights, Format format, Index experts, const FourOverSix& four_over_six) {
  Values result = weights.rounded(format == Format::kFp32 ? DType::kF32 : DType::kBf16);
  const Index rows = weights.rows / experts;
  for (Index first = 0; first < weights.rows && is_quantized(format); first += rows) {
    result.paste(first, 0, quantized(result.slice(first, rows), {format, Scope::kTensor, four_over_six}));
  }
  return result;
}

Values softmax(const Values& x) {
  Values y(x.rows, x.cols);
  for (Index row = 0; row < x.rows; ++row) {
    const double peak = *std::max_element(x.data.begin() + row * x.cols, x.data.begin() + (row + 1) * x.cols);
    double total = 0;
    for (Index col = 0; col < x.cols; ++col) total += y(row, col) = std::exp(x(row, col) - peak);
    for (Index col = 0; col < x.cols; ++col) y(row, col) /= total;
  }
  return y;
}

Values rms_norm(const Values& x, const Values& weight, double epsilon) {
  Values y(x.rows, x.cols);
  for (Index row = 0; row < x.rows; ++row) {
    const double size = std::sqrt(std::pow(x.slice(row, 1).rms(), 2) + epsilon);
    for (Index col = 0; col < x.cols; ++col) y(row, col) = x(row, col) / size * weight(0, col);
  }
  return y;
}

NormGradients rms_norm_backward(const Values& x, const Values& weight, double epsilon, const Values& d_y) {
  NormGradients d{Values(x.rows, x.cols), Values(1, x.cols)};
  for (Index row = 0; row < x.rows; ++row) {
    const double size = std::sqrt(std::pow(x.slice(row, 1).rms(), 2) + epsilon);
    double d_size = 0;
    for (Index col = 0; col < x.cols; ++col)
      d_size -= d_y(row, col) * weight(0, col) * x(row, col) / (size * size);
    for (Index col = 0; col < x.cols; ++col) {
      d.d_weight(0, col) += d_y(row, col) * x(row, col) / size;
      d.d_x(row, col) =
          d_y(row, col) * weight(0, col) / size + d_size * x(row, col) / (size * static_cast<double>(x.cols));
    }
  }
  return d;
}

Values attention(const Values& qkv, const AttentionShape& shape, const Values& sinks) {
  Values y(qkv.rows, shape.query_width());
  for (int index = 0; index < shape.heads; ++index) {
    const AttentionHead head(qkv, shape, index, sinks);
    y.paste(0, head.query_column, product(head.weights, head.values));
  }
  return y;
}

Values attention_backward(const Values& qkv, const AttentionShape& shape, const Values& d_y,
                          const Values& sinks) {
  Values d_qkv(qkv.rows, qkv.cols);
  const auto add = [&](Index column, const Values& term) {
    d_qkv.paste(0, column, d_qkv.columns(column, shape.head_dim) + term);
  };
  for (int index = 0; index < shape.heads; ++index) {
    const AttentionHead head(qkv, shape, index, sinks);
    const Values d_head = d_y.columns(head.query_column, shape.head_dim);
    const Values d_scores =
        softmax_backward(head.weights, product(d_head, head.values.transposed())) * head.scale;
    add(head.query_column, product(d_scores, head.keys));
    add(head.key_column, product(d_scores.transposed(), head.queries));
    add(head.value_column, product(head.weights.transposed(), d_head));
  }
  return d_qkv;
}

}  // namespace halfbyte::test
