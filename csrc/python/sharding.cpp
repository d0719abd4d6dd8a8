#include "stablehlo/sharding.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/process.h"
#include "runtime/storage.h"
#include "tensor/tiles.h"
#include "tensor/values.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;
using at::Tensor;
using graph::Ints;
using graph::Tiling;

const Tiling* make_tiling(const std::vector<std::pair<int64_t, Ints>>& given, int64_t devices) {
  std::vector<graph::Split> splits;
  splits.reserve(given.size());
  for (const auto& [count, parts] : given) splits.push_back({count, parts});
  return Tiling::of(std::move(splits), devices);
}

Ints counts_of(const Tiling& tiling) {
  Ints counts;
  for (const graph::Split& split : tiling.splits) counts.push_back(split.count);
  return counts;
}

Ints local_ranks() {
  Ints ranks;
  for (const auto& member : runtime::device().target().members) ranks.push_back(member.rank);
  return ranks;
}

}  // namespace

void bind_sharding(py::module_& module) {
  // Tilings are never freed, and pybind11 keeps one object for each.
  constexpr auto kShared = py::return_value_policy::reference;
  py::class_<Tiling, std::unique_ptr<Tiling, py::nodelete>>(module, "Tiling")
      .def_static("of", make_tiling, kShared)
      .def("__str__", stablehlo::sharding)
      .def_readonly("is_manual", &Tiling::is_manual)
      .def_property_readonly("counts", counts_of)
      .def_property_readonly("tiles", [](const Tiling& self) { return self.tiles().parts; })
      .def(
          "stacked",
          [](const Tiling& tiling) { return stacked(tiling, graph::Split::none(tiling.devices)); },
          kShared)
      .def("block", [](const Tiling& self, const Ints& dims, int64_t device) {
        auto [starts, sizes] = self.block({graph::DType::kU8, dims}, device);
        return std::pair(std::move(starts), std::move(sizes));
      });
  // A forked child may ask too.
  module.def("partitions", [] { return runtime::Storage::keeps_tilings.load(); });
  module.def("local_ranks", local_ranks, WithoutGil());
  module.def("tiling_of", tensor::tiling_of, kShared, WithoutGil());
  module.def("is_manual", tensor::is_manual, WithoutGil());
  module.def("mark", tensor::mark, WithoutGil());
  module.def("clear_marks", tensor::clear_marks, WithoutGil());
  module.def("download_tiles", tensor::download_tiles, kShared, WithoutGil());
  module.def("upload_tiles", tensor::upload_tiles, WithoutGil());
  module.def(
      "tiled",
      [](const Tensor& x, const Tiling* tiling) {
        return tensor::holding(tile(tensor::read(x), tiling));
      },
      WithoutGil());
  module.def(
      "to_local",
      [](const Tensor& x, const Tiling* tiling) {
        return tensor::holding(to_local(tensor::read(x), tiling));
      },
      WithoutGil());
  module.def(
      "to_global",
      [](const Tensor& x, const Tiling* tiling, const Ints& dims) {
        return tensor::holding(to_global(tensor::read(x), tiling, dims));
      },
      WithoutGil());
}

}  // namespace lockstep::python
