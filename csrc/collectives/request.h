// The collectives, on tensors. `xm`, the process group and the functional collectives all come
// here.
#pragma once

#include "collectives/communicate.h"

namespace lockstep::collectives {

// One use of a group. Roots and peers are positions among its members. Where a list of tensors
// stands for the members, a single tensor that holds their equal blocks end to end serves too.
class Request {
 public:
  using Tensor = at::Tensor;
  using Tensors = at::TensorList;

  // See Call::group.
  Request(transport::Ranks members, std::chrono::milliseconds timeout, int group = 0);

  // In place. The tensors may differ in dtype.
  void all_reduce(Tensors tensors, transport::ReduceOp op);
  void reduce(const Tensor& tensor, transport::ReduceOp op, int64_t root);
  void broadcast(Tensors tensors, int64_t root);

  void all_gather(Tensors outputs, const Tensor& input);
  void reduce_scatter(const Tensor& output, Tensors inputs, transport::ReduceOp op);
  // Only the root's list is looked at.
  void gather(Tensors outputs, const Tensor& input, int64_t root);
  void scatter(const Tensor& output, Tensors inputs, int64_t root);

  void all_to_all(Tensors outputs, Tensors inputs);
  // Splits dim 0 into the given numbers of rows, or evenly if there are none.
  void all_to_all(const Tensor& output, const Tensor& input, at::IntArrayRef output_rows,
                  at::IntArrayRef input_rows);
  // `pairs` holds a source, its target, the next source and so on. A member that is no target
  // keeps its `output`.
  void permute(const Tensor& output, const Tensor& input, at::IntArrayRef pairs);

  void send(const Tensor& tensor, int64_t peer, int tag);
  void receive(const Tensor& tensor, std::optional<int64_t> peer, int tag);

  void barrier();
  // Waits, and returns each member's payload.
  std::vector<std::string> rendezvous(const std::string& tag, std::string_view payload);

  bool is_done() const;
  // A receive takes its place in the order only when it is waited for.
  bool has_receive() const { return has_receive_; }
  // Call this before using the outputs. For a receive, returns the sender.
  int64_t wait(Timeout timeout = {}) const;

  int64_t size() const { return std::ssize(members_); }

 private:
  transport::Call call(transport::Kind kind, std::string description) const;
  transport::Call reduction(transport::Kind kind, const char* name, transport::ReduceOp op,
                            Tensors described) const;
  int rank_at(int64_t position, const char* name) const;
  void check_blocks(const char* name, Tensors blocks, const Tensor& block) const;
  void exchange(std::string description, Tensors outputs, Tensors inputs,
                std::vector<int64_t> receive_bytes, std::vector<int64_t> send_bytes,
                std::optional<int64_t> longest_block = {}, at::IntArrayRef pairs = {});
  std::vector<int64_t> only_at(int64_t position, const Tensor& tensor) const;
  void keep(std::shared_ptr<Pending> pending);

  transport::Ranks members_;
  std::chrono::milliseconds timeout_;
  int group_;
  int64_t position_;
  bool has_receive_ = false;
  std::vector<std::shared_ptr<Pending>> pending_;
};

// "sum", "avg", "product" and so on, as errors print them.
transport::ReduceOp parse_reduce_op(std::string_view name);

}  // namespace lockstep::collectives
