
#include "checkpoint/safetensors.h"
#include "support/linear_case.h"
#include "support/reference.h"
#include "support/shared_files.h"

namespace halfbyte::test {
namespace {

/// Far below the gap between two codes.
constexpr Tolerance kDecoded{.relative = 1e-6};

Encoded allocate_encoded(Device& device, Format format, Index rows, Index cols, Index scale_rows) {
  return {device.table(DType::kU8, rows, cols * bits_per_code(format) / 8),
          device.table(DType::kU8, rows, cols / block_size(format)),
          format == Format::kNvfp4 ? device.table(DType::kF32, scale_rows, 1) : Tensor{}};
}

Quantize run_quantize(Device& device, const Tensor& x, const Quantizer& quantizer) {
  const Index scale_rows = quantizer.scope == Scope::kRow ? x.rows : 1;
  const Quantize op{x, quantizer, allocate_encoded(device, quantizer.format, x.rows, x.cols, scale_rows),
                    quantizer.format == Format::kNvfp4 ? device.table(DType::kF32, scale_rows, 1) : Tensor{}};
  device.run(op);
  return op;
}

Values decode(Device& device, const Encoded& encoded, Format format) {
  const Values codes = device.read(encoded.codes);
  const Values scales = device.read(encoded.scales);
  const Values outer = encoded.decode_scale ? device.read(encoded.decode_scale) : Values();
  Values values(scales.rows, scales.cols * block_size(format));
  for (Index row = 0; row < values.rows; ++row) {
    for (Index col = 0; col < values.cols; ++col) {
      const auto byte = static_cast<std::uint32_t>(codes(row, col * bits_per_code(format) / 8));
      const auto scale = static_cast<std::uint32_t>(scales(row, col / block_size(format)));
      values(row, col) = format == Format::kMxfp8
                             ? mxfp8::decode(byte, scale)
                             : nvfp4::decode(byte >> (col % 2 * 4) & 15U, scale,
                                             static_cast<float>(outer(row % outer.rows, 0)));
    }
  }
  return values;
}

Values unpack(Device& device, const Matrix& matrix, DType dtype = DType::kF32) {
  const Tensor y = device.table(dtype, matrix.experts * matrix.rows, matrix.cols);
  device.run(Unpack{matrix, y});
  return device.read(y);
}

Values values_of(const StoredTensor& stored) {
  Values values(stored.shape[0], stored.elements() / stored.shape[0]);
  std::vector<float> floats(values.data.size());
  if (stored.dtype == "U8") {
    std::ranges::copy(stored.read<std::uint8_t>(0, std::ssize(floats)), floats.begin());
  } else {
    stored.read_floats(0, floats);
  }
  values.data.assign(floats.begin(), floats.end());
  return values;
}

Quantizer quantizer_of(const std::map<std::string, std::string>& metadata) {
  if (metadata.at("format") == "mxfp8") return {Format::kMxfp8};
  const std::string& scope = metadata.at("scope");
  return {Format::kNvfp4,
          scope == "row"      ? Scope::kRow
          : scope == "tensor" ? Scope::kTensor
                              : Scope::kTile16,
          {metadata.at("four_over_six") == "1", std::stoi(metadata.at("e4m3_max")),
           metadata.at("err_mode") == "MAE" ? ErrorMetric::kMae : ErrorMetric::kMse,
           metadata.at("err_path") == "fp16" ? ErrorPath::kFp16 : ErrorPath::kStrict}};
}

std::vector<std::pair<std::string, Quantizer>> quantizers(Scope scope) {
  return {{"mxfp8", {Format::kMxfp8}},
          {"nvfp4 4/6", {Format::kNvfp4, scope}},
          {"nvfp4 plain", {Format::kNvfp4, scope, {.enabled = false}}},
          {"nvfp4 4/6 mae 448", {Format::kNvfp4, scope, {true, 448, ErrorMetric::kMae, ErrorPath::kStrict}}},
          {"nvfp4 4/6 fp16", {Format::kNvfp4, scope, {true, 256, ErrorMetric::kMse, ErrorPath::kFp16}}}};
}

using QuantizeTest = DeviceTest;

TEST_P(QuantizeTest, GoldenVectors) {
  const std::filesystem::path folder = shared_path("vectors");
  HB_REQUIRE_SHARED(folder);
  const SafetensorsFile inputs(folder / "inputs.safetensors");
  int modes = 0;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
    if (path.extension() != ".safetensors" || path.stem() == "inputs") continue;
    ++modes;
    const SafetensorsFile golden(path);
    const Quantizer quantizer = quantizer_of(golden.metadata());
    for (const auto& [name, input] : inputs.tensors()) {
      if (name.starts_with("nonfinite") || input.shape[1] % block_size(quantizer.format) != 0) continue;
      const auto expect = [&, prefix = name + "."](const char* key, const Tensor& actual) {
        expect_same_bits(concat(path.stem().string(), " ", prefix, key), device().read(actual),
                         values_of(golden.at(prefix + key)));
      };
      const Tensor x = device().table(input.dtype == "BF16" ? DType::kBf16 : DType::kF32, values_of(input));
      const Quantize op = run_quantize(device(), x, quantizer);
      expect("codes", op.y.codes);
      expect("scales", op.y.scales);
      if (quantizer.format == Format::kNvfp4) {
        expect("amax", op.amax);
        expect("decode_scale", op.y.decode_scale);
      }
      if (HasFailure()) return;
    }
  }
  EXPECT_EQ(modes, 28);
}

/// The quantizers that a step really runs, on the inputs that were picked to expose a wrong order or tie.
TEST_P(QuantizeTest, GoldenInputsThroughPackAndQuantizeRows) {
  const std::filesystem::path path = shared_path("vectors/inputs.safetensors");
  HB_REQUIRE_SHARED(path);
  const SafetensorsFile inputs(path);
  for (const auto& [name, input] : inputs.tensors()) {
    if (input.dtype != "BF16" || name.starts_with("nonfinite")) continue;
    const Values x = values_of(input);
    for (const auto& [mode, quantizer] : quantizers(Scope::kRow)) {
      if (x.cols % block_size(quantizer.format) != 0) continue;
      expect_same_bits(concat("Pack ", mode, " ", name),
                       unpack(device(), device().packed(quantizer.format, 1, x, quantizer.four_over_six)),
                       published(x, quantizer.format, 1, quantizer.four_over_six));
      if (x.rms() < 1e-20 || x.rms() > 1e20)
        continue;  // Reading activations back would underflow or overflow.
      const QuantizedRows rows = device().quantized_rows(quantizer, x.rows, x.cols);
      device().run(QuantizeRows{device().activation(DType::kBf16, x), rows});
      expect_close(concat("QuantizeRows ", mode, " ", name), device().read(rows), quantized(x, quantizer),
                   {.relative = kDecoded.relative, .absolute = 1e-30});
    }
  }
}

/// Few distinct values make the two candidates' errors equal, or nearly so, in many blocks.
TEST_P(QuantizeTest, CloseCallsOfFourOverSixFollowTheDefinition) {
  Values x = normal(512, 512, 1, 3);
  for (double& value : x.data) value = std::round(value);
  for (const auto& [mode, quantizer] : quantizers(Scope::kRow)) {
    for (const double size : {1.0, 0x1p-40}) {
      const QuantizedRows rows = device().quantized_rows(quantizer, x.rows, x.cols);
      device().run(QuantizeRows{device().activation(DType::kBf16, x * size), rows});
      expect_close(mode, device().read(rows), quantized(x * size, quantizer), kDecoded);
    }
  }
}

TEST_P(QuantizeTest, MatchesTheScalarDefinitions) {
  const Values x = (uneven(133, 544, 1) * 1.001).rounded(DType::kF32);
  for (const Scope scope : {Scope::kRow, Scope::kTensor}) {
    for (const auto& [mode, quantizer] : quantizers(scope)) {
      const Quantize op = run_quantize(device(), device().table(DType::kF32, x), quantizer);
      expect_same_bits(mode + (scope == Scope::kRow ? " by row" : " by tensor"),
                       decode(device(), op.y, quantizer.format), quantized(x, quantizer));
    }
  }
}

TEST_P(QuantizeTest, Activations) {
  for (const auto& [rows, cols] : {std::pair{1, 32}, {3, 96}, {2, 1056}, {37, 288}, {600, 64}}) {
    const Values x = uneven(rows, cols, 1);
    for (const Scope scope : {Scope::kRow, Scope::kTensor}) {
      for (const auto& [mode, quantizer] : quantizers(scope)) {
        if (scope == Scope::kTensor && mode != "nvfp4 4/6") continue;
        const QuantizedRows y = device().quantized_rows(quantizer, rows, cols);
        device().run(QuantizeRows{device().activation(DType::kBf16, x), y});
        expect_close(mode + (scope == Scope::kRow ? " by row" : " by tensor"), device().read(y),
                     quantized(x, quantizer), kDecoded);
      }
    }
  }
}

TEST_P(QuantizeTest, PackThenUnpack) {
  for (const auto& [experts, rows, cols] :
       {std::tuple{1, 1, 32}, {1, 64, 64}, {3, 9, 96}, {2, 136, 544}, {1, 520, 128}}) {
    const Values master = uneven(Index{experts} * rows, cols, 1, 0.05) * 1.003;
    for (const Format format : {Format::kBf16, Format::kNvfp4, Format::kMxfp8, Format::kFp32}) {
      if (format == Format::kFp32 && device().is_gpu()) continue;
      for (const DType type : {DType::kF32, DType::kBf16}) {
        const Matrix matrix = device().matrix(format, experts, rows, cols);
        device().run(Pack{device().table(type, master), {}, matrix});
        expect_same_bits(concat(name_of(format), " through ", name_of(type), ", experts ", experts),
                         unpack(device(), matrix, type),
                         published(master.rounded(type), format, experts).rounded(type));
      }
    }
  }
}

TEST_P(QuantizeTest, PackLeavesOtherExpertsAlone) {
  for (const Format format : {Format::kBf16, Format::kNvfp4, Format::kMxfp8}) {
    Values master = uneven(Index{4} * 24, 96, 1);
    const Matrix matrix = device().packed(format, 4, master);
    master.paste(24, 0, uneven(48, 96, 2, 5));
    device().run(Pack{device().table(DType::kF32, master.slice(24, 48)), {}, matrix.slice(1, 2)});
    expect_same_bits(name_of(format), unpack(device(), matrix), published(master, format, 4));
  }
}

TEST_P(QuantizeTest, ExportThenImport) {
  for (const auto& [experts, rows, cols] : {std::tuple{1, 5, 32}, {3, 80, 160}, {2, 136, 64}}) {
    const Values master = uneven(Index{experts} * rows, cols, 1);
    for (const Format format : {Format::kNvfp4, Format::kMxfp8}) {
      const std::string name = concat(name_of(format), " experts ", experts);
      const Values expected = published(master, format, experts);
      const Encoded encoded = allocate_encoded(device(), format, master.rows, cols, master.rows);
      device().run(ExportCodes{device().packed(format, experts, master), encoded});
      expect_same_bits(name + " exported", decode(device(), encoded, format), expected);
      const Matrix imported = device().matrix(format, experts, rows, cols);
      device().run(ImportCodes{encoded, imported});
      expect_same_bits(name + " imported", unpack(device(), imported), expected);
    }
  }
}

TEST_P(QuantizeTest, ImportedPartsKeepTheirOwnOuterScales) {
  const LinearMode mode = linear_modes(device())[1];
  const Encoded encoded = run_quantize(device(), device().table(DType::kF32, uneven(96, 96, 1)), {}).y;
  Values outer(96, 1, 0.01);
  outer.paste(48, 0, Values(48, 1, 0.07));
  device().write(encoded.decode_scale, outer);
  Linear op{.weight = device().matrix(mode.format, 1, 96, 96)};
  device().run(ImportCodes{encoded, op.weight});
  for (const Index rows : {3, 140}) {
    const Values x = uneven(rows, 96, 2);
    set_input(device(), op, mode, x);
    expect_close("y", run_linear(device(), op, rows),
                 product(quantized(x, {}), decode(device(), encoded, mode.format).transposed()),
                 stored_as(DType::kF32, 1e-4));
  }
}

TEST_P(QuantizeTest, ZeroAmaxGivesFiniteScalesAndExactZeros) {
  Values beside_ones(2, 32);
  beside_ones.paste(1, 0, Values(1, 32, 1));
  for (const auto& [mode, quantizer] : quantizers(Scope::kRow)) {
    for (const Values& x : {Values(2, 32), beside_ones, Values(2, 32, 1e-40)}) {
      const Tolerance tolerance{.relative = 1e-6, .absolute = x(0, 0) == 0 ? 0 : 1e-40};
      const Quantize op = run_quantize(device(), device().table(DType::kF32, x), quantizer);
      expect_close(mode + " Quantize", decode(device(), op.y, quantizer.format), x, tolerance);
      expect_close(mode + " Pack",
                   unpack(device(), device().packed(quantizer.format, 1, x, quantizer.four_over_six)), x,
                   tolerance);
      const QuantizedRows rows = device().quantized_rows(quantizer, x.rows, x.cols);
      device().run(QuantizeRows{device().activation(DType::kBf16, x), rows});
      expect_close(mode + " QuantizeRows", device().read(rows), x, tolerance);
    }
  }
}

/// At bound 448, the largest block's candidate for 4 asks for a scale of 672.
TEST_P(QuantizeTest, BlockScalesClampAt448) {
  for (const float scale : {448.0F, 464.0F, 480.0F, 1e6F}) EXPECT_EQ(encode_e4m3(scale), 0x7EU) << scale;
  Values x(1, 16, 0.75);
  x(0, 0) = 1;
  const Quantize op =
      run_quantize(device(), device().table(DType::kF32, x), {.four_over_six = {.bound = 448}});
  expect_same_bits("scale", device().read(op.y.scales), Values(1, 1, 0x7E));
}

HB_ON_EVERY_DEVICE(QuantizeTest);

}  // namespace
}  // namespace halfbyte::test
