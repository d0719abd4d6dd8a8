#include "graph/trace.h"

namespace lockstep::graph {
namespace {

constexpr int32_t kUnnumbered = -1;

class Encoder {
 public:
  explicit Encoder(std::span<const Value> roots) : nodes_(postorder(roots)) {
    for (Node* node : nodes_) {
      for (Result& result : node->results()) {
        result.uses = 0;
        result.id = kUnnumbered;
      }
      for (const Value& operand : node->operands) ++operand.result().uses;
    }
  }

  Trace encode() && {
    trace_.key.reserve(nodes_.size() * 10);
    trace_.births.reserve(nodes_.size());
    for (const Node* node : nodes_) {
      if (node->op == Op::kScalar) {
        start_leaf(Op::kScalar);
        trace_.scalars.push_back(node->as<op::Scalar>().bits);
        add_result(node->results().front());
      } else if (node->op != Op::kData) {
        add_operation(*node);
      }
    }
    return std::move(trace_);
  }

 private:
  void put(int64_t word) { trace_.key.push_back(word); }

  void start_leaf(Op op, const Tiling* tiling = nullptr) {
    trace_.births.push_back(0);
    for (const int64_t word : {static_cast<int>(op), 0, tiling != nullptr ? 1 : 0}) put(word);
    if (tiling != nullptr) put(std::bit_cast<int64_t>(tiling));
    put(1);
  }

  void add_argument(Result& result) {
    result.id = next_id_++;
    start_leaf(Op::kData, result.data->tiling);
    put(std::bit_cast<int64_t>(result.shape));
    put(result.references.load() == result.uses ? 1 : 0);
    trace_.arguments.push_back(result.data);
  }

  void add_operation(const Node& node) {
    ++trace_.op_count;
    // In order of use, whether they are results of one earlier op or of several.
    for (const Value& operand : node.operands) {
      if (operand.result().id == kUnnumbered) add_argument(operand.result());
    }
    trace_.births.push_back(node.birth);
    put(static_cast<int64_t>(node.op));
    put(node.operands.size());
    for (const Value& operand : node.operands) put(operand.result().id);
    put(node.words().size());
    for (const int64_t attribute : node.words()) put(attribute);
    put(node.results().size());
    for (Result& result : node.results()) add_result(result);
  }

  void add_result(Result& result) {
    result.id = next_id_++;
    Value output = result.references.load() > result.uses ? Value::lock(result) : Value();
    put(std::bit_cast<int64_t>(result.shape));
    put(output ? 1 : 0);
    if (output && output.dtype() != DType::kToken) trace_.outputs.push_back(std::move(output));
  }

  std::vector<Node*> nodes_;
  Trace trace_;
  int32_t next_id_ = 0;
};

}  // namespace

Trace trace(std::span<const Value> roots) { return Encoder(roots).encode(); }

void commit(const Trace& trace, std::span<const std::shared_ptr<Data>> contents) {
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    Result& result = trace.outputs[i].result();
    result.data = contents[i];
    result.depth.store(0, std::memory_order_relaxed);
    result.node->op = Op::kData;
    result.node->operands.clear();
  }
}

}  // namespace lockstep::graph
