#include "runtime/disk_cache.h"

#include <fstream>
#include <random>
#include <sstream>

// A file holds the whole StableHLO, so that a hash alone never decides a hit, then a checksum of
// the executable on a line of its own, then the executable.

namespace lockstep::runtime {
namespace {

std::string digest(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>()(bytes));
}

}  // namespace

std::optional<std::string> DiskCache::find(const std::string& stablehlo) const {
  std::ostringstream contents;
  contents << std::ifstream(folder / digest(stablehlo), std::ios::binary).rdbuf();
  std::string_view rest = contents.view();
  if (!rest.starts_with(stablehlo)) return std::nullopt;
  rest.remove_prefix(stablehlo.size());
  const size_t line_end = rest.find('\n');
  const std::string_view executable = rest.substr(line_end + 1);
  if (rest.substr(0, line_end) != digest(executable)) return std::nullopt;
  return std::string(executable);
}

void DiskCache::insert(const std::string& stablehlo, const std::string& executable) const {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const auto draft = folder / ("draft-" + std::to_string(std::random_device()()));
  std::ofstream file(draft, std::ios::binary);
  file << stablehlo << digest(executable) << '\n' << executable << std::flush;
  if (file) {
    std::filesystem::rename(draft, folder / digest(stablehlo), ignored);
  } else {
    std::fprintf(stderr, "torch_xla: cannot write to the compile cache in %s\n", folder.c_str());
  }
  std::filesystem::remove(draft, ignored);
}

}  // namespace lockstep::runtime
