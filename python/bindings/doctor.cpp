#include "backend/open.h"
#include "bindings.h"
#include "engine/self_check.h"

namespace halfbyte::python {
namespace {

/// The device that a run would get, as it answers each of the doctor's questions.
struct Examination {
  explicit Examination(const Settings& settings) : backend(open_device(settings, {}, warnings)) {}

  /// How much of `bytes` it can pin.
  Index pin(Index bytes) const {
    constexpr Index kPieceBytes = Index{1} << 28;
    std::vector<void*> pieces;
    Index pinned = 0;
    try {
      for (Index piece = 0; pinned < bytes; pinned += piece) {
        piece = std::min(kPieceBytes, bytes - pinned);
        pieces.push_back(backend->allocate_on_host(piece));
      }
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the count says so.
    }
    for (void* piece : pieces) backend->release(piece);
    return pinned;
  }

  std::vector<std::string> warnings;
  std::unique_ptr<Backend> backend;
};

}  // namespace

void bind_doctor(nb::module_& module) {
  module.attr("COMPILER") = HALFBYTE_COMPILER;
  module.attr("CUDA_BUILD") = HALFBYTE_CUDA_BUILD;

  nb::class_<Gpu>(module, "Gpu")
      .def_static("find", &find_gpu, ReleaseGil())
      .def_ro("fault", &Gpu::fault)
      .def_ro("has_driver", &Gpu::has_driver)
      .def_ro("driver_version", &Gpu::driver_version)
      .def_ro("name", &Gpu::name)
      .def_ro("major", &Gpu::major)
      .def_ro("minor", &Gpu::minor);

  nb::class_<Examination>(module, "Examination")
      .def(nb::init<const Settings&>(), ReleaseGil())
      .def_ro("warnings", &Examination::warnings)
      .def_prop_ro("device", [](const Examination& self) { return self.backend->description(); })
      .def_prop_ro("gpu_kernels", [](const Examination& self) { return self.backend->kernels(); })
      .def_prop_ro("capacity", [](const Examination& self) { return Capacity::of(*self.backend); })
      .def(
          "self_check", [](const Examination& self) { self_check(*self.backend); }, ReleaseGil())
      .def("pin", &Examination::pin, "bytes"_a, ReleaseGil());
}

}  // namespace halfbyte::python
