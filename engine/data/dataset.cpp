#include <lockstep/engine/data/dataset.h>

#include <set>

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <lockstep/core/digest.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/engine/data/data_identity.h>

namespace lockstep {

using detail::describe;

TensorDataset::TensorDataset(at::Tensor inputs, at::Tensor targets) : all_{std::move(inputs), std::move(targets)} {
  check();
}

void TensorDataset::check() {
  std::vector<std::string> shapes;
  std::set<int64_t> rows;
  all_.for_each_tensor([&](const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    shapes.push_back(describe(tensor));
    rows.insert(tensor.dim() > 0 ? tensor.size(0) : -1);
  });
  if (all_.arguments().empty() || rows.size() != 1 || rows.contains(-1)) {
    detail::fail("TensorDataset needs a row for each sample in the inputs and in any targets, but they are ",
                 all_.arguments().empty() ? "missing" : detail::join(shapes, " and "));
  }
}

Batch TensorDataset::fetch(const BatchRequest& request) const {
  const at::Tensor indices = at::tensor(request.indices, at::kLong);
  Batch batch = all_;
  batch.for_each_tensor([&](at::Tensor& tensor) {
    if (tensor.defined()) tensor = tensor.index_select(0, upload(indices, tensor.device()));
  });
  return batch;
}

std::string TensorDataset::identity() const {
  Digest digest;
  Batch all = all_;
  detail::add_batch_to(digest, all);
  return digest.text();
}

void detail::ImageStack::push_back(const ImageSample& sample) {
  const at::Tensor& image = sample.image;
  if (!image.defined() || image.dim() != 3) fail("an image must be [channels, height, width], not ", describe(image));
  if (empty()) {
    images_ = image.new_empty({capacity_, image.size(1), image.size(2), image.size(0)}).permute({0, 3, 1, 2});
    labels_ = at::empty({capacity_}, at::kLong);
  }
  const at::Tensor place = images_[count_];
  if (image.sizes() != place.sizes() || image.scalar_type() != place.scalar_type()) {
    fail("images of ", describe(place), " and ", describe(image),
         " cannot be stacked. End the transforms with one that fixes the size, such as CenterCrop");
  }
  place.copy_(image);
  labels_.data_ptr<int64_t>()[count_++] = sample.label;
}

Batch detail::ImageStack::batch() const {
  return empty() ? Batch() : Batch{images_.narrow(0, 0, count_), labels_.narrow(0, 0, count_)};
}

Batch detail::DefaultCollate::operator()(std::vector<ImageSample>&& samples) const {
  ImageStack images;
  images.reserve(samples.size());
  for (const ImageSample& sample : samples) images.push_back(sample);
  return images.batch();
}

}  // namespace lockstep
