#include "engine/quantize.h"

#include "bindings.h"
#include "settings/choice.h"

namespace halfbyte::python {
namespace {

template <typename T, int kAxes>
using Input = nb::ndarray<const T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;

auto copy_of(const auto& array) { return std::vector(array.data(), array.data() + array.size()); }

Format quantized_format(std::string_view name) {
  return choose("format", name, names("nvfp4", "mxfp8")) == 0 ? Format::kNvfp4 : Format::kMxfp8;
}

auto quantize_array(const Input<float, 2>& x, std::string_view format, std::string_view scope,
                    bool four_over_six, int bound, std::string_view error, std::string_view error_path,
                    std::string_view device, const BackendOptions& options) {
  const Quantizer quantizer{quantized_format(format),
                            choose<Scope>("scope", scope),
                            {four_over_six, bound, choose<ErrorMetric>("error", error),
                             choose<ErrorPath>("error_path", error_path)}};
  const Settings settings{.engine = {.device = choose<Device>("device", device)}};
  const auto rows = static_cast<Index>(x.shape(0));
  QuantizedMatrix result;
  {
    const nb::gil_scoped_release release;
    std::vector<std::string> warnings;
    result = quantize(*open_device(settings, options, warnings), {x.data(), x.size()}, rows, quantizer);
  }
  const auto by_row = [&](std::vector<std::uint8_t>& bytes) {
    const Index cols = std::ssize(bytes) / rows;
    return to_array(std::move(bytes), {rows, cols});
  };
  const auto or_none = [](std::vector<float>& values) {
    return values.empty() ? std::nullopt : std::optional(to_array(std::move(values)));
  };
  return std::tuple(by_row(result.codes), by_row(result.scales), or_none(result.amax),
                    or_none(result.decode_scale));
}

auto dequantize_arrays(std::string_view format, const Input<std::uint8_t, 2>& codes,
                       const Input<std::uint8_t, 2>& scales,
                       const std::optional<Input<float, 1>>& decode_scale) {
  const auto rows = static_cast<Index>(codes.shape(0));
  std::vector<float> values =
      dequantize({.format = quantized_format(format),
                  .rows = rows,
                  .codes = copy_of(codes),
                  .scales = copy_of(scales),
                  .decode_scale = decode_scale ? copy_of(*decode_scale) : std::vector<float>()});
  const Index cols = std::ssize(values) / rows;
  return to_array(std::move(values), {rows, cols});
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("quantize", &quantize_array, "x"_a, "format"_a, "scope"_a, "four_over_six"_a, "bound"_a,
             "error"_a, "error_path"_a, "device"_a, "options"_a = BackendOptions{});
  module.def("dequantize", &dequantize_arrays, "format"_a, "codes"_a, "scales"_a, "decode_scale"_a.none());
}

}  // namespace halfbyte::python
