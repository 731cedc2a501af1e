#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace lockstep::jobs {

/// Where a run keeps its files.
struct RunFolder {
  std::filesystem::path root;

  [[nodiscard]] std::filesystem::path job() const { return root / "job.yaml"; }
  [[nodiscard]] std::filesystem::path prepared() const { return root / "prepared"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return root / "checkpoints"; }
  [[nodiscard]] std::filesystem::path model() const { return root / "model"; }
  [[nodiscard]] std::filesystem::path report() const { return root / "report.html"; }

  /// Where a merged model keeps the adapter that it was made from.
  [[nodiscard]] std::filesystem::path merged_adapter() const { return model() / "adapter"; }

  /// It is written after the model.
  [[nodiscard]] std::filesystem::path summary() const { return root / "summary.json"; }
};

/// Has `fill` write into an empty folder, which takes the place of `folder` only when it is whole and on the disk.
void replace_folder(const std::filesystem::path& folder, const std::function<void(const std::filesystem::path&)>& fill);

/// As short as it can be from the current folder.
std::string shown_path(const std::filesystem::path& path);

}  // namespace lockstep::jobs
