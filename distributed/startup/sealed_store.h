#pragma once

#include <memory>

#include <lockstep/distributed/startup/rendezvous.h>
#include <lockstep/distributed/startup/secret.h>

namespace lockstep::detail {

/// A view of `store` that only those who know `secret` can read or write. A TCPStore serves anyone, yet it holds all
/// that makes a process a rank: the token for rank 0's port, Gloo's addresses and NCCL's ids.
std::shared_ptr<Store> sealed(const Store& store, const Secret& secret);

/// Throws at once on a rank that has another secret than rank 0, which would otherwise wait for the timeout.
void compare_secrets(const Store& store, const std::optional<Secret>& secret, int rank);

}  // namespace lockstep::detail
