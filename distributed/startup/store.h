#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <lockstep/distributed/startup/secret.h>

namespace lockstep::detail {

struct Store {
  c10::intrusive_ptr<c10d::Store> keys;

  /// If the store is sealed. With it, ranks that connect to each other can prove who they are.
  std::optional<Secret> secret;
};

}  // namespace lockstep::detail
