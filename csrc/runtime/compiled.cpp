#include "runtime/compiled.h"

#include "graph/collectives.h"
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

// The devices to compile for. A program that any of several local ones may run names none.
std::vector<int> replicas_of(const Platform& platform, const graph::Function& function) {
  std::vector<int> ids;
  if (const auto calls = find_collectives(function); !calls.empty()) {
    const auto first = calls.front()->as<graph::op::Collective>();
    for (const int64_t rank : first.members) ids.push_back(platform.device_ids().at(rank));
  } else if (const auto local = platform.client().addressable_devices(); local.size() == 1) {
    ids.push_back(platform.client().id_of(local.front()));
  }
  return ids;
}

pjrt::Executable load_or_compile(const Platform& platform, const std::string& text,
                                 std::span<const int> replicas, const char* metric) {
  const auto compile = [&] {
    const metrics::Timer timer(metric);
    return platform.compile(text, replicas);
  };
  const DiskCache& cache = platform.disk_cache();
  if (cache.folder.empty()) return compile();
  const std::string source =
      pjrt::serialize_compile_options(replicas, platform.compiler_options()) + text;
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
      : output_count(function.outputs.size()) {
    if (lowered.parameters.size() > function.parameters.size())
      scalar_count = lowered.parameters.back().size();
    for (const graph::Value& parameter : function.parameters)
      parameters.push_back(parameter.shape());
    for (const graph::Node* check : find_checks(function))
      checks.emplace_back(check->results().front().id, check->as<graph::op::Check>());
  }

  std::vector<graph::Shape> parameters;
  size_t output_count;
  // The passes add an output with their extremes.
  std::vector<std::pair<int32_t, graph::op::Check>> checks;
  // With those that the passes add, which are all 1.
  size_t scalar_count = 0;
};

class Compiled final : public Executable {
 public:
  Compiled(pjrt::Executable executable, Signature signature, uint64_t fingerprint)
      : executable_(std::move(executable)),
        signature_(std::move(signature)),
        needed_bytes_(executable_.needed_bytes()),
        fingerprint_(fingerprint) {}

  Results run(const Target& target, std::span<Memory* const> arguments,
              std::span<const uint64_t> scalars) const override {
    std::vector<PJRT_Buffer*> handles;
    handles.reserve(arguments.size() + 1);
    for (size_t i = 0; i < arguments.size(); ++i)
      handles.push_back(arguments[i]->buffer(target, signature_.parameters[i]).get());
    std::vector<uint64_t> words(scalars.begin(), scalars.end());
    words.resize(signature_.scalar_count, 1);
    Memory packed;
    if (!words.empty()) {
      const graph::Shape shape = graph::packed_scalars_shape(words.size());
      packed = target.upload(shape, words.data());
      handles.push_back(packed.buffer(target, shape).get());
    }

    Results results;
    for (pjrt::Buffer& output : executable_.run(target.device, handles))
      results.outputs.emplace_back(std::move(output));
    if (!signature_.checks.empty()) {
      const HostContents contents(results.outputs[signature_.output_count],
                                  {graph::DType::kI64, {2 * std::ssize(signature_.checks)}});
      const auto* extremes = reinterpret_cast<const int64_t*>(contents.data());
      for (const auto& [id, check] : signature_.checks) {
        if (const std::exception_ptr verdict = verdict_of(check, extremes[0], extremes[1]))
          results.broken_checks.push_back({id, verdict});
        extremes += 2;
      }
    }
    results.outputs.resize(signature_.output_count);
    return results;
  }

  int64_t needed_bytes() const override { return needed_bytes_; }
  uint64_t fingerprint() const override { return fingerprint_; }

 private:
  pjrt::Executable executable_;
  Signature signature_;
  int64_t needed_bytes_;
  uint64_t fingerprint_;
};

std::string text_of(const graph::Function& lowered, std::span<const int> replicas) {
  return "// devices: " + graph::join(graph::Ints(replicas.begin(), replicas.end()), " ") + "\n" +
         stablehlo::print(lowered, pair_donations(lowered));
}

}  // namespace

std::string stablehlo_of(const Platform& platform, const graph::Function& function) {
  return text_of(platform.lower(function), replicas_of(platform, function));
}

std::string exported_stablehlo_of(const graph::Function& function) {
  return stablehlo::print(narrow_products(sink_transposes(function)),
                          graph::Ints(function.parameters.size(), -1));
}

std::unique_ptr<Executable> make_compiled(const Platform& platform, graph::Function function,
                                          const char* metric) {
  const std::vector<int> replicas = replicas_of(platform, function);
  graph::Function lowered = platform.lower(function);
  Signature signature(function, lowered);
  const std::string text = text_of(lowered, replicas);
  function = lowered = {};  // The compiler needs the memory more.

  return std::make_unique<Compiled>(load_or_compile(platform, text, replicas, metric),
                                    std::move(signature), std::hash<std::string>()(text));
}

}  // namespace lockstep::runtime
