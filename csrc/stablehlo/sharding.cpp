#include "stablehlo/sharding.h"

#include <algorithm>
#include <utility>

namespace lockstep::stablehlo {

std::string sharding(const graph::Tiling* tiling) {
  if (is_manual(tiling)) return "{manual}";
  if (is_whole(tiling)) return "{replicated}";
  const graph::Split tiles = tiling->tiles();
  graph::Ints devices = graph::range(0, tiling->devices);
  std::ranges::sort(devices, {},
                    [&](int64_t device) { return std::pair(tiles.parts[device], device); });
  graph::Ints counts;
  for (const graph::Split& split : tiling->splits) counts.push_back(split.count);
  const int64_t copies = tiling->devices / tiles.count;
  if (copies > 1) counts.push_back(copies);
  return "{devices=[" + graph::join(counts, ",") + "]" + graph::join(devices, ",") +
         (copies > 1 ? " last_tile_dim_replicate}" : "}");
}

std::string sharding_attribute(const graph::Tiling* tiling) {
  return "mhlo.sharding = \"" + sharding(tiling) + "\"";
}

std::string manual_attribute(size_t results) {
  std::string all = "{manual}";
  for (size_t i = 1; i < results; ++i) all += ", {manual}";
  return "mhlo.sharding = \"" + (results > 1 ? "{" + all + "}" : all) + "\"";
}

}  // namespace lockstep::stablehlo
