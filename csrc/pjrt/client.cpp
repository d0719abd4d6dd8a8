#include "pjrt/client.h"

#include <cstdlib>
#include <numeric>
#include <string_view>

#include "pjrt/compile_options.h"

namespace lockstep::pjrt {
namespace {

void await(const Release& release, PJRT_Event* event) {
  const Owned<PJRT_Event> owned(event, release);
  release.client->plugin().call(&PJRT_Api::PJRT_Event_Await, {.event = event});
}

// The result points into `option`.
PJRT_NamedValue named_value(const Options::value_type& option) {
  const auto& [name, value] = option;
  PJRT_NamedValue named{
      .struct_size = sizeof(named), .name = name.data(), .name_size = name.size(), .value_size = 1};
  if (const auto* flag = std::get_if<bool>(&value)) {
    named.type = PJRT_NamedValue_kBool;
    named.bool_value = *flag;
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    named.type = PJRT_NamedValue_kInt64;
    named.int64_value = *integer;
  } else if (const auto* real = std::get_if<double>(&value)) {
    named.type = PJRT_NamedValue_kFloat;
    named.float_value = static_cast<float>(*real);
  } else if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) {
    named.type = PJRT_NamedValue_kInt64List;
    named.int64_array_value = list->data();
    named.value_size = list->size();
  } else {
    const auto& text = std::get<std::string>(value);
    named.type = PJRT_NamedValue_kString;
    named.string_value = text.data();
    named.value_size = text.size();
  }
  return named;
}

PJRT_DeviceDescription* description_of(const Plugin& plugin, PJRT_Device* device) {
  return plugin.call(&PJRT_Api::PJRT_Device_GetDescription, {.device = device}).device_description;
}

}  // namespace

std::vector<PJRT_NamedValue> named_values(const Options& options) {
  std::vector<PJRT_NamedValue> named;
  for (const auto& option : options) named.push_back(named_value(option));
  return named;
}

PJRT_Program program_of(std::string& stablehlo) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = sizeof(PJRT_Program),
          .code = stablehlo.data(),
          .code_size = stablehlo.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

std::shared_ptr<const Client> Client::create(Plugin plugin, const Options& options,
                                             KeyValueStore store) {
  return std::shared_ptr<const Client>(new Client(plugin, options, std::move(store)));
}

Client::Client(Plugin plugin, const Options& options, KeyValueStore store)
    : plugin_(plugin), store_(std::move(store)) {
  const std::vector<PJRT_NamedValue> named = named_values(options);
  PJRT_Client_Create_Args args{.create_options = named.data(), .num_options = named.size()};
  if (store_.put) store_.serve(args);
  client_ = plugin.call(&PJRT_Api::PJRT_Client_Create, args).client;
}

Client::~Client() { plugin_.call_or_log(&PJRT_Api::PJRT_Client_Destroy, {.client = client_}); }

std::string Client::platform() const {
  const auto name = plugin_.call(&PJRT_Api::PJRT_Client_PlatformName, {.client = client_});
  return {name.platform_name, name.platform_name_size};
}

std::span<PJRT_Device* const> Client::devices() const {
  const auto found = plugin_.call(&PJRT_Api::PJRT_Client_Devices, {.client = client_});
  return {found.devices, found.num_devices};
}

std::span<PJRT_Device* const> Client::addressable_devices() const {
  const auto found = plugin_.call(&PJRT_Api::PJRT_Client_AddressableDevices, {.client = client_});
  return {found.addressable_devices, found.num_addressable_devices};
}

std::string Client::kind_of(PJRT_Device* device) const {
  const auto args = plugin_.call(&PJRT_Api::PJRT_DeviceDescription_Kind,
                                 {.device_description = description_of(plugin_, device)});
  return {args.device_kind, args.device_kind_size};
}

std::string Client::attribute_of(PJRT_Device* device, std::string_view name) const {
  const auto found = plugin_.call(&PJRT_Api::PJRT_DeviceDescription_Attributes,
                                  {.device_description = description_of(plugin_, device)});
  for (const PJRT_NamedValue& each : std::span(found.attributes, found.num_attributes)) {
    if (each.type == PJRT_NamedValue_kString && std::string_view(each.name, each.name_size) == name)
      return {each.string_value, each.value_size};
  }
  return {};
}

int Client::id_of(PJRT_Device* device) const {
  return plugin_
      .call(&PJRT_Api::PJRT_DeviceDescription_Id,
            {.device_description = description_of(plugin_, device)})
      .id;
}

std::optional<MemoryStats> Client::memory_stats(PJRT_Device* device) const {
  const auto stats =
      plugin_.call_if_implemented(&PJRT_Api::PJRT_Device_MemoryStats, {.device = device});
  if (!stats) return std::nullopt;
  return MemoryStats{stats->bytes_in_use,
                     stats->peak_bytes_in_use_is_set ? stats->peak_bytes_in_use : 0,
                     stats->bytes_limit_is_set ? stats->bytes_limit : 0};
}

Buffer Client::upload(PJRT_Device* device, const void* data, PJRT_Buffer_Type type,
                      std::span<const int64_t> dims) const {
  const auto uploaded =
      plugin_.call(&PJRT_Api::PJRT_Client_BufferFromHostBuffer,
                   {.client = client_,
                    .data = data,
                    .type = type,
                    .dims = dims.data(),
                    .num_dims = dims.size(),
                    .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
                    .device = device});
  const Release release{shared_from_this()};
  Buffer buffer({uploaded.buffer, release});
  await(release, uploaded.done_with_host_buffer);
  return buffer;
}

Buffer Client::adopt(PJRT_Device* device, void* data, PJRT_Buffer_Type type,
                     std::span<const int64_t> dims, PJRT_Event_OnReadyCallback free_data) const {
  const auto adopted =
      plugin_.call(&PJRT_Api::PJRT_Client_BufferFromHostBuffer,
                   {.client = client_,
                    .data = data,
                    .type = type,
                    .dims = dims.data(),
                    .num_dims = dims.size(),
                    .host_buffer_semantics = PJRT_HostBufferSemantics_kMutableZeroCopy,
                    .device = device});
  const Release release{shared_from_this()};
  Buffer buffer({adopted.buffer, release});
  const Owned<PJRT_Event> done(adopted.done_with_host_buffer, release);
  if (buffer.host_view() != data) {
    throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                "the PJRT plugin cannot share the host's memory. Set LOCKSTEP_COMPILE to always or "
                "to never.");
  }
  plugin_.call(&PJRT_Api::PJRT_Event_OnReady,
               {.event = done.get(), .callback = free_data, .user_arg = data});
  return buffer;
}

Executable Client::compile(std::string stablehlo, const Launching& launching,
                           const Options& overrides) const {
  const std::string options = serialize_compile_options(launching, overrides);
  const PJRT_Program program = program_of(stablehlo);
  const auto compiled =
      plugin_.call(&PJRT_Api::PJRT_Client_Compile, {.client = client_,
                                                    .program = &program,
                                                    .compile_options = options.data(),
                                                    .compile_options_size = options.size()});
  return Executable({compiled.executable, Release{shared_from_this()}});
}

Executable Client::load(std::string_view serialized) const {
  const auto loaded = plugin_.call(&PJRT_Api::PJRT_Executable_DeserializeAndLoad,
                                   {.client = client_,
                                    .serialized_executable = serialized.data(),
                                    .serialized_executable_size = serialized.size()});
  return Executable({loaded.loaded_executable, Release{shared_from_this()}});
}

void Release::operator()(PJRT_Buffer* buffer) const noexcept {
  client->plugin().call_or_log(&PJRT_Api::PJRT_Buffer_Destroy, {.buffer = buffer});
}

void Release::operator()(PJRT_LoadedExecutable* executable) const noexcept {
  client->plugin().call_or_log(&PJRT_Api::PJRT_LoadedExecutable_Destroy,
                               {.executable = executable});
}

void Release::operator()(PJRT_Executable* executable) const noexcept {
  client->plugin().call_or_log(&PJRT_Api::PJRT_Executable_Destroy, {.executable = executable});
}

void Release::operator()(PJRT_Event* event) const noexcept {
  client->plugin().call_or_log(&PJRT_Api::PJRT_Event_Destroy, {.event = event});
}

const void* Buffer::host_view() const {
  const Release& release = handle_.get_deleter();
  const Plugin& plugin = release.client->plugin();
  if (!plugin.call(&PJRT_Api::PJRT_Buffer_IsOnCpu, {.buffer = get()}).is_on_cpu) return nullptr;
  await(release, plugin.call(&PJRT_Api::PJRT_Buffer_ReadyEvent, {.buffer = get()}).event);
  return plugin.call(&PJRT_Api::PJRT_Buffer_OpaqueDeviceMemoryDataPointer, {.buffer = get()})
      .device_memory_ptr;
}

void Buffer::download(std::span<std::byte> row_major) const {
  const Release& release = handle_.get_deleter();
  const Plugin& plugin = release.client->plugin();
  // Without a layout the plugin would keep the device's own.
  std::vector<int64_t> minor_to_major(
      plugin.call(&PJRT_Api::PJRT_Buffer_Dimensions, {.buffer = get()}).num_dims);
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  PJRT_Buffer_MemoryLayout layout{.struct_size = sizeof(layout),
                                  .tiled = {.struct_size = sizeof(layout.tiled),
                                            .minor_to_major = minor_to_major.data(),
                                            .minor_to_major_size = minor_to_major.size()},
                                  .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  const auto transfer =
      plugin.call(&PJRT_Api::PJRT_Buffer_ToHostBuffer, {.src = get(),
                                                        .host_layout = &layout,
                                                        .dst = row_major.data(),
                                                        .dst_size = row_major.size()});
  await(release, transfer.event);
}

Buffer Buffer::copy_to(PJRT_Device* device) const {
  const Release& release = handle_.get_deleter();
  const Plugin& plugin = release.client->plugin();
  PJRT_Memory* memory =
      plugin.call(&PJRT_Api::PJRT_Device_DefaultMemory, {.device = device}).memory;
  const auto copied =
      plugin.call(&PJRT_Api::PJRT_Buffer_CopyToMemory, {.buffer = get(), .dst_memory = memory});
  return Buffer({copied.dst_buffer, release});
}

Executable::Executable(Owned<PJRT_LoadedExecutable> handle) : handle_(std::move(handle)) {
  const Plugin& plugin = handle_.get_deleter().client->plugin();
  output_count_ =
      plugin.call(&PJRT_Api::PJRT_Executable_NumOutputs, {.executable = unloaded().get()})
          .num_outputs;
}

Owned<PJRT_Executable> Executable::unloaded() const {
  const Release& release = handle_.get_deleter();
  const auto found = release.client->plugin().call(&PJRT_Api::PJRT_LoadedExecutable_GetExecutable,
                                                   {.loaded_executable = handle_.get()});
  return {found.executable, release};
}

std::string Executable::serialize() const {
  const Plugin& plugin = handle_.get_deleter().client->plugin();
  const auto written =
      plugin.call(&PJRT_Api::PJRT_Executable_Serialize, {.executable = unloaded().get()});
  const std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      written.serialized_executable, written.serialized_executable_deleter);
  return {written.serialized_bytes, written.serialized_bytes_size};
}

int64_t Executable::needed_bytes() const {
  const auto stats = handle_.get_deleter().client->plugin().call_if_implemented(
      &PJRT_Api::PJRT_Executable_GetCompiledMemoryStats, {.executable = unloaded().get()});
  return stats
             ? stats->temp_size_in_bytes + stats->output_size_in_bytes - stats->alias_size_in_bytes
             : 0;
}

void Executable::Run::wait() const {
  end.get_deleter().client->plugin().call(&PJRT_Api::PJRT_Event_Await, {.event = end.get()});
}

Executable::Run Executable::start(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                                  int launch_id) const {
  PJRT_Buffer* const* const list = arguments.data();
  return std::move(execute(device, {&list, 1}, arguments.size(), launch_id).front());
}

std::vector<Executable::Run> Executable::start_on_all(
    std::span<const std::vector<PJRT_Buffer*>> arguments) const {
  std::vector<PJRT_Buffer* const*> lists;
  for (const std::vector<PJRT_Buffer*>& list : arguments) lists.push_back(list.data());
  return execute(nullptr, lists, arguments.front().size(), 0);
}

std::vector<Executable::Run> Executable::execute(PJRT_Device* only,
                                                 std::span<PJRT_Buffer* const* const> lists,
                                                 size_t argument_count, int launch_id) const {
  const Release& release = handle_.get_deleter();
  std::vector<PJRT_Buffer*> handles(lists.size() * output_count_);
  std::vector<PJRT_Buffer**> output_lists(lists.size());
  for (size_t i = 0; i < lists.size(); ++i) output_lists[i] = handles.data() + (i * output_count_);
  PJRT_ExecuteOptions options{.struct_size = sizeof(options), .launch_id = launch_id};
  std::vector<PJRT_Event*> ends(lists.size());
  release.client->plugin().call(&PJRT_Api::PJRT_LoadedExecutable_Execute,
                                {.executable = handle_.get(),
                                 .options = &options,
                                 .argument_lists = lists.data(),
                                 .num_devices = lists.size(),
                                 .num_args = argument_count,
                                 .output_lists = output_lists.data(),
                                 .device_complete_events = ends.data(),
                                 .execute_device = only});
  std::vector<Run> runs(lists.size());
  for (size_t i = 0; i < runs.size(); ++i) {
    runs[i].end = {ends[i], release};
    runs[i].outputs.reserve(output_count_);
    for (PJRT_Buffer* handle : std::span(output_lists[i], output_count_))
      runs[i].outputs.emplace_back(Owned<PJRT_Buffer>(handle, release));
  }
  return runs;
}

// The first call only tells the size.
std::string Executable::optimised_module() const {
  const Plugin& plugin = handle_.get_deleter().client->plugin();
  const Owned<PJRT_Executable> executable = unloaded();
  PJRT_Program program{.struct_size = sizeof(program)};
  const auto fill = [&] {
    plugin.call(&PJRT_Api::PJRT_Executable_OptimizedProgram,
                {.executable = executable.get(), .program = &program});
  };
  fill();
  std::string module(program.code_size, '\0');
  program.code = module.data();
  fill();
  return module;
}

}  // namespace lockstep::pjrt
