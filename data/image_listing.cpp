#include <lockstep/data/image_listing.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// What desktops, editors and file servers leave in folders.
bool is_litter(const std::string& name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"});
  return name.starts_with('.') || std::ranges::count(kNames, name) > 0;
}

template <size_t Count>
bool has_extension(const std::string& name, const std::array<std::string_view, Count>& extensions) {
  std::string extension = name.substr(std::min(name.rfind('.'), name.size()));
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::count(extensions, extension) > 0;
}

/// torchvision's. One that cannot be decoded is an error later, so that no sample goes missing unseen.
constexpr auto kListed =
    std::to_array<std::string_view>({".jpg", ".jpeg", ".png", ".webp", ".ppm", ".bmp", ".pgm", ".tif", ".tiff"});
constexpr auto kOtherPictures = std::to_array<std::string_view>({".gif", ".heic", ".heif", ".avif", ".jfif", ".jxl"});

struct Contents {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

Contents contents_of(const fs::path& folder) try {
  Contents contents;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    std::error_code broken_link;
    if (!is_litter(name))
      (entry.is_directory(broken_link) ? contents.folders : contents.files).push_back(std::move(name));
  }
  std::ranges::sort(contents.folders);
  std::ranges::sort(contents.files);
  return contents;
} catch (const fs::filesystem_error& error) {
  fail("cannot list the folder ", quote(folder.string()), ": ", error.code().message());
}

/// The files of each folder under `root / part`. `above` holds the real places of those on the way, where links may
/// lead back.
void gather_files(const fs::path& root, const std::string& part, std::vector<fs::path> above,
                  std::map<std::string, std::vector<std::string>>& found) {
  Contents contents = contents_of(root / part);
  const fs::path place = fs::canonical(root / part);
  if (std::ranges::count(above, place) > 0) return;
  above.push_back(place);
  found[part] = std::move(contents.files);
  for (const std::string& folder : contents.folders) gather_files(root, concat(part, '/', folder), above, found);
}

}  // namespace

ImageListing ImageListing::walk(const fs::path& root, const std::vector<std::string>& classes) {
  const std::vector<std::string> folders = contents_of(root).folders;
  if (folders.empty())
    fail(quote(root.string()), " holds no folders. It needs one for each class, with that class's pictures");
  const bool are_given = !classes.empty();
  ImageListing listing;
  listing.classes = are_given ? classes : folders;
  std::map<std::string, int64_t> labels;
  for (int64_t label = 0; const std::string& name : listing.classes) labels.try_emplace(name, label++);

  int64_t others = 0;
  std::string other;
  for (const std::string& name : folders) {
    if (!labels.contains(name))
      fail("the folder ", quote((root / name).string()), " is not one of the ", labels.size(), " classes");
    std::map<std::string, std::vector<std::string>> found;
    gather_files(root, name, {fs::canonical(root)}, found);
    const size_t before = listing.labels.size();
    for (const auto& [folder, files] : found) {
      for (const std::string& file : files) {
        if (has_extension(file, kListed)) listing.add(folder + '/' += file, labels.at(name));
        if (has_extension(file, kOtherPictures) && others++ == 0) other = root / folder / file;
      }
    }
    if (listing.labels.size() == before && !are_given)
      fail("the folder ", quote((root / name).string()),
           " holds no .jpg, .jpeg, .png or .webp file. Add some, or remove it");
  }
  if (others > 0)
    log::warning("passing over ", others, " pictures that are not named as JPEG, PNG or WebP, such as ", quote(other));
  return listing;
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
