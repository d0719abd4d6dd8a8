// Registers one function as an ATen op's functional, in-place and `out=` forms.
//
//   Value mm(const Value& a, const Value& b) { return dot(a, b, 0, 1, 0); }
//   lower<at::meta::structured_mm>(library, "mm", mm);
//
// The function takes any prefix of the op's arguments, optionally after an `Outputs&`. A tensor
// arrives as a Tensor or a Value (empty for None), whichever the parameter asks for. The function
// returns a Value or one for each output. ATen's meta class, if given, runs first and supplies
// eager's checks, sizes, strides and dtypes.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/IListRef.h>
#include <torch/library.h>

#include "graph/arithmetic.h"
#include "tensor/values.h"

// Versions of torch that have named tensors pass the names of an output's dims.
#if __has_include(<ATen/core/Dimname.h>)
#define LOCKSTEP_DIM_NAMES , at::DimnameList /*names*/
#define LOCKSTEP_NO_DIM_NAMES \
  , {}
#else
#define LOCKSTEP_DIM_NAMES
#define LOCKSTEP_NO_DIM_NAMES
#endif

namespace lockstep::ops {

using at::Scalar;
using at::Tensor;
using graph::DType;
using graph::Ints;
using graph::Value;
using graph::Values;
using std::optional;
using Arguments = std::span<const c10::IValue>;

// Sends the call to the CPU fallback, which computes it or raises eager's own error.
struct Declined : std::exception {
  explicit Declined(const char* reason) : reason(reason) {}
  const char* reason;
};

// `reason` names what cannot be lowered. The fallback's warning repeats it.
inline void require(bool lowerable, const char* reason) {
  if (!lowerable) throw Declined(reason);
}
// The reasons that most ops share.
inline constexpr const char* kDType = "the dtype";
inline constexpr const char* kMixedDTypes = "mixed dtypes";
inline constexpr const char* kShapes = "the shapes";
inline constexpr const char* kShapesOrDTypes = "the shapes or dtypes";
inline constexpr const char* kNoElements = "an empty tensor";

void require_one_float_dtype(std::initializer_list<const Tensor*> tensors);

// The tensors that one call writes: new ones, `self`, or the `out` arguments.
class Outputs {
 public:
  enum class Form : uint8_t { kFunctional, kInPlace, kOut };

  Outputs(Form form, Arguments given, size_t count);

  // Allocates, checks or resizes an output, as its form demands. No strides means contiguous.
  void declare(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type);
  // With the sizes and dtype of `model`.
  void declare_like(size_t index, const Tensor& model, at::MemoryFormat format);

  // Reshapes and converts `value` to suit a declared output, or declares a contiguous one to suit
  // it. An empty value leaves the output undefined.
  void put(size_t index, const Value& value);

  const Tensor& operator[](size_t index) const { return slots_[index].tensor; }
  DType dtype(size_t index = 0) const { return tensor::to_dtype((*this)[index].scalar_type()); }
  size_t size() const { return slots_.size(); }
  // Whether none has an element, so that there is nothing to compute.
  bool are_empty() const;

 private:
  struct Slot {
    Tensor tensor;
    bool declared = false;
  };

  Form form_;
  c10::SmallVector<Slot, 3> slots_;
};

using Body = std::function<void(Arguments, Outputs&)>;

// `name` is the functional form, or the only form that is to be lowered.
void register_forms(torch::Library& library, const char* name, const Body& body);

// The dims that `dims` names, counted from the front; all of them if it is empty.
Ints wrap_dims(at::IntArrayRef dims, int64_t rank);

namespace detail {

template <class Signature>
struct Parameters : Parameters<decltype(&Signature::operator())> {};
template <class R, class... P>
struct Parameters<R (*)(P...)> : std::type_identity<std::tuple<std::remove_cvref_t<P>...>> {};
template <class R, class C, class... P>
struct Parameters<R (C::*)(P...)> : Parameters<R (*)(P...)> {};
template <class R, class C, class... P>
struct Parameters<R (C::*)(P...) const> : Parameters<R (*)(P...)> {};

struct MaybeScalar {
  optional<Scalar> number;
  operator at::OptionalScalarRef() const {
    return number ? at::OptionalScalarRef(*number) : at::OptionalScalarRef();
  }
};

const Tensor& tensor_or_undefined(const c10::IValue& argument);

// Something that converts to a parameter of type `T`.
template <class T>
decltype(auto) unbox(const c10::IValue& argument) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return tensor_or_undefined(argument);
  } else if constexpr (std::is_same_v<T, Value>) {
    const Tensor& given = tensor_or_undefined(argument);
    return given.defined() ? tensor::read(given) : Value();
  } else if constexpr (std::is_same_v<T, at::OptionalTensorRef>) {
    const Tensor& given = tensor_or_undefined(argument);
    return given.defined() ? at::OptionalTensorRef(given) : at::OptionalTensorRef();
  } else if constexpr (std::is_same_v<T, at::IntArrayRef>) {
    return argument.isNone() ? at::DimVector() : argument.toDimVector();
  } else if constexpr (std::is_same_v<T, at::OptionalIntArrayRef>) {
    return argument.to<c10::OptionalArray<int64_t>>();
  } else if constexpr (std::is_same_v<T, at::OptionalScalarRef>) {
    return MaybeScalar{argument.toOptional<Scalar>()};
  } else if constexpr (std::is_same_v<T, at::ITensorListRef>) {
    return argument.toTensorList();
  } else if constexpr (std::is_same_v<T, at::IOptTensorListRef>) {
    return argument.toOptionalTensorList();
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return argument.toStringView();
  } else if constexpr (std::is_same_v<T, optional<std::string_view>>) {
    return argument.isNone() ? T() : T(argument.toStringView());
  } else {
    return T(argument.to<T>());
  }
}

// Calls `function` with `make.operator()<T>(i)` for each of its parameters, T at position i.
template <class Signature, class Function, class Make>
auto call_with(Function&& function, Make make) {
  using Types = Parameters<Signature>::type;
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return function(make.template operator()<std::tuple_element_t<I, Types>>(I)...);
  }(std::make_index_sequence<std::tuple_size_v<Types>>());
}

// Runs a meta class, and directs its declarations to `Outputs`.
template <class Meta>
class Checked final : public Meta {
 public:
  Checked(Arguments arguments, Outputs& outputs) : outputs_(outputs) {
    call_with<decltype(&Meta::meta)>(
        [this](auto&&... unboxed) { this->meta(std::forward<decltype(unboxed)>(unboxed)...); },
        [&]<class T>(size_t index) -> decltype(auto) { return unbox<T>(arguments[index]); });
  }

  const Tensor& maybe_get_output(int64_t index) override { return outputs_[index]; }

  void set_output_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                          at::TensorOptions options LOCKSTEP_DIM_NAMES) override {
    set_output_raw_strided(index, sizes, strides, options LOCKSTEP_NO_DIM_NAMES);
  }

  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              at::TensorOptions options LOCKSTEP_DIM_NAMES) override {
    if (strides.empty() && options.has_memory_format()) {
      const auto laid_out = at::detail::empty_meta(sizes, at::kByte, options.memory_format_opt());
      outputs_.declare(index, sizes, laid_out.strides(), options.dtype().toScalarType());
    } else {
      outputs_.declare(index, sizes, strides, options.dtype().toScalarType());
    }
    if constexpr (std::is_base_of_v<at::TensorIteratorBase, Meta>) {
      at::TensorIteratorBase::set_output_raw_strided(index, sizes, strides,
                                                     options LOCKSTEP_NO_DIM_NAMES);
    }
  }

 private:
  Outputs& outputs_;
};

}  // namespace detail

template <class Meta = void, class Function>
void lower(torch::Library& library, const char* name, Function function) {
  register_forms(library, name, [function](Arguments arguments, Outputs& outputs) {
    if constexpr (!std::is_void_v<Meta>) const detail::Checked<Meta> checked(arguments, outputs);
    using First = std::tuple_element_t<0, typename detail::Parameters<Function>::type>;
    constexpr size_t kSkipped = std::is_same_v<First, Outputs> ? 1 : 0;
    const auto results =
        detail::call_with<Function>(function, [&]<class T>(size_t index) -> decltype(auto) {
          if constexpr (std::is_same_v<T, Outputs>) {
            return (outputs);
          } else {
            return detail::unbox<T>(arguments[index - kSkipped]);
          }
        });
    if constexpr (std::is_same_v<decltype(results), const Value>) {
      outputs.put(0, results);
    } else {
      for (size_t i = 0; i < results.size(); ++i) outputs.put(i, results[i]);
    }
  });
}

}  // namespace lockstep::ops
