#include "runtime/compiled.h"

#include <unistd.h>

#include <fstream>

#include "graph/collectives.h"
#include "graph/passes/donation.h"
#include "graph/passes/index_checks.h"
#include "graph/passes/scalars.h"
#include "pjrt/compile_options.h"
#include "runtime/array.h"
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

void dump_if_asked(const std::string& name, const std::string& text) {
  const std::filesystem::path folder = switches::dump_folder();
  if (folder.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const auto path = folder / (std::to_string(getpid()) + "_" + name + ".mlir");
  if (!(std::ofstream(path) << text))
    std::fprintf(stderr, "torch_xla: LOCKSTEP_DUMP_DIR: cannot write %s\n", path.c_str());
}

pjrt::Executable load_or_compile(const Platform& platform, const std::string& text,
                                 std::span<const int> replicas) {
  const auto compile = [&] {
    const metrics::Timer timer("CompileTime");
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

// What the passes have added to a function's parameters and outputs.
struct Additions {
  size_t own_outputs;
  int64_t check_count;
  bool is_ordered_by_data;
};

class Compiled final : public Executable {
 public:
  Compiled(pjrt::Executable executable, Additions additions, uint64_t fingerprint)
      : executable_(std::move(executable)),
        additions_(additions),
        needed_bytes_(executable_.needed_bytes()),
        fingerprint_(fingerprint) {}

  Results run(const Target& target, std::span<const pjrt::Buffer* const> arguments,
              std::span<const uint64_t> scalars) const override {
    std::vector<PJRT_Buffer*> handles;
    handles.reserve(arguments.size() + 1);
    for (const pjrt::Buffer* argument : arguments) handles.push_back(argument->get());
    std::vector<uint64_t> words(scalars.begin(), scalars.end());
    if (additions_.is_ordered_by_data) words.push_back(1);
    pjrt::Buffer packed;
    if (!words.empty()) {
      packed = target.upload(graph::packed_scalars_shape(words.size()), words.data());
      handles.push_back(packed.get());
    }

    Results results{executable_.run(target.device, handles)};
    if (additions_.check_count > 0) {
      const graph::Shape shape(graph::DType::kI64, {2 * additions_.check_count});
      const HostContents contents(results.outputs[additions_.own_outputs], shape);
      const auto* extremes = reinterpret_cast<const int64_t*>(contents.data());
      results.extremes.assign(extremes, extremes + shape.size());
    }
    results.outputs.resize(additions_.own_outputs);
    return results;
  }

  int64_t needed_bytes() const override { return needed_bytes_; }
  uint64_t fingerprint() const override { return fingerprint_; }

 private:
  pjrt::Executable executable_;
  Additions additions_;
  int64_t needed_bytes_;
  uint64_t fingerprint_;
};

}  // namespace

std::string stablehlo_of(const Platform& platform, const graph::Function& function) {
  const std::vector<int> replicas = replicas_of(platform, function);
  const graph::Function lowered = platform.lower(function);
  return "// devices: " + graph::join(graph::Ints(replicas.begin(), replicas.end()), " ") + "\n" +
         stablehlo::print(lowered, pair_donations(lowered));
}

std::unique_ptr<Executable> make_compiled(const Platform& platform, graph::Function function,
                                          const std::string& name) {
  const Additions additions{function.outputs.size(), std::ssize(find_checks(function)),
                            !find_collectives(function).empty()};
  const std::vector<int> replicas = replicas_of(platform, function);
  const std::string text = stablehlo_of(platform, function);
  function = {};  // The compiler needs the memory more.
  dump_if_asked(name, text);
  return std::make_unique<Compiled>(load_or_compile(platform, text, replicas), additions,
                                    std::hash<std::string>()(text));
}

}  // namespace lockstep::runtime
