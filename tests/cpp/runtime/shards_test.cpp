#include "runtime/shards.h"

#include <gmock/gmock.h>

#include "pjrt/protobuf.h"
#include "runtime/partitioning.h"
#include "runtime/target.h"
#include "stablehlo/sharding.h"

namespace lockstep::runtime {
namespace {

using graph::DType;
using graph::Tiling;
using ::testing::ElementsAre;

// The CPU's plugin connects no processes, so its devices here stand for the second half of four.
TEST(Shards, AProcessUploadsOnlyTheTilesOfItsOwnDevices) {
  const Settings settings{.plugin_path = CPU_PLUGIN,
                          .client_options = {{"cpu_device_count", int64_t{2}}},
                          .partitions = true};
  const Platform platform(open_client(settings), settings);
  Target target(platform, 0);
  for (Target::Member& member : target.members) member.rank += 2;
  const std::vector<int32_t> whole{1, 2, 3, 4, 5, 6, 7};
  const Shards shards = Shards::cut(target, {DType::kI32, {7}}, Tiling::of({{4, {0, 1, 2, 3}}}, 4),
                                    std::as_bytes(std::span(whole)).data());
  std::vector<int32_t> tiles(4);
  for (size_t i = 0; i < 2; ++i)
    shards.buffers.at(i).download(std::as_writable_bytes(std::span(tiles).subspan(2 * i, 2)));
  EXPECT_THAT(tiles, ElementsAre(5, 6, 7, 0));
  std::vector<std::byte> room(7 * sizeof(int32_t));
  EXPECT_THROW(shards.join(room.data()), std::logic_error);
}

TEST(Partitioning, ReadsDevicesThatAreGivenAsATransposedCount) {
  using pjrt::protobuf::field;
  const std::string sharding = field(1, 3) + field(3, 2) + field(3, 3) + field(9, 3) + field(9, 2) +
                               field(10, 1) + field(10, 0);
  const std::array outputs{graph::Shape(DType::kF32, {4, 6})};
  const Partitioning found = Partitioning::read(field(1, field(12, sharding)), outputs, 6);
  EXPECT_EQ(stablehlo::sharding(found.outputs.at(0)), "{devices=[2,3]0,2,4,1,3,5}");
}

}  // namespace
}  // namespace lockstep::runtime
