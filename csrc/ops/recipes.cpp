#include "ops/recipes.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/autocast_mode.h>

#include <unordered_map>

#include "graph/body.h"
#include "graph/key.h"
#include "ops/call_checks.h"
#include "runtime/hook.h"
#include "runtime/one_op.h"
#include "tensor/allocation.h"
#include "tensor/generator.h"

namespace lockstep::ops {
namespace {

// A result apart from its value.
struct Layout {
  size_t index;
  Ints strides;
  at::ScalarType type;
};

struct Results {
  static Results of(const std::vector<optional<Tensor>>& tensors) {
    Results results;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Tensor result = tensors[i].value_or(Tensor());
      if (!result.defined()) continue;
      results.layouts.push_back(
          {i, tensor::strides_like(result, at::MemoryFormat::Preserve), result.scalar_type()});
      results.values.push_back(tensor::read(result));
    }
    return results;
  }

  void put_into(Outputs& outputs) const {
    auto value = values.begin();
    for (const auto& [index, strides, type] : layouts) {
      require(!outputs[index].defined() || outputs[index].scalar_type() == type, kMixedDTypes);
      outputs.declare(index, value->dims(), strides, type);
      at::assert_no_internal_overlap(outputs[index]);
      outputs.put(index, *value++);
    }
  }

  std::vector<Layout> layouts;
  Values values;
};

struct Recipe {
  Results follow(Values memories) const {
    memories.insert(memories.end(), constants.begin(), constants.end());
    return {layouts, body(memories)};
  }

  std::vector<Layout> layouts;
  // It takes the memory behind each tensor, and then the constants.
  graph::Body body;
  // Tables that the lowering keeps on the device.
  Values constants;
};

// All that a lowering can tell of a call, and the memories that it reads.
class Call {
 public:
  // Nothing if it has an argument of a rare kind.
  static optional<Call> of(const c10::FunctionSchema& schema, Arguments arguments) {
    Call call;
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    call.key_.put(&schema, runtime::current_index(), runtime::records_portably,
                  c10::get_default_dtype_as_scalartype(),
                  at::autocast::get_autocast_dtype(at::kXLA), keys.included_.raw_repr(),
                  keys.excluded_.raw_repr());
    if (!std::ranges::all_of(arguments, [&](const c10::IValue& each) { return call.add(each); }))
      return std::nullopt;
    return call;
  }

  const graph::Key& key() const { return key_.words; }
  const Values& memories() const { return memories_; }

  // The arguments, with tensors that view `memories` as the given ones view theirs.
  std::vector<c10::IValue> on_other(const Values& memories, Arguments arguments) const {
    std::vector<c10::IValue> others(arguments.begin(), arguments.end());
    size_t next = 0;
    for (c10::IValue& argument : others) {
      if (!has_contents(argument)) continue;
      const Tensor& x = argument.toTensor();
      argument = tensor::holding(memories[next]).as_strided(x.sizes(), x.strides(), offsets_[next]);
      ++next;
    }
    return others;
  }

 private:
  static bool has_contents(const c10::IValue& argument) {
    return argument.isTensor() && argument.toTensor().defined() && argument.toTensor().numel() > 0;
  }

  bool add(const c10::IValue& argument) {
    if (argument.isNone() || (argument.isTensor() && !argument.toTensor().defined())) {
      key_.put('n');
    } else if (argument.isTensor()) {
      return add_tensor(argument.toTensor());
    } else if (argument.isBool()) {
      key_.put('b', argument.toBool());
    } else if (argument.isInt()) {
      key_.put('i', argument.toInt());
    } else if (argument.isDouble()) {
      key_.put('d', argument.toDouble());
    } else if (argument.isString()) {
      key_.put('s', argument.toStringRef());
    } else if (argument.isIntList() || argument.isDoubleList() || argument.isBoolList()) {
      key_.put('l', argument.toListRef().size());
      for (const c10::IValue& item : argument.toListRef()) add(item);
    } else {
      return false;
    }
    return true;
  }

  bool add_tensor(const Tensor& x) {
    if (!x.is_xla() || x.is_conj() || x.is_neg() || x._is_zerotensor()) return false;
    key_.put('t', x.scalar_type(), x.sizes(), x.strides());
    if (x.numel() == 0) return true;
    if (!is_plain(x)) return false;
    tensor::Storage& storage = *tensor::storage_of(x);
    const tensor::View view = tensor::view_of(x);
    const auto segment = tensor::owner_of(x).inspect([&] { return storage.segment_holding(view); });
    if (!segment) return false;
    memories_.push_back(segment->value);
    offsets_.push_back(view.relative_to(segment->begin).offset);
    key_.put(segment->value.dims(), offsets_.back());
    return true;
  }

  encoding::Writer<> key_;
  Values memories_;
  Ints offsets_;
};

// A call that comes only once, as with shapes that keep changing, gets no recipe.
class Book {
 public:
  struct Page {
    // Whether the lowering has done nothing but record nodes for such a call, and has had no trial.
    bool is_due = false;
    std::shared_ptr<const Recipe> recipe;
  };

  optional<Page> look_up(const graph::Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = pages_.find(key);
    return found != pages_.end() ? optional(found->second) : std::nullopt;
  }

  void write(const graph::Key& key, Page page) {
    constexpr size_t kMostNodes = 1 << 16;
    const size_t nodes = 2 + (page.recipe ? page.recipe->body.node_count() : 0);
    const std::scoped_lock lock(mutex_);
    if (nodes_ + nodes > kMostNodes) {
      pages_.clear();
      nodes_ = 0;
    }
    nodes_ += nodes;
    pages_[key] = std::move(page);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<graph::Key, Page, graph::KeyHash> pages_;
  size_t nodes_ = 0;
};

// Never freed: its constants must not outlive their device.
Book& book() {
  static Book& instance = *new Book;
  return instance;
}

// What changes if a lowering reads a pending value on the host, or draws a random number.
auto marks_of_effects() {
  const at::Generator& generator = tensor::default_generator(tensor::current_device().index());
  return std::pair(runtime::device().last_queued(), tensor::state_of(generator));
}

Results lower_and_watch(const Call& call, Arguments arguments, const TensorLowering& lowering) {
  const auto before = marks_of_effects();
  Results results = Results::of(lowering(arguments));
  if (marks_of_effects() == before) book().write(call.key(), {.is_due = true});
  return results;
}

// The placeholders hide how the memories were made, and are pending until a read of one cuts.
Results write_recipe(const Call& call, Arguments arguments, const TensorLowering& lowering) {
  const runtime::Uncut uncut;
  const auto before = marks_of_effects();
  const uint64_t since = graph::Node::now();
  Values placeholders;
  for (const Value& memory : call.memories()) placeholders.push_back(barrier(memory));
  Results trial = Results::of(lowering(call.on_other(placeholders, arguments)));
  Values constants;
  optional<graph::Body> body = runtime::device().inspect([&]() -> optional<graph::Body> {
    if (!std::ranges::all_of(placeholders, &Value::is_pending)) return std::nullopt;
    return graph::Body(placeholders, trial.values, since, constants, graph::Body::Checks::kKept);
  });
  if (!body) {
    book().write(call.key(), {});
    return trial;
  }
  const bool has_uploaded = std::ranges::any_of(
      constants, [&](const Value& constant) { return constant.node().birth >= since; });
  const auto recipe = std::make_shared<const Recipe>(
      Recipe{std::move(trial.layouts), std::move(*body), std::move(constants)});
  const bool is_repeatable = marks_of_effects() == before && !has_uploaded;
  book().write(call.key(), {.recipe = is_repeatable ? recipe : nullptr});
  return recipe->follow(call.memories());
}

Results results_of(const c10::FunctionSchema& schema, Arguments arguments,
                   const TensorLowering& lowering) {
  // The device learns of loops and of the next program from what each op reads.
  for_each_tensor(arguments, [](const Tensor& x) {
    if (x.is_xla()) tensor::read(x);
  });
  const runtime::OneOp one_op;
  // A partitioned tensor has marks that its memory does not show.
  const optional<Call> call = schema.is_mutable() || runtime::platform().settings().partitions
                                  ? std::nullopt
                                  : Call::of(schema, arguments);
  if (!call) return Results::of(lowering(arguments));
  const optional<Book::Page> page = book().look_up(call->key());
  if (!page) return lower_and_watch(*call, arguments, lowering);
  if (page->recipe) return page->recipe->follow(call->memories());
  return page->is_due ? write_recipe(*call, arguments, lowering) : Results::of(lowering(arguments));
}

}  // namespace

Body with_recipes(const c10::FunctionSchema& schema, TensorLowering lowering) {
  return [&schema, lowering = std::move(lowering)](Arguments arguments, Outputs& outputs) {
    results_of(schema, arguments, lowering).put_into(outputs);
  };
}

}  // namespace lockstep::ops
