#include "runtime/compiled.h"

#include <algorithm>

#include "graph/passes/donation.h"
#include "graph/passes/index_checks.h"
#include "graph/passes/layout.h"
#include "graph/passes/precision.h"
#include "graph/passes/scalars.h"
#include "pjrt/compile_options.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/target.h"
#include "stablehlo/printer.h"

namespace lockstep::runtime {
namespace {

// A program that any of several local devices may run names none.
pjrt::Launching launching_of(const Platform& platform, const graph::Function& lowered) {
  pjrt::Launching launching{.tuples_arguments =
                                platform.tuples_arguments(lowered.parameters.size())};
  const std::vector<graph::Node*> nodes = lowered.nodes();
  if (const auto call = std::ranges::find(nodes, graph::Op::kCollective, &graph::Node::op);
      call != nodes.end()) {
    const auto first = (*call)->as<graph::op::Collective>();
    for (const int64_t rank :
         first.groups.empty() ? first.members : graph::range(0, std::ssize(first.groups)))
      launching.replicas.push_back(platform.device_ids().at(rank));
  } else if (const auto local = platform.client().addressable_devices(); local.size() == 1) {
    launching.replicas.push_back(platform.client().id_of(local.front()));
  }
  return launching;
}

pjrt::Executable load_or_compile(const Platform& platform, const std::string& text,
                                 const pjrt::Launching& launching, const char* metric) {
  const auto compile = [&] {
    const metrics::Timer timer(metric);
    return platform.compile(text, launching);
  };
  const DiskCache& cache = platform.disk_cache();
  if (cache.folder.empty()) return compile();
  const std::string source =
      pjrt::serialize_compile_options(launching, platform.compiler_options()) + text;
  try {
    if (const std::optional<std::string> stored = cache.find(source)) {
      pjrt::Executable executable = platform.client().load(*stored);
      metrics::count("PersistentCacheHit");
      return executable;
    }
  } catch (const pjrt::Error& error) {
    cache.warn(std::string("has an entry that the plugin refuses: ") + error.what());
  }
  metrics::count("PersistentCacheMiss");
  pjrt::Executable executable = compile();
  try {
    if (!cache.is_read_only) cache.insert(source, executable.serialize());
  } catch (const pjrt::Error& error) {
    cache.warn(std::string("cannot keep a program: ") + error.what());
  }
  return executable;
}

// What a run must know of a function, after its nodes have gone.
struct Signature {
  Signature(const graph::Function& function, const graph::Function& lowered)
      : output_count(function.outputs.size()), scalar_bits(lowered.scalar_bits) {
    for (const graph::Value& parameter : function.parameters)
      parameters.push_back(parameter.shape());
    for (const graph::Node* check : find_checks(function))
      checks.emplace_back(check->results().front().id, check->as<graph::op::Check>());
  }

  std::vector<graph::Shape> parameters;
  size_t output_count;
  // The passes add an output with their extremes.
  std::vector<std::pair<int32_t, graph::op::Check>> checks;
  // Those of the key come first, and then those that the passes add.
  std::vector<uint64_t> scalar_bits;
};

class Compiled final : public Executable {
 public:
  Compiled(pjrt::Executable executable, Signature signature, uint64_t fingerprint)
      : executable_(std::move(executable)),
        signature_(std::move(signature)),
        needed_bytes_(executable_.needed_bytes()),
        fingerprint_(fingerprint) {}

  Results start(const Target& target, std::span<Memory* const> arguments,
                std::span<const uint64_t> scalars, int launch_id) const override {
    std::vector<PJRT_Buffer*> handles;
    handles.reserve(arguments.size() + 1);
    for (size_t i = 0; i < arguments.size(); ++i)
      handles.push_back(arguments[i]->buffer(target, signature_.parameters[i]).get());
    std::vector<uint64_t> words = signature_.scalar_bits;
    std::ranges::copy(scalars, words.begin());
    Memory packed;
    if (!words.empty()) {
      const graph::Shape shape = graph::packed_scalars_shape(words.size());
      packed = target.upload(shape, words.data());
      handles.push_back(packed.buffer(target, shape).get());
    }

    const auto run = std::make_shared<pjrt::Executable::Run>(
        executable_.start(target.device, handles, launch_id));
    Results results{.finish = [this, run] { return finish(*run); }};
    for (pjrt::Buffer& output : std::span(run->outputs).first(signature_.output_count))
      results.outputs.emplace_back(std::move(output));
    return results;
  }

  int64_t needed_bytes() const override { return needed_bytes_; }
  uint64_t fingerprint() const override { return fingerprint_; }

 private:
  std::vector<BrokenCheck> finish(pjrt::Executable::Run& run) const {
    run.wait();
    if (signature_.checks.empty()) return {};
    const Memory memory(std::move(run.outputs[signature_.output_count]));
    const HostContents contents(memory, {graph::DType::kI64, {2 * std::ssize(signature_.checks)}});
    const auto* extremes = reinterpret_cast<const int64_t*>(contents.data());
    std::vector<BrokenCheck> broken;
    for (const auto& [id, check] : signature_.checks) {
      if (const std::exception_ptr verdict = verdict_of(check, extremes[0], extremes[1]))
        broken.push_back({id, verdict});
      extremes += 2;
    }
    return broken;
  }

  pjrt::Executable executable_;
  Signature signature_;
  int64_t needed_bytes_;
  uint64_t fingerprint_;
};

std::string text_of(const graph::Function& lowered, const pjrt::Launching& launching) {
  const std::vector<int>& replicas = launching.replicas;
  return "// devices: " + graph::join(graph::Ints(replicas.begin(), replicas.end()), " ") + "\n" +
         stablehlo::print(lowered, pair_donations(lowered));
}

}  // namespace

std::string stablehlo_of(const Platform& platform, const graph::Function& function) {
  const graph::Function lowered = platform.lower(function);
  return text_of(lowered, launching_of(platform, lowered));
}

std::string exported_stablehlo_of(const graph::Function& function) {
  return stablehlo::print(narrow_products(sink_transposes(function)),
                          graph::Ints(function.parameters.size(), -1));
}

std::unique_ptr<Executable> make_compiled(const Platform& platform, graph::Function function,
                                          const char* metric) {
  graph::Function lowered = platform.lower(function);
  const pjrt::Launching launching = launching_of(platform, lowered);
  Signature signature(function, lowered);
  const std::string text = text_of(lowered, launching);
  function = lowered = {};  // The compiler needs the memory more.

  return std::make_unique<Compiled>(load_or_compile(platform, text, launching, metric),
                                    std::move(signature), std::hash<std::string>()(text));
}

}  // namespace lockstep::runtime
