#include <lockstep/jobs/tasks/images/picture_set.h>

#include <fstream>
#include <sstream>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

namespace lockstep::jobs {

std::string PictureSet::bytes_of(const Picture& picture) const {
  constexpr uint64_t kMostBytes = uint64_t{1} << 30U;
  if (picture.holder.empty()) return read_file(path_of(picture), kMostBytes);
  const std::filesystem::path holder = (picture.is_in_store ? store : root) / picture.holder;
  std::string bytes(picture.size, '\0');
  if (!std::ifstream(holder, std::ios::binary).seekg(picture.offset).read(bytes.data(), picture.size))
    throw Error("cannot read ", quote(path_of(picture)), ": ", quote(holder.string()), " is gone, or has changed");
  return bytes;
}

std::vector<int64_t> PictureSet::class_sizes() const {
  std::vector<int64_t> sizes(classes.size());
  for (const Picture& picture : pictures) ++sizes.at(picture.label);
  return sizes;
}

// A name may hold any byte but 0, so that ends each.
void save_pictures(const std::vector<Picture>& pictures, const std::filesystem::path& file) {
  std::ostringstream list;
  list << pictures.size() << '\n';
  for (const Picture& picture : pictures) {
    list << picture.label << ' ' << picture.is_in_store << ' ' << picture.offset << ' ' << picture.size << ' '
         << picture.name << '\0' << picture.holder << '\0' << '\n';
  }
  write_file(file, list.view());
}

std::vector<Picture> load_pictures(const std::filesystem::path& file) {
  std::ifstream list(file, std::ios::binary);
  size_t count = 0;
  list >> count;
  std::vector<Picture> pictures;
  while (list.good() && pictures.size() < count) {
    Picture& picture = pictures.emplace_back();
    (list >> picture.label >> picture.is_in_store >> picture.offset >> picture.size).ignore();
    std::getline(std::getline(list, picture.name, '\0'), picture.holder, '\0');
  }
  if (!list.good()) throw Error("the list of pictures ", quote(file.string()), " is gone or damaged. Prepare it anew");
  return pictures;
}

}  // namespace lockstep::jobs
