#include <lockstep/jobs/tasks/images/picture_samples.h>

#include <algorithm>

#include <ATen/Parallel.h>

#include <lockstep/core/digest.h>
#include <lockstep/data/normalize.h>
#include <lockstep/jobs/tasks/images/inspection.h>

namespace lockstep::jobs {
namespace {

struct LabelledPictures {
  std::shared_ptr<const PictureSet> set;
  std::vector<Transform> transforms;
  ImageOptions options;

  [[nodiscard]] int64_t size() const { return std::ssize(set->pictures); }

  [[nodiscard]] Image open(int64_t index, const ImageOptions& how) const {
    const Picture& picture = set->pictures.at(index);
    return Image::from_bytes(set->bytes_of(picture), set->path_of(picture), how);
  }

  [[nodiscard]] ImageSample get(int64_t index, SampleRandom& random) const {
    return {apply_transforms(transforms, open(index, options), random), set->pictures[index].label};
  }

  [[nodiscard]] std::string identity() const {
    constexpr int64_t kMostRead = 8;
    Digest digest;
    for (const Picture& picture : set->pictures) digest.add(picture.label);
    for (int64_t index = 0; index < size(); index += size() / kMostRead + 1)
      digest.add(set->bytes_of(set->pictures[index]));
    return digest.text();
  }
};

struct UnlabelledPictures : LabelledPictures {
  [[nodiscard]] at::Tensor get(int64_t index, SampleRandom& random) const {
    return LabelledPictures::get(index, random).image;
  }
};

class PictureSamples final : public Samples {
 public:
  PictureSamples(PictureSet set, const Preprocessing& steps, std::vector<Transform> transforms, bool decode_scaled)
      : dataset_{std::make_shared<PictureSet>(std::move(set)),
                 std::move(transforms),
                 {.channels = steps.channels, .decode_scaled = decode_scaled}},
        normalize_(steps.mean, steps.std) {}

  [[nodiscard]] int64_t size() const override { return dataset_.size(); }

  [[nodiscard]] DataLoader<Batch> loader(const World& world, DataLoaderOptions options) const override {
    // A rank with one core gains nothing from a worker, and one with a GPU has its cores to spare.
    constexpr int kMostWorkers = 8;
    options.workers = std::min(world.device().is_cpu() ? at::get_num_threads() / 2 : usable_cores(), kMostWorkers);
    options.on_device = normalize_;
    if (dataset_.set->classes.empty()) return {world, UnlabelledPictures{dataset_}, options};
    return {world, dataset_, options};
  }

  [[nodiscard]] std::string name(int64_t index) const override {
    return dataset_.set->root.filename() / dataset_.set->pictures.at(index).name;
  }

  [[nodiscard]] Exhibit exhibit(int64_t index) const override {
    constexpr int64_t kLongerSide = 160;
    Image image = dataset_.open(index, {.decode_scaled = true});
    const int64_t longer = std::max({image.height(), image.width(), kLongerSide});
    const auto shrunk = [&](int64_t side) { return std::max<int64_t>(side * kLongerSide / longer, 1); };
    image.resize(shrunk(image.height()), shrunk(image.width()));
    return {.picture = image.pixels()};
  }

 private:
  LabelledPictures dataset_;
  Normalize normalize_;
};

}  // namespace

std::unique_ptr<Samples> training_samples(PictureSet set, const Preprocessing& preprocessing, const Job& job) {
  return std::make_unique<PictureSamples>(std::move(set), preprocessing, training_transforms(preprocessing, job),
                                          /*decode_scaled=*/true);
}

std::unique_ptr<Samples> plain_samples(PictureSet set, const Preprocessing& preprocessing) {
  return std::make_unique<PictureSamples>(std::move(set), preprocessing, validation_transforms(preprocessing),
                                          /*decode_scaled=*/false);
}

}  // namespace lockstep::jobs
