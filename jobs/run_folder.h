#pragma once

#include <filesystem>

namespace lockstep::jobs {

/// Where a run keeps its files.
struct RunFolder {
  std::filesystem::path root;

  [[nodiscard]] std::filesystem::path job() const { return root / "job.yaml"; }
  [[nodiscard]] std::filesystem::path prepared() const { return root / "prepared"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return root / "checkpoints"; }
  [[nodiscard]] std::filesystem::path model() const { return root / "model"; }
  [[nodiscard]] std::filesystem::path weights() const { return model() / "model.safetensors"; }
  [[nodiscard]] std::filesystem::path report() const { return root / "report.html"; }

  /// It is written last.
  [[nodiscard]] std::filesystem::path summary() const { return root / "summary.json"; }
};

}  // namespace lockstep::jobs
