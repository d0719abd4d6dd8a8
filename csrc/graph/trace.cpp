#include "graph/trace.h"

#include <bit>
#include <string_view>

#include "graph/builder.h"

// A key is a list of records, each of which starts with an Op. Results are numbered in order.
//   argument: kData, shape, donated
//   scalar:   kScalar, shape, is an output
//   other:    op, n, n operands, n, n attributes, n, n times {shape, is an output}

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
    trace_.key.reserve(nodes_.size() * 9);
    for (const Node* node : nodes_) {
      if (node->op == Op::kScalar) {
        put(static_cast<uint64_t>(Op::kScalar));
        trace_.scalars.push_back(node->as<op::Scalar>().bits);
        add_result(node->results().front());
      } else if (node->op != Op::kData) {
        add_operation(*node);
      }
    }
    return std::move(trace_);
  }

 private:
  void put(uint64_t word) { trace_.key.push_back(word); }

  void add_argument(Result& result) {
    result.id = next_id_++;
    put(static_cast<uint64_t>(Op::kData));
    put(std::bit_cast<uint64_t>(result.shape));
    put(result.references.load() == result.uses ? 1 : 0);
    trace_.arguments.push_back(result.data);
  }

  void add_operation(const Node& node) {
    ++trace_.op_count;
    // In order of use, whether they are results of one earlier op or of several.
    for (const Value& operand : node.operands) {
      if (operand.result().id == kUnnumbered) add_argument(operand.result());
    }
    put(static_cast<uint64_t>(node.op));
    put(node.operands.size());
    for (const Value& operand : node.operands) put(operand.result().id);
    put(node.words().size());
    for (const int64_t attribute : node.words()) put(std::bit_cast<uint64_t>(attribute));
    put(node.results().size());
    for (Result& result : node.results()) add_result(result);
  }

  void add_result(Result& result) {
    result.id = next_id_++;
    Value output = result.references.load() > result.uses ? Value::lock(result) : Value();
    put(std::bit_cast<uint64_t>(result.shape));
    put(output ? 1 : 0);
    if (output && output.dtype() != DType::kToken) trace_.outputs.push_back(std::move(output));
  }

  std::vector<Node*> nodes_;
  Trace trace_;
  int32_t next_id_ = 0;
};

class Decoder {
 public:
  explicit Decoder(const Key& key) : next_(key.begin()), end_(key.end()) {}

  Function decode() && {
    while (next_ != end_) {
      const auto op = static_cast<Op>(take());
      if (op == Op::kData) {
        values_.push_back(parameter(std::bit_cast<Shape>(take())));
        function_.parameters.push_back(values_.back());
        function_.donated.push_back(take() != 0);
      } else if (op == Op::kScalar) {
        function_.scalars.push_back(scalar(std::bit_cast<Shape>(take()).dtype(), 0));
        add_result(function_.scalars.back(), take() != 0);
      } else {
        add_operation(op);
      }
    }
    return std::move(function_);
  }

 private:
  uint64_t take() { return *next_++; }

  void add_operation(Op op) {
    Values operands(take());
    for (Value& operand : operands) operand = values_[take()];
    Words attributes(take());
    for (int64_t& attribute : attributes) attribute = std::bit_cast<int64_t>(take());
    std::vector<Shape> shapes(take());
    std::vector<bool> escapes;
    for (Shape& shape : shapes) {
      shape = std::bit_cast<Shape>(take());
      escapes.push_back(take() != 0);
    }
    const Values results = Node::restore(op, std::move(attributes), shapes, std::move(operands));
    for (size_t i = 0; i < results.size(); ++i) add_result(results[i], escapes[i]);
  }

  void add_result(const Value& value, bool escapes) {
    values_.push_back(value);
    if (!escapes) return;
    (value.dtype() == DType::kToken ? function_.effects : function_.outputs).push_back(value);
  }

  Key::const_iterator next_;
  Key::const_iterator end_;
  Values values_;
  Function function_;
};

}  // namespace

size_t KeyHash::operator()(const Key& key) const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(uint64_t)});
}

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

Function decode(const Key& key) { return Decoder(key).decode(); }

}  // namespace lockstep::graph
