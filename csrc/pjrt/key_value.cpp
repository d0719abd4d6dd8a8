#include "pjrt/key_value.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>

#include "pjrt/plugin.h"

namespace lockstep::pjrt {
namespace {

using std::chrono::milliseconds;

// Runs `action(store, key)`, and hands what it throws to the plugin.
template <class Args, class Action>
PJRT_Error* answer(Args* args, const Action& action) noexcept {
  const auto refuse = [&](PJRT_Error_Code code, const std::string& message) {
    return (*args->callback_error)(code, message.data(), message.size());
  };
  try {
    action(*static_cast<KeyValueStore*>(args->user_arg), std::string(args->key, args->key_size));
    return nullptr;
  } catch (const Error& error) {
    return refuse(error.code(), error.what());
  } catch (const std::exception& error) {
    return refuse(PJRT_Error_Code_UNAVAILABLE,
                  std::string("the job's store failed: ") + error.what());
  }
}

template <class Args>
void hand_over(Args* args, const std::string& value) {
  args->value = new char[value.size()];
  args->value_size = value.copy(args->value, value.size());
  args->value_deleter_callback = [](char* handed) { delete[] handed; };
}

// A blocking get would hold the store's one connection, and so stall the plugin's other threads.
std::string poll(const KeyValueStore& store, const std::string& key, milliseconds timeout) {
  constexpr std::chrono::seconds kReportAfter(30);
  const auto start = std::chrono::steady_clock::now();
  for (bool reported = false;;) {
    if (std::optional<std::string> value = store.try_get(key)) return *value;
    const auto waited =
        std::chrono::duration_cast<milliseconds>(std::chrono::steady_clock::now() - start);
    if (timeout.count() >= 0 && waited > timeout) {
      throw Error(PJRT_Error_Code_DEADLINE_EXCEEDED,
                  "no other process stored '" + key + "' within " +
                      std::to_string(timeout.count()) +
                      " ms. Look for a rank that has failed or never uses the device.");
    }
    if (waited > kReportAfter && !std::exchange(reported, true)) {
      std::fprintf(stderr,
                   "torch_xla: the plugin has waited %d s for another process to store '%s'\n",
                   static_cast<int>(kReportAfter.count()), key.c_str());
    }
    std::this_thread::sleep_for(std::clamp(waited / 4, milliseconds(2), milliseconds(500)));
  }
}

}  // namespace

void KeyValueStore::serve(PJRT_Client_Create_Args& args) {
  args.kv_get_user_arg = args.kv_try_get_user_arg = args.kv_put_user_arg = this;
  args.kv_get_callback = [](PJRT_KeyValueGetCallback_Args* call) {
    return answer(call, [&](const KeyValueStore& store, const std::string& key) {
      hand_over(call, poll(store, key, milliseconds(call->timeout_in_ms)));
    });
  };
  args.kv_try_get_callback = [](PJRT_KeyValueTryGetCallback_Args* call) {
    return answer(call, [&](const KeyValueStore& store, const std::string& key) {
      const std::optional<std::string> value = store.try_get(key);
      if (!value) throw Error(PJRT_Error_Code_NOT_FOUND, "the store has no '" + key + "'");
      hand_over(call, *value);
    });
  };
  args.kv_put_callback = [](PJRT_KeyValuePutCallback_Args* call) {
    return answer(call, [&](const KeyValueStore& store, const std::string& key) {
      store.put(key, {call->value, call->value_size});
    });
  };
}

}  // namespace lockstep::pjrt
