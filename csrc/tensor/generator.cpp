#include "tensor/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "graph/arithmetic.h"
#include "graph/splitmix.h"
#include "runtime/process.h"
#include "tensor/open_loop.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using graph::splitmix::bits_at;
using graph::splitmix::kStep;
using graph::splitmix::mix;

// Every rank starts here until it is seeded, as clients of torch_xla expect.
constexpr uint64_t kDefaultSeed = 101;

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index)
      : c10::GeneratorImpl({c10::DeviceType::XLA, index},
                           c10::DispatchKeySet(c10::DispatchKey::XLA)) {}

  // Returns the state before the advance.
  uint64_t advance(uint64_t count) { return std::exchange(state_, state_ + (count * kStep)); }

  void set_current_seed(uint64_t seed) override { seed_ = state_ = seed; }
  uint64_t current_seed() const override { return seed_; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return seed_;
  }

  void set_offset(uint64_t /*offset*/) override { get_offset(); }

  uint64_t get_offset() const override {
    TORCH_CHECK(false, "an xla generator has no offset; use get_state and set_state");
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "set_state: an xla generator's state has ",
                sizeof(state_), " bytes, but this one has ", state.numel());
    std::memcpy(&state_, state.data(), sizeof(state_));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(state_)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(state_));
    return state.getIntrusivePtr();
  }

 private:
  c10::GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->seed_ = seed_;
    copy->state_ = state_;
    return copy;
  }

  uint64_t seed_ = kDefaultSeed;
  uint64_t state_ = kDefaultSeed;
};

uint64_t reserve(const std::optional<at::Generator>& given, uint64_t count) {
  const at::Generator& generator =
      given && given->defined() ? *given : default_generator(current_device().index());
  TORCH_CHECK(generator.device().is_xla(), "Expected a 'xla' device type for generator but found '",
              generator.device().type(), "'. Make one with torch.Generator('xla').");
  auto* impl = generator.get<Generator>();
  const std::scoped_lock lock(impl->mutex_);
  return impl->advance(count);
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  // Never freed: their Python objects may have gone with the interpreter.
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < runtime::kMostDevices; ++i)
      all->push_back(new_generator(static_cast<c10::DeviceIndex>(i)));
    return all;
  }();
  return generators.at(index);
}

at::Generator new_generator(c10::DeviceIndex index) { return at::make_generator<Generator>(index); }

uint64_t state_of(const at::Generator& generator) { return reserve(generator, 0); }

graph::Value random_bits(graph::IntSpan dims, const std::optional<at::Generator>& generator) {
  const int64_t count = graph::product(dims);
  const graph::Value reserved = reserve_random_bits(count, generator);
  if (!runtime::platform().settings().partitions || dims.empty())
    return reshape(bits_at(reserved, graph::iota({reserved.dtype(), {count}}, 0)), dims);
  // Counted in each dim, any tile of them can be made by itself.
  const graph::Shape shape(reserved.dtype(), dims);
  graph::Value places = iota(shape, 0);
  for (int64_t dim = 1; dim < shape.rank(); ++dim)
    places = (places * graph::integer_constant(shape.dtype(), dims[dim])) + iota(shape, dim);
  return bits_at(reserved, places);
}

graph::Value reserve_random_bits(int64_t count, const std::optional<at::Generator>& generator) {
  const graph::Value first = graph::scalar(graph::DType::kU64, reserve(generator, count) + kStep);
  const OpenLoop* loop = OpenLoop::innermost();
  return loop != nullptr ? first + loop->stream_offset : first;
}

at::Generator cpu_generator_from(const std::optional<at::Generator>& generator) {
  return at::detail::createCPUGenerator(mix(reserve(generator, 1) + kStep));
}

}  // namespace lockstep::tensor
