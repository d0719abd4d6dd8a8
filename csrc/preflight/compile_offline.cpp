// Compiles StableHLO for a device that is only described. It is a program of its own, because the
// plugin needs other versions of NVIDIA's libraries than torch has loaded, and may abort.
//
//   compile_offline PLUGIN DESCRIPTION [NAME=VALUE]...
//
// The values are options of the compiler: true, false, an integer or a text. Each line of the input
// names a file as LOCKSTEP_DUMP_DIR gets them, and XLA's dumps go to a folder named after it. The
// answer is a line with the bytes of arguments, outputs, aliased outputs and temporaries, or
// "error" and the reason.

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>

#include "pjrt/compile_options.h"

namespace lockstep::preflight {
namespace {

pjrt::Options parse_options(std::span<char* const> words) {
  pjrt::Options options;
  for (const std::string word : words) {
    const size_t sign = word.find('=');
    const std::string value = word.substr(sign + 1);
    auto& option = options[word.substr(0, sign)] = value;
    int64_t number = 0;
    const char* end = std::to_address(value.end());
    if (!value.empty() && std::from_chars(value.data(), end, number).ptr == end) option = number;
    if (value == "true" || value == "false") option = value == "true";
  }
  return options;
}

class OfflineCompiler {
 public:
  OfflineCompiler(const std::string& plugin, std::string description, pjrt::Options options)
      : plugin_(pjrt::Plugin::load(plugin)),
        description_(std::move(description)),
        options_(std::move(options)) {}

  std::string compile(std::filesystem::path file) {
    std::string text(std::istreambuf_iterator<char>(std::ifstream(file).rdbuf()), {});
    const pjrt::Launching launching = pjrt::launching_in(text);
    options_["xla_dump_to"] = file.replace_extension().string();
    const std::string options = serialize_compile_options(launching, options_);
    const PJRT_Program program = pjrt::program_of(text);
    const int devices = launching.devices.empty() ? 1 : std::ranges::max(launching.devices) + 1;
    PJRT_Executable* executable =
        plugin_
            .call(&PJRT_Api::PJRT_Compile, {.topology = topology(devices),
                                            .program = &program,
                                            .compile_options = options.data(),
                                            .compile_options_size = options.size()})
            .executable;
    const auto sizes =
        plugin_.call(&PJRT_Api::PJRT_Executable_GetCompiledMemoryStats, {.executable = executable});
    plugin_.call(&PJRT_Api::PJRT_Executable_Destroy, {.executable = executable});
    std::string answer;
    for (const int64_t bytes : {sizes.argument_size_in_bytes, sizes.output_size_in_bytes,
                                sizes.alias_size_in_bytes, sizes.temp_size_in_bytes})
      answer += std::to_string(bytes) + " ";
    return answer;
  }

 private:
  PJRT_TopologyDescription* topology(int devices) {
    PJRT_TopologyDescription*& known = topologies_[devices];
    if (known != nullptr) return known;
    constexpr std::string_view kName = "described";
    const pjrt::Options options{{"target_config", description_},
                                {"topology", "1x1x" + std::to_string(devices)}};
    const std::vector<PJRT_NamedValue> named = pjrt::named_values(options);
    return known = plugin_
                       .call(&PJRT_Api::PJRT_TopologyDescription_Create,
                             {.topology_name = kName.data(),
                              .topology_name_size = kName.size(),
                              .create_options = named.data(),
                              .num_options = named.size()})
                       .topology;
  }

  pjrt::Plugin plugin_;
  std::string description_;
  pjrt::Options options_;
  std::map<int, PJRT_TopologyDescription*> topologies_;
};

void serve(std::span<char* const> words) {
  if (words.size() < 3) throw std::invalid_argument("give a plugin and a device's description");
  OfflineCompiler compiler(words[1], words[2], parse_options(words.subspan(3)));
  for (std::string file; std::getline(std::cin, file);) {
    std::string answer;
    try {
      answer = compiler.compile(file);
    } catch (const pjrt::Error& error) {
      answer = std::string("error ") + error.what();
    }
    std::ranges::replace(answer, '\n', ' ');
    std::cout << answer << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace lockstep::preflight

int main(int count, char** words) try {
  lockstep::preflight::serve({words, static_cast<size_t>(count)});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
