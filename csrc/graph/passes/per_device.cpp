#include "graph/passes/per_device.h"

#include <algorithm>
#include <ranges>

#include "graph/arithmetic.h"
#include "graph/passes/partitioning.h"

namespace lockstep::graph {
namespace {

using Plan = TilingGuesser::Plan;

class Localiser {
 public:
  Localiser(const Function& function, int64_t devices, const Kernels& kernels)
      : guesser_(function, devices, kernels.factors), kernels_(kernels) {
    const std::vector<Node*> nodes = function.nodes();
    for (const Node* node : nodes | std::views::reverse) note_destination(*node);
  }

  Values rewrite_node(const Node& node, Values operands) {
    const bool is_taken = kernels_.also_takes != nullptr && kernels_.also_takes(node);
    if (!is_taken && node.op != Op::kCustomCall && node.op != Op::kPluginCall)
      return rebuild(node, std::move(operands));
    if (const std::vector<const Tiling*> tilings = tilings_of_update(node); !tilings.empty())
      return update_locally(node, std::move(operands), tilings);
    const Plan* plan = guesser_.plan(node);
    if (plan == nullptr) return kernels_.remake(node, std::move(operands), node.shapes());
    if (!plan->is_even) return rebuild(node, std::move(operands));

    Values locals;
    for (size_t i = 0; i < operands.size(); ++i)
      locals.push_back(local(operands[i], plan->tiling(plan->factors.operands[i])));
    for (size_t i = 0; node.op == Op::kDot && i < 2; ++i) {
      const Tiling* wanted = plan->tiling(plan->factors.operands[i]);
      if (const Value late = late_weight(node.operands[i], operands[i], wanted, locals[1 - i]))
        locals[i] = local(late, wanted);
    }
    std::vector<Shape> shapes;
    for (size_t i = 0; i < node.results().size(); ++i)
      shapes.push_back(plan->tiling(plan->factors.results[i])->tile_shape(node.results()[i].shape));
    Values results = kernels_.remake(node, std::move(locals), shapes);
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = global(results[i], *plan, plan->factors.results[i], node.results()[i]);
    return results;
  }

  const Value& truth() const { return truth_; }

 private:
  // A transpose stays next to the kernel, which may read its operand where it lies.
  static Value local(const Value& x, const Tiling* tiling) {
    if (x.node().op != Op::kTranspose) return to_local(x, tiling);
    const IntSpan order = x.node().as<op::Transpose>().permutation;
    return transpose(
        to_local(x.node().operands.front(), transposed(tiling, inverse_permutation(order))), order);
  }

  // For each parameter, that of the most finely split among it and its state. Empty unless the node
  // updates parameters that the partitioner places.
  std::vector<const Tiling*> tilings_of_update(const Node& node) const {
    std::vector<const Tiling*> tilings(
        kernels_.updated_count != nullptr ? kernels_.updated_count(node) : 0);
    for (size_t i = 0; !tilings.empty() && i < node.results().size(); ++i) {
      const Tiling* held = guesser_.tiling(node.operands[i]);
      if (is_manual(held)) return {};
      const Tiling*& finest = tilings[i % tilings.size()];
      if (!is_whole(held) && (finest == nullptr || held->tiles().count > finest->tiles().count))
        finest = held;
    }
    return tilings;
  }

  Values update_locally(const Node& node, Values operands,
                        const std::vector<const Tiling*>& tilings) const {
    const size_t updated = node.results().size();
    const bool is_split = !std::ranges::all_of(tilings, is_whole);
    std::vector<Shape> shapes;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Tiling* tiling = i < updated + tilings.size() ? tilings[i % tilings.size()] : nullptr;
      if (is_split) operands[i] = local(operands[i], tiling);
      if (i < updated) shapes.push_back(operands[i].shape());
    }
    Values results = kernels_.remake(node, std::move(operands), shapes);
    for (size_t i = 0; is_split && i < updated; ++i)
      results[i] =
          to_global(results[i], tilings[i % tilings.size()], node.results()[i].shape.dims());
    return results;
  }

  void note_destination(const Node& node) {
    const std::vector<const Tiling*> updated = tilings_of_update(node);
    for (size_t i = 0; i < updated.size(); ++i) {
      if (updated[i] != nullptr)
        destinations_[&node.operands[node.results().size() + i].result()] = updated[i];
    }
    const auto found = destinations_.find(node.results().data());
    const Tiling* tiling = found != destinations_.end() ? found->second : given_tiling(node);
    if (node.operands.empty() || tiling == nullptr || tiling->is_manual) return;
    const Value& source = node.operands.front();
    if (node.op == Op::kTranspose) {
      destinations_[&source.result()] =
          transposed(tiling, inverse_permutation(node.as<op::Transpose>().permutation));
    } else if (source.dims() == node.shape().dims() &&
               (node.op == Op::kRetile || node.op == Op::kElementwise)) {
      destinations_[&source.result()] = tiling;
    }
  }

  // The terms of a sum that ends up split go straight to the devices that will hold it. An
  // all-reduce would give each device all of it, and the compiler joins those of a whole step.
  Value scattered(const Value& terms, const Result& sum) const {
    const auto found = destinations_.find(&sum);
    if (found == destinations_.end() || found->second->is_whole() ||
        !found->second->divides(sum.shape))
      return terms;
    const Tiling& destination = *found->second;
    if (std::ranges::count(destination.splits, tiling_of(terms)->splits.front()) == 0) return terms;
    return tile(terms, stacked(destination, Split::none(destination.devices)));
  }

  Value global(const Value& local, const Plan& plan, IntSpan factors, const Result& result) const {
    const Shape shape = result.shape;
    const Tiling* tiling = plan.tiling(factors);
    const Split terms = plan.lacking(factors);
    if (terms.count == 1 || shape.size() == 0) return to_global(local, tiling, shape.dims());
    const Value all = to_global(reshape(local, joined(Ints{1}, local.dims())),
                                stacked(*tiling, terms), joined(Ints{terms.count}, shape.dims()));
    return sum(scattered(all, result), Ints{0});
  }

  // A weight that must be gathered is made to depend on the other factor. Otherwise it would be
  // gathered once, early, and kept for the backward pass. Empty for any other operand.
  Value late_weight(const Value& original, const Value& x, const Tiling* wanted,
                    const Value& other) {
    const Tiling* held = guesser_.tiling(original);
    if (!is_split_weight(original) || !held->divides(x.shape()) ||
        held->tiles().count <= wanted->tiles().count)
      return {};
    const Value& source = other.node().op == Op::kTranspose ? other.node().operands[0] : other;
    const Value first = reshape(slice(source, Ints(source.rank()), Ints(source.rank(), 1)), {});
    const auto tied = [&](const Value& weight, const Tiling* tiling) {
      return to_global(select(truth_ | (first == 0), to_local(weight, tiling), 0), tiling,
                       weight.dims());
    };
    if (x.node().op != Op::kTranspose) return tied(x, held);
    const IntSpan order = x.node().as<op::Transpose>().permutation;
    return transpose(tied(x.node().operands[0], transposed(held, inverse_permutation(order))),
                     order);
  }

  TilingGuesser guesser_;
  Kernels kernels_;
  // The tilings that results are given soon after.
  std::unordered_map<const Result*, const Tiling*> destinations_;
  Value truth_ = scalar(DType::kBool, 1);
};

}  // namespace

Function call_per_device(const Function& function, int64_t devices, const Kernels& kernels) {
  Localiser localiser(function, devices, kernels);
  Function result = rewrite(function, std::bind_front(&Localiser::rewrite_node, &localiser));
  if (localiser.truth().result().references > 1) result.scalars.push_back(localiser.truth());
  return result;
}

}  // namespace lockstep::graph
