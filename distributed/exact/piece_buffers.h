#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/world.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

class ModuleAccess;
class Step;

/// Keeps the pieces of one batch from seeing what another did to a model's buffers, such as batch-norm statistics. One
/// that changes its shape, as a cache does, is left alone.
class PieceBuffers {
 public:
  /// Makes the later ones look after a wrapped model, for as long as that lives.
  static void add_model(const std::shared_ptr<Step>& step, const std::shared_ptr<ModuleAccess>& module);

  /// Copies the buffers of the models of `group`.
  explicit PieceBuffers(const void* group);

  /// Puts those values back.
  void rewind(bool keeps_changes);

  /// Gives every rank the changes that rank 0 has kept. A collective.
  void adopt_changes() const;

 private:
  struct Model {
    World world;
    std::shared_ptr<ModuleAccess> module;
    TensorMap first;
    TensorMap changed = {};
  };

  std::vector<Model> models_;
};

}  // namespace lockstep::detail
