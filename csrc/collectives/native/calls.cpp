#include "collectives/native/calls.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <bit>
#include <cstring>
#include <map>

#include "collectives/journal.h"
#include "collectives/native/lowering.h"
#include "graph/builder.h"
#include "runtime/diagnosis/events.h"
#include "runtime/process.h"
#include "tensor/values.h"
#include "transport/deadline.h"
#include "transport/link.h"

namespace lockstep::collectives::native {
namespace {

using at::Tensor;
using graph::DType;
using graph::Value;
using graph::Values;
using transport::Call;
using transport::Kind;

constexpr const char* kHostData = "a rendezvous, barrier or call on host data";

int own_rank() { return runtime::device().target().rank; }

[[noreturn]] void give_up(const Call& call, const std::string& cause) {
  const std::string message = transport::explain_giving_up(own_rank(), call.description, cause);
  runtime::device().peers()->fail(message);
  throw transport::Error(message);
}

Value value_of(const Tensor& x) {
  if (x.is_xla()) return tensor::read(x);
  const c10::InferenceMode no_autograd;
  const Tensor plain = x.resolve_conj().resolve_neg().contiguous();
  return runtime::device().upload(tensor::shape_of(plain), plain.const_data_ptr());
}

void deliver(const Values& results, at::TensorList outputs) {
  if (outputs.empty() || outputs.front().is_xla()) {
    for (size_t i = 0; i < outputs.size(); ++i) tensor::write(outputs[i], results[i]);
    return;
  }
  const c10::InferenceMode no_autograd;
  const runtime::events::ReadingFor cause(kHostData);
  const std::vector<runtime::HostContents> contents = runtime::device().read(results);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].numel() == 0) continue;
    outputs[i].tensor_data().copy_(at::from_blob(const_cast<std::byte*>(contents[i].data()),
                                                 outputs[i].sizes(), outputs[i].scalar_type()));
  }
}

std::string exchange(const Call& call, const std::string& message, int64_t reply_bytes) {
  const Value sent = runtime::device().upload({DType::kU8, {std::ssize(message)}}, message.data());
  const runtime::events::ReadingFor cause(kHostData);
  const graph::Shape reply(DType::kU8, {reply_bytes});
  const Values received = record_native_call(call, {sent}, {&reply, 1});
  return {reinterpret_cast<const char*>(runtime::device().read(received).front().data()),
          static_cast<size_t>(reply_bytes)};
}

// So that few programs serve all calls on host data, their descriptions travel as data.
Call generic(Kind kind, const Call& call) {
  return {.kind = kind,
          .description = kHostData,
          .members = call.members,
          .timeout = call.timeout,
          .peer = kind == Kind::kBroadcast ? call.peer : 0};
}

// A length and the start of a message go first. The rest follows only if some member has any.
std::vector<std::string> gather_messages(const Call& call, const std::string& message) {
  std::vector<std::string> messages(call.members.size());
  const uint64_t length = message.size();
  std::string rest = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + message;
  const auto gather = [&](size_t width) {
    std::string part = rest.substr(0, width);
    rest.erase(0, width);
    part.resize(width);
    const std::string all = exchange(generic(Kind::kAllGather, call), part,
                                     static_cast<int64_t>(width * messages.size()));
    for (size_t i = 0; i < messages.size(); ++i) messages[i].append(all, i * width, width);
  };
  const auto length_of = [](const std::string& received) {
    uint64_t told = 0;
    std::memcpy(&told, received.data(), sizeof(told));
    return told;
  };
  constexpr size_t kFirstBytes = 256;
  gather(kFirstBytes);
  const uint64_t longest = sizeof(length) + length_of(std::ranges::max(messages, {}, length_of));
  if (longest > kFirstBytes) gather(std::bit_ceil(longest));
  for (std::string& each : messages) each = each.substr(sizeof(length), length_of(each));
  return messages;
}

// Each member tells each other what it sends there, and its own longest block.
int64_t agree_on_blocks(const Call& call) {
  std::vector<std::array<int64_t, 2>> notes;
  notes.reserve(call.send_bytes.size());
  const int64_t own_longest = std::ranges::max(call.send_bytes);
  for (const int64_t bytes : call.send_bytes) notes.push_back({bytes, own_longest});
  const auto bytes = static_cast<int64_t>(std::span(notes).size_bytes());
  Call telling = call;
  telling.longest_block = sizeof(notes[0]);
  telling.send_bytes.assign(notes.size(), sizeof(notes[0]));
  telling.receive_bytes = telling.send_bytes;
  std::memcpy(
      notes.data(),
      exchange(telling, std::string(reinterpret_cast<const char*>(notes.data()), bytes), bytes)
          .data(),
      bytes);
  int64_t longest = 0;
  for (size_t i = 0; i < notes.size(); ++i) {
    if (notes[i][0] != call.receive_bytes[i])
      give_up(call, transport::explain_mismatch(call.members[i], notes[i][0], own_rank(),
                                                call.receive_bytes[i]));
    longest = std::max(longest, notes[i][1]);
  }
  return longest;
}

// Objects are pickled into these, so their lengths differ from call to call.
void move_host_bytes(const Call& call, const Tensor& input, at::TensorList outputs) {
  const c10::InferenceMode no_autograd;
  const Tensor plain = input.contiguous();
  std::string bytes(static_cast<const char*>(plain.const_data_ptr()), plain.nbytes());
  if (call.kind == Kind::kBroadcast) {
    gather_payloads(call, "");
    bytes.resize(std::bit_ceil(bytes.size()));
    bytes = exchange(generic(call.kind, call), bytes, std::ssize(bytes));
  } else {
    const std::vector<std::string> parts = gather_payloads(call, bytes);
    bytes.clear();
    for (const std::string& part : parts) bytes += part;
  }
  char* next = bytes.data();
  for (const Tensor& output : outputs) {
    output.tensor_data().copy_(at::from_blob(next, output.sizes(), at::kByte));
    next += output.numel();
  }
}

struct Message {
  Call call;
  Value sent;
  std::vector<Tensor> outputs;
};

// By sender, receiver, group and tag, and then in the order of posting.
using Messages = std::multimap<std::tuple<int, int, uint64_t, int>, Message>;

// Never freed, since it may hold tensors that Python owns.
struct Outbox {
  std::mutex mutex;
  Messages messages;
};

Outbox& outbox() {
  static auto& outboxes = *new std::array<Outbox, runtime::kMostDevices>;
  return outboxes.at(runtime::current_index());
}

class Posted final : public Pending {
 public:
  explicit Posted(int peer) : peer_(peer) {}

  bool is_done() override { return wait({}) == peer_; }

  int wait(Timeout /*timeout*/) override {
    const runtime::DeviceScope scope(device_);
    start_posted();
    return peer_;
  }

 private:
  int peer_;
  int device_ = runtime::current_index();
};

}  // namespace

void communicate(Call call, at::TensorList inputs, at::TensorList outputs) {
  start_posted();
  const Tensor& first = inputs.empty() ? outputs.front() : inputs.front();
  if (first.is_cpu() && inputs.size() == 1 && first.scalar_type() == at::kByte &&
      (call.kind == Kind::kBroadcast || call.kind == Kind::kAllGather)) {
    move_host_bytes(call, first, outputs);
    return;
  }
  if (call.kind == Kind::kAllToAll && !call.longest_block)
    call.longest_block = agree_on_blocks(call);
  Values operands;
  for (const Tensor& input : inputs) operands.push_back(value_of(input));
  std::vector<graph::Shape> shapes;
  for (const Tensor& output : outputs) shapes.push_back(tensor::shape_of(output));
  deliver(record_native_call(call, operands, shapes), outputs);
  if (first.is_cpu()) runtime::device().submit_effects();
}

std::vector<std::string> gather_payloads(const Call& call, const std::string& payload) {
  start_posted();
  journal::note_call(kHostData, false);
  // A tag may hold any character, so its length goes before it.
  const std::string label = std::to_string(call.description.size()) + " " + call.description;
  std::vector<std::string> messages = gather_messages(call, label + payload);
  for (size_t i = 0; i < messages.size(); ++i) {
    std::string& message = messages[i];
    if (!message.starts_with(label))
      give_up(call,
              transport::explain_mismatch(
                  call.members[i], message.substr(message.find(' ') + 1, std::stoul(message))));
    message.erase(0, label.size());
  }
  return messages;
}

std::shared_ptr<Pending> post(const Call& call, const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(call.peer != transport::kAnyRank, call.description,
                              ": on this device a receive must name its sender");
  TORCH_CHECK_VALUE(call.peer != own_rank(), call.description, ": a rank cannot be its own peer");
  const bool sends = call.kind == Kind::kSend;
  check_tensors(call, tensor, sends ? at::TensorList() : tensor);
  const auto [sender, receiver] =
      sends ? std::pair(own_rank(), call.peer) : std::pair(call.peer, own_rank());
  const Call passing{
      .kind = Kind::kAllToAll,
      .description = c10::str(
          "a message of ", tensor.numel(), " ", tensor.scalar_type(), " elements from rank ",
          sender, " to rank ", receiver, " with tag ", call.tag,
          call.group == 0
              ? ""
              : c10::str(" in group ", call.group, " of ", transport::name_ranks(call.members))),
      .members = {std::min(sender, receiver), std::max(sender, receiver)},
      .timeout = call.timeout,

      .pairs = {sender < receiver ? 0 : 1, sender < receiver ? 1 : 0}};
  journal::note_call(passing.description, true);
  Message message{passing, sends ? value_of(tensor) : zeros(tensor::shape_of(tensor)),
                  sends ? std::vector<Tensor>() : std::vector{tensor}};
  const std::scoped_lock lock(outbox().mutex);
  outbox().messages.emplace(std::tuple(sender, receiver, call.group_key(), call.tag),
                            std::move(message));
  return std::make_shared<Posted>(call.peer);
}

void start_posted() {
  Messages messages;
  {
    const std::scoped_lock lock(outbox().mutex);
    messages.swap(outbox().messages);
  }
  for (const auto& [order, message] : messages) {
    const graph::Shape shape = message.sent.shape();
    deliver(record_native_call(message.call, {message.sent}, {&shape, 1}), message.outputs);
    runtime::device().submit_effects();
  }
}

}  // namespace lockstep::collectives::native
