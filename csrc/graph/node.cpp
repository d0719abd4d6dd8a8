#include "graph/node.h"

#include <algorithm>
#include <stdexcept>

namespace lockstep::graph {
namespace {

std::atomic<uint64_t> births{1};

}  // namespace

void expect(bool condition, const char* rule, std::initializer_list<Shape> shapes) {
  if (condition) return;
  std::string message = std::string("a bug in Lockstep broke the rule \"") + rule + "\"";
  for (const Shape& shape : shapes) message += " " + shape.text();
  throw std::logic_error(message);
}

Value Value::lock(Result& result) {
  int32_t count = result.references.load();
  while (count != 0) {
    if (result.references.compare_exchange_weak(count, count + 1)) return Value(&result);
  }
  return {};
}

// Deleting a node releases its operands. They join a list instead of being deleted in turn, which
// would overflow the stack on a long chain.
void Value::release(Result& result) noexcept {
  thread_local Node* dead = nullptr;
  thread_local bool deleting = false;

  result.data.reset();
  Node* node = result.node;
  if (node->live_results_.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  node->next_dead_ = std::exchange(dead, node);
  if (deleting) return;
  deleting = true;
  while (dead != nullptr) delete std::exchange(dead, dead->next_dead_);
  deleting = false;
}

Node::Node(Op op, Words words, std::span<const Shape> shapes, Values operands)
    : op(op),
      operands(std::move(operands)),
      birth(births.fetch_add(1, std::memory_order_relaxed)),
      words_(std::move(words)),
      results_(shapes.size() > 1 ? new Result[shapes.size()] : nullptr),
      result_count_(shapes.size()),
      live_results_(shapes.size()) {
  // XLA fuses through these, and its compile time grows with the square of a fusion's length.
  const bool computes = op == Op::kElementwise || op == Op::kCompare;
  const bool fuses = computes || op == Op::kReshape || op == Op::kTranspose ||
                     op == Op::kBroadcast || op == Op::kDynamicSlice ||
                     op == Op::kDynamicUpdateSlice;
  int32_t depth = 0;
  if (fuses) {
    for (const Value& operand : this->operands) {
      depth = std::max(depth, operand.result().depth.load(std::memory_order_relaxed));
    }
    if (computes) ++depth;
  }
  for (size_t i = 0; i < shapes.size(); ++i) {
    Result& result = results()[i];
    result.shape = shapes[i];
    result.node = this;
    result.references.store(1, std::memory_order_relaxed);
    result.depth.store(depth, std::memory_order_relaxed);
  }
}

uint64_t Node::now() { return births.load(std::memory_order_relaxed); }

Value Node::make_one(Op op, Words words, Shape shape, Values operands) {
  const Node* node = new Node(op, std::move(words), {&shape, 1}, std::move(operands));
  return Value(node->results().data());
}

Values Node::restore(Op op, Words words, std::span<const Shape> shapes, Values operands) {
  Values values;
  if (shapes.empty()) return values;
  values.reserve(shapes.size());
  const Node* node = new Node(op, std::move(words), shapes, std::move(operands));
  for (Result& result : node->results()) values.push_back(Value(&result));
  return values;
}

std::vector<Shape> Node::shapes() const {
  std::vector<Shape> all;
  for (const Result& result : results()) all.push_back(result.shape);
  return all;
}

std::vector<Node*> postorder(std::span<const Value> roots) {
  static std::atomic<uint64_t> walks{0};
  const uint64_t walk = ++walks;

  struct Frame {
    Node* node;
    size_t next_operand;
  };
  std::vector<Node*> order;
  std::vector<Frame> stack;
  const auto enter = [&](const Value& value) {
    if (std::exchange(value.node().visit, walk) != walk) stack.push_back({&value.node(), 0});
  };
  for (const Value& root : roots) {
    enter(root);
    while (!stack.empty()) {
      Frame& top = stack.back();
      if (top.next_operand < top.node->operands.size()) {
        enter(top.node->operands[top.next_operand++]);
      } else {
        order.push_back(top.node);
        stack.pop_back();
      }
    }
  }
  return order;
}

}  // namespace lockstep::graph
