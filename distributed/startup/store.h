#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace lockstep::detail {

struct Store {
  c10::intrusive_ptr<c10d::Store> keys;
};

}  // namespace lockstep::detail
