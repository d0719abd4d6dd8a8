#include "cpu/xla/ffi.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <string_view>

#include "cpu/kernels/tasks.h"
#include "cpu/xla/ffi_abi.h"

namespace lockstep::cpu {
namespace {

using kernels::Array;
using kernels::Kernel;

using enum graph::DType;
// As XLA's PrimitiveType numbers them.
constexpr graph::DTypeTable<int> kTypeNumbers{
    {kBool, 1}, {kI8, 2},   {kI16, 3},  {kI32, 4},  {kI64, 5},  {kU8, 6},    {kU16, 7},  {kU32, 8},
    {kU64, 9},  {kF16, 10}, {kF32, 11}, {kF64, 12}, {kC64, 15}, {kBF16, 16}, {kC128, 18}};
constexpr int kTokenNumber = 17;

void append_arrays(const abi::Buffers& buffers, std::vector<Array>& arrays) {
  for (const abi::Buffer* buffer : std::span(buffers.items, buffers.size)) {
    arrays.push_back(
        {static_cast<std::byte*>(buffer->data),
         buffer->dtype == kTokenNumber ? kToken : kTypeNumbers.find(buffer->dtype).value(),
         {buffer->dims, static_cast<size_t>(buffer->rank)}});
  }
}

graph::IntSpan parameters_of(const abi::CallFrame& frame) {
  if (frame.attributes.size == 0) return {};
  const auto& array = *static_cast<const abi::Array*>(frame.attributes.items[0]);
  return {static_cast<const int64_t*>(array.data), array.size};
}

abi::Error* create_error(const abi::Api& api, const char* message) {
  abi::CreateError args{
      .struct_size = sizeof(args), .message = message, .code = PJRT_Error_Code_ABORTED};
  return api.create_error(&args);
}

// Takes ownership of `error`.
bool failed(const abi::Api& api, abi::Error* error) {
  if (error == nullptr) return false;
  abi::DestroyError args{.struct_size = sizeof(args), .error = error};
  api.destroy_error(&args);
  return true;
}

// It may come from a busy pool long after the kernel has returned.
void join_tasks(void* data) {
  using Shared = std::shared_ptr<kernels::Tasks>;
  const std::unique_ptr<Shared> tasks(static_cast<Shared*>(data));
  (*tasks)->work(0);
}

class FrameCaller final : public kernels::Caller {
 public:
  explicit FrameCaller(abi::CallFrame& frame) : frame_(frame), api_(*frame.api) {}

  int64_t thread_count() const override {
    int64_t count = 1;
    abi::CountThreads args{.struct_size = sizeof(args), .context = frame_.context, .count = &count};
    return failed(api_, api_.count_threads(&args)) ? 1 : count;
  }

  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const override {
    const auto tasks = std::make_shared<kernels::Tasks>(1, count, task);
    for (int64_t others = std::min(count, thread_count()) - 1; others > 0; --others) {
      abi::Schedule args{.struct_size = sizeof(args),
                         .context = frame_.context,
                         .task = join_tasks,
                         .data = new std::shared_ptr(tasks)};
      if (failed(api_, api_.schedule(&args))) join_tasks(args.data);
    }
    tasks->work(0);
    tasks->finish();
  }

  Completion defer() const override {
    abi::FutureArgs made{.struct_size = sizeof(made)};
    if (failed(api_, api_.create_future(&made)))
      throw pjrt::Error(PJRT_Error_Code_INTERNAL, "the PJRT plugin could not create an FFI future");
    frame_.future = made.future;
    return [api = &api_, future = made.future](const char* failure) {
      if (failure == nullptr) {
        abi::FutureArgs args{.struct_size = sizeof(args), .future = future};
        api->complete_future(&args);
      } else {
        abi::FailFuture args{
            .struct_size = sizeof(args), .future = future, .error = create_error(*api, failure)};
        api->fail_future(&args);
      }
    };
  }

 private:
  abi::CallFrame& frame_;
  const abi::Api& api_;
};

abi::Error* dispatch(const Kernel& kernel, abi::CallFrame* frame) noexcept {
  // Registration calls the handler once, only to ask for its version.
  if (frame->extensions != nullptr && frame->extensions->type == abi::MetadataExtension::kType) {
    abi::Metadata& metadata =
        *reinterpret_cast<abi::MetadataExtension*>(frame->extensions)->metadata;
    metadata.version = {.struct_size = sizeof(abi::Version), .major = 0, .minor = 1};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    std::vector<Array> arrays;
    arrays.reserve(frame->operands.size + frame->results.size);
    append_arrays(frame->operands, arrays);
    append_arrays(frame->results, arrays);
    kernel({std::span(arrays).first(frame->operands.size),
            std::span(arrays).last(frame->results.size), parameters_of(*frame),
            FrameCaller(*frame)});
    return nullptr;
  } catch (const std::exception& error) {
    return create_error(*frame->api, error.what());
  }
}

// A handler is a bare function, so each kernel takes a slot that has a handler of its own.
constexpr size_t kSlots = 64;
std::array<const Kernel*, kSlots> slots{};
std::atomic<size_t> used_slots{0};

constexpr auto kHandlers = []<size_t... I>(std::index_sequence<I...>) {
  return std::array<abi::Handler, kSlots>{
      [](abi::CallFrame* frame) { return dispatch(*slots[I], frame); }...};
}(std::make_index_sequence<kSlots>());

}  // namespace

void register_kernel(const pjrt::Plugin& plugin, const std::string& target, Kernel kernel) {
  const PJRT_Extension_Base* base = plugin.find_extension(PJRT_Extension_Type_FFI);
  if (base == nullptr || base->struct_size < sizeof(abi::PjrtExtension)) {
    throw pjrt::Error(PJRT_Error_Code_UNIMPLEMENTED,
                      "the PJRT plugin cannot register the host kernel " + target +
                          ": it has no FFI extension. Upgrade the plugin.");
  }
  const size_t slot = used_slots++;
  slots.at(slot) = new Kernel(std::move(kernel));
  constexpr std::string_view kPlatform = "Host";
  abi::RegisterHandler args{.struct_size = sizeof(args),
                            .target = target.data(),
                            .target_size = target.size(),
                            .handler = kHandlers.at(slot),
                            .platform = kPlatform.data(),
                            .platform_size = kPlatform.size()};
  plugin.throw_if_failed(
      reinterpret_cast<const abi::PjrtExtension*>(base)->register_handler(&args));
}

}  // namespace lockstep::cpu
