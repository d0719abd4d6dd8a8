#include "stablehlo/printer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "graph/builder.h"
#include "stablehlo/scopes.h"
#include "stablehlo/sharding.h"
#include "stablehlo/syntax.h"

namespace lockstep::stablehlo {
namespace {

using namespace graph;
using std::string;
using std::to_string;

string types(const Values& values) {
  return listed(values, [](const Value& value) { return type(value.shape()); });
}

// StableHLO has no implicit broadcasting.
Values broadcast_scalars(const Node& node, Values operands) {
  if (node.op == Op::kElementwise || node.op == Op::kCompare) {
    for (Value& operand : operands) operand = broadcast(operand, node.shape().dims());
  }
  return rebuild(node, std::move(operands));
}

class Printer {
 public:
  explicit Printer(bool is_partitioned) : is_partitioned_(is_partitioned) {}

  string module(const Function& function, IntSpan donations) {
    if (is_partitioned_) manual_ = find_manual(function.nodes());
    const string signature = parameters(function, donations);
    const string results = listed(function.outputs, [&](const Value& output) {
      const bool is_pinned = output.node().op == Op::kRetile;
      return type(output.shape()) +
             (is_pinned ? " {" + sharding_attribute(tiling_of(output)) + "}" : "");
    });
    return "module @program {\nfunc.func public @main(" + signature + ") -> (" + results + ") {\n" +
           body(function, "func.return") + "}\n}\n";
  }

 private:
  const string& define(const Result& result) { return names_[&result] = "%" + to_string(count_++); }

  string names(const Values& values) const {
    return listed(values, [&](const Value& value) { return names_.at(&value.result()); });
  }

  string parameters(const Function& function, IntSpan donations) {
    size_t index = 0;
    return listed(function.parameters, [&](const Value& value) {
      string text = define(value.result()) + ": " + type(value.shape());
      if (donations.empty()) return text;
      std::vector<string> attributes;
      if (const int64_t output = donations[index++]; output >= 0)
        attributes.push_back("tf.aliasing_output = " + to_string(output) + " : i32");
      if (is_partitioned_) attributes.push_back(sharding_attribute(tiling_of(value)));
      return attributes.empty() ? text : text + " {" + listed(attributes, std::identity()) + "}";
    });
  }

  string body(const Function& function, const string& terminator) {
    return block(scopes_of(function), nullptr, function.outputs, terminator);
  }

  string block(const Scopes& scopes, const Node* start, const Values& outputs,
               const string& terminator) {
    string text;
    if (const auto scope = scopes.find(start); scope != scopes.end()) {
      for (const Node* node : scope->second) text += operation(scopes, *node);
    }
    return text + "  \"" + terminator + "\"(" + names(outputs) + ") : (" + types(outputs) +
           ") -> ()\n";
  }

  string loop_body(const Scopes& scopes, const Node& end) {
    const string carried = listed(start_of(end).results(), [&](const Result& value) {
      return define(value) + ": " + type(value.shape);
    });
    const Values next(end.operands.begin() + 1, end.operands.end());
    return "{ ^bb0(" + carried + "):\n" + block(scopes, &start_of(end), next, "stablehlo.return") +
           "  }";
  }

  string operation(const Scopes& scopes, const Node& node) {
    auto [op, attributes, region] = syntax(node);
    // The partitioner aborts on some ops if it has to infer that they are manual.
    if (node.op != Op::kRetile && manual_.contains(&node))
      attributes += (attributes.empty() ? "" : ", ") + manual_attribute(node.results().size());
    const bool is_loop = node.op == Op::kLoopEnd;
    const Values& operands = is_loop ? start_of(node).operands : node.operands;
    string text = "  " +
                  listed(node.results(), [&](const Result& value) { return define(value); }) +
                  " = \"" + op + "\"(" + names(operands) + ")";
    if (!region.outputs.empty()) {
      text += " ({ ^bb0(" + parameters(region, {}) + "):\n";
      text += body(region, "stablehlo.return") + "  }";
      text += is_loop ? ", " + loop_body(scopes, node) + ")" : ")";
    }
    if (!attributes.empty()) text += " {" + attributes + "}";
    text += " : (" + types(operands) + ") -> (" +
            listed(node.results(), [](const Result& value) { return type(value.shape); }) + ")";
    if (is_partitioned_ && node.origin >= 0) text += " loc(\"" + to_string(node.origin) + "\")";
    return text + "\n";
  }

  bool is_partitioned_;
  std::unordered_map<const Result*, string> names_;
  std::unordered_set<const Node*> manual_;
  int64_t count_ = 0;
};

}  // namespace

string print(const Function& function, IntSpan donations, bool is_partitioned) {
  return Printer(is_partitioned).module(rewrite(function, broadcast_scalars), donations);
}

}  // namespace lockstep::stablehlo
