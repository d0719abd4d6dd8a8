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

  void note_destination(const Node& node) {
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
    std::vector<Split> splits = found->second->splits;
    const int64_t devices = found->second->devices;
    if (std::ranges::count(splits, tiling_of(terms)->splits.front()) == 0) return terms;
    splits.insert(splits.begin(), Split::none(devices));
    return tile(terms, Tiling::of(splits, devices));
  }

  Value global(const Value& local, const Plan& plan, IntSpan factors, const Result& result) const {
    const Shape shape = result.shape;
    const Tiling* tiling = plan.tiling(factors);
    const Split terms = plan.lacking(factors);
    if (terms.count == 1 || shape.size() == 0) return to_global(local, tiling, shape.dims());
    std::vector<Split> splits = tiling->splits;
    splits.insert(splits.begin(), terms);
    const Value stacked =
        to_global(reshape(local, joined(Ints{1}, local.dims())), Tiling::of(splits, plan.devices),
                  joined(Ints{terms.count}, shape.dims()));
    return sum(scattered(stacked, result), Ints{0});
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
