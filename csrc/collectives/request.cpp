#include "collectives/request.h"

#include <c10/util/ScopeExit.h>

#include <map>
#include <set>

#include "collectives/job.h"
#include "collectives/journal.h"
#include "collectives/native/calls.h"
#include "collectives/receives.h"
#include "collectives/side_calls.h"
#include "runtime/process.h"
#include "tensor/values.h"
#include "transport/reduction.h"

namespace lockstep::collectives {
namespace {

using at::Tensor;
using transport::Call;
using transport::Kind;
using transport::ReduceOp;
using Counts = std::vector<int64_t>;

// In the order of ReduceOp.
constexpr std::array<std::string_view, 8> kOpNames{"sum", "avg",  "product", "min",
                                                   "max", "band", "bor",     "bxor"};

// The rendezvous that this thread waits in, if any. A signal's handler runs during that wait.
thread_local const Call* open_rendezvous = nullptr;

// Ranks compare this text, so it must tell every difference in shape or dtype.
std::string describe(at::TensorList tensors) {
  constexpr size_t kShown = 3;
  std::string shown;
  std::string hidden;
  for (size_t i = 0; i < tensors.size(); ++i)
    (i < kShown ? shown : hidden) += (i == 0 ? "" : ", ") + tensor::type_text(tensors[i]);
  if (hidden.empty()) return shown;
  return c10::str(shown, " and ", tensors.size() - kShown, " more (#", std::hex,
                  transport::fingerprint(hidden), ")");
}

std::string dtype_text(const Tensor& tensor) {
  const std::string text = tensor::type_text(tensor);
  return text.substr(0, text.find('['));
}

int64_t bytes_of(const Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); }

Counts bytes_of_each(at::TensorList tensors) {
  Counts bytes;
  for (const Tensor& tensor : tensors) bytes.push_back(bytes_of(tensor));
  return bytes;
}

bool differ_in_shape(at::TensorList tensors) {
  return std::ranges::any_of(
      tensors, [&](const Tensor& tensor) { return tensor.sizes() != tensors[0].sizes(); });
}

void check_dtypes(const char* name, at::TensorList tensors, const Tensor& model) {
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(tensor.dtype() == model.dtype(), name,
                     ": the tensors must have one dtype, but got ", describe({model, tensor}));
  }
}

Counts split_bytes(const Tensor& tensor, at::IntArrayRef rows, int64_t members) {
  TORCH_CHECK_VALUE(tensor.dim() > 0, "all_to_all: ", describe(tensor), " has no dim to split");
  if (rows.empty()) {
    TORCH_CHECK_VALUE(tensor.size(0) % members == 0, "all_to_all: dim 0 of ", describe(tensor),
                      " must be a multiple of the group size, ", members,
                      ". Pad it, or give split sizes.");
    return Counts(members, bytes_of(tensor) / members);
  }
  TORCH_CHECK_VALUE(std::ssize(rows) == members && std::ranges::min(rows) >= 0 &&
                        c10::sum_integers(rows) == tensor.size(0),
                    "all_to_all: the split sizes ", rows, " must divide dim 0 of ",
                    describe(tensor), " among ", members, " ranks");
  Counts bytes;
  for (const int64_t count : rows)
    bytes.push_back(count == 0 ? 0 : bytes_of(tensor) / tensor.size(0) * count);
  return bytes;
}

}  // namespace

ReduceOp parse_reduce_op(std::string_view name) {
  const auto* found = std::ranges::find(kOpNames, name);
  TORCH_CHECK_VALUE(found != kOpNames.end(), "there is no reduce op called '", name, "'");
  return static_cast<ReduceOp>(found - kOpNames.begin());
}

Request::Request(transport::Ranks members, std::chrono::milliseconds timeout, int group)
    : members_(std::move(members)), timeout_(timeout), group_(group) {
  if (group == 0) {
    TORCH_CHECK(open_rendezvous == nullptr,
                "a signal's handler cannot make a collective call while ",
                open_rendezvous->description,
                " waits for the other ranks. Let the handler set a flag, or "
                "give it a process group of its own.");
    lead_this_thread();
  }
  const Standing place = standing();
  position_ = std::ranges::find(members_, place.rank) - members_.begin();
  TORCH_CHECK_VALUE(position_ < size(), "rank ", place.rank,
                    " is not among the members of this call, ", at::ArrayRef<int>(members_));
  TORCH_CHECK_VALUE(std::ranges::min(members_) >= 0 &&
                        std::ranges::max(members_) < place.world_size &&
                        std::set(members_.begin(), members_.end()).size() == members_.size(),
                    "the members of a call must be distinct ranks below the world size, ",
                    place.world_size, ", but got ", at::ArrayRef<int>(members_));
}

void Request::all_reduce(Tensors tensors, ReduceOp op) {
  std::map<at::ScalarType, std::vector<Tensor>> by_dtype;
  for (const Tensor& tensor : tensors) by_dtype[tensor.scalar_type()].push_back(tensor);
  // All are checked before any is changed.
  std::vector<Call> calls;
  calls.reserve(by_dtype.size());
  for (const auto& [dtype, alike] : by_dtype)
    calls.push_back(reduction(Kind::kAllReduce, "all_reduce", op, alike));
  for (const Call& reducing : calls)
    keep(communicate(reducing, by_dtype[reducing.dtype], by_dtype[reducing.dtype]));
}

void Request::reduce(const Tensor& tensor, ReduceOp op, int64_t root) {
  Call reducing = reduction(Kind::kAllReduce, "reduce", op, tensor);
  reducing.description += c10::str(" to rank ", rank_at(root, "reduce"));
  const Tensor target = position_ == root ? tensor : tensor.tensor_data().clone();
  keep(communicate(reducing, target, target));
}

void Request::broadcast(Tensors tensors, int64_t root) {
  const int source = rank_at(root, "broadcast");
  if (tensors.empty()) return;
  Call spreading =
      call(Kind::kBroadcast, c10::str("broadcast of ", describe(tensors), " from rank ", source));
  spreading.peer = source;
  keep(communicate(spreading, tensors, tensors));
}

void Request::all_gather(Tensors outputs, const Tensor& input) {
  check_blocks("all_gather", outputs, input);
  if (differ_in_shape(outputs)) {
    exchange("all_gather of " + describe(outputs), outputs, std::vector(size(), input),
             bytes_of_each(outputs), Counts(size(), bytes_of(input)),
             std::ranges::max(bytes_of_each(outputs)));
  } else {
    keep(communicate(call(Kind::kAllGather, "all_gather of " + describe(input)), input, outputs));
  }
}

void Request::reduce_scatter(const Tensor& output, Tensors inputs, ReduceOp op) {
  check_blocks("reduce_scatter", inputs, output);
  if (!differ_in_shape(inputs)) {
    keep(
        communicate(reduction(Kind::kReduceScatter, "reduce_scatter", op, output), inputs, output));
    return;
  }
  const Call reducing = reduction(Kind::kAllReduce, "reduce_scatter", op, inputs);
  std::vector<Tensor> copies;
  for (const Tensor& input : inputs) copies.push_back(input.tensor_data().clone());
  output.tensor_data().copy_(copies[position_].reshape(output.sizes()));
  copies[position_] = output;
  keep(communicate(reducing, copies, copies));
}

void Request::gather(Tensors outputs, const Tensor& input, int64_t root) {
  const std::string description =
      c10::str("gather of ", describe(input), " to rank ", rank_at(root, "gather"));
  const bool is_root = position_ == root;
  if (is_root) check_blocks("gather", outputs, input);
  TORCH_CHECK_VALUE(!is_root || !differ_in_shape(outputs),
                    "gather: the outputs must have one shape, but got ", describe(outputs));
  exchange(description, is_root ? outputs : Tensors(), input,
           Counts(size(), is_root ? bytes_of(input) : 0), only_at(root, input), bytes_of(input));
}

void Request::scatter(const Tensor& output, Tensors inputs, int64_t root) {
  const std::string description =
      c10::str("scatter of ", describe(output), " from rank ", rank_at(root, "scatter"));
  const bool is_root = position_ == root;
  if (is_root) check_blocks("scatter", inputs, output);
  TORCH_CHECK_VALUE(!is_root || !differ_in_shape(inputs),
                    "scatter: the inputs must have one shape, but got ", describe(inputs));
  exchange(description, output, is_root ? inputs : Tensors(), only_at(root, output),
           Counts(size(), is_root ? bytes_of(output) : 0), bytes_of(output));
}

void Request::all_to_all(Tensors outputs, Tensors inputs) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == size() && std::ssize(inputs) == size(),
                    "all_to_all: the group has ", size(), " ranks, but got ", inputs.size(),
                    " inputs and ", outputs.size(), " outputs");
  check_dtypes("all_to_all", inputs, inputs[0]);
  check_dtypes("all_to_all", outputs, inputs[0]);
  exchange("all_to_all of " + dtype_text(inputs[0]) + " tensors", outputs, inputs,
           bytes_of_each(outputs), bytes_of_each(inputs));
}

void Request::all_to_all(const Tensor& output, const Tensor& input, at::IntArrayRef output_rows,
                         at::IntArrayRef input_rows) {
  check_dtypes("all_to_all", output, input);
  Counts sent = split_bytes(input, input_rows, size());
  const bool is_even = input_rows.empty() && output_rows.empty() && input.numel() == output.numel();
  const std::optional<int64_t> longest = is_even ? std::optional(sent.front()) : std::nullopt;
  exchange(c10::str("all_to_all of rows of ", dtype_text(input), "[",
                    graph::join(input.sizes().slice(1), ","), "]"),
           output, input, split_bytes(output, output_rows, size()), std::move(sent), longest);
}

void Request::permute(const Tensor& output, const Tensor& input, at::IntArrayRef pairs) {
  std::map<int64_t, int64_t> target_of;
  std::map<int64_t, int64_t> source_of;
  for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
    const int source = rank_at(pairs[i], "collective_permute");
    const int target = rank_at(pairs[i + 1], "collective_permute");
    TORCH_CHECK_VALUE(target_of.emplace(pairs[i], pairs[i + 1]).second &&
                          source_of.emplace(pairs[i + 1], pairs[i]).second,
                      "collective_permute: the pair [", source, ", ", target,
                      "] repeats the source or the target of another");
  }
  const bool sends = target_of.contains(position_);
  const bool receives = source_of.contains(position_);
  exchange("collective_permute of " + describe(input), receives ? Tensors(output) : Tensors(),
           input, receives ? only_at(source_of[position_], output) : Counts(size()),
           sends ? only_at(target_of[position_], input) : Counts(size()), bytes_of(input), pairs);
}

void Request::send(const Tensor& tensor, int64_t peer, int tag) {
  const int receiver = rank_at(peer, "send");
  Call sending = call(Kind::kSend, c10::str("send of ", describe(tensor), " to rank ", receiver));
  sending.dtype = tensor.scalar_type();
  sending.peer = receiver;
  sending.tag = tag;
  keep(is_native_replica() ? native::post(sending, tensor) : communicate(sending, tensor, {}));
}

void Request::receive(const Tensor& tensor, std::optional<int64_t> peer, int tag) {
  has_receive_ = true;
  const int sender = peer ? rank_at(*peer, "recv") : transport::kAnyRank;
  Call receiving =
      call(Kind::kReceive,
           c10::str("recv of ", describe(tensor), " from ",
                    peer ? transport::name_ranks({sender}) : "any rank", " with tag ", tag));
  receiving.dtype = tensor.scalar_type();
  receiving.peer = sender;
  receiving.tag = tag;
  keep(is_native_replica() ? native::post(receiving, tensor)
                           : post_receive(std::move(receiving), tensor));
}

void Request::barrier() {
  const Call meeting = call(Kind::kAllGather, "barrier");
  if (is_native_replica()) {
    native::gather_payloads(meeting, "");
  } else {
    keep(meet(meeting));
  }
}

std::vector<std::string> Request::rendezvous(const std::string& tag, std::string_view payload) {
  const Call meeting = call(Kind::kAllGather, "rendezvous '" + tag + "'");
  if (is_native_replica()) return native::gather_payloads(meeting, std::string(payload));
  journal::note_call(meeting.description, false);
  runtime::device().submit_effects();
  runtime::device().wait_until_idle();
  // The device stays free meanwhile, so that a handler can read tensors.
  open_rendezvous = &meeting;
  const auto close = c10::make_scope_exit([] { open_rendezvous = nullptr; });
  return gather_on_transport(meeting, payload, runtime::interrupt_check());
}

bool Request::is_done() const {
  return std::ranges::all_of(pending_, [](const auto& pending) { return pending->is_done(); });
}

int64_t Request::wait(Timeout timeout) const {
  int peer = members_[position_];
  for (const auto& pending : pending_) peer = pending->wait(timeout);
  return std::ranges::find(members_, peer) - members_.begin();
}

Call Request::call(Kind kind, std::string description) const {
  if (group_ != 0) description += c10::str(" in group ", group_, " of its ranks");
  return {.kind = kind,
          .description = std::move(description),
          .members = members_,
          .timeout = timeout_,
          .group = group_};
}

Call Request::reduction(Kind kind, const char* name, ReduceOp op, Tensors described) const {
  Call reducing =
      call(kind, std::string(name) + "(" + std::string(kOpNames.at(static_cast<size_t>(op))) +
                     ") of " + describe(described));
  reducing.dtype = described[0].scalar_type();
  reducing.op = op;
  TORCH_CHECK_TYPE(can_reduce(op, reducing.dtype), reducing.description,
                   ": this op does not apply to this dtype");
  return reducing;
}

int Request::rank_at(int64_t position, const char* name) const {
  TORCH_CHECK_VALUE(position >= 0 && position < size(), name, ": there is no rank ", position,
                    " in a group of ", size());
  return members_[position];
}

void Request::check_blocks(const char* name, Tensors blocks, const Tensor& block) const {
  check_dtypes(name, blocks, block);
  const bool fits = blocks.size() == 1 ? blocks[0].numel() == size() * block.numel()
                                       : std::ssize(blocks) == size() &&
                                             blocks[position_].numel() == block.numel();
  TORCH_CHECK_VALUE(fits, name, ": expected a block like ", describe(block), " for each of ",
                    size(), " ranks, but got ", blocks.empty() ? "none" : describe(blocks));
}

void Request::exchange(std::string description, Tensors outputs, Tensors inputs,
                       Counts receive_bytes, Counts send_bytes,
                       std::optional<int64_t> longest_block, at::IntArrayRef pairs) {
  Call exchanging = call(Kind::kAllToAll, std::move(description));
  exchanging.send_bytes = std::move(send_bytes);
  exchanging.receive_bytes = std::move(receive_bytes);
  exchanging.longest_block = longest_block;
  exchanging.pairs = pairs.vec();
  keep(communicate(exchanging, inputs, outputs));
}

Counts Request::only_at(int64_t position, const Tensor& tensor) const {
  Counts bytes(size());
  bytes[position] = bytes_of(tensor);
  return bytes;
}

void Request::keep(std::shared_ptr<Pending> pending) {
  if (pending) pending_.push_back(std::move(pending));
}

}  // namespace lockstep::collectives
