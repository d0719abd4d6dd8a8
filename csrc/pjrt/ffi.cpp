#include "pjrt/ffi.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <string_view>
#include <thread>

namespace lockstep::pjrt {
namespace {

// The FFI numbers types as XLA's PrimitiveType does, which agrees with PJRT up to f64.
PJRT_Buffer_Type buffer_type(int ffi_type) {
  switch (ffi_type) {
    case 15: return PJRT_Buffer_Type_C64;
    case 16: return PJRT_Buffer_Type_BF16;
    case 17: return PJRT_Buffer_Type_TOKEN;
    case 18: return PJRT_Buffer_Type_C128;
    default:
      return ffi_type <= PJRT_Buffer_Type_F64 ? static_cast<PJRT_Buffer_Type>(ffi_type)
                                              : PJRT_Buffer_Type_INVALID;
  }
}

size_t element_bytes(PJRT_Buffer_Type type) {
  switch (type) {
    case PJRT_Buffer_Type_TOKEN: return 0;
    case PJRT_Buffer_Type_PRED:
    case PJRT_Buffer_Type_S8:
    case PJRT_Buffer_Type_U8: return 1;
    case PJRT_Buffer_Type_S16:
    case PJRT_Buffer_Type_U16:
    case PJRT_Buffer_Type_F16:
    case PJRT_Buffer_Type_BF16: return 2;
    case PJRT_Buffer_Type_S32:
    case PJRT_Buffer_Type_U32:
    case PJRT_Buffer_Type_F32: return 4;
    case PJRT_Buffer_Type_S64:
    case PJRT_Buffer_Type_U64:
    case PJRT_Buffer_Type_F64:
    case PJRT_Buffer_Type_C64: return 8;
    case PJRT_Buffer_Type_C128: return 16;
    default: throw Error(PJRT_Error_Code_UNIMPLEMENTED, "a host kernel met an unknown dtype");
  }
}

HostArray host_array(const abi::Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data),
          {buffer.dims, static_cast<size_t>(buffer.rank)},
          buffer_type(buffer.dtype)};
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

// A thread that comes too late finds no index left, and never touches `task`. So the caller waits
// only for work that has begun, and a busy pool cannot deadlock.
struct Loop {
  void work() noexcept {
    for (int64_t index = next++; index < count; index = next++) {
      try {
        (*task)(index);
      } catch (...) {
        if (!has_failed.exchange(true)) error = std::current_exception();
      }
      ++finished;
    }
  }

  int64_t count = 0;
  const std::function<void(int64_t)>* task = nullptr;
  std::atomic<int64_t> next{0};
  std::atomic<int64_t> finished{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr error;
};

void join_loop(void* data) {
  const std::unique_ptr<std::shared_ptr<Loop>> loop(static_cast<std::shared_ptr<Loop>*>(data));
  (*loop)->work();
}

}  // namespace

int64_t HostArray::size() const {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}

std::span<std::byte> HostArray::bytes() const {
  return {data, static_cast<size_t>(size()) * element_bytes(type)};
}

void Completion::succeed() const {
  abi::FutureArgs args{.struct_size = sizeof(args), .future = future_};
  api_->complete_future(&args);
}

void Completion::fail(const std::string& message) const {
  abi::FailFuture args{.struct_size = sizeof(args),
                       .future = future_,
                       .error = create_error(*api_, message.c_str())};
  api_->fail_future(&args);
}

HostArray HostCall::operand(size_t index) const {
  return host_array(*frame_->operands.items[index]);
}

HostArray HostCall::result(size_t index) const { return host_array(*frame_->results.items[index]); }

std::span<const int64_t> HostCall::parameters() const {
  if (frame_->attributes.size == 0) return {};
  const auto& array = *static_cast<const abi::Array*>(frame_->attributes.items[0]);
  return {static_cast<const int64_t*>(array.data), array.size};
}

int64_t HostCall::thread_count() const {
  int64_t count = 1;
  abi::CountThreads args{.struct_size = sizeof(args), .context = frame_->context, .count = &count};
  return failed(*frame_->api, frame_->api->count_threads(&args)) ? 1 : count;
}

void HostCall::parallel_for(int64_t count, const std::function<void(int64_t)>& task) const {
  const auto loop = std::make_shared<Loop>();
  loop->count = count;
  loop->task = &task;
  for (int64_t others = std::min(count, thread_count()) - 1; others > 0; --others) {
    abi::Schedule args{.struct_size = sizeof(args),
                       .context = frame_->context,
                       .task = join_loop,
                       .data = new std::shared_ptr<Loop>(loop)};
    if (failed(*frame_->api, frame_->api->schedule(&args))) join_loop(args.data);
  }
  loop->work();
  while (loop->finished < count) std::this_thread::yield();
  if (loop->error) std::rethrow_exception(loop->error);
}

Completion HostCall::defer() const {
  abi::FutureArgs args{.struct_size = sizeof(args)};
  if (frame_->api->create_future(&args) != nullptr) {
    throw Error(PJRT_Error_Code_INTERNAL, "the PJRT plugin could not create an FFI future");
  }
  frame_->future = args.future;
  return {frame_->api, args.future};
}

abi::Error* dispatch(HostKernel kernel, abi::CallFrame* frame) noexcept {
  // Registration calls the handler once, only to ask for its version.
  if (frame->extensions != nullptr && frame->extensions->type == abi::MetadataExtension::kType) {
    abi::Metadata& metadata =
        *reinterpret_cast<abi::MetadataExtension*>(frame->extensions)->metadata;
    metadata.version = {.struct_size = sizeof(abi::Version), .major = 0, .minor = 1};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    kernel(HostCall(frame));
    return nullptr;
  } catch (const std::exception& error) {
    return create_error(*frame->api, error.what());
  }
}

void register_handler(const Plugin& plugin, const std::string& target, abi::Handler handler) {
  const PJRT_Extension_Base* base = plugin.find_extension(PJRT_Extension_Type_FFI);
  if (base == nullptr || base->struct_size < sizeof(abi::PjrtExtension)) {
    throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                "the PJRT plugin cannot register the host kernel " + target +
                    ": it has no FFI extension. Upgrade the plugin.");
  }
  constexpr std::string_view kPlatform = "Host";
  abi::RegisterHandler args{.struct_size = sizeof(args),
                            .target = target.data(),
                            .target_size = target.size(),
                            .handler = handler,
                            .platform = kPlatform.data(),
                            .platform_size = kPlatform.size()};
  plugin.throw_if_failed(
      reinterpret_cast<const abi::PjrtExtension*>(base)->register_handler(&args));
}

}  // namespace lockstep::pjrt
