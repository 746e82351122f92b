#include "tools/bench/bench.h"

#include "bindings.h"

namespace halfbyte::python {
namespace {

double copy_bandwidth(Engine& engine) { return bench::copy_bandwidth(engine.backend()); }

std::pair<Metrics, std::vector<std::vector<std::int32_t>>> experts(Engine& engine, int tokens) {
  bench::ExpertsResult result = bench::experts(engine, tokens);
  return {std::move(result.figures), std::move(result.offsets)};
}

std::vector<Metrics> loop(Engine& engine, int prompt_tokens, double median_length, double sigma, int steps) {
  return bench::loop(engine, {prompt_tokens, median_length, sigma}, steps);
}

using Bf16Bits = nb::ndarray<std::uint16_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

nb::tuple backward_products(SharedEngine& shared, const Bf16Bits& x, const Bf16Bits& weights,
                            const Bf16Bits& d_y, Index experts, bool nvfp4) {
  const auto view = [](const Bf16Bits& bits) {
    return dense(bits.data(), DType::kBf16, bits.shape_ptr()[0], bits.shape_ptr()[1]);
  };
  const bench::BackwardOperands operands{nvfp4 ? Format::kNvfp4 : Format::kBf16, experts, view(x),
                                         view(weights), view(d_y)};
  auto result = shared.use([&](Engine& engine) { return bench::backward_products(engine, operands); });
  return nb::make_tuple(result.seconds, to_array(std::move(result.d_x)),
                        to_array(std::move(result.d_weight)));
}

}  // namespace

void bind_bench(nb::module_& module) {
  module.def("bench_copy", locked(&copy_bandwidth));
  module.def("bench_experts", locked(&experts));
  module.def("bench_decode", locked(&bench::decode));
  module.def("bench_publish", locked(&bench::publish));
  module.def("bench_train", locked(&bench::train));
  module.def("bench_backward", &backward_products);
  module.def("bench_loop", locked(&loop));
  module.def("bench_loop_summary", &bench::summarize_loop, "steps"_a, "skipped"_a);
}

}  // namespace halfbyte::python
