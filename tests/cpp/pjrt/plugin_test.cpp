#include <gmock/gmock.h>

#include "cpu/cpu_device.h"

namespace lockstep::pjrt {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

PJRT_Api empty_table() {
  return {.struct_size = sizeof(PJRT_Api),
          .pjrt_api_version = {.major_version = PJRT_API_MAJOR, .minor_version = PJRT_API_MINOR}};
}

TEST(Plugin, NamesAFileThatIsMissingOrIsNoPlugin) {
  EXPECT_THAT([] { Plugin::load("/no/such/plugin.so"); },
              ThrowsMessage<Error>(HasSubstr("/no/such/plugin.so")));
  EXPECT_THAT([] { Plugin::load("libm.so.6"); }, ThrowsMessage<Error>(HasSubstr("GetPjrtApi")));
}

TEST(Plugin, RefusesAnotherMajorVersion) {
  PJRT_Api api = empty_table();
  api.pjrt_api_version.major_version = 7;
  EXPECT_THAT([&] { return Plugin(&api); }, ThrowsMessage<Error>(HasSubstr("API version 7.")));
}

TEST(Plugin, ReportsAFunctionThatItLacks) {
  const PJRT_Api api = empty_table();
  EXPECT_THAT([&] { Client::create(Plugin(&api), {}); },
              ThrowsMessage<Error>(HasSubstr("lacks a function")));
}

TEST(Client, TurnsACompileErrorIntoAnException) {
  EXPECT_THROW(testing::cpu_platform().client().compile("this is not MLIR", {}, {}), Error);
}

}  // namespace
}  // namespace lockstep::pjrt
