#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/data/picture_folder.h>
#include <lockstep/data/sample.h>
#include <lockstep/data/transforms.h>

namespace lockstep {

struct ImageFolderOptions {
  std::vector<Transform> transforms;
  ImageOptions image;

  /// Leaves out a file that cannot be read, with a warning, where it would be an error.
  bool skip_damaged = false;

  /// The classes' names, in the order of their labels. Give a validation set those of the training set, since it may
  /// lack some.
  std::vector<std::string> classes;
};

/// A dataset of pictures and their labels. Copies share the list of files.
class ImageFolder {
 public:
  /// `root` holds a folder for each class. Classes and files are in torchvision's order, without what is hidden or what
  /// desktops leave behind. Pictures under other names than torchvision knows count too. It throws if one is of a kind
  /// that cannot be read, such as BMP.
  explicit ImageFolder(const std::filesystem::path& root, ImageFolderOptions options = {});

  /// The same, where only rank 0 of the World walks the folder. A collective.
  template <class Ranks>
    requires requires(const Ranks& world) { world.broadcast(std::string_view()); }
  ImageFolder(const Ranks& world, const std::filesystem::path& root, ImageFolderOptions options = {})
      : ImageFolder(root, std::move(options), world.rank() == 0, [&](const std::string& bytes) {
          return world.labelled("ImageFolder's listing").broadcast(bytes);
        }) {}

  ImageFolder(const std::vector<std::filesystem::path>& files, const std::vector<int64_t>& labels,
              ImageFolderOptions options = {});

  /// The same files, as a validation part needs them.
  [[nodiscard]] ImageFolder with_transforms(std::vector<Transform> transforms) const;

  [[nodiscard]] int64_t size() const { return std::ssize(labels()); }
  [[nodiscard]] ImageSample get(int64_t index, SampleRandom& random) const;

  [[nodiscard]] const std::vector<std::string>& classes() const;
  [[nodiscard]] const std::vector<int64_t>& labels() const;
  [[nodiscard]] std::filesystem::path file(int64_t index) const;

  /// A Digest of all labels and of some files, wherever they lie.
  [[nodiscard]] std::string identity() const;

  /// The indices of the files that this process has left out so far, each once.
  [[nodiscard]] std::vector<int64_t> skipped() const;

 private:
  struct Shared;

  ImageFolder(const std::filesystem::path& root, ImageFolderOptions options, bool walks,
              const std::function<std::string(const std::string&)>& broadcast);

  std::shared_ptr<Shared> shared_;
  ImageFolderOptions options_;
};

}  // namespace lockstep
