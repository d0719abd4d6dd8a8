// What core asks of a device type. None of it starts the runtime: autograd counts devices even for
// a backward pass on the CPU.

#include <ATen/detail/XLAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "runtime/process.h"
#include "tensor/allocation.h"
#include "tensor/generator.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using Clock = std::chrono::steady_clock;

// When the device got to the point at which a timed event was recorded.
struct Moment {
  explicit Moment(runtime::Device& device) : device(device) {
    device.sync();
    task = device.submit_host_task([time = time] { *time = Clock::now(); });
  }

  runtime::Device& device;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
  runtime::Device::HostTask task;
};

// Each device has one stream, on which work runs in the order it was recorded. Events therefore
// have nothing to order, and only a timed one holds anything.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::DeviceType::XLA; }
  // Only autograd asks this. torch_xla/_torch_patches/backward.py says why it may be 0.
  c10::DeviceIndex deviceCount() const noexcept override { return runtime::is_started() ? 1 : 0; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    runtime::current_index() = static_cast<uint8_t>(checked_index(device.index()));
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) runtime::current_index() = static_cast<uint8_t>(device.index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current_device();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return stream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    constexpr int kTiming = 1;  // Its name depends on torch's version.
    if ((static_cast<int>(flag) & kTiming) == 0) return;
    destroyEvent(std::exchange(*event, new Moment(runtime::device(stream.device_index()))), index);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Moment*>(event);
  }

  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  void synchronizeEvent(void* event) const override {
    if (const auto* moment = static_cast<Moment*>(event)) moment->device.wait(moment->task);
  }

  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Moment*>(event)->task.outcome.wait_for(
                                   Clock::duration()) == std::future_status::ready;
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    const auto time_of = [&](void* event) {
      synchronizeEvent(event);
      return *static_cast<Moment*>(event)->time;
    };
    return std::chrono::duration<double, std::milli>(time_of(second) - time_of(first)).count();
  }

  bool queryStream(const c10::Stream& stream) const override {
    const runtime::Device* device = runtime::running_device(stream.device_index());
    return device == nullptr || device->is_idle();
  }

  // Reads wait by themselves, so the libraries that call this between steps lose nothing if it does
  // not cut.
  void synchronizeStream(const c10::Stream& stream) const override {
    if (runtime::Device* device = runtime::running_device(stream.device_index()))
      device->wait_until_idle();
  }

 private:
  static c10::Stream stream(c10::Device device) {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : current_device());
  }
};

C10_REGISTER_GUARD_IMPL(XLA, Guard)

}  // namespace
}  // namespace lockstep::tensor

// Core looks the hooks up under exactly this name.
namespace torch_xla::detail {

struct XLAHooks final : at::XLAHooksInterface {
  XLAHooks() = default;
  // Older versions of torch pass this.
  explicit XLAHooks(at::XLAHooksArgs /*args*/) {}

  void init() const override {}
  bool hasXLA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  std::string showConfig() const override { return "  - XLA through Lockstep\n"; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override {
    return lockstep::tensor::current_device().index();
  }

  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    return lockstep::runtime::is_started();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return lockstep::tensor::default_generator(lockstep::tensor::checked_index(index));
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return lockstep::tensor::new_generator(lockstep::tensor::checked_index(index));
  }
};

}  // namespace torch_xla::detail

namespace at {
REGISTER_XLA_HOOKS(torch_xla::detail::XLAHooks)
}  // namespace at
