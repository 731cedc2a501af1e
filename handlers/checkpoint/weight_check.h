#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include <lockstep/engine/engine_base.h>

namespace lockstep::detail {

/// Looks for NaN and infinity in the weights that a checkpoint would hold: those of each tracked model, and the
/// parameters in any other tracked object's state. All of it is collective.
class WeightCheck {
 public:
  /// Call it before a checkpoint is loaded. A buffer that holds NaN now is taken to mean that.
  WeightCheck(const EngineBase& engine, const World& world);

  /// Names a weight that training has spoilt, if there is one.
  [[nodiscard]] std::optional<std::string> find_spoilt(const EngineBase& engine) const;

 private:
  World world_;
  std::map<std::string, std::set<std::string>> exempt_;  ///< For each tracked object that has weights.
};

}  // namespace lockstep::detail
