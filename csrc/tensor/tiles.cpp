#include "tensor/tiles.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full_like_native.h>
#include <ATen/ops/zeros_like_native.h>
#include <torch/library.h>

#include <unordered_set>

#include "graph/builder.h"
#include "stablehlo/sharding.h"
#include "tensor/allocation.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using at::Tensor;
using graph::Tiling;
using graph::Value;

// Null unless `value` is an upload that is still on the host.
const std::byte* waiting_on_host(const Value& value) {
  if (value.is_pending()) return nullptr;
  const runtime::Array& contents = runtime::array(value.result().data);
  return contents.ticket == 0 && contents.tiling == nullptr ? contents.memory.host_data() : nullptr;
}

bool is_stored(const Value& value) {
  const graph::Op op = value.node().op;
  return op == graph::Op::kRetile || op == graph::Op::kReshape || op == graph::Op::kTranspose
             ? is_stored(value.node().operands.front())
             : !value.is_pending();
}

// What is about to be split need not be made whole first.
Value unpinned(const Value& value) {
  const graph::Node& node = value.node();
  const bool is_pinned_whole = node.op == graph::Op::kRetile && is_whole(tiling_of(value)) &&
                               !is_manual(tiling_of(node.operands.front()));
  return is_pinned_whole ? node.operands.front() : value;
}

// Optimizers make their state in this way, and it should lie as its parameter does.
template <auto make, class... Options>
Tensor tiled_alike(const Tensor& self, Options... options) {
  const Tensor result = make(self, options...);
  const Tiling* tiling = result.is_xla() ? tiling_of(self) : nullptr;
  if (tiling != nullptr) write(result, tile(read(result), tiling));
  return result;
}

template <auto make, class... Leading>
constexpr auto kTiledAlike =
    tiled_alike<make, Leading..., std::optional<at::ScalarType>, std::optional<at::Layout>,
                std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat>>;

}  // namespace

const Tiling* tiling_of(const Tensor& tensor) {
  if (!Storage::keeps_tilings || tensor.numel() == 0 || !tensor.has_storage()) return nullptr;
  const Storage& storage = *storage_of(tensor);
  return owner_of(tensor).inspect([&] { return storage.tiling(view_of(tensor)); });
}

bool is_manual(const Tensor& tensor) {
  const Value root = read(tensor);
  return owner_of(tensor).inspect([&] {
    std::unordered_set<const graph::Node*> seen;
    for (std::vector<const Value*> open{&root}; !open.empty();) {
      const Value& value = *open.back();
      open.pop_back();
      if (is_manual(tiling_of(value))) return true;
      if (value.node().op == graph::Op::kRetile || !seen.insert(&value.node()).second) continue;
      for (const Value& operand : value.node().operands) open.push_back(&operand);
    }
    return false;
  });
}

void mark(const Tensor& tensor, const Tiling* tiling) {
  if (tensor.numel() == 0) return;
  runtime::Device& device = owner_of(tensor);
  const std::shared_ptr<Storage>& storage = storage_of(tensor);
  const View view = view_of(tensor);
  const graph::Ints order = view.memory_order();
  const Tensor in_order = tensor.detach().permute(order);
  const std::byte* on_host = nullptr;
  // All of the storage, unless the mark is only for reads of this view.
  const Value held = device.inspect([&]() -> Value {
    const Tiling* old = storage->mark(view);
    if (old == tiling) return {};
    const std::optional<runtime::Segment> segment = storage->segment_holding(view);
    TORCH_CHECK(is_whole(old) || !segment || !is_stored(segment->value),
                "mark_sharding: ", type_text(tensor), " has the sharding ",
                stablehlo::sharding(old), " and cannot take ", stablehlo::sharding(tiling),
                ". Existing annotation must be cleared first, with clear_sharding.");
    storage->set_mark(view, nullptr);
    if (!storage->is_all(view) || storage->has_marks()) {
      storage->set_mark(view, tiling);
      return {};
    }
    if (segment && segment->begin == 0) on_host = waiting_on_host(segment->value);
    return on_host != nullptr ? segment->value : unpinned(storage->read(view_of(in_order)));
  });
  if (!held) return;
  const Tiling* stored = transposed(tiling, order);
  const Value tiled =
      on_host != nullptr ? device.upload(shape_of(in_order), on_host, stored) : tile(held, stored);
  device.update(storage, tiled, [&] {
    storage->reset(tiled);
    storage->set_mark(view, tiling);
  });
}

void clear_marks(const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  runtime::Device& device = owner_of(tensor);
  const std::shared_ptr<Storage>& storage = storage_of(tensor);
  const View view = view_of(tensor);
  const std::optional<runtime::Segment> segment = device.inspect([&] {
    storage->set_mark(view, nullptr);
    return storage->is_all(view) ? storage->segment_holding(view) : std::nullopt;
  });
  if (!segment) return;
  const Value whole = tile(segment->value, nullptr);
  device.update(storage, whole, [&] { storage->reset(whole); });
}

std::pair<const Tiling*, std::vector<Tensor>> download_tiles(const Tensor& tensor) {
  runtime::Device& device = owner_of(tensor);
  const runtime::Target& target = device.target();
  TORCH_CHECK(!target.members.empty(), "the shards of devices that are not there cannot be read");
  Value value = read(tensor);
  const Tiling* known = tiling_of(tensor);
  device.inspect([&] {
    const bool has_no_shards = !value.is_pending() && tiling_of(value) == nullptr;
    if (has_no_shards || (known != nullptr && tiling_of(value) != known))
      value = tile(value, known);
  });
  device.compute({&value, 1});
  const Tiling* tiling = tiling_of(value);
  const graph::Shape padded = tile_shape(tiling, value.shape());
  runtime::Memory& memory = runtime::array(value.result().data).memory;
  std::vector<Tensor> tiles;
  for (const pjrt::Buffer& buffer : memory.shards(target, value.shape(), tiling).buffers) {
    const Tensor& copy = tiles.emplace_back(at::empty(padded.dims(), tensor.scalar_type()));
    if (copy.numel() > 0)
      buffer.download({static_cast<std::byte*>(copy.data_ptr()), copy.nbytes()});
  }
  return {tiling, tiles};
}

void upload_tiles(const Tensor& tensor, const Tiling* tiling, const std::vector<Tensor>& tiles) {
  const runtime::Device& device = owner_of(tensor);
  const runtime::Target& target = device.target();
  const graph::Shape shape = shape_of(tensor);
  const graph::Shape padded = tile_shape(tiling, shape);
  TORCH_CHECK_VALUE(tiles.size() == target.members.size(), "this process has ",
                    target.members.size(), " devices, but was given ", tiles.size(), " shards");
  runtime::Shards shards{&target, shape, tiling};
  for (size_t i = 0; i < tiles.size(); ++i) {
    TORCH_CHECK(
        tiles[i].is_cpu() && tiles[i].dtype() == tensor.dtype() && shape_of(tiles[i]) == padded,
        "each shard of ", type_text(tensor), " with the sharding ", stablehlo::sharding(tiling),
        " must be ", padded.text(), " on cpu, but one is ", describe(tiles[i]));
    shards.buffers.push_back(target.platform.client().upload(
        target.members[i].device,
        tiles[i].resolve_conj().resolve_neg().contiguous().const_data_ptr(),
        runtime::buffer_type(shape.dtype()), padded.dims()));
  }
  write(tensor, device.adopt(shape, tiling, runtime::Memory(std::move(shards))));
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("zeros_like", kTiledAlike<at::native::zeros_like>);
  library.impl("full_like", kTiledAlike<at::native::full_like, const at::Scalar&>);
}

}  // namespace lockstep::tensor
