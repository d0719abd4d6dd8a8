#include "runtime/disk_cache.h"

#include <fstream>
#include <mutex>
#include <random>
#include <sstream>

// A file holds its folder's name and the whole source, so that neither its place nor a hash
// decides a hit. Then comes a checksum of the executable on a line of its own, and the executable.

namespace lockstep::runtime {
namespace {

std::string digest(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>()(bytes));
}

}  // namespace

std::optional<std::string> DiskCache::find(const std::string& source) const {
  const std::ifstream file(folder / digest(source), std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  std::string_view rest = contents.view();
  if (const std::string header = folder.filename().string() + source; rest.starts_with(header)) {
    rest.remove_prefix(header.size());
    const size_t line_end = rest.find('\n');
    const std::string_view executable = rest.substr(line_end + 1);
    if (rest.substr(0, line_end) == digest(executable)) return std::string(executable);
  }
  warn("has a damaged or foreign entry, whose program is compiled again");
  return std::nullopt;
}

void DiskCache::insert(const std::string& source, const std::string& executable) const {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  const auto draft = folder / ("draft-" + std::to_string(std::random_device()()));
  std::ofstream file(draft, std::ios::binary);
  file << folder.filename().string() << source << digest(executable) << '\n' << executable;
  file.close();
  if (file) std::filesystem::rename(draft, folder / digest(source), error);
  if (!file || error) warn_of_writing();
  std::filesystem::remove(draft, error);
}

bool DiskCache::note_evaluated(size_t hash) const {
  const auto note = folder / ("evaluated-" + std::to_string(hash));
  std::error_code error;
  if (std::filesystem::exists(note, error)) return true;
  if (is_read_only) return false;
  std::filesystem::create_directories(folder, error);
  if (!std::ofstream(note)) warn_of_writing();
  return false;
}

void DiskCache::warn_of_writing() const {
  static std::once_flag once;
  std::call_once(once, [&] { warn("cannot be written to, so later runs will compile again"); });
}

void DiskCache::warn(const std::string& problem) const {
  std::fprintf(stderr, "torch_xla: warning: the compile cache in %s %s\n", folder.c_str(),
               problem.c_str());
}

}  // namespace lockstep::runtime
