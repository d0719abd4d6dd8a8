#include "tensor/values.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/TypeCast.h>

#include <cstring>

#include "graph/arithmetic.h"
#include "runtime/diagnosis/events.h"
#include "runtime/process.h"
#include "tensor/allocation.h"
#include "tensor/open_loop.h"

namespace lockstep::tensor {
namespace {

using graph::DType;
using graph::Value;

using enum DType;
// clang-format off
constexpr graph::DTypeTable<at::ScalarType> kScalarTypes{
    {kBool, at::kBool},
    {kI8, at::kChar}, {kI16, at::kShort}, {kI32, at::kInt}, {kI64, at::kLong},
    {kU8, at::kByte}, {kU16, at::kUInt16}, {kU32, at::kUInt32}, {kU64, at::kUInt64},
    {kF16, at::kHalf}, {kBF16, at::kBFloat16}, {kF32, at::kFloat}, {kF64, at::kDouble},
    {kC64, at::kComplexFloat}, {kC128, at::kComplexDouble}};
// clang-format on

template <class T>
T cast(const at::Scalar& number) {
  if (number.isComplex()) return c10::convert<T>(number.toComplexDouble());
  if (number.isFloatingPoint()) return c10::convert<T>(number.toDouble());
  if (number.type() == at::kUInt64) return c10::convert<T>(number.toUInt64());
  return c10::convert<T>(number.toLong());
}

template <bool checked>
Value make_scalar(const at::Scalar& number, DType dtype) {
  if (is_complex(dtype)) {
    const c10::complex<double> parts = number.toComplexDouble();
    return complex(make_scalar<checked>(parts.real(), real_type(dtype)),
                   make_scalar<checked>(parts.imag(), real_type(dtype)));
  }
  uint64_t bits = 0;
  AT_DISPATCH_V2(to_scalar_type(dtype), "scalar", AT_WRAP([&] {
                   const scalar_t typed = checked ? number.to<scalar_t>() : cast<scalar_t>(number);
                   std::memcpy(&bits, &typed, sizeof(typed));
                 }),
                 AT_EXPAND(AT_ALL_TYPES), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool,
                 at::kHalf, at::kBFloat16);
  return graph::scalar(dtype, bits);
}

// Conjugating and negating are their own inverses, so this serves reads and writes.
Value apply_view_bits(const at::Tensor& tensor, Value value) {
  if (tensor.is_conj()) value = conj(value);
  return tensor.is_neg() ? -value : value;
}

// A weight that nobody has marked stays whole. The partitioner would split it to suit one step, and
// every later step would then have to follow.
Value before_partitioned_write(const at::Tensor& tensor, Value value) {
  runtime::Device& device = owner_of(tensor);
  const bool is_stored_weight = tensor.requires_grad() && tensor.is_leaf() && device.inspect([&] {
    const auto old = storage_of(tensor)->segment_holding(view_of(tensor));
    return old && !old->value.is_pending() && tiling_of(old->value) == nullptr;
  });
  if (is_stored_weight) {
    value =
        tile(value, graph::Tiling::whole(value.rank(), device.target().platform.partition_count()));
  }
  if (runtime::events::explaining > 0)
    runtime::events::tell({.kind = runtime::events::Kind::kOp, .birth = graph::Node::now()});
  return value;
}

bool has_view_bits(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

}  // namespace

c10::Device current_device() {
  return {c10::DeviceType::XLA, static_cast<c10::DeviceIndex>(runtime::current_index())};
}

std::optional<DType> find_dtype(at::ScalarType type) { return kScalarTypes.find(type); }

DType to_dtype(at::ScalarType type) {
  const std::optional<DType> dtype = find_dtype(type);
  TORCH_CHECK_TYPE(dtype, "the xla device cannot compute with dtype ", type);
  return *dtype;
}

at::ScalarType to_scalar_type(DType dtype) { return kScalarTypes[dtype]; }

DType dtype_of(const at::Tensor& tensor) {
  if (const auto dtype = find_dtype(tensor.scalar_type())) return *dtype;
  if (tensor.element_size() == 1) return DType::kU8;
  return tensor.element_size() == 2 ? DType::kU16 : DType::kU32;
}

graph::Shape shape_of(const at::Tensor& tensor) { return {dtype_of(tensor), tensor.sizes()}; }

std::string type_text(const at::Tensor& tensor) {
  const std::optional<DType> dtype = find_dtype(tensor.scalar_type());
  return std::string(dtype ? name(*dtype) : c10::toString(tensor.scalar_type())) + "[" +
         graph::join(tensor.sizes(), ",") + "]";
}

std::string describe(const at::Tensor& tensor) {
  return c10::str(type_text(tensor), " on ", tensor.device());
}

Value scalar(const at::Scalar& number, DType dtype) { return make_scalar<false>(number, dtype); }

Value checked_scalar(const at::Scalar& number, DType dtype) {
  return make_scalar<true>(number, dtype);
}

Value read(const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.dim() == 0) return scalar(tensor.item(), dtype_of(tensor));
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return graph::zeros(shape_of(tensor));
  Storage& storage = *storage_of(tensor);
  const bool is_for_autograd = tensor.requires_grad() && at::GradMode::is_enabled();
  return apply_view_bits(tensor, owner_of(tensor).take_input(storage, is_for_autograd, [&] {
    return storage.read(view_of(tensor));
  }));
}

void write(const at::Tensor& tensor, const Value& value) {
  graph::expect(value.dtype() == dtype_of(tensor) && tensor.sizes().equals(value.dims()),
                "a written value has its tensor's shape", {value.shape()});
  if (tensor.numel() == 0) return;
  Value stored = apply_view_bits(tensor, value);
  const std::shared_ptr<Storage>& storage = storage_of(tensor);
  const OpenLoop* loop = OpenLoop::innermost();
  TORCH_CHECK(loop == nullptr || storage->birth > loop->since,
              "the body of a loop on the device cannot change a tensor from outside, here ",
              describe(tensor), ". Carry it through the loop.");
  if (Storage::keeps_tilings) stored = before_partitioned_write(tensor, std::move(stored));
  owner_of(tensor).update(storage, stored, [&] { storage->write(view_of(tensor), stored); });
}

at::Tensor holding(const Value& value) {
  at::Tensor tensor = allocate(value.dims(), {}, to_scalar_type(value.dtype()));
  write(tensor, value);
  return tensor;
}

graph::Values read_pieces(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  if (has_view_bits(tensor)) return {read(tensor)};
  Storage& storage = *storage_of(tensor);
  return owner_of(tensor).inspect([&] { return storage.read_pieces(view_of(tensor)); });
}

void write_pieces(const at::Tensor& tensor, std::span<const Value> pieces) {
  if (pieces.empty()) return;
  if (has_view_bits(tensor)) {
    write(tensor, pieces.front());
    return;
  }
  const std::shared_ptr<Storage>& storage = storage_of(tensor);
  owner_of(tensor).update(storage, pieces.front(),
                          [&] { storage->write_pieces(view_of(tensor), pieces); });
}

}  // namespace lockstep::tensor
