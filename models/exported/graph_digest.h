#pragma once

#include <string>

#include <lockstep/models/exported/program.h>

namespace lockstep::detail::exported {

/// A checksum of what a program computes, as it was read and with its tensors: the operators that lead to its outputs
/// or that write, their arguments, and the held tensors that no checkpoint has. It leaves out what differs between two
/// exports of one model: weights, paths, the names and order of nodes, assertions, example sizes and the device.
std::string graph_digest(const Program& program);

}  // namespace lockstep::detail::exported
