#include <lockstep/data/image_listing.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>

#include <lockstep/core/error.h>
#include <lockstep/data/file_names.h>
#include <lockstep/data/picture_folder.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

bool is_named_as_decodable(std::string_view file) {
  const std::string extension = in_lower_case(file.substr(file.rfind('.') + 1));
  return extension == "jpg" || extension == "jpeg" || extension == "png" || extension == "webp";
}

/// torchvision orders the folders of a class by their whole paths.
void gather_by_path(const PictureFolder& folder, std::map<std::string, const PictureFolder*>& found) {
  found[folder.path] = &folder;
  for (const PictureFolder& inner : folder.folders) gather_by_path(inner, found);
}

}  // namespace

ImageListing ImageListing::walk(const fs::path& root, const std::vector<std::string>& classes) {
  const std::vector<PictureFolder> folders = list_pictures(root).folders;
  if (folders.empty())
    fail(quote(root.string()), " holds no folders. It needs one for each class, with that class's pictures");
  const bool are_given = !classes.empty();
  ImageListing listing;
  listing.classes = classes;
  if (!are_given) std::ranges::transform(folders, std::back_inserter(listing.classes), &PictureFolder::path);
  std::map<std::string, int64_t> labels;
  for (int64_t label = 0; const std::string& name : listing.classes) labels.try_emplace(name, label++);

  for (const PictureFolder& folder : folders) {
    const std::string name = folder.path;
    if (!labels.contains(name))
      fail("the folder ", quote((root / name).string()), " is not one of the ", labels.size(), " classes");
    std::map<std::string, const PictureFolder*> found;
    gather_by_path(folder, found);
    const size_t before = listing.labels.size();
    for (const auto& [path, inner] : found) {
      for (const std::string& file : inner->pictures) listing.add(path + '/' += file, labels.at(name));
    }
    if (listing.labels.size() == before && !are_given)
      fail("the folder ", quote((root / name).string()),
           " holds no .jpg, .jpeg, .png or .webp file. Add some, or remove it");
  }
  return listing;
}

void ImageListing::require_decodable_kinds(const fs::path& root) const {
  constexpr int kReaders = 16;
  const auto patience_ends = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  std::atomic<int64_t> next = 0;
  const auto look = [&] {
    std::vector<int64_t> refused;
    for (int64_t index = next++; index < std::ssize(ends_); index = next++) {
      if (is_named_as_decodable(file(index)) && std::chrono::steady_clock::now() > patience_ends) continue;
      const std::string_view kind = picture_kind_of_file(root / file(index));
      if (!kind.empty() && !has_decoder(kind)) refused.push_back(index);
    }
    return refused;
  };
  std::array<std::future<std::vector<int64_t>>, kReaders> readers;
  for (auto& reader : readers) reader = std::async(std::launch::async, look);
  std::vector<int64_t> refused;
  for (auto& reader : readers) std::ranges::copy(reader.get(), std::back_inserter(refused));
  if (refused.empty()) return;
  const fs::path first = root / file(std::ranges::min(refused));
  fail("cannot read the image ", quote(first.string()), ": it is ", picture_kind_of_file(first),
       ", not JPEG, PNG or WebP",
       refused.size() > 1 ? concat(", and ", refused.size() - 1, " more are of other kinds too") : "",
       ". Convert such files, remove them, or set skip_damaged");
}

void ImageListing::add(std::string_view file, int64_t label) {
  files_ += file;
  ends_.push_back(std::ssize(files_));
  labels.push_back(label);
}

std::string_view ImageListing::file(int64_t index) const {
  if (index < 0 || index >= std::ssize(ends_)) fail("there is no image ", index, " among ", ends_.size());
  const int64_t start = index == 0 ? 0 : ends_[index - 1];
  return std::string_view(files_).substr(start, ends_[index] - start);
}

/// Texts that each end in a 0 byte: the count of classes, their names, and each file's label and path.
std::string ImageListing::bytes() const {
  std::string all;
  const auto put = [&](std::string_view text) { (all += text) += '\0'; };
  put(std::to_string(classes.size()));
  std::ranges::for_each(classes, put);
  for (int64_t index = 0; index < std::ssize(labels); ++index) {
    put(std::to_string(labels[index]));
    put(file(index));
  }
  return all;
}

ImageListing ImageListing::from_bytes(std::string_view bytes) {
  const auto take = [&] {
    const std::string_view text = bytes.substr(0, bytes.find('\0'));
    bytes = bytes.substr(text.size() + 1);
    return text;
  };
  ImageListing listing;
  listing.classes.resize(parse_integer(take()).value());
  for (std::string& name : listing.classes) name = take();
  while (!bytes.empty()) {
    const int64_t label = parse_integer(take()).value();
    listing.add(take(), label);
  }
  return listing;
}

}  // namespace lockstep::detail
