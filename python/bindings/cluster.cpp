#include "cluster/cluster.h"
#include "bindings.h"
#include "checkpoint/model_folder.h"
#include "cluster/rollout_worker.h"
#include "cluster/trainer_worker.h"
#include "engine/weight_sizes.h"

namespace halfbyte::python {
namespace {

using SharedCluster = Shared<Cluster>;
using Buffer = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

ByteView view_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

nb::bytes bytes_of(const Bytes& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// Blobs come and go as NumPy arrays, which Ray reads in place from its object store.
auto array_of(Bytes bytes) {
  auto held = std::make_unique<Bytes>(std::move(bytes));
  const std::span view(*held);
  const nb::capsule owner(held.release(), [](void* all) noexcept { delete static_cast<Bytes*>(all); });
  return nb::ndarray<nb::numpy, std::uint8_t>(view.data(), {view.size()}, owner).cast();
}

template <typename Worker>
auto exchange(Worker& worker, const nb::bytes& body, const std::vector<Buffer>& blobs) {
  const ByteView command = view_of(body);
  std::vector<ByteView> views;
  for (const Buffer& blob : blobs) views.push_back(std::as_bytes(std::span(blob.data(), blob.size())));
  Message message = [&] {
    const nb::gil_scoped_release release;
    return worker.exchange(command, views);
  }();
  std::vector<decltype(array_of({}))> arrays;
  for (Bytes& blob : message.blobs) arrays.push_back(array_of(std::move(blob)));
  return std::pair(bytes_of(message.body), arrays);
}

std::shared_ptr<SharedCluster> open_cluster(const std::filesystem::path& folder, const Settings& settings,
                                            int trainers, std::optional<std::int64_t> random_seed,
                                            int longest_prompt, int vocabulary, const Tokens& end_tokens,
                                            const std::filesystem::path& rounding_folder,
                                            const TokenTexts& token_texts) {
  const ModelConfig config = read_model_config(folder);
  const WorkerSpec spec{.settings = settings.to_json(),
                        .config = config.source,
                        .generation_config = config.generation_source,
                        .folder = random_seed ? "" : std::filesystem::absolute(folder),
                        .seed = static_cast<std::uint64_t>(random_seed.value_or(0)),
                        .longest_prompt = longest_prompt,
                        .vocabulary = vocabulary,
                        .end_tokens = end_tokens,
                        .rounding_folder = std::filesystem::absolute(rounding_folder),
                        .token_texts = token_texts};
  return std::make_shared<SharedCluster>(spec, trainers);
}

void bind_workers(nb::module_& module) {
  nb::class_<RolloutWorker>(module, "RolloutWorker")
      .def(
          "__init__",
          [](RolloutWorker* self, const nb::bytes& encoded) {
            const auto spec = decode<WorkerSpec>(view_of(encoded));
            const nb::gil_scoped_release release;
            new (self) RolloutWorker(spec);
          },
          "spec"_a)
      .def("exchange", &exchange<RolloutWorker>, "body"_a, "blobs"_a);
  nb::class_<TrainerWorker>(module, "TrainerWorker")
      .def(nb::init<std::string>(), "nccl_library"_a)
      .def("exchange", &exchange<TrainerWorker>, "body"_a, "blobs"_a);
}

}  // namespace

void bind_cluster(nb::module_& module) {
  bind_workers(module);
  nb::class_<Call>(module, "Call")
      .def_ro("worker", &Call::worker)
      .def_prop_ro("body", [](const Call& self) { return bytes_of(self.body); })
      .def_ro("blobs", &Call::blobs);

  bind_host<Cluster>(module, "Cluster")
      .def_static("open", &open_cluster, "folder"_a, "settings"_a, "trainers"_a, "random_seed"_a,
                  "longest_prompt"_a, "vocabulary"_a, "end_tokens"_a, "rounding_folder"_a, "token_texts"_a)
      .def_prop_ro(
          "spec", [](SharedCluster& self) { return bytes_of(encode(self.use(std::mem_fn(&Cluster::spec)))); })
      .def("join_sampler", locked(&Cluster::join_sampler))
      .def("lose_sampler", locked(&Cluster::lose_sampler))
      .def("take_calls", locked(&Cluster::take_calls))
      .def("take_released", locked(&Cluster::take_released))
      .def(
          "receive",
          [](SharedCluster& self, WorkerId worker, const nb::bytes& body, const std::vector<BlobId>& blobs) {
            self.use([&, reply = view_of(body)](Cluster& cluster) { cluster.receive(worker, reply, blobs); });
          },
          "worker"_a, "body"_a, "blobs"_a)
      .def("start_saving_model", locked(&Cluster::start_saving_model))
      .def_prop_ro("is_busy", locked(&Cluster::is_busy))
      .def_prop_ro("device", locked([](Cluster& self) { return self.opened().device; }))
      .def_prop_ro("gpu_kernels", locked([](Cluster& self) { return self.opened().gpu_kernels; }))
      .def_prop_ro("awaits_kernels", locked(&Cluster::awaits_kernels))
      .def_prop_ro("warnings", locked([](Cluster& self) { return self.opened().warnings; }))
      .def_prop_ro("weight_bytes", locked([](Cluster& self) { return weight_bytes(self.model()); }))
      .def_prop_ro("state_bytes", locked([](Cluster& self) { return self.opened().state_bytes; }))
      .def_prop_ro(
          "plan", [](SharedCluster& self) { return describe(self.use(std::mem_fn(&Cluster::opened)).plan); });
}

}  // namespace halfbyte::python
