#include "runtime/compiled.h"

#include <algorithm>

#include "graph/passes/donation.h"
#include "graph/passes/index_checks.h"
#include "graph/passes/layout.h"
#include "graph/passes/partitioning.h"
#include "graph/passes/precision.h"
#include "graph/passes/scalars.h"
#include "graph/passes/spelling.h"
#include "graph/passes/wrong_splits.h"
#include "pjrt/compile_options.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/target.h"
#include "stablehlo/printer.h"

namespace lockstep::runtime {
namespace {

graph::Function lower(const Platform& platform, const graph::Function& given, bool is_partitioned) {
  const graph::Function function = spell_out(given);
  if (!is_partitioned) return platform.lower(function);
  const int64_t devices = platform.partition_count();
  const graph::Function lowered =
      platform.lower(hide_fills(reshape_before_joining(batch_indexing(function))));
  return settle_tilings(move_lighter_operands(avoid_wrong_splits(lowered, devices), devices),
                        function.outputs.size(), devices);
}

// A program that any of several local devices may run names none.
pjrt::Launching launching_of(const Platform& platform, const graph::Function& lowered,
                             bool is_partitioned) {
  const std::vector<graph::Node*> nodes = lowered.nodes();
  pjrt::Launching launching{
      .tuples_arguments = platform.tuples_arguments(lowered.parameters.size()),
      .is_partitioned = is_partitioned,
      .has_loop = std::ranges::count(nodes, graph::Op::kLoopStart, &graph::Node::op) > 0};
  if (is_partitioned) {
    launching.devices = platform.device_ids();
    for (const graph::Value& output : lowered.outputs)
      launching.free_outputs.push_back(output.node().op == graph::Op::kRetile ? 0 : 1);
    return launching;
  }
  if (const auto call = std::ranges::find(nodes, graph::Op::kCollective, &graph::Node::op);
      call != nodes.end()) {
    const auto first = (*call)->as<graph::op::Collective>();
    for (const int64_t rank :
         first.groups.empty() ? first.members : graph::range(0, std::ssize(first.groups)))
      launching.devices.push_back(platform.device_ids().at(rank));
  } else if (const auto local = platform.client().addressable_devices(); local.size() == 1) {
    launching.devices.push_back(platform.client().id_of(local.front()));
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
    for (const graph::Value& parameter : function.parameters) {
      parameters.push_back(parameter.shape());
      tilings.push_back(tiling_of(parameter));
    }
    for (const graph::Value& output : lowered.outputs) {
      outputs.push_back(output.shape());
      const bool is_pinned = output.node().op == graph::Op::kRetile;
      pins.push_back(is_pinned ? std::optional(tiling_of(output)) : std::nullopt);
    }
    for (const graph::Node* check : find_checks(function))
      checks.emplace_back(check->results().front().id, check->as<graph::op::Check>());
  }

  std::vector<graph::Shape> parameters;
  std::vector<const graph::Tiling*> tilings;
  // Those of the key come first.
  std::vector<graph::Shape> outputs;
  std::vector<std::optional<const graph::Tiling*>> pins;
  size_t output_count;
  // The passes add an output with their extremes.
  std::vector<std::pair<int32_t, graph::op::Check>> checks;
  // Those of the key come first, and then those that the passes add.
  std::vector<uint64_t> scalar_bits;
};

class Compiled : public Executable {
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
    Memory packed;
    if (const std::vector<uint64_t> words = all_scalars(scalars); !words.empty()) {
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

 protected:
  const pjrt::Executable& executable() const { return executable_; }
  const Signature& signature() const { return signature_; }

  std::vector<uint64_t> all_scalars(std::span<const uint64_t> of_key) const {
    std::vector<uint64_t> words = signature_.scalar_bits;
    std::ranges::copy(of_key, words.begin());
    return words;
  }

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

 private:
  pjrt::Executable executable_;
  Signature signature_;
  int64_t needed_bytes_;
  uint64_t fingerprint_;
};

class Partitioned final : public Compiled {
 public:
  Partitioned(pjrt::Executable compiled, Signature given, int64_t devices)
      : Compiled(std::move(compiled), std::move(given), 0),
        partitioning_(
            Partitioning::read(executable().optimised_module(), signature().outputs, devices)) {
    for (size_t i = 0; i < signature().pins.size(); ++i) {
      const graph::Tiling*& found = partitioning_.outputs[i];
      const graph::Tiling* pin = signature().pins[i].value_or(found);
      graph::expect(pin == found || (is_whole(found) && (is_whole(pin) || devices == 1)),
                    "a pinned output has its tiling", {signature().outputs[i]});
      found = pin;
    }
  }

  Results start(const Target& target, std::span<Memory* const> arguments,
                std::span<const uint64_t> scalars, int /*launch_id*/) const override {
    std::vector<std::vector<PJRT_Buffer*>> handles(target.members.size());
    const auto pass = [&](const Shards& shards) {
      for (size_t i = 0; i < handles.size(); ++i) handles[i].push_back(shards.buffers[i].get());
    };
    for (size_t i = 0; i < arguments.size(); ++i)
      pass(arguments[i]->shards(target, signature().parameters[i], signature().tilings[i]));
    Shards packed{};
    if (const std::vector<uint64_t> words = all_scalars(scalars); !words.empty()) {
      packed = Shards::cut(target, graph::packed_scalars_shape(words.size()), nullptr,
                           std::as_bytes(std::span(words)).data());
      pass(packed);
    }

    const auto runs =
        std::make_shared<std::vector<pjrt::Executable::Run>>(executable().start_on_all(handles));
    Results results{.finish = [this, runs] {
      for (const pjrt::Executable::Run& run : *runs) run.wait();
      return finish(runs->front());
    }};
    for (size_t i = 0; i < signature().output_count; ++i) {
      Shards shards{&target, signature().outputs[i], partitioning_.outputs[i]};
      for (pjrt::Executable::Run& run : *runs) shards.buffers.push_back(std::move(run.outputs[i]));
      results.outputs.emplace_back(std::move(shards));
    }
    return results;
  }

  const Partitioning* partitioning() const override { return &partitioning_; }

 private:
  Partitioning partitioning_;
};

// The compiler refuses to reuse a tile for one of another size.
graph::Ints donations_of(const graph::Function& lowered, bool is_partitioned) {
  graph::Ints donations = pair_donations(lowered);
  for (size_t i = 0; is_partitioned && i < donations.size(); ++i) {
    if (donations[i] < 0) continue;
    const graph::Value& output = lowered.outputs[donations[i]];
    if (output.node().op != graph::Op::kRetile ||
        tile_shape(tiling_of(output), output.shape()) !=
            tile_shape(tiling_of(lowered.parameters[i]), output.shape()))
      donations[i] = -1;
  }
  return donations;
}

std::string text_of(const graph::Function& lowered, const pjrt::Launching& launching) {
  return heading_of(launching) + stablehlo::print(lowered,
                                                  donations_of(lowered, launching.is_partitioned),
                                                  launching.is_partitioned);
}

}  // namespace

std::string stablehlo_of(const Platform& platform, const graph::Function& function) {
  const bool is_partitioned = platform.settings().partitions;
  const graph::Function lowered = lower(platform, function, is_partitioned);
  return text_of(lowered, launching_of(platform, lowered, is_partitioned));
}

std::string exported_stablehlo_of(const graph::Function& function) {
  return stablehlo::print(narrow_products(sink_transposes(spell_out(function))),
                          graph::Ints(function.parameters.size(), -1));
}

std::unique_ptr<Executable> make_compiled(const Platform& platform, graph::Function function,
                                          const char* metric) {
  const bool is_partitioned = platform.settings().partitions && !platform.settings().pretence;
  graph::Function lowered = lower(platform, function, is_partitioned);
  const pjrt::Launching launching = launching_of(platform, lowered, is_partitioned);
  Signature signature(function, lowered);
  const std::string text = text_of(lowered, launching);
  function = lowered = {};  // The compiler needs the memory more.

  pjrt::Executable executable = load_or_compile(platform, text, launching, metric);
  if (is_partitioned) {
    return std::make_unique<Partitioned>(std::move(executable), std::move(signature),
                                         platform.partition_count());
  }
  return std::make_unique<Compiled>(std::move(executable), std::move(signature),
                                    std::hash<std::string>()(text));
}

}  // namespace lockstep::runtime
