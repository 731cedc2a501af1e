#pragma once

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Whether it is a mean cross entropy without class weights or smoothing.
bool is_plain_mean_cross_entropy(const Node& node);

}  // namespace lockstep::detail::exported
