// Tilings as XLA's partitioner spells them.
#pragma once

#include <string>

#include "graph/tiling.h"

namespace lockstep::stablehlo {

// As in "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}".
std::string sharding(const graph::Tiling* tiling);
std::string sharding_attribute(const graph::Tiling* tiling);
std::string manual_attribute(size_t results);

}  // namespace lockstep::stablehlo
