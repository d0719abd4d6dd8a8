// The memory layout of XLA's FFI at version 0.1, as far as kernels need it. No small package
// ships a compatible header, and every plugin accepts handlers of this version.
#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <cstdint>

namespace lockstep::cpu::abi {

struct Error;
struct Future;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  size_t struct_size;
  Extension* extensions;
  int major;
  int minor;
};

struct Metadata {
  size_t struct_size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  static constexpr int kType = 1;
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  size_t struct_size;
  Extension* extensions;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

struct Buffers {
  size_t struct_size;
  Extension* extensions;
  int64_t size;
  int* kinds;
  Buffer** items;
};

struct Array {
  int dtype;
  size_t size;
  void* data;
};

struct Attributes {
  size_t struct_size;
  Extension* extensions;
  int64_t size;
  int* kinds;
  void** names;
  void** items;
};

struct CreateError {
  size_t struct_size;
  Extension* extensions;
  const char* message;
  int code;
};

struct DestroyError {
  size_t struct_size;
  Extension* extensions;
  Error* error;
};

struct Schedule {
  size_t struct_size;
  Extension* extensions;
  void* context;
  void (*task)(void*);
  void* data;
};

struct CountThreads {
  size_t struct_size;
  Extension* extensions;
  void* context;
  int64_t* count;
};

// Creating a future and setting it available take the same arguments.
struct FutureArgs {
  size_t struct_size;
  Extension* extensions;
  Future* future;
};

struct FailFuture {
  size_t struct_size;
  Extension* extensions;
  Future* future;
  Error* error;
};

struct Api {
  size_t struct_size;
  Extension* extensions;
  Version version;
  void* internal;
  Error* (*create_error)(CreateError*);
  void* unused_message;
  void (*destroy_error)(DestroyError*);
  void* unused[8];
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
  Error* (*create_future)(FutureArgs*);
  Error* (*complete_future)(FutureArgs*);
  Error* (*fail_future)(FailFuture*);
};

struct CallFrame {
  size_t struct_size;
  Extension* extensions;
  const Api* api;
  void* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
  Future* future;
};

using Handler = Error* (*)(CallFrame*);

// Unlike PJRT's other argument structs, this one has no extension list.
struct RegisterHandler {
  size_t struct_size;
  const char* target;
  size_t target_size;
  Handler handler;
  const char* platform;
  size_t platform_size;
  uint32_t traits;
};

struct PjrtExtension {
  PJRT_Extension_Base base;
  void* unused[2];
  PJRT_Error* (*register_handler)(RegisterHandler*);
};

}  // namespace lockstep::cpu::abi
