#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "support/devices.h"

namespace halfbyte::test {
namespace {

constexpr DeltaShape kDeltaShapes[] = {{1, 1, 8, 8, 2}, {2, 6, 24, 40, 3}, {1, 2, 128, 128, 4}};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// A packed batch, and each of its sequences' rows. Some spans are shorter than the convolution, and with
/// `is_crowded` there are more than a GPU runs at once.
struct Families {
  explicit Families(bool is_crowded) {
    add(37, {1, 20, 2});
    add(1, {3, 1});
    add(18, {});
    for (int family = 0; is_crowded && family < 25; ++family) add(2, {1, 2});
  }

  void add(int prompt, const std::vector<int>& responses) {
    const int parent = rows();
    const Indices own = add_span({parent, prompt}, {});
    for (const int response : responses)
      sequences.push_back(add_span({rows(), response, prompt, -1, parent}, own));
    if (responses.empty()) sequences.push_back(own);
  }

  Indices add_span(const Span& span, Indices earlier) {
    batch.spans.push_back(span);
    batch.tokens.resize(span.first_row + span.rows);
    for (int row = span.first_row; row < rows(); ++row) earlier.push_back(row);
    return earlier;
  }

  int rows() const { return static_cast<int>(batch.tokens.size()); }

  Batch batch;
  std::vector<Indices> sequences;
};

/// The two ops' inputs, or their gradients, and what they give.
struct DeltaValues {
  DeltaValues(const DeltaShape& shape, Index rows, double size)
      : qkv(normal(rows, shape.qkv_width(), 1) * size),
        gates(normal(rows, Index{2} * shape.value_heads, 2, 2) * size),
        log_rate((normal(1, shape.value_heads, 3) + Values(1, shape.value_heads, -2)) * size),
        step_bias(normal(1, shape.value_heads, 4) * size),
        filter(normal(1, Index{shape.qkv_width()} * shape.taps, 5, 0.5) * size) {}

  Values qkv, gates, log_rate, step_bias, filter;
};

/// One value head over one sequence, keeping every state. It adds to `d`, and clears the `d_y` that it has
/// used.
void delta_reference(const DeltaShape& shape, int head, const Indices& rows, const DeltaValues& x, Values& y,
                     Values& d_y, DeltaValues& d) {
  const Index keys = shape.key_dim;
  const Index q_at = head / (shape.value_heads / shape.key_heads) * keys;
  const Index k_at = shape.key_width() + q_at;
  const Index y_at = Index{head} * shape.value_dim;
  const Index v_at = Index{2} * shape.key_width() + y_at;
  const double rate = std::exp(x.log_rate(0, head));
  const double q_gain = 1 / std::sqrt(keys);
  const auto length = [&](Index row, Index at) {
    return std::sqrt(std::pow(x.qkv.slice(row, 1).columns(at, keys).rms(), 2) * static_cast<double>(keys) +
                     1e-6);
  };
  const auto unit = [&](Index row, Index at) {
    return x.qkv.slice(row, 1).columns(at, keys) * (1 / length(row, at));
  };
  const auto step = [&](Index row) { return x.gates(row, shape.value_heads + head) + x.step_bias(0, head); };
  const auto log_decay = [&](Index row) { return -rate * std::log1p(std::exp(step(row))); };
  const auto inner = [](const Values& a, const Values& b) {
    return std::inner_product(a.data.begin(), a.data.end(), b.data.begin(), 0.0);
  };

  Values state(keys, shape.value_dim);
  std::vector<Values> decayed, errors, states;
  for (const Index row : rows) {
    decayed.push_back(state * std::exp(log_decay(row)));
    errors.push_back(x.qkv.slice(row, 1).columns(v_at, shape.value_dim) +
                     product(unit(row, k_at), decayed.back()) * -1);
    state =
        decayed.back() + product(unit(row, k_at).transposed(), errors.back() * logistic(x.gates(row, head)));
    states.push_back(state);
    y.paste(row, y_at, product(unit(row, q_at) * q_gain, state));
  }

  Values d_state(keys, shape.value_dim);
  for (Index index = std::ssize(rows) - 1; index >= 0; --index) {
    const Index row = rows[index];
    const auto add = [&](Index at, const Values& term) {
      d.qkv.paste(row, at, d.qkv.slice(row, 1).columns(at, term.cols) + term);
    };
    const auto add_through_unit = [&](Index at, const Values& term) {
      add(at, (term + unit(row, at) * -inner(term, unit(row, at))) * (1 / length(row, at)));
    };
    const Values d_out = d_y.slice(row, 1).columns(y_at, shape.value_dim);
    const double beta = logistic(x.gates(row, head));
    d_y.paste(row, y_at, Values(1, shape.value_dim));
    d_state = d_state + product(unit(row, q_at).transposed(), d_out * q_gain);
    const Values d_v = product(unit(row, k_at), d_state) * beta;
    add(v_at, d_v);
    add_through_unit(q_at, product(d_out * q_gain, states[index].transposed()));
    add_through_unit(k_at, product(errors[index] * beta, d_state.transposed()) +
                               product(d_v * -1, decayed[index].transposed()));
    d.gates(row, head) += inner(d_v, errors[index]) * (1 - beta);
    d_state = d_state + product(unit(row, k_at).transposed(), d_v * -1);
    const double d_log_decay = inner(d_state, decayed[index]);
    d.gates(row, shape.value_heads + head) -= d_log_decay * rate * logistic(step(row));
    d.step_bias(0, head) -= d_log_decay * rate * logistic(step(row));
    d.log_rate(0, head) += d_log_decay * log_decay(row);
    d_state = d_state * std::exp(log_decay(row));
  }
}

void convolve_reference(int taps, const Indices& rows, const DeltaValues& x, Values& y, Values& d_y,
                        DeltaValues& d) {
  for (Index index = 0; index < std::ssize(rows); ++index) {
    const Index first_tap = std::max<Index>(taps - 1 - index, 0);
    for (Index channel = 0; channel < y.cols; ++channel) {
      double sum = 0;
      for (Index tap = first_tap; tap < taps; ++tap)
        sum += x.filter(0, channel * taps + tap) * x.qkv(rows[index - taps + 1 + tap], channel);
      y(rows[index], channel) = sum * logistic(sum);
      const double d_sum =
          std::exchange(d_y(rows[index], channel), 0) * logistic(sum) * (1 + sum * logistic(-sum));
      for (Index tap = first_tap; tap < taps; ++tap) {
        d.filter(0, channel * taps + tap) += d_sum * x.qkv(rows[index - taps + 1 + tap], channel);
        d.qkv(rows[index - taps + 1 + tap], channel) += d_sum * x.filter(0, channel * taps + tap);
      }
    }
  }
}

class DeltaNetTest : public DeviceTest {
 protected:
  StagedBatch stage(const Batch& batch) const { return backend().stage(batch, {1, 1, 16}); }
  Tensor vector(const Values& values) const { return device().table(DType::kF32, values); }

  DeltaRule rule(const StagedBatch& batch, const DeltaShape& shape, const DeltaValues& x,
                 const Tensor& qkv) const {
    return {.batch = batch,
            .shape = shape,
            .qkv = qkv,
            .gates = device().activation(DType::kF32, x.gates),
            .log_rate = vector(x.log_rate),
            .step_bias = vector(x.step_bias),
            .y = device().activation(DType::kF32, x.qkv.rows, shape.value_width())};
  }
};

TEST_P(DeltaNetTest, TheRuleAndItsGradients) {
  for (const DeltaShape& shape : kDeltaShapes) {
    const Families packed(shape.key_dim == 8);
    const DType type = shape.key_dim == 8 ? DType::kBf16 : device().activation_types().back();
    const Index rows = packed.rows();
    const DeltaValues x(shape, rows, 1);
    Values d_y = normal(rows, shape.value_width(), 6);
    DeltaRule forward = rule(stage(packed.batch), shape, x, device().activation(type, x.qkv));
    forward.errors = device().table(DType::kF32, rows, shape.value_width());
    const Values ones(1, shape.value_heads, 1);
    const DeltaRuleBackward op{forward,
                               device().activation(type, d_y),
                               device().activation(DType::kF32, rows, DeltaRuleBackward::work_width(shape)),
                               device().activation(type, rows, shape.qkv_width()),
                               device().activation(type, rows, x.gates.cols),
                               vector(ones),
                               vector(ones)};
    device().run(forward);
    device().run(op);

    Values y(rows, shape.value_width());
    DeltaValues d(shape, rows, 0);
    for (const Indices& sequence : packed.sequences) {
      for (int head = 0; head < shape.value_heads; ++head)
        delta_reference(shape, head, sequence, x, y, d_y, d);
    }
    const std::string name = concat("keys of ", shape.key_dim, ": ");
    expect_close(name + "y", device().read(forward.y), y, stored_as(DType::kF32, 1e-4));
    expect_close(name + "d_qkv", device().read(op.d_qkv), d.qkv, stored_as(type, 1e-4));
    expect_close(name + "d_gates", device().read(op.d_gates), d.gates, stored_as(type, 1e-4, 1e-5));
    expect_close(name + "d_log_rate", device().read(op.d_log_rate), d.log_rate + ones, {.absolute = 1e-3});
    expect_close(name + "d_step_bias", device().read(op.d_step_bias), d.step_bias + ones, {.absolute = 1e-3});
  }
}

TEST_P(DeltaNetTest, TheConvolutionAndItsGradients) {
  for (const DeltaShape& shape : kDeltaShapes) {
    Families packed(true);
    packed.add(400, {30});  // A GPU takes large batches in another way.
    const DType type = device().activation_types().back();
    const Index rows = packed.rows();
    const DeltaValues x(shape, rows, 1);
    Values d_y = normal(rows, shape.qkv_width(), 6);
    const Convolve forward{.batch = stage(packed.batch),
                           .x = device().activation(type, x.qkv),
                           .weight = vector(x.filter),
                           .y = device().activation(type, rows, shape.qkv_width())};
    const ConvolveBackward op{forward, device().activation(type, d_y),
                              device().activation(type, rows, shape.qkv_width()), vector(x.filter)};
    device().run(forward);
    device().run(op);

    Values y(rows, shape.qkv_width());
    DeltaValues d(shape, rows, 0);
    for (const Indices& sequence : packed.sequences) convolve_reference(shape.taps, sequence, x, y, d_y, d);
    const std::string name = concat(shape.taps, " taps: ");
    expect_close(name + "y", device().read(forward.y), y, stored_as(type, 1e-4));
    expect_close(name + "d_x", device().read(op.d_x), d.qkv,
                 stored_as(type, type == DType::kBf16 ? 3e-2 : 1e-4));
    expect_close(name + "d_weight", device().read(op.d_weight), d.filter + x.filter, stored_as(type, 1e-4));
  }
}

/// As the sampler does it: in pieces, each followed by drafts that are rejected, and beside a skipped span.
TEST_P(DeltaNetTest, PagedHasThePackedBits) {
  for (const DeltaShape& shape : kDeltaShapes) {
    const Families packed(false);
    const DeltaValues x(shape, packed.rows(), 1);
    const Tensor history = device().table(DType::kF32, 3, shape.history_floats());
    const Tensor states = device().table(DType::kF32, 3, shape.state_floats());
    const auto run = [&](const Batch& batch, const DeltaValues& own) {
      const Convolve convolve{stage(batch), device().activation(DType::kBf16, own.qkv), vector(x.filter),
                              history, device().activation(DType::kBf16, own.qkv.rows, own.qkv.cols)};
      DeltaRule op = rule(convolve.batch, shape, own, convolve.y);
      op.states = states;
      device().run(convolve);
      device().run(op);
      return device().read(op.y);
    };
    const Values whole = run(packed.batch, x);
    const Indices& sequence = packed.sequences[1];
    for (int start = 0; const int rows : {1, 1, 2, 19, 1, 33}) {
      const int drafted = start % 3;
      const Indices kept(sequence.begin() + start, sequence.begin() + start + rows);
      Indices source(1 + rows + drafted, 7);
      std::ranges::copy(kept, source.begin() + 1);
      DeltaValues own = x;
      own.qkv = x.qkv.gather(source);
      own.gates = x.gates.gather(source);
      const Batch batch{source, {{0, 1, 5, 0}, {1, rows + drafted, start, 0, -1, 2, drafted}}, {0}, {}};
      expect_same_bits(concat("keys of ", shape.key_dim, " from ", start), run(batch, own).slice(1, rows),
                       whole.gather(kept));
      start += rows;
    }
  }
}

HB_ON_EVERY_DEVICE(DeltaNetTest);

}  // namespace
}  // namespace halfbyte::test
