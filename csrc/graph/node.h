// Recorded operations, and the counted references that keep them alive.
//
// Any thread may copy or drop a Value, read its shape, or build on it. Everything else about a
// recorded node changes when its program is cut, and is read only under its device's mutex.
#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "graph/recycler.h"
#include "graph/shape.h"

namespace lockstep::graph {

// The comments say what a node's `name` and `attributes` hold.
enum class Op : uint8_t {
  kData,         // Contents on the device. A pending node turns into this when it is cut.
  kScalar,       // {bits}: passed to the program as an argument, so no part of its structure.
  kParameter,    // Stands for kData in a Function.
  kConstant,     // {the integer, or the bits of the double}
  kIota,         // {dim}
  kToken,        // The start of an effect chain.
  kElementwise,  // The MLIR op. Operands of rank 0 are broadcast.
  kCompare,      // The direction. Operands of rank 0 are broadcast.
  kBitcast,
  kBroadcast,  // {the result's dim for each of the operand's}
  kReshape,
  kTranspose,  // {the operand's dim for each of the result's}
  kReverse,    // {dims}
  kSlice,      // {starts}
  kDynamicSlice,
  kDynamicUpdateSlice,
  kPad,          // {low padding}
  kConcatenate,  // {dim}
  kReduce,       // The combining op; {dims}
  kDot,          // {batch rank, the left's contracted dim, the right's}
  kConvolution,  // See convolution.cpp.
  kGather,       // {indexed dims}
  kScatter,      // The combining op, or none to overwrite; {indexed dims}
  kSort,         // {dim, descending}
  kFft,          // The kind of transform; {the last dim's length}
  kBarrier,      // An identity that XLA does not fuse across.
  kCheckIndex,   // A checked identity. The op to blame and {lowest, highest}, or a message.
  kCustomCall,   // The target; {how many leading operands are updated in place, parameters...}
  kCollective,   // See collectives.h.
};

class Node;

// The contents of a computed value. The runtime defines them.
struct Data {
  virtual ~Data() = default;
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

class Node {
 public:
  // `name` must have static storage, since its address goes into cache keys.
  static Value make(Op op, Shape shape, Values operands, Ints attributes = {},
                    const char* name = nullptr);
  static Values make_many(Op op, std::span<const Shape> shapes, Values operands,
                          Ints attributes = {}, const char* name = nullptr);

  std::span<Result> results() const {
    return {results_ ? results_.get() : &only_result_, result_count_};
  }

  static void* operator new(size_t bytes) { return take_block(bytes); }
  static void operator delete(void* block) { return_block(block, sizeof(Node)); }

  Op op;
  const char* name;
  Values operands;
  Ints attributes;
  // The last walk that reached this node.
  uint64_t visit = 0;

 private:
  friend class Value;

  Node(Op op, std::span<const Shape> shapes, Values operands, Ints attributes, const char* name);

  mutable Result only_result_;
  std::unique_ptr<Result[]> results_;  // If there are several.
  size_t result_count_;
  std::atomic<size_t> live_results_;
  Node* next_dead_ = nullptr;
};

// Every node that `roots` depend on, each after its operands.
std::vector<Node*> postorder(std::span<const Value> roots);

}  // namespace lockstep::graph
