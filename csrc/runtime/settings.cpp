#include "runtime/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace lockstep::runtime::switches {
namespace {

// Without the spaces and quotes around it, and empty if it is unset.
std::string text_of(const char* name) {
  const char* value = std::getenv(name);
  std::string text = value != nullptr ? value : "";
  constexpr const char* kMargin = " \t\r\n\"'";
  return text.erase(text.find_last_not_of(kMargin) + 1).erase(0, text.find_first_not_of(kMargin));
}

template <class Meaning>
Meaning choose(const char* name, std::initializer_list<std::pair<std::string_view, Meaning>> words,
               const char* allowed) {
  const std::string text = text_of(name);
  for (const auto& [word, meaning] : words) {
    const auto lower = [](unsigned char letter) { return std::tolower(letter); };
    if (std::ranges::equal(text, word, {}, lower)) return meaning;
  }
  throw std::invalid_argument(std::string(name) + " is '" + text + "', but must be " + allowed);
}

}  // namespace

Fallback fallback() {
  using enum Fallback;
  return choose<Fallback>("LOCKSTEP_FALLBACK",
                          {{"", kWarn}, {"warn", kWarn}, {"allow", kAllow}, {"error", kError}},
                          "warn, allow or error");
}

bool sync_waits() {
  // clang-format off
  return choose<bool>("XLA_SYNC_WAIT",
                      {{"", false}, {"0", false}, {"false", false}, {"no", false}, {"off", false},
                       {"1", true}, {"true", true}, {"yes", true}, {"on", true}},
                      "0 or 1");
  // clang-format on
}

std::filesystem::path dump_folder() {
  std::string folder = text_of("LOCKSTEP_DUMP_DIR");
  if (const std::string_view scheme = "file://"; folder.starts_with(scheme))
    folder.erase(0, scheme.size());
  if (folder.find("://") != std::string::npos) {
    static std::once_flag warned;
    std::call_once(warned, [&] {
      std::fprintf(stderr,
                   "torch_xla: LOCKSTEP_DUMP_DIR is the URL '%s', and is ignored. Give a folder of "
                   "this machine.\n",
                   folder.c_str());
    });
    return {};
  }
  return folder == "~" || folder.starts_with("~/") ? text_of("HOME") + folder.substr(1) : folder;
}

}  // namespace lockstep::runtime::switches
