#pragma once

#include <string>
#include <vector>

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// Throws if the JSON is no sound graph. Each distinct thing that this build cannot run is added to `problems` instead,
/// and the graph must then not be run. `home` is the device that the model was on when it was exported.
Graph read_graph(const Json& json, c10::DeviceType home, std::vector<std::string>& problems);

}  // namespace lockstep::detail::exported
