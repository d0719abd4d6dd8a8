#include "graph/tiling.h"

#include <algorithm>
#include <mutex>
#include <set>

namespace lockstep::graph {
namespace {

const Tiling* interned(Tiling tiling) {
  static std::mutex mutex;
  static auto& all = *new std::set<Tiling>;
  const std::scoped_lock lock(mutex);
  return &*all.insert(std::move(tiling)).first;
}

}  // namespace

Split Split::then(const Split& inner) const {
  Split both{count * inner.count, parts};
  for (size_t i = 0; i < parts.size(); ++i)
    both.parts[i] = (parts[i] * inner.count) + inner.parts[i];
  return both;
}

bool Split::is_fair() const {
  if (count > std::ssize(parts)) return false;
  Ints holders(count);
  for (const int64_t part : parts) ++holders.at(part);
  return std::ranges::count(holders, holders.front()) == count;
}

const Tiling* Tiling::of(std::vector<Split> splits, int64_t devices) {
  Tiling tiling{std::move(splits), devices};
  expect(tiling.tiles().is_fair(), "each tile is on equally many devices");
  return interned(std::move(tiling));
}

const Tiling* Tiling::whole(int64_t rank, int64_t devices) {
  return of(std::vector(rank, Split::none(devices)), devices);
}

const Tiling* Tiling::manual() {
  static const Tiling* const tiling = interned({.is_manual = true});
  return tiling;
}

Split Tiling::tiles() const {
  Split all = Split::none(devices);
  for (const Split& split : splits) all = all.then(split);
  return all;
}

bool Tiling::is_whole() const {
  return !is_manual && std::ranges::count(splits, 1, &Split::count) == std::ssize(splits);
}

bool Tiling::divides(Shape shape) const {
  for (size_t i = 0; i < splits.size(); ++i) {
    if (shape.dims()[i] % splits[i].count != 0) return false;
  }
  return true;
}

Shape Tiling::tile_shape(Shape shape) const {
  Ints dims = shape.dims();
  for (size_t i = 0; i < splits.size(); ++i)
    dims[i] = (dims[i] + splits[i].count - 1) / splits[i].count;
  return {shape.dtype(), dims};
}

Block Tiling::block(Shape shape, int64_t device) const {
  Block block{Ints(shape.rank()), tile_shape(shape).dims()};
  for (size_t i = 0; i < splits.size(); ++i) {
    block.starts[i] = std::min(splits[i].parts[device] * block.sizes[i], shape.dims()[i]);
    block.sizes[i] = std::min(block.sizes[i], shape.dims()[i] - block.starts[i]);
  }
  return block;
}

const Tiling* transposed(const Tiling* tiling, IntSpan permutation) {
  if (tiling == nullptr || tiling->is_manual || std::ranges::is_sorted(permutation)) return tiling;
  std::vector<Split> splits;
  for (const int64_t dim : permutation) splits.push_back(tiling->splits[dim]);
  return Tiling::of(std::move(splits), tiling->devices);
}

// Two dims can share a split if equally many elements lie outside them.
const Tiling* stacked(const Tiling& tiling, const Split& first) {
  std::vector<Split> splits = tiling.splits;
  splits.insert(splits.begin(), first);
  return Tiling::of(std::move(splits), tiling.devices);
}

Ints dims_after_reshape(IntSpan before, IntSpan after) {
  Ints found(before.size(), -1);
  for (size_t i = 0; i < before.size(); ++i) {
    for (size_t j = 0; j < after.size() && before[i] > 1; ++j) {
      if (after[j] > 1 && product(before.first(i)) == product(after.first(j)))
        found[i] = static_cast<int64_t>(j);
    }
  }
  return found;
}

const Tiling* reshaped(const Tiling* tiling, IntSpan before, IntSpan after) {
  if (tiling == nullptr || tiling->is_manual || std::ranges::equal(before, after)) return tiling;
  const Ints heirs = dims_after_reshape(before, after);
  std::vector splits(after.size(), Split::none(tiling->devices));
  for (size_t i = 0; i < before.size(); ++i) {
    const int64_t count = tiling->splits[i].count;
    if (count == 1) continue;
    if (heirs[i] < 0) return nullptr;
    const int64_t length = after[heirs[i]];
    if (length != before[i] && (length % count != 0 || before[i] % count != 0)) return nullptr;
    splits[heirs[i]] = tiling->splits[i];
  }
  return Tiling::of(std::move(splits), tiling->devices);
}

const Tiling* tiling_of(const Value& x) {
  return x.is_pending() ? given_tiling(x.node()) : x.result().data->tiling;
}

const Tiling* given_tiling(const Node& node) {
  if (node.op == Op::kParameter) return node.as<op::Parameter>().tiling;
  return node.op == Op::kRetile ? node.as<op::Retile>().tiling : nullptr;
}

std::unordered_set<const Node*> find_manual(std::span<Node* const> nodes) {
  std::unordered_set<const Node*> found;
  const auto is_found = [&](const Value& x) { return found.contains(&x.node()); };
  for (const Node* node : nodes) {
    if (is_manual(given_tiling(*node)) ||
        (node->op != Op::kRetile && std::ranges::any_of(node->operands, is_found)))
      found.insert(node);
  }
  return found;
}

Value tile(const Value& x, const Tiling* tiling) {
  expect(tiling == nullptr || tiling->is_manual || std::ssize(tiling->splits) == x.rank(),
         "a tiling has a split for each dim", {x.shape()});
  return Node::make(op::Retile{op::Retile::Kind::kIdentity, tiling}, x.shape(), {x});
}

Value to_local(const Value& x, const Tiling* tiling) {
  return Node::make(op::Retile{op::Retile::Kind::kToLocal, Tiling::manual()},
                    tile_shape(tiling, x.shape()), {tile(x, tiling)});
}

Value to_global(const Value& local, const Tiling* tiling, IntSpan dims) {
  const Shape shape(local.dtype(), dims);
  expect(tile_shape(tiling, shape) == local.shape(), "tiles make up their value",
         {local.shape(), shape});
  return Node::make(op::Retile{op::Retile::Kind::kToGlobal, tiling}, shape,
                    {tile(local, Tiling::manual())});
}

}  // namespace lockstep::graph
