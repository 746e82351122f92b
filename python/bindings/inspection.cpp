// Opens an engine's insides to tests.

#include <cstring>

#include "bindings.h"
#include "core/check.h"
#include "engine/learner.h"

namespace halfbyte::python {
namespace {

/// A tensor's bytes on the host, without the gaps between its rows.
struct HostTensor {
  DType dtype;
  std::vector<Index> shape;
  std::vector<std::byte> bytes;
};

using Named = std::map<std::string, HostTensor>;

HostTensor fetch(Backend& backend, const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes());
  download<std::byte>(backend, bytes, tensor.data);
  const Index element = size_of(tensor.dtype);
  for (Index row = 1; row < tensor.rows; ++row) {
    std::memmove(&bytes[row * tensor.cols * element], &bytes[row * tensor.stride * element],
                 tensor.cols * element);
  }
  bytes.resize(tensor.size() * element);
  return {tensor.dtype, {tensor.rows, tensor.cols}, std::move(bytes)};
}

template <typename T>
std::vector<T> values_of(const HostTensor& tensor) {
  std::vector<T> values(tensor.bytes.size() / sizeof(T));
  std::ranges::copy(tensor.bytes, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

/// BF16 is widened to F32, which is exact.
nb::object array_of(const HostTensor& tensor) {
  if (tensor.dtype == DType::kF32) return to_array(values_of<float>(tensor), tensor.shape);
  if (tensor.dtype == DType::kF64) return to_array(values_of<double>(tensor), tensor.shape);
  if (tensor.dtype == DType::kI32) return to_array(values_of<std::int32_t>(tensor), tensor.shape);
  if (tensor.dtype == DType::kU8) return to_array(values_of<std::uint8_t>(tensor), tensor.shape);
  std::vector<float> wide;
  for (const std::uint16_t bits : values_of<std::uint16_t>(tensor)) wide.push_back(bf16_to_float(bits));
  return to_array(std::move(wide), tensor.shape);
}

/// Cuts a parameter's values into the checkpoint's tensors. An adapter's factor stays whole.
void add_parts(Named& named, const Parameter& parameter, const HostTensor& values) {
  if (parameter.role == Role::kAdapter) {
    named[parameter.name] = {values.dtype, {parameter.experts, parameter.rows, parameter.cols}, values.bytes};
    return;
  }
  auto next = values.bytes.begin();
  for (Index expert = 0; expert < parameter.experts; ++expert) {
    for (const Part& part : parameter.parts) {
      const Index bytes =
          (parameter.is_vector() ? part.size : part.size * parameter.cols) * size_of(values.dtype);
      named[part.name_for(expert)] = {values.dtype, parameter.shape_of(part), {next, next + bytes}};
      next += bytes;
    }
  }
}

Named masters(Engine& engine) {
  Named named;
  for (ParameterId id = 0; id < engine.model().parameters.size(); ++id) {
    HostTensor whole{DType::kF32, {}, {}};
    engine.optimizer().stream_masters(id, [&](const Tensor& piece) {
      std::ranges::copy(fetch(engine.backend(), piece).bytes, std::back_inserter(whole.bytes));
    });
    add_parts(named, engine.model().parameters[id], whole);
  }
  return named;
}

Named gradients(Engine& engine) {
  Named named;
  for (ParameterId id = 0; id < engine.model().parameters.size(); ++id) {
    if (!engine.model().parameters[id].is_trainable) continue;
    engine.optimizer().show_gradient(id, [&](const Tensor& gradient) {
      add_parts(named, engine.model().parameters[id], fetch(engine.backend(), gradient));
    });
  }
  return named;
}

Named published(Engine& engine) {
  Named named;
  for (ParameterId id = 0; id < engine.model().parameters.size(); ++id) {
    const Parameter& parameter = engine.model().parameters[id];
    Tensor values = engine.weights().vector(id);
    Arena arena;
    if (!parameter.is_vector()) {
      const Index rows = parameter.experts * parameter.rows;
      arena.build(
          engine.backend(),
          [&](Arena& from) { values = from.take("values", DType::kF32, rows, parameter.cols); },
          parameter.name, "inspect a smaller model");
      engine.backend().run(Unpack{engine.weights().matrix(id), values});
    }
    add_parts(named, parameter, fetch(engine.backend(), values));
  }
  return named;
}

Named scorer_buffers(Engine& engine) {
  Named named;
  for (const auto& [name, tensor] : engine.scorer().arena().buffers())
    named[name] = fetch(engine.backend(), tensor);
  return named;
}

auto as_arrays(Named (*read)(Engine&)) {
  return [read](SharedEngine& shared) {
    nb::dict arrays;
    for (const auto& [name, tensor] : shared.use(read)) arrays[name.c_str()] = array_of(tensor);
    return arrays;
  };
}

std::map<std::string, Index> sampler_counters(Engine& engine) {
  const Scheduler& scheduler = engine.sampler().scheduler();
  return {{"active", scheduler.active()},
          {"uncollected", std::ssize(engine.sampler().finished())},
          {"preemptions", scheduler.counters().preemptions},
          {"cached_tokens", scheduler.counters().cached_tokens},
          {"drafted_tokens", scheduler.counters().drafted_tokens},
          {"accepted_tokens", scheduler.counters().accepted_tokens},
          {"kv_tokens", Index{scheduler.limits().pages} * kPageTokens}};
}

}  // namespace

void bind_inspection(nb::module_& module) {
  using Batch = const std::vector<Tokens>&;
  nb::borrow<nb::class_<SharedEngine>>(module.attr("Engine"))
      .def("masters", as_arrays(&masters))
      .def("gradients", as_arrays(&gradients))
      .def("published", as_arrays(&published))
      .def("scorer_buffers", as_arrays(&scorer_buffers))
      .def("sampler_counters", locked(&sampler_counters))
      .def("record_routes", locked([](Engine& engine) { engine.sampler().record_routes(); }))
      .def("accumulate_likelihood", locked([](Engine& engine, Batch prompts, Batch completions) {
             return EngineLearner(engine).accumulate_likelihood(prompts, completions);
           }),
           "prompts"_a, "completions"_a);
}

}  // namespace halfbyte::python
