// Executables that outlive the process, by their source: the compiler's options and the StableHLO.
// Any number of ranks may share a folder.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace lockstep::runtime {

// The cache is disposable: a file that is missing, torn or unwritable only costs a compile.
struct DiskCache {
  std::optional<std::string> find(const std::string& source) const;
  void insert(const std::string& source, const std::string& executable) const;
  // Notes a program that was evaluated, and returns whether an earlier process had done so.
  bool note_evaluated(size_t hash) const;
  void warn(const std::string& problem) const;
  void warn_of_writing() const;

  // It must be particular to the plugin, its flags and the processor. Empty if there is no cache.
  std::filesystem::path folder;
  bool is_read_only = false;
};

}  // namespace lockstep::runtime
