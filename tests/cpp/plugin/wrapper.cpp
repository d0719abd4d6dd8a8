// The CPU plugin in an accelerator's clothes, for tests/plugins. It also answers the
// two calls of NVML that count GPUs. Variables steer it:
//
//   WRAPPED_PLUGIN    the CPU plugin
//   WRAPPER_DEVICES   how many devices NVML shows
//   WRAPPER_JOB       "own id,total": the client claims that many devices, with ids 0, 10, 20...
//   WRAPPER_FAULT     old_api, old_stablehlo, compile, slow_compile, memory, no_cudnn,
//                     wrong_cudnn_output or wrong_cudnn_gradient
//   WRAPPER_NAME      the platform's. With devices, the client has all the devices that NVML shows
//   WRAPPER_LOG       a file that gets a line for each launch, copy, download and tupled compile
//   WRAPPER_GATE      a file. While it exists, no program seems to end

#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "mock_cudnn.h"

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming): these names are fixed by those who call them.
extern "C" const PJRT_Api* GetPjrtApi();
extern "C" int nvmlInit();
extern "C" int nvmlDeviceGetCount_v2(int* count);
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop

namespace {

const PJRT_Api* inner = nullptr;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool has_fault(const char* fault) { return variable("WRAPPER_FAULT") == fault; }

void note(const std::string& line) {
  if (const std::string path = variable("WRAPPER_LOG"); !path.empty())
    std::ofstream(path, std::ios::app) << line + "\n";
}

struct Fault {
  PJRT_Error_Code code;
  std::string message;
};

// Ours are told from the inner plugin's by their addresses. None is ever freed.
std::mutex faults_mutex;
std::set<const void*> faults;

PJRT_Error* fail(PJRT_Error_Code code, std::string message) {
  const std::scoped_lock lock(faults_mutex);
  auto* fault = new Fault{code, std::move(message)};
  faults.insert(fault);
  return reinterpret_cast<PJRT_Error*>(fault);
}

const Fault* own(const PJRT_Error* error) {
  const std::scoped_lock lock(faults_mutex);
  return faults.contains(error) ? reinterpret_cast<const Fault*>(error) : nullptr;
}

void wrap_errors(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    if (own(args->error) == nullptr) inner->PJRT_Error_Destroy(args);
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    if (const Fault* fault = own(args->error)) {
      args->message = fault->message.data();
      args->message_size = fault->message.size();
    } else {
      inner->PJRT_Error_Message(args);
    }
  };
  api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
    const Fault* fault = own(args->error);
    if (fault == nullptr) return inner->PJRT_Error_GetCode(args);
    args->code = fault->code;
    return nullptr;
  };
}

std::string text_of(const PJRT_NamedValue& option) {
  std::ostringstream text;
  switch (option.type) {
    case PJRT_NamedValue_kString: return {option.string_value, option.value_size};
    case PJRT_NamedValue_kBool: return option.bool_value ? "true" : "false";
    case PJRT_NamedValue_kInt64: return std::to_string(option.int64_value);
    case PJRT_NamedValue_kFloat: text << option.float_value; break;
    case PJRT_NamedValue_kInt64List:
      for (size_t i = 0; i < option.value_size; ++i)
        text << "[" << option.int64_array_value[i] << "]";
  }
  return text.str();
}

// As the CUDA plugin does: each node puts a value, and node 0 puts them all together.
class Exchange {
 public:
  explicit Exchange(const PJRT_Client_Create_Args& args) : args_(args) {}

  std::string run(int node, int count) {
    put("local/" + std::to_string(node), std::string("\0", 1) + std::to_string(node));
    if (node == 0) {
      std::string all;
      for (int i = 0; i < count; ++i) all += get("local/" + std::to_string(i)).substr(1);
      put("global", all);
    }
    const std::string global = get("global");
    return global + (finds("absent") || !finds("global") ? " wrong" : " right");
  }

 private:
  void put(const std::string& key, const std::string& value) {
    PJRT_KeyValuePutCallback_Args call{.struct_size = sizeof(call),
                                       .key = key.data(),
                                       .key_size = key.size(),
                                       .value = value.data(),
                                       .value_size = value.size(),
                                       .callback_error = &make_error_,
                                       .user_arg = args_.kv_put_user_arg};
    args_.kv_put_callback(&call);
  }

  std::string get(const std::string& key) {
    PJRT_KeyValueGetCallback_Args call{.struct_size = sizeof(call),
                                       .key = key.data(),
                                       .key_size = key.size(),
                                       .timeout_in_ms = 60'000,
                                       .callback_error = &make_error_,
                                       .user_arg = args_.kv_get_user_arg};
    if (args_.kv_get_callback(&call) != nullptr) return "?failed";
    std::string value(call.value, call.value_size);
    call.value_deleter_callback(call.value);
    return value;
  }

  bool finds(const std::string& key) {
    PJRT_KeyValueTryGetCallback_Args call{.struct_size = sizeof(call),
                                          .key = key.data(),
                                          .key_size = key.size(),
                                          .callback_error = &make_error_,
                                          .user_arg = args_.kv_try_get_user_arg};
    if (const PJRT_Error* error = args_.kv_try_get_callback(&call))
      return own(error)->code != PJRT_Error_Code_NOT_FOUND;
    call.value_deleter_callback(call.value);
    return true;
  }

  const PJRT_Client_Create_Args& args_;
  PJRT_CallbackError make_error_ = [](PJRT_Error_Code code, const char* message, size_t size) {
    return fail(code, {message, size});
  };
};

PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  std::map<std::string, std::string> options;
  for (size_t i = 0; i < args->num_options; ++i) {
    const PJRT_NamedValue& option = args->create_options[i];
    options[{option.name, option.name_size}] = text_of(option);
  }
  if (options.contains("num_nodes") && options["num_nodes"] != "1" &&
      variable("WRAPPER_JOB").empty())
    options["exchange"] =
        Exchange(*args).run(std::stoi(options["node_id"]), std::stoi(options["num_nodes"]));
  std::string line = "client:";
  for (const auto& [name, value] : options) line.append(" ").append(name).append("=").append(value);
  std::cout << line + "\n" << std::flush;
  if (const std::string flags = variable("XLA_FLAGS"); !flags.empty()) note("flags " + flags);

  const std::string name = "cpu_device_count";
  const int count = variable("WRAPPER_NAME").empty() ? 1 : std::stoi(variable("WRAPPER_DEVICES"));
  const PJRT_NamedValue devices{.struct_size = sizeof(devices),
                                .name = name.data(),
                                .name_size = name.size(),
                                .type = PJRT_NamedValue_kInt64,
                                .int64_value = count,
                                .value_size = 1};
  PJRT_Client_Create_Args plain{
      .struct_size = sizeof(plain), .create_options = &devices, .num_options = 1};
  PJRT_Error* error = inner->PJRT_Client_Create(&plain);
  args->client = plain.client;
  return error;
}

// A device, and its description, is either the inner plugin's or the address of its id here.
std::vector<int> ids;
std::vector<PJRT_Device*> devices;
int own_id = 0;

bool is_pretended(const void* handle) {
  return handle >= ids.data() && handle < ids.data() + ids.size();
}

void pretend_job(PJRT_Api& api, const std::string& job) {
  own_id = std::stoi(job);
  ids.resize(std::stoi(job.substr(job.find(',') + 1)));
  for (int i = 0; int& id : ids) id = 10 * i++;
  api.PJRT_Client_Devices = [](PJRT_Client_Devices_Args* args) {
    PJRT_Error* error = inner->PJRT_Client_Devices(args);
    devices.clear();
    for (int& id : ids)
      devices.push_back(id == own_id ? args->devices[0] : reinterpret_cast<PJRT_Device*>(&id));
    args->devices = devices.data();
    args->num_devices = devices.size();
    return error;
  };
  api.PJRT_Device_GetDescription = [](PJRT_Device_GetDescription_Args* args) -> PJRT_Error* {
    if (!is_pretended(args->device)) return inner->PJRT_Device_GetDescription(args);
    args->device_description = reinterpret_cast<PJRT_DeviceDescription*>(args->device);
    return nullptr;
  };
  api.PJRT_DeviceDescription_Id = [](PJRT_DeviceDescription_Id_Args* args) -> PJRT_Error* {
    args->id = is_pretended(args->device_description)
                   ? *reinterpret_cast<int*>(args->device_description)
                   : own_id;
    return nullptr;
  };
}

void pretend_accelerator(PJRT_Api& api) {
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_PlatformName = [](PJRT_Client_PlatformName_Args* args) -> PJRT_Error* {
    const char* name = std::getenv("WRAPPER_NAME");
    args->platform_name = name != nullptr ? name : "wrapper";
    args->platform_name_size = std::string_view(args->platform_name).size();
    return nullptr;
  };
  api.PJRT_DeviceDescription_Attributes =
      [](PJRT_DeviceDescription_Attributes_Args* args) -> PJRT_Error* {
    static constexpr std::string_view kName = "compute_capability";
    static const PJRT_NamedValue attribute{.struct_size = sizeof(attribute),
                                           .name = kName.data(),
                                           .name_size = kName.size(),
                                           .type = PJRT_NamedValue_kString,
                                           .string_value = "9.0",
                                           .value_size = 3};
    args->attributes = &attribute;
    args->num_attributes = 1;
    return nullptr;
  };
  api.PJRT_Buffer_CopyToMemory = [](PJRT_Buffer_CopyToMemory_Args* args) {
    note("copy");
    return inner->PJRT_Buffer_CopyToMemory(args);
  };
  api.PJRT_Buffer_ToHostBuffer = [](PJRT_Buffer_ToHostBuffer_Args* args) {
    note("download");
    return inner->PJRT_Buffer_ToHostBuffer(args);
  };
  api.PJRT_Buffer_IsOnCpu = [](PJRT_Buffer_IsOnCpu_Args* args) -> PJRT_Error* {
    args->is_on_cpu = false;
    return nullptr;
  };
  api.PJRT_Device_MemoryStats = [](PJRT_Device_MemoryStats_Args* args) -> PJRT_Error* {
    args->bytes_in_use = 1 << 20;
    args->peak_bytes_in_use = 2 << 20;
    args->bytes_limit = 1 << 30;
    args->peak_bytes_in_use_is_set = args->bytes_limit_is_set = true;
    return nullptr;
  };
}

std::string with_mock_cudnn(const std::string& stablehlo) {
  std::istringstream lines(stablehlo);
  std::string text;
  for (std::string line; std::getline(lines, line);)
    text +=
        (line.find("__cudnn$fmha") == std::string::npos ? line : mock_cudnn::expand(line)) + "\n";
  if (has_fault("wrong_cudnn_output"))
    return std::regex_replace(text, std::regex("(_p0 = stablehlo.)divide"), "$1multiply");
  return has_fault("wrong_cudnn_gradient")
             ? std::regex_replace(text, std::regex("(_d2 = stablehlo.)subtract"), "$1add")
             : text;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  if (has_fault("slow_compile")) sleep(7);
  if (has_fault("compile")) return fail(PJRT_Error_Code_INTERNAL, "the compiler is out of order");
  const std::string_view options(args->compile_options, args->compile_options_size);
  const std::string unknown = variable("WRAPPER_UNKNOWN_OPTION");
  if (!unknown.empty() && options.find(unknown) != std::string_view::npos) {
    note("refused");
    return fail(PJRT_Error_Code_INVALID_ARGUMENT, "No such compile option: '" + unknown + "'");
  }
  // The first field, parameter_is_tupled_arguments.
  if (options.starts_with("\x10\x01")) note("tupled");
  PJRT_Program program = *args->program;
  std::string text(program.code, program.code_size);
  if (!has_fault("no_cudnn")) text = with_mock_cudnn(text);
  program.code = text.data();
  program.code_size = text.size();
  PJRT_Client_Compile_Args changed = *args;
  changed.program = &program;
  PJRT_Error* error = inner->PJRT_Client_Compile(&changed);
  args->executable = changed.executable;
  return error;
}

std::mutex ends_mutex;
std::set<const PJRT_Event*> gated_ends;

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  if (has_fault("memory")) return fail(PJRT_Error_Code_RESOURCE_EXHAUSTED, "no memory is left");
  note("launch " + std::to_string(args->options->launch_id) + " " + std::to_string(args->num_args));
  PJRT_Error* error = inner->PJRT_LoadedExecutable_Execute(args);
  const std::scoped_lock lock(ends_mutex);
  // A meeting has two arguments.
  if (error == nullptr && args->num_args > 2) gated_ends.insert(args->device_complete_events[0]);
  return error;
}

PJRT_Error* await(PJRT_Event_Await_Args* args) {
  std::unique_lock lock(ends_mutex);
  const bool is_gated = gated_ends.erase(args->event) > 0;
  lock.unlock();
  while (is_gated && access(variable("WRAPPER_GATE").c_str(), F_OK) == 0) usleep(1000);
  return inner->PJRT_Event_Await(args);
}

void inject_faults(PJRT_Api& api) {
  if (has_fault("old_api")) api.pjrt_api_version.minor_version = 40;
  api.PJRT_Plugin_Attributes = [](PJRT_Plugin_Attributes_Args* args) -> PJRT_Error* {
    if (!has_fault("old_stablehlo")) return inner->PJRT_Plugin_Attributes(args);
    static constexpr std::string_view kName = "stablehlo_current_version";
    static constexpr std::array<int64_t, 3> kVersion{0, 19, 0};
    static const PJRT_NamedValue attribute{.struct_size = sizeof(attribute),
                                           .name = kName.data(),
                                           .name_size = kName.size(),
                                           .type = PJRT_NamedValue_kInt64List,
                                           .int64_array_value = kVersion.data(),
                                           .value_size = kVersion.size()};
    args->attributes = &attribute;
    args->num_attributes = 1;
    return nullptr;
  };
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_Event_Await = await;
}

}  // namespace

const PJRT_Api* GetPjrtApi() {
  void* library = dlopen(variable("WRAPPED_PLUGIN").c_str(), RTLD_NOW | RTLD_LOCAL);
  inner = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  static PJRT_Api api = *inner;
  wrap_errors(api);
  pretend_accelerator(api);
  inject_faults(api);
  if (const std::string job = variable("WRAPPER_JOB"); !job.empty()) pretend_job(api, job);
  return &api;
}

int nvmlInit() { return variable("WRAPPER_DEVICES").empty() ? 9 : 0; }

int nvmlDeviceGetCount_v2(int* count) {
  *count = std::stoi(variable("WRAPPER_DEVICES"));
  return 0;
}
