// DeltaNet's causal convolution. A task is a band of channels, through all the spans.

#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/staging.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kBand = 256;

/// A band's weights, and its latest `taps` inputs.
class FilterBand {
 public:
  FilterBand(const Convolve& op, Index band, Scratch& scratch)
      : first(band * kBand),
        count(lesser(kBand, op.x.cols - first)),
        taps(op.taps()),
        op_(op),
        weights_(scratch.take<float>(taps * kBand)),
        inputs_(scratch.take<float>(taps * kBand)) {
    clear(weights_, taps * kBand);
    for (Index i = 0; i < count * taps; ++i)
      weights_[i % taps * kBand + i / taps] = op.weight.row<float>()[first * taps + i];
  }

  Tensor own(const Tensor& tensor) const { return columns(tensor, first, count); }
  const float* weight(Index tap) const { return weights_ + tap * kBand; }
  /// What `tap` multiplies at `position`.
  float* input(Index position, Index tap) const { return inputs_ + (position + 1 + tap) % taps * kBand; }

  /// Fetches the inputs before the span's first.
  void start(const Span& span) const {
    for (Index tap = 0; tap < taps - 1; ++tap) {
      const Index position = span.start - (taps - 1) + tap;
      if (position < 0) {
        clear(input(span.start, tap), kBand);
      } else if (span.page_table >= 0) {
        read_row(history(tap), span.state, input(span.start, tap));
      } else {
        read_row(own(op_.x), span.parent_row + position, input(span.start, tap));
      }
    }
  }

  /// Takes in the span's next row, and gives its sums.
  void advance(const Span& span, Index row, float* sums) const {
    read_row(own(op_.x), span.first_row + row, input(span.start + row, taps - 1));
    clear(sums, kBand);
    for (Index tap = 0; tap < taps; ++tap) add_products(sums, weight(tap), input(span.start + row, tap));
  }

  /// Leaves the state for `position` to start from.
  void save(const Span& span, Index position) const {
    for (Index tap = 0; tap < taps - 1; ++tap) write_row(history(tap), span.state, input(position, tap));
  }

  void add_products(float* sums, const float* a, const float* b) const {
    for (Index i = 0; i < count; i += kLanes) store(sums + i, fma(load(a + i), load(b + i), load(sums + i)));
  }

  Index first;
  Index count;
  Index taps;

 private:
  Tensor history(Index tap) const { return columns(op_.states, tap * op_.x.cols + first, count); }

  const Convolve& op_;
  float* weights_;  ///< [taps, kBand].
  float* inputs_;   ///< [taps, kBand]: a ring, by position.
};

/// Adds to a row's gradient from the outputs of `span` that read its position.
void gather_outputs(const FilterBand& band, const Tensor& d_sums, const Span& span, Index position,
                    float* d_x, float* buffer) {
  const Index end = lesser(position + band.taps, span.start + span.rows);
  for (Index reader = greater(position, span.start); reader < end; ++reader) {
    read_row(d_sums, span.first_row + reader - span.start, buffer);
    band.add_products(d_x, band.weight(band.taps - 1 - (reader - position)), buffer);
  }
}

}  // namespace

void run(Workers& workers, const Convolve& op) {
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const Span* end = schedule.spans + schedule.families[schedule.family_count];
  workers.for_each(ceil_div(op.x.cols, kBand), 3 * op.x.size(), [&](Index index, Scratch& scratch) {
    const FilterBand band(op, index, scratch);
    float* y = take_row(scratch, kBand);
    for (const Span* span = schedule.spans; span != end; ++span) {
      const bool is_paged = span->page_table >= 0;
      if (is_paged && span->state < 0) continue;
      band.start(*span);
      for (Index row = 0; row < span->rows; ++row) {
        band.advance(*span, row, y);
        for (Index i = 0; i < band.count; i += kLanes) store(y + i, load(y + i) * sigmoid(load(y + i)));
        write_row(band.own(op.y), span->first_row + row, y);
        if (is_paged && row + 1 == span->rows - span->drafted) band.save(*span, span->start + row + 1);
      }
    }
  });
}

void run(Workers& workers, const ConvolveBackward& op) {
  const AttentionSchedule& schedule = schedule_of(op.forward.batch);
  const Span* end = schedule.spans + schedule.families[schedule.family_count];
  workers.for_each(ceil_div(op.d_y.cols, kBand), 8 * op.d_y.size(), [&](Index index, Scratch& scratch) {
    const FilterBand band(op.forward, index, scratch);
    const Tensor d_sums = band.own(op.d_y);
    float* sums = take_row(scratch, kBand);
    float* d = take_row(scratch, kBand);
    float* d_weights = scratch.take<float>(band.taps * kBand);
    clear(d_weights, band.taps * kBand);
    for (const Span* span = schedule.spans; span != end; ++span) {
      band.start(*span);
      for (Index row = 0; row < span->rows; ++row) {
        band.advance(*span, row, sums);
        read_row(d_sums, span->first_row + row, d);
        for (Index i = 0; i < band.count; i += kLanes) store(d + i, load(d + i) * silu_slope(load(sums + i)));
        write_row(d_sums, span->first_row + row, d);
        for (Index tap = 0; tap < band.taps; ++tap)
          band.add_products(d_weights + tap * kBand, d, band.input(span->start + row, tap));
      }
    }
    for (Index i = 0; op.d_weight && i < band.count * band.taps; ++i)
      op.d_weight.row<float>()[band.first * band.taps + i] +=
          d_weights[i % band.taps * kBand + i / band.taps];
    for (const Span* span = schedule.spans; span != end; ++span) {
      for (Index row = 0; row < span->rows; ++row) {
        clear(sums, kBand);
        gather_outputs(band, d_sums, *span, span->start + row, sums, d);
        const bool is_read_beyond = row + band.taps > span->rows;
        for (const Span* child = span + 1;
             is_read_beyond && child != end && child->parent_row == span->first_row; ++child)
          gather_outputs(band, d_sums, *child, row, sums, d);
        write_row(band.own(op.d_x), span->first_row + row, sums);
      }
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
