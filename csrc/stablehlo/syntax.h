// How StableHLO spells each type and each node.
#pragma once

#include <string>

#include "graph/function.h"

namespace lockstep::stablehlo {

struct Syntax {
  std::string op;
  std::string attributes;
  graph::Function region;
};

Syntax syntax(const graph::Node& node);
std::string type(graph::Shape shape);

template <class Items, class Print>
std::string listed(const Items& items, Print print) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + print(item);
  return text;
}

}  // namespace lockstep::stablehlo
