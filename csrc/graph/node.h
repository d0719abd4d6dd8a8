// Recorded operations, and the counted references that keep them alive.
//
// Any thread may copy or drop a Value, read its shape, or build on it. Everything else about a
// recorded node changes when its program is cut, and is read only under its device's mutex.
#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "encoding/words.h"
#include "graph/operations.h"
#include "graph/recycler.h"

namespace lockstep::graph {

class Node;

// The contents of a computed value. The runtime defines them.
struct Data {
  virtual ~Data() = default;

  const Tiling* tiling = nullptr;
};

struct Result {
  Shape shape;
  Node* node = nullptr;
  std::shared_ptr<Data> data;
  std::atomic<int32_t> references{0};
  // The longest run of pending elementwise ops that ends here.
  std::atomic<int32_t> depth{0};
  // Scratch space for whoever is walking the graph.
  int32_t id = 0;
  int32_t uses = 0;
};

// A reference to one result of a node.
class Value {
 public:
  Value() = default;
  Value(const Value& other) : result_(other.result_) {
    if (result_ != nullptr) result_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Value(Value&& other) noexcept : result_(std::exchange(other.result_, nullptr)) {}
  Value& operator=(Value other) noexcept {
    std::swap(result_, other.result_);
    return *this;
  }
  ~Value() {
    if (result_ != nullptr && result_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      release(*result_);
    }
  }

  // A new reference to a result of a live node, or none if its last one has gone.
  static Value lock(Result& result);

  explicit operator bool() const { return result_ != nullptr; }
  Result& result() const { return *result_; }
  Node& node() const { return *result_->node; }
  bool is_pending() const { return result_->data == nullptr; }

  Shape shape() const { return result_->shape; }
  DType dtype() const { return shape().dtype(); }
  const Ints& dims() const { return shape().dims(); }
  int64_t dim(int64_t index) const { return dims()[index]; }
  int64_t rank() const { return shape().rank(); }
  int64_t size() const { return shape().size(); }

 private:
  friend class Node;

  explicit Value(Result* adopted) : result_(adopted) {}
  static void release(Result& result) noexcept;

  Result* result_ = nullptr;
};

using Values = std::vector<Value, Recycler<Value>>;

using Words = std::vector<int64_t, Recycler<int64_t>>;

// Throws std::logic_error, since a broken rule is a bug in Lockstep.
void expect(bool condition, const char* rule, std::initializer_list<Shape> shapes = {});

class Node {
 public:
  template <class Attributes>
  static Value make(const Attributes& attributes, Shape shape, Values operands) {
    return make_one(Attributes::kOp, encoding::encode<Words>(attributes), shape,
                    std::move(operands));
  }
  template <class Attributes>
  static Values make_many(const Attributes& attributes, std::span<const Shape> shapes,
                          Values operands) {
    return restore(Attributes::kOp, encoding::encode<Words>(attributes), shapes,
                   std::move(operands));
  }
  // From another node's `op` and `words`.
  static Values restore(Op op, Words words, std::span<const Shape> shapes, Values operands);
  // The same op with the same attributes.
  Value remake(Shape shape, Values others) const {
    return make_one(op, words_, shape, std::move(others));
  }

  template <class Attributes>
  Attributes as() const {
    expect(op == Attributes::kOp, "a node is read as what it is");
    return encoding::decode<Attributes>(words_);
  }
  bool applies(Primitive primitive) const {
    return op == Op::kElementwise && as<op::Elementwise>().primitive == primitive;
  }
  // The attributes, for copying and comparing them.
  const Words& words() const { return words_; }

  // That of the first result.
  Shape shape() const { return results().front().shape; }
  std::vector<Shape> shapes() const;
  bool has_effect() const { return results().back().shape.dtype() == DType::kToken; }
  std::span<Result> results() const {
    return {results_ ? results_.get() : &only_result_, result_count_};
  }

  static void* operator new(size_t bytes) { return take_block(bytes); }
  static void operator delete(void* block) { return_block(block, sizeof(Node)); }

  // The birth of the next node.
  static uint64_t now();

  Op op;
  // In a decoded function and what passes make of it, the record of the key that this came from.
  int32_t origin = -1;
  Values operands;
  // The last walk that reached this node.
  uint64_t visit = 0;
  // Counts the nodes in the order they were made.
  const uint64_t birth;

 private:
  friend class Value;

  Node(Op op, Words words, std::span<const Shape> shapes, Values operands);
  static Value make_one(Op op, Words words, Shape shape, Values operands);

  Words words_;
  mutable Result only_result_;
  std::unique_ptr<Result[]> results_;  // If there are several.
  size_t result_count_;
  std::atomic<size_t> live_results_;
  Node* next_dead_ = nullptr;
};

// Every node that `roots` depend on, each after its operands.
std::vector<Node*> postorder(std::span<const Value> roots);

}  // namespace lockstep::graph
