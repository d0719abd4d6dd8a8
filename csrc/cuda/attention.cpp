#include "cuda/attention.h"

#include <cmath>
#include <map>
#include <sstream>

#include "cuda/cudnn_calls.h"
#include "cuda/sample_turns.h"
#include "graph/trace.h"
#include "ops/hooks.h"

namespace lockstep::cuda {
namespace {

using namespace ops;

// Numbers between -2 and 2 with no pattern to speak of.
Value sample(DType dtype, const Ints& dims, double seed) {
  const Value places = graph::iota({DType::kF32, {graph::product(dims)}}, 0);
  return convert(reshape(2 * sin(1000 * sin(places * seed)), dims), dtype);
}

// A loop over samples would gather them from the devices that share a batch.
int64_t per_turn(const Heads& heads) {
  return runtime::platform().partition_count() > 0 ? heads.q.dim(0) : samples_per_turn(heads);
}

constexpr int64_t kTrialSamples = 4;

// A small call of the same kind.
Heads trial_like(const Heads& heads) {
  constexpr int64_t kLength = 96;
  const DType dtype = heads.q.dtype();
  const int64_t width = heads.q.dim(3);
  const Ints keys{kTrialSamples, heads.k.dim(1) == heads.q.dim(1) ? 4 : 2, kLength, width};
  Heads trial{
      .q = sample(dtype, {kTrialSamples, 4, heads.q.dim(2) == heads.k.dim(2) ? kLength : 40, width},
                  1),
      .k = sample(dtype, keys, 2),
      .v = sample(dtype, keys, 3),
      .scale = 0.75 / std::sqrt(static_cast<double>(width)),
      .is_causal = heads.is_causal};
  if (!heads.mask) return trial;
  Ints dims{kTrialSamples, 4, trial.q.dim(2), kLength};
  for (int64_t dim = 0; dim < 3; ++dim) dims[dim] = heads.mask.dim(dim) == 1 ? 1 : dims[dim];
  const Value bias = sample(dtype, dims, 4);
  trial.mask = select(bias < -1, lowest(dtype), bias);
  return trial;
}

Value differs_from_portable(const Heads& trial, int64_t samples) {
  const auto with_gradients = [&](Values results, auto backward) {
    const Value grad = sample(trial.q.dtype(), trial.q.dims(), 5);
    for (const Value& each : backward(AttentionGradient{grad, results[0], results[1]}))
      results.push_back(each);
    return results;
  };
  const Values got = with_gradients(attention_in_turns(trial, samples),
                                    std::bind_front(attention_backward_in_turns, trial, samples));
  const Values wanted = with_gradients(
      attend(trial), [&](const AttentionGradient& given) { return attend_backward(trial, given); });
  // A few roundings of bfloat16.
  constexpr double kTolerance = 0.03;
  Value differs = constant(DType::kBool, 0);
  for (size_t i = 0; i < got.size(); ++i) {
    const Value right = flatten(to_math(wanted[i]));
    const Value bound = kTolerance * reduce(graph::Combiner::kMax, abs(right), Ints{0});
    const Value is_near = abs(flatten(to_math(got[i])) - right) <= bound;
    differs = differs | ~reduce(graph::Combiner::kMin, is_near, Ints{0});
  }
  return differs;
}

// It runs beside the device's queue, so that the user's pending work is not cut.
bool compute_alone(const Value& truth) {
  const runtime::Target& target = runtime::device().target();
  const graph::Trace trace = graph::trace({&truth, 1});
  const auto executable = target.platform.prepare(graph::decode(trace.key), "SelfCheckCompileTime");
  runtime::Executable::Results results = executable->start(target, {}, trace.scalars, 0);
  results.wait();
  return *runtime::HostContents(results.outputs.front(), truth.shape()).data() != std::byte();
}

bool passes_trial(const Heads& heads, int64_t samples) {
  std::string complaint = "its results differ from those of the portable code";
  try {
    const Value differs = differs_from_portable(trial_like(heads), samples);
    if (!compute_alone(differs)) return true;
  } catch (const pjrt::Error& error) {
    complaint = error.what();
  }
  TORCH_WARN("cuDNN's attention is not used for calls like that on ", heads.q.shape().text(),
             ", which are slower for it. In a trial: ", complaint);
  return false;
}

bool is_trusted(const Heads& heads, int64_t samples) {
  static std::mutex mutex;
  static std::map<Ints, bool> verdicts;
  const int64_t in_trial =
      samples == heads.q.dim(0) ? kTrialSamples : std::min(samples, kTrialSamples / 2);
  Ints kind{static_cast<int64_t>(heads.q.dtype()), heads.q.dim(3), in_trial};
  std::vector traits{heads.is_causal, heads.k.dim(1) == heads.q.dim(1),
                     heads.k.dim(2) == heads.q.dim(2)};
  for (int64_t dim = 0; heads.mask && dim < 3; ++dim) traits.push_back(heads.mask.dim(dim) == 1);
  kind.insert(kind.end(), traits.begin(), traits.end());
  const std::scoped_lock lock(mutex);
  if (!verdicts.contains(kind)) verdicts[kind] = passes_trial(heads, in_trial);
  return verdicts[kind];
}

bool suits_cudnn(const Heads& heads, int64_t samples) {
  static const int capability = [] {
    int major = 0;
    std::istringstream(runtime::platform().device_attribute("compute_capability")) >> major;
    return major;
  }();
  // Its gradient adds in no fixed order.
  return cudnn_takes(heads, capability) && !runtime::platform().settings().is_deterministic() &&
         (runtime::platform().settings().pretence || is_trusted(heads, samples));
}

}  // namespace

void specialise_attention(runtime::Platform& platform) {
  platform.specialise(hooks::attention, [](const Heads& heads) {
    const int64_t samples = per_turn(heads);
    return suits_cudnn(heads, samples) ? attention_in_turns(heads, samples) : Values();
  });
  platform.specialise(hooks::attention_backward,
                      [](const Heads& heads, const AttentionGradient& given) {
                        const int64_t samples = per_turn(heads);
                        return !given.is_for_mask && suits_cudnn(heads, samples)
                                   ? attention_backward_in_turns(heads, samples, given)
                                   : Values();
                      });
}

}  // namespace lockstep::cuda
