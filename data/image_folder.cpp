#include <lockstep/data/image_folder.h>

#include <mutex>
#include <set>

#include <lockstep/core/digest.h>
#include <lockstep/core/log.h>
#include <lockstep/data/image_listing.h>

namespace lockstep {

using detail::ImageListing;

struct ImageFolder::Shared {
  std::filesystem::path root;
  ImageListing listing;

  std::mutex mutex;
  std::set<int64_t> skipped;
};

ImageFolder::ImageFolder(const std::filesystem::path& root, ImageFolderOptions options)
    : shared_(new Shared{root, ImageListing::walk(root, options.classes)}), options_(std::move(options)) {
  if (!options_.skip_damaged) shared_->listing.require_decodable_kinds(root);
}

ImageFolder::ImageFolder(const std::filesystem::path& root, ImageFolderOptions options, bool walks,
                         const std::function<std::string(const std::string&)>& broadcast)
    : shared_(new Shared{root}), options_(std::move(options)) {
  if (walks) shared_->listing = ImageListing::walk(root, options_.classes);
  if (walks && !options_.skip_damaged) shared_->listing.require_decodable_kinds(root);
  const std::string bytes = broadcast(walks ? shared_->listing.bytes() : "");
  if (!walks) shared_->listing = ImageListing::from_bytes(bytes);
}

ImageFolder::ImageFolder(const std::vector<std::filesystem::path>& files, const std::vector<int64_t>& labels,
                         ImageFolderOptions options)
    : shared_(new Shared), options_(std::move(options)) {
  if (files.size() != labels.size())
    detail::fail("ImageFolder has ", files.size(), " files, but ", labels.size(), " labels");
  shared_->listing.classes = options_.classes;
  for (size_t index = 0; index < files.size(); ++index) shared_->listing.add(files[index].native(), labels[index]);
  if (!options_.skip_damaged) shared_->listing.require_decodable_kinds({});
}

ImageFolder ImageFolder::with_transforms(std::vector<Transform> transforms) const {
  ImageFolder copy = *this;
  copy.options_.transforms = std::move(transforms);
  return copy;
}

ImageSample ImageFolder::get(int64_t index, SampleRandom& random) const try {
  return {apply_transforms(options_.transforms, Image::open(file(index), options_.image), random), labels()[index]};
} catch (const ImageError& error) {
  if (!options_.skip_damaged) detail::fail(error.what(), ". Remove it, or set skip_damaged");
  const std::scoped_lock lock(shared_->mutex);
  if (shared_->skipped.insert(index).second) log::warning("skipping a sample: ", error.what());
  throw SkipSample(error.what());
} catch (const SkipSample&) {
  throw;
} catch (const Error& error) {
  detail::fail(quote(file(index).string()), ": ", error.what());
}

const std::vector<std::string>& ImageFolder::classes() const {
  return shared_->listing.classes;
}

const std::vector<int64_t>& ImageFolder::labels() const {
  return shared_->listing.labels;
}

std::filesystem::path ImageFolder::file(int64_t index) const {
  return shared_->root / shared_->listing.file(index);
}

std::string ImageFolder::identity() const {
  constexpr int64_t kMostFiles = 32;
  Digest digest;
  for (const int64_t label : labels()) digest.add(label);
  for (int64_t index = 0; index < size(); index += size() / kMostFiles + 1) digest.add_file(file(index));
  return digest.text();
}

std::vector<int64_t> ImageFolder::skipped() const {
  const std::scoped_lock lock(shared_->mutex);
  return {shared_->skipped.begin(), shared_->skipped.end()};
}

}  // namespace lockstep
