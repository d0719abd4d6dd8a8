#include "stablehlo/printer.h"

#include <unordered_map>

#include "graph/builder.h"
#include "stablehlo/scopes.h"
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
  string module(const Function& function, IntSpan donations) {
    const string signature = parameters(function, donations);
    return "module @program {\nfunc.func public @main(" + signature + ") -> (" +
           types(function.outputs) + ") {\n" + body(function, "func.return") + "}\n}\n";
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
      const int64_t output = donations.empty() ? -1 : donations[index++];
      if (output >= 0) text += " {tf.aliasing_output = " + to_string(output) + " : i32}";
      return text;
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
    const auto [op, attributes, region] = syntax(node);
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
    return text + " : (" + types(operands) + ") -> (" +
           listed(node.results(), [](const Result& value) { return type(value.shape); }) + ")\n";
  }

  std::unordered_map<const Result*, string> names_;
  int64_t count_ = 0;
};

}  // namespace

string print(const Function& function, IntSpan donations) {
  return Printer().module(rewrite(function, broadcast_scalars), donations);
}

}  // namespace lockstep::stablehlo
