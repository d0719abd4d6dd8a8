// Lets a Python function on tensors lower an op, with the forms and checks of one in C++.

#include <ATen/Context.h>
#include <pybind11/functional.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "ops/autocast.h"
#include "ops/hooks.h"
#include "ops/matmul.h"
#include "ops/precision.h"
#include "ops/recipes.h"
#include "python/bindings.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;

py::object to_python(const c10::Argument& parameter, const c10::IValue& argument) {
  if (argument.isInt() && parameter.real_type()->str().starts_with("ScalarType"))
    return py::cast(argument.toScalarType());
  return torch::jit::toPyObject(argument);
}

// The CPU fallback computes what a rule declines or fails at, or raises eager's own error.
std::vector<std::optional<at::Tensor>> call_rule(py::handle rule, const c10::FunctionSchema& schema,
                                                 ops::Arguments arguments) {
  // A rule's products are steps of an algorithm, which eager's kernel takes at full precision.
  const at::NoTF32Guard exact;
  const py::gil_scoped_acquire gil;
  py::list positional;
  py::dict named;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    if (parameter.kwarg_only()) {
      named[parameter.name().c_str()] = to_python(parameter, arguments[i]);
    } else {
      positional.append(to_python(parameter, arguments[i]));
    }
  }
  const py::object results = rule(*positional, **named);
  ops::require(!results.is_none(), "a case that its rule leaves out");
  return results.cast<std::vector<std::optional<at::Tensor>>>();
}

void add_rule(const std::string& name, py::function function) {
  // Neither is ever freed, since the dispatcher outlives the interpreter.
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::XLA, __FILE__, __LINE__);
  const py::handle rule = function.release();
  const auto op = c10::Dispatcher::singleton().findSchema(torch::jit::parseName("aten::" + name));
  if (!op) throw py::key_error("there is no op aten::" + name);
  const c10::FunctionSchema& schema = op->schema();
  ops::register_forms(library, name.c_str(),
                      ops::with_recipes(schema, [rule, &schema](ops::Arguments arguments) {
                        return call_rule(rule, schema, arguments);
                      }));
}

// See hooks::library_call.
at::Tensor call_library(const std::string& name, const std::vector<at::Tensor>& outputs,
                        const py::args& positional, const py::kwargs& named) {
  const c10::OperatorName op = torch::jit::parseName(name);
  const c10::FunctionSchema& schema =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow(op.name.c_str(), op.overload_name.c_str())
          .schema();
  const torch::jit::Stack arguments =
      torch::jit::createStackForSchema(schema, positional, named, std::nullopt);
  const py::gil_scoped_release no_gil;
  return tensor::holding(ops::hooks::library_call(op, arguments, outputs));
}

std::optional<at::Tensor> grouped_product(const at::Tensor& a, const at::Tensor& b,
                                          const at::Tensor& ends) {
  const graph::Value product = ops::grouped_product(a, b, ends);
  return product ? std::optional(tensor::holding(product)) : std::nullopt;
}

// See hooks::resample.
std::optional<at::Tensor> resample(const at::Tensor& image, const std::vector<at::Tensor>& taps,
                                   const std::vector<int64_t>& sizes, bool is_transposed) {
  graph::Values tables;
  for (const at::Tensor& each : taps) tables.push_back(tensor::read(each));
  const graph::Value result =
      ops::hooks::resample(tensor::read(image), tables, sizes, is_transposed);
  return result ? std::optional(tensor::holding(result)) : std::nullopt;
}

}  // namespace

void bind_rules(py::module_& module) {
  module.def("add_rule", add_rule);
  module.def("has_library", [] { return ops::hooks::library_call.is_filled(); }, WithoutGil());
  module.def("call_library", call_library);
  module.def("grouped_product", grouped_product, WithoutGil());
  module.def("resample", resample, WithoutGil());
  module.def("adopt_autocast_ops", ops::adopt_autocast_ops);
  py::enum_<graph::Precision>(module, "Precision")
      .value("HIGHEST", graph::Precision::kFull)
      .value("HIGH", graph::Precision::kHigh)
      .value("DEFAULT", graph::Precision::kFastest);
  module.def("override_precision", ops::override_precision);
  module.def("product_precision",
             [] { return ops::precision_of(ops::Product::kMatrix, ops::DType::kF32); });
}

}  // namespace lockstep::python
