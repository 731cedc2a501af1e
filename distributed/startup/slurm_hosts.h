#pragma once

#include <string>
#include <string_view>

namespace lockstep::detail {

/// The first host of a Slurm node list, such as `gpu-008` for `gpu-[008-010],other`.
std::string first_slurm_host(std::string_view node_list);

}  // namespace lockstep::detail
