#include <cstring>

#include "bindings.h"
#include "halfbyte/error.h"

namespace halfbyte::python {
namespace {

/// A message may quote bytes of a damaged file, which need not be UTF-8.
void raise(void* type, const char* message) {
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message, static_cast<Py_ssize_t>(std::strlen(message)), "replace"));
  if (text.is_valid()) PyErr_SetObject(static_cast<PyObject*>(type), text.ptr());
}

void translate(const std::exception_ptr& thrown, void* input_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    raise(input_error, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    raise(input_error, (error.path1().string() + ": " + error.code().message()).c_str());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  module.doc() = "The C++ engine. Calls release the GIL, and an engine may be shared between threads.";
  nb::set_leak_warnings(false);  // A daemon thread or a traceback may hold an engine at exit.
  nb::object input_error = nb::module_::import_("halfbyte._errors").attr("InputError");
  nb::register_exception_translator(translate, input_error.release().ptr());

  bind_settings(module);
  bind_quantize(module);
  bind_calibration(module);
  bind_engine(module);
  bind_learner(module);
  bind_loop(module);
  bind_cluster(module);
  bind_inspection(module);
  bind_losses(module);
  bind_plan(module);
  bind_machine(module);
  bind_doctor(module);
  bind_bench(module);
  bind_simulator(module);
  bind_audit(module);
  bind_export(module);
  bind_serving(module);
}

}  // namespace halfbyte::python
