#include "collectives/c10d/backend.h"

#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/headeronly/version.h>

#include "collectives/request.h"
#include "collectives/side_calls.h"
#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

using at::Tensor;
using std::chrono::milliseconds;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;

// Longer times overflow a clock's count of nanoseconds.
milliseconds bounded(milliseconds timeout) {
  return std::min<milliseconds>(timeout, std::chrono::years(50));
}

// A call on xla tensors is complete once it is recorded, since whatever uses them runs after it.
class Work final : public c10d::Work {
 public:
  Work(std::vector<Request> requests, Tensors outputs)
      : requests_(std::move(requests)), outputs_(std::move(outputs)) {}

  bool isCompleted() override { return std::ranges::all_of(requests_, &Request::is_done); }
  int sourceRank() const override { return static_cast<int>(sender_); }
  Tensors result() override { return outputs_; }

  bool wait(milliseconds timeout) override {
    for (const Request& request : requests_)
      sender_ = request.wait(timeout > kNoTimeout ? Timeout(bounded(timeout)) : std::nullopt);
    synchronize();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    // DDP's hooks chain further calls to a future, which must keep their order on every rank.
    const bool is_in_backward = torch::autograd::get_current_graph_task_id() != -1;
    if (is_in_backward || std::ranges::any_of(requests_, &Request::has_receive) || isCompleted()) {
      wait(kNoTimeout);
      future->markCompleted(outputs_);
      return future;
    }
    run_alone([future, requests = requests_, outputs = outputs_] {
      try {
        for (const Request& request : requests) request.wait();
      } catch (const std::exception&) {
        future->setError(std::current_exception());
        return;
      }
      future->markCompleted(outputs);
    });
    return future;
  }

 private:
  std::vector<Request> requests_;
  Tensors outputs_;
  int64_t sender_ = -1;
};

transport::ReduceOp reduce_op(const c10d::ReduceOp& op) {
  using enum transport::ReduceOp;
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM: return kSum;
    case c10d::ReduceOp::AVG: return kAverage;
    case c10d::ReduceOp::PRODUCT: return kProduct;
    case c10d::ReduceOp::MIN: return kMin;
    case c10d::ReduceOp::MAX: return kMax;
    case c10d::ReduceOp::BAND: return kAnd;
    case c10d::ReduceOp::BOR: return kOr;
    case c10d::ReduceOp::BXOR: return kXor;
    default:
      TORCH_CHECK_VALUE(false, "the xla backend has no reduce op number ",
                        static_cast<int>(op.op_));
  }
}

// The tensors, scaled if `op` asks for that before the sum.
Tensors premultiplied(const c10d::ReduceOp& op, Tensors tensors) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return tensors;
  const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  for (Tensor& tensor : tensors) {
    const Tensor data = tensor.tensor_data();
    tensor = factor.tensor_factor.defined() ? data * factor.tensor_factor.reshape({})
                                            : data * factor.double_factor;
    TORCH_CHECK_TYPE(tensor.dtype() == data.dtype(), "PREMUL_SUM: a tensor of ", data.dtype(),
                     " cannot hold its product with the factor");
  }
  return tensors;
}

void premultiply(const c10d::ReduceOp& op, const Tensors& tensors) {
  const Tensors scaled = premultiplied(op, tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!scaled[i].is_same(tensors[i])) tensors[i].tensor_data().copy_(scaled[i]);
  }
}

template <class Item>
const Item& only(const std::vector<Item>& items, const char* name) {
  TORCH_CHECK_VALUE(items.size() == 1, name,
                    ": the xla backend takes one tensor for each rank, but got ", items.size());
  return items.front();
}

// The list of a rooted call, which ranks other than the root leave out.
Tensors at_root(const TensorLists& lists) { return lists.empty() ? Tensors() : lists.front(); }

void check_paired(size_t outputs, size_t inputs, const char* name) {
  TORCH_CHECK_VALUE(outputs == inputs, name, ": got ", inputs, " inputs but ", outputs, " outputs");
}

// Newer versions of torch forward their new names to the older ones that this overrides.
class Backend final : public c10d::Backend {
 public:
  using Result = c10::intrusive_ptr<c10d::Work>;

  Backend(transport::Ranks members, int position, int group, milliseconds timeout)
      : c10d::Backend(position, static_cast<int>(members.size())),
        members_(std::move(members)),
        group_(group),
        options_(c10::make_intrusive<Options>("xla", timeout)) {}

  // NOLINTNEXTLINE(readability-const-return-type): the signature is torch's.
  const std::string getBackendName() const override { return "xla"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(milliseconds timeout) override { options_->timeout = timeout; }
  uint64_t getSequenceNumberForGroup() override { return call_count_; }

  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                          const std::vector<int>& positions,
                                          const c10::intrusive_ptr<Options>& options) override {
    transport::Ranks members;
    for (const int position : positions) {
      TORCH_CHECK_VALUE(position >= 0 && position < size_, "split_group: a group of ", size_,
                        " has no rank ", position);
      members.push_back(members_[position]);
    }
    const auto own = std::ranges::find(positions, rank_);
    if (own == positions.end()) return nullptr;
    // Groups that new_group makes count up from 1.
    constexpr int kFirstSplit = 1 << 30;
    const uint64_t identity =
        transport::fingerprint(c10::str(group_, " ", ++splits_[members]), members_);
    const bool has_own_timeout = options->timeout != kProcessGroupDefaultTimeout;
    return c10::make_intrusive<Backend>(members, static_cast<int>(own - positions.begin()),
                                        kFirstSplit + static_cast<int>(identity % kFirstSplit),
                                        (has_own_timeout ? options : options_)->timeout);
  }

  void shutdown() override {
    if (runtime::Device* device = runtime::running_device()) device->submit_effects();
  }

  void startCoalescing() override { batch_.emplace(); }

  Result endCoalescing() override {
    return c10::make_intrusive<Work>(
        std::exchange(batch_, std::nullopt).value_or(std::vector<Request>()), Tensors());
  }

  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(options.timeout, tensors,
                 [&](Request& request) { request.broadcast(tensors, options.rootRank); });
  }

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    only(tensors, "all_reduce");
    return reduce_each(tensors, options);
  }

  Result allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return reduce_each(tensors, options);
  }

  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start(options.timeout, tensors, [&](Request& request) {
      const bool is_root = options.rootRank == rank_;
      if (is_root) premultiply(options.reduceOp, tensors);
      request.reduce(only(is_root ? tensors : premultiplied(options.reduceOp, tensors), "reduce"),
                     reduce_op(options.reduceOp), options.rootRank);
    });
  }

  Result allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    const Tensors& parts = only(outputs, "all_gather");
    return start(options.timeout, parts,
                 [&](Request& request) { request.all_gather(parts, only(inputs, "all_gather")); });
  }

  Result _allgather_base(Tensor& output, Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    return start(options.timeout, {output},
                 [&](Request& request) { request.all_gather(output, input); });
  }

  // `outputs` has a list for each rank, with a tensor for each input.
  Result allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override {
    Tensors all;
    for (const Tensors& of_rank : outputs) {
      check_paired(of_rank.size(), inputs.size(), "all_gather_coalesced");
      all.insert(all.end(), of_rank.begin(), of_rank.end());
    }
    return start(options.timeout, all, [&](Request& request) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        Tensors parts;
        for (const Tensors& of_rank : outputs) parts.push_back(of_rank[i]);
        request.all_gather(parts, inputs[i]);
      }
    });
  }

  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    check_paired(outputs.size(), inputs.size(), "all_gather");
    return start(options.timeout, outputs, [&](Request& request) {
      for (size_t i = 0; i < inputs.size(); ++i) request.all_gather(outputs[i], inputs[i]);
    });
  }

  Result gather(TensorLists& outputs, Tensors& inputs,
                const c10d::GatherOptions& options) override {
    return start(options.timeout, at_root(outputs), [&](Request& request) {
      request.gather(at_root(outputs), only(inputs, "gather"), options.rootRank);
    });
  }

  Result gather_into_tensor(Tensor& output, Tensor& input, const c10d::GatherOptions& options)
#if TORCH_VERSION_MINOR >= 16  // Older versions may lack it.
      override
#endif
  {
    return start(options.timeout, {output},
                 [&](Request& request) { request.gather(output, input, options.rootRank); });
  }

  Result scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override {
    return start(options.timeout, outputs, [&](Request& request) {
      request.scatter(only(outputs, "scatter"), at_root(inputs), options.rootRank);
    });
  }

  Result reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    return start(options.timeout, outputs, [&](Request& request) {
      request.reduce_scatter(only(outputs, "reduce_scatter"),
                             premultiplied(options.reduceOp, only(inputs, "reduce_scatter")),
                             reduce_op(options.reduceOp));
    });
  }

  Result _reduce_scatter_base(Tensor& output, Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  Result reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    check_paired(outputs.size(), inputs.size(), "reduce_scatter");
    const Tensors scaled = premultiplied(options.reduceOp, inputs);
    return start(options.timeout, outputs, [&](Request& request) {
      for (size_t i = 0; i < inputs.size(); ++i)
        request.reduce_scatter(outputs[i], scaled[i], reduce_op(options.reduceOp));
    });
  }

  Result alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override {
    return start(options.timeout, {output}, [&](Request& request) {
      request.all_to_all(output, input, output_rows, input_rows);
    });
  }

  Result alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return start(options.timeout, outputs,
                 [&](Request& request) { request.all_to_all(outputs, inputs); });
  }

  Result send(Tensors& tensors, int peer, int tag) override {
    return start(c10d::kUnsetTimeout, tensors,
                 [&](Request& request) { request.send(only(tensors, "send"), peer, tag); });
  }

  Result recv(Tensors& tensors, int peer, int tag) override {
    return start(c10d::kUnsetTimeout, tensors,
                 [&](Request& request) { request.receive(only(tensors, "recv"), peer, tag); });
  }

  Result recvAnysource(Tensors& tensors, int tag) override {
    return start(c10d::kUnsetTimeout, tensors, [&](Request& request) {
      request.receive(only(tensors, "recv"), std::nullopt, tag);
    });
  }

  Result barrier(const c10d::BarrierOptions& options) override {
    return start(options.timeout, {}, [](Request& request) { request.barrier(); });
  }

  // Every barrier here names the ranks that did not arrive.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier(options)->wait();
  }

 private:
  template <class Make>
  Result start(milliseconds timeout, Tensors outputs, const Make& make) {
    Request request(members_, bounded(timeout > milliseconds(0) ? timeout : options_->timeout),
                    group_);
    make(request);
    ++call_count_;
    if (batch_) batch_->push_back(request);
    return c10::make_intrusive<Work>(std::vector{std::move(request)}, std::move(outputs));
  }

  Result reduce_each(const Tensors& tensors, const c10d::AllreduceOptions& options) {
    premultiply(options.reduceOp, tensors);
    return start(options.timeout, tensors, [&](Request& request) {
      request.all_reduce(tensors, reduce_op(options.reduceOp));
    });
  }

  transport::Ranks members_;
  int group_;
  c10::intrusive_ptr<Options> options_;
  std::atomic<uint64_t> call_count_{0};
  std::optional<std::vector<Request>> batch_;
  // How often each part has been split off.
  std::map<transport::Ranks, int> splits_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(transport::Ranks members, int position, int group,
                                               milliseconds timeout) {
  return c10::make_intrusive<Backend>(std::move(members), position, group, timeout);
}

}  // namespace lockstep::collectives
