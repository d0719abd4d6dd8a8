#include "ops/lowering.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>

#include "ops/call_checks.h"
#include "ops/fallback.h"
#include "runtime/process.h"
#include "tensor/allocation.h"

namespace lockstep::ops {
namespace {

using Form = Outputs::Form;

size_t input_count(const c10::FunctionSchema& schema) {
  return std::ranges::count_if(schema.arguments(),
                               [](const auto& argument) { return !argument.is_out(); });
}

Form form_of(const c10::FunctionSchema& schema) {
  if (input_count(schema) < schema.arguments().size()) return Form::kOut;
  return schema.name().back() == '_' ? Form::kInPlace : Form::kFunctional;
}

bool take_same_inputs(const c10::FunctionSchema& a, const c10::FunctionSchema& b) {
  return a.returns().size() == b.returns().size() &&
         std::ranges::equal(
             std::span(a.arguments()).first(input_count(a)),
             std::span(b.arguments()).first(input_count(b)),
             [](const auto& x, const auto& y) { return *x.real_type() == *y.real_type(); });
}

std::vector<c10::OperatorHandle> overloads_of(const std::string& name) {
  static const auto overloads = [] {
    std::unordered_multimap<std::string, c10::OperatorName> by_name;
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      by_name.emplace(op.name, op);
    }
    return by_name;
  }();
  std::vector<c10::OperatorHandle> found;
  for (auto [entry, end] = overloads.equal_range(name); entry != end; ++entry) {
    if (const auto op = c10::Dispatcher::singleton().findSchema(entry->second))
      found.push_back(*op);
  }
  return found;
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::FunctionSchema& schema, Body body)
      : form_(form_of(schema)), input_count_(input_count(schema)), body_(std::move(body)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::FunctionSchema& schema = op.schema();
    const Arguments arguments = Arguments(*stack).last(schema.arguments().size());
    const Arguments given = form_ == Form::kOut ? arguments.subspan(input_count_)
                                                : arguments.first(form_ == Form::kInPlace ? 1 : 0);
    Outputs outputs(form_, given, schema.returns().size());
    try {
      const runtime::DeviceScope scope(check_devices(schema, arguments));
      for_each_tensor(arguments, [](const Tensor& argument) {
        require(tensor::find_dtype(argument.scalar_type()).has_value(), kDType);
      });
      body_(arguments.first(input_count_), outputs);
    } catch (const Declined& declined) {
      run_on_cpu(op, stack, declined.reason);
      return;
    } catch (c10::Error& error) {
      add_call_to_error(error, schema, arguments);
      throw;
    }
    torch::jit::drop(*stack, arguments.size());
    for (size_t i = 0; i < outputs.size(); ++i) stack->emplace_back(outputs[i]);
  }

 private:
  Form form_;
  size_t input_count_;
  Body body_;
};

}  // namespace

Outputs::Outputs(Form form, Arguments given, size_t count) : form_(form), slots_(count) {
  for (size_t i = 0; i < given.size(); ++i) slots_[i].tensor = given[i].toTensor();
}

void Outputs::declare(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                      at::ScalarType type) {
  Tensor& output = slots_[index].tensor;
  slots_[index].declared = true;
  if (form_ == Form::kFunctional) {
    output = tensor::allocate(sizes, strides, type);
  } else if (form_ == Form::kInPlace) {
    TORCH_CHECK(output.scalar_type() == type, "Bad in-place call: input tensor dtype ",
                output.scalar_type(), " and output tensor dtype ", type, " should match");
    TORCH_CHECK(output.sizes() == sizes, "Bad in-place call: input tensor size ", output.sizes(),
                " and output tensor size ", sizes, " should match");
  } else {
    TORCH_CHECK(output.scalar_type() == type, "Expected out tensor to have dtype ",
                c10::scalarTypeToTypeMeta(type), ", but got ", output.dtype(), " instead");
    if (at::native::resize_output(output, sizes) && !strides.empty())
      output.as_strided_(sizes, strides);
  }
}

void Outputs::declare_like(size_t index, const Tensor& model, at::MemoryFormat format) {
  declare(index, model.sizes(), tensor::strides_like(model, format), model.scalar_type());
}

void Outputs::put(size_t index, const Value& value) {
  if (!value) return;
  if (!slots_[index].declared)
    declare(index, value.dims(), {}, tensor::to_scalar_type(value.dtype()));
  const Tensor& output = slots_[index].tensor;
  if (form_ == Form::kOut) at::assert_no_internal_overlap(output);
  tensor::write(output, reshape(convert(value, dtype(index)), output.sizes()));
}

bool Outputs::are_empty() const {
  return std::ranges::none_of(
      slots_, [](const Slot& slot) { return slot.tensor.defined() && slot.tensor.numel() > 0; });
}

void require_one_float_dtype(std::initializer_list<const Tensor*> tensors) {
  const Tensor& first = **tensors.begin();
  require(first.is_floating_point(), kDType);
  for (const Tensor* x : tensors)
    require(!x->defined() || x->dtype() == first.dtype(), kMixedDTypes);
}

void register_forms(torch::Library& library, const char* name, const Body& body) {
  const auto register_one = [&](const c10::FunctionSchema& schema) {
    library.impl(c10::toString(schema.operator_name()).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(schema, body)));
  };
  const c10::OperatorName full_name = torch::jit::parseName(std::string("aten::") + name);
  const c10::FunctionSchema& schema =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow(full_name.name.c_str(), full_name.overload_name.c_str())
          .schema();
  register_one(schema);
  if (form_of(schema) != Form::kFunctional) return;
  for (const char* suffix : {"", "_"}) {
    for (const c10::OperatorHandle& other : overloads_of(schema.name() + suffix)) {
      // A composite form already reaches this one, and autograd relies on that.
      if (form_of(other.schema()) != Form::kFunctional &&
          take_same_inputs(schema, other.schema()) &&
          !other.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
        register_one(other.schema());
      }
    }
  }
}

Ints wrap_dims(at::IntArrayRef dims, int64_t rank) {
  Ints wrapped;
  for (const int64_t dim : dims) {
    wrapped.push_back(c10::maybe_wrap_dim(dim, rank));
    TORCH_CHECK(std::ranges::count(wrapped, wrapped.back()) == 1, "dim ", wrapped.back(),
                " appears multiple times in the list of dims");
  }
  return dims.empty() || rank == 0 ? graph::range(0, rank) : wrapped;
}

const Tensor& detail::tensor_or_undefined(const c10::IValue& argument) {
  static const Tensor undefined;
  return argument.isNone() ? undefined : argument.toTensor();
}

}  // namespace lockstep::ops
