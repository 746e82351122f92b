#pragma once

// What the files of `halfbyte._core` share. Each defines one `bind_` function. The build generates _core.pyi
// from their signatures.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "checkpoint/model_folder.h"
#include "checkpoint/rounding_file.h"
#include "engine/engine.h"

namespace halfbyte::python {

namespace nb = nanobind;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

class Lock {
 public:
  /// Runs `work()` alone, and without the GIL: it must touch no Python object.
  template <typename Work>
  auto run(Work&& work) {
    const nb::gil_scoped_release release;
    const std::scoped_lock lock(mutex_);
    return work();
  }

 private:
  std::mutex mutex_;
};

/// An engine, or a cluster, that several Python threads may hold.
template <typename Host>
class Shared : public Lock {
 public:
  template <typename... Arguments>
  explicit Shared(const Arguments&... arguments) : host_(arguments...) {}

  template <typename Work>
  auto use(Work&& work) {
    return run([&] { return work(host_); });
  }

 private:
  Host host_;
};

using SharedEngine = Shared<Engine>;

/// Makes a function of an engine or a cluster into one that Python calls under its lock, and whose result is
/// copied.
template <typename Result, typename Host, typename... Arguments>
auto locked(std::function<Result(Host&, Arguments...)> work) {
  return [work](Shared<Host>& self, Arguments... arguments) {
    return self.use([&](Host& host) { return work(host, arguments...); });
  };
}

template <typename Result, typename Host, typename... Arguments>
auto locked(Result (Host::*method)(Arguments...)) {
  return locked(std::function<Result(Host&, Arguments...)>(method));
}

template <typename Result, typename Host>
auto locked(Result (Host::*method)() const) {
  return locked(std::function<Result(Host&)>(method));
}

auto locked(auto work) { return locked(std::function(work)); }

using OwnRounding = std::optional<std::shared_ptr<RoundingFile>>;

/// A folder's model, or random weights of its shape. `rounding` stands in for the folder's own.
inline Origin origin_of(const std::filesystem::path& folder, std::optional<std::int64_t> random_seed,
                        const OwnRounding& rounding = {}) {
  Origin origin =
      random_seed ? Origin::random(read_model_config(folder), *random_seed) : Origin::in_folder(folder);
  if (rounding) origin.config.rounding = *rounding;
  return origin;
}

inline Index count_parameters(const Model& model) {
  Index count = 0;
  for (const Parameter& parameter : model.parameters.base()) count += parameter.size();
  return count;
}

/// What an engine and a cluster both tell of their model.
template <typename Host>
nb::class_<Shared<Host>> bind_host(nb::module_& module, const char* name) {
  return nb::class_<Shared<Host>>(module, name)
      .def_prop_ro("settings", locked(&Host::settings))
      .def_prop_ro("parameters", locked([](Host& host) { return count_parameters(host.model()); }));
}

nb::dict describe(const MemoryPlan& plan);

/// Runs Python's signal handlers, and throws what they raise.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// A NumPy array that takes over `values`. With no shape it is a vector.
template <typename T>
auto to_array(std::vector<T> values, const std::vector<Index>& shape = {}) {
  std::vector<std::size_t> sizes(shape.begin(), shape.end());
  if (sizes.empty()) sizes.push_back(values.size());
  auto held = std::make_unique<std::vector<T>>(std::move(values));
  T* data = held->data();
  const nb::capsule owner(held.release(),
                          [](void* all) noexcept { delete static_cast<std::vector<T>*>(all); });
  return nb::ndarray<nb::numpy, T>(data, sizes.size(), sizes.data(), owner).cast();
}

void bind_settings(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_calibration(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_learner(nb::module_& module);
void bind_loop(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_losses(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_doctor(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_bench(nb::module_& module);
void bind_simulator(nb::module_& module);
void bind_audit(nb::module_& module);
void bind_export(nb::module_& module);
void bind_serving(nb::module_& module);
void bind_cluster(nb::module_& module);

}  // namespace halfbyte::python
