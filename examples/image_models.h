#pragma once

#include <string>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <lockstep/engine/data/dataset.h>
#include <lockstep/engine/data/idx.h>

/// "mlp" or "cnn", for 28 by 28 images of 10 classes. `width` is that of the mlp's hidden layers.
inline torch::nn::Sequential image_model(const std::string& name, int64_t width = 512) {
  using namespace torch::nn;
  // Braces evaluate their arguments in order, so the weights are drawn as Python draws them.
  if (name == "mlp")
    return Sequential{Flatten(), Linear(784, width), ReLU(), Linear(width, width), ReLU(), Linear(width, 10)};
  const auto convolution = [](int in, int out) { return Conv2d(Conv2dOptions(in, out, 3).padding(1)); };
  return Sequential{convolution(1, 32), ReLU(), MaxPool2d(2),   convolution(32, 64), ReLU(), MaxPool2d(2), Flatten(),
                    Linear(3136, 128),  ReLU(), Linear(128, 10)};
}

/// The "train" or "t10k" images, normalised by the mean and deviation of Fashion-MNIST's training set.
inline lockstep::TensorDataset fashion_mnist(const std::filesystem::path& folder, const std::string& part) {
  const auto [images, labels] = lockstep::read_mnist(folder, part);
  return lockstep::TensorDataset(images.to(torch::kFloat).div_(255).sub_(0.2860).div_(0.3530), labels);
}
