#include "pjrt/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <span>
#include <string_view>

namespace lockstep::pjrt {
namespace {

// The first with all three key-value callbacks.
constexpr int kOldestApiMinor = 61;
// Programs are written in this version.
constexpr std::array<int64_t, 2> kStablehloVersion{1, 5};

std::string version_text(int64_t major, int64_t minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace

Plugin Plugin::load(const std::string& path) {
  // RTLD_LOCAL keeps the plugin's LLVM apart from any other in the process.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error(PJRT_Error_Code_NOT_FOUND,
                "cannot load the PJRT plugin " + path + ": " + dlerror());
  }
  auto* get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  if (get_api == nullptr) {
    throw Error(PJRT_Error_Code_INVALID_ARGUMENT,
                path + " is not a PJRT plugin: it does not export GetPjrtApi");
  }
  const Plugin plugin(get_api());
  plugin.call(&PJRT_Api::PJRT_Plugin_Initialize, {});
  plugin.check_stablehlo_version();
  return plugin;
}

Plugin::Plugin(const PJRT_Api* api) : api_(api) {
  if (api == nullptr) {
    throw Error(PJRT_Error_Code_INVALID_ARGUMENT, "the PJRT plugin returned no function table");
  }
  const PJRT_Api_Version& version = api->pjrt_api_version;
  if (version.major_version != PJRT_API_MAJOR || version.minor_version < kOldestApiMinor) {
    throw Error(PJRT_Error_Code_FAILED_PRECONDITION,
                "the PJRT plugin has API version " +
                    version_text(version.major_version, version.minor_version) +
                    ", but Lockstep needs " + version_text(PJRT_API_MAJOR, kOldestApiMinor) +
                    " or a later minor version. Upgrade the older of the two with pip.");
  }
}

// A plugin need not state its range.
void Plugin::check_stablehlo_version() const {
  const auto found = call_if_implemented(&PJRT_Api::PJRT_Plugin_Attributes, {});
  if (!found) return;
  for (const PJRT_NamedValue& attribute : std::span(found->attributes, found->num_attributes)) {
    if (attribute.type != PJRT_NamedValue_kInt64List || attribute.value_size < 2) continue;
    const std::string_view name(attribute.name, attribute.name_size);
    const std::array version{attribute.int64_array_value[0], attribute.int64_array_value[1]};
    const bool is_too_old = name == "stablehlo_current_version" && version < kStablehloVersion;
    if (is_too_old || (name == "stablehlo_minimum_version" && version[0] > kStablehloVersion[0])) {
      throw Error(PJRT_Error_Code_FAILED_PRECONDITION,
                  std::string("the PJRT plugin reads StableHLO ") +
                      (is_too_old ? "up to " : "from ") + version_text(version[0], version[1]) +
                      ", but Lockstep writes " +
                      version_text(kStablehloVersion[0], kStablehloVersion[1]) +
                      ". Upgrade the older of the two with pip.");
    }
  }
}

void Plugin::throw_if_failed(PJRT_Error* error) const {
  if (error == nullptr) return;
  PJRT_Error_Message_Args message{.struct_size = sizeof(message), .error = error};
  api_->PJRT_Error_Message(&message);
  const std::string text(message.message, message.message_size);
  PJRT_Error_GetCode_Args code{
      .struct_size = sizeof(code), .error = error, .code = PJRT_Error_Code_UNKNOWN};
  for (PJRT_Error* owned : {api_->PJRT_Error_GetCode(&code), error}) {
    PJRT_Error_Destroy_Args destroy{.struct_size = sizeof(destroy), .error = owned};
    if (owned != nullptr) api_->PJRT_Error_Destroy(&destroy);
  }
  throw Error(code.code, text);
}

const PJRT_Extension_Base* Plugin::find_extension(PJRT_Extension_Type type) const {
  const PJRT_Extension_Base* extension = api_->extension_start;
  while (extension != nullptr && extension->type != type) extension = extension->next;
  return extension;
}

// An older plugin's table ends before ours does.
void Plugin::require_entry(const void* entry) const {
  const auto offset =
      static_cast<size_t>(static_cast<const char*>(entry) - reinterpret_cast<const char*>(api_));
  void* function = nullptr;
  if (offset < api_->struct_size) {
    std::memcpy(static_cast<void*>(&function), entry, sizeof(function));
  }
  if (function == nullptr) {
    const PJRT_Api_Version& version = api_->pjrt_api_version;
    throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                "the PJRT plugin (API version " +
                    version_text(version.major_version, version.minor_version) +
                    ") lacks a function that Lockstep needs. Upgrade the plugin.");
  }
}

void Plugin::log(const std::exception& error) noexcept {
  std::fprintf(stderr, "torch_xla: could not release a PJRT object: %s\n", error.what());
}

}  // namespace lockstep::pjrt
