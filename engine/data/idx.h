#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <lockstep/engine/data/batch.h>

namespace lockstep {

/// Reads a file in the IDX format of the MNIST datasets, gzipped or not, whatever its name says. Over 16 GiB of data is
/// refused unread.
at::Tensor read_idx(const std::filesystem::path& path);

/// What the model expects of an MNIST-like dataset.
struct MnistShape {
  int64_t side = 28;
  int64_t classes = 10;
};

/// Reads `PART-images-idx3-ubyte` and `PART-labels-idx1-ubyte` from `folder`, where `part` is "train" or "t10k". The
/// inputs are uint8[N, 1, side, side], and the targets int64[N].
Batch read_mnist(const std::filesystem::path& folder, const std::string& part, const MnistShape& shape = {});

}  // namespace lockstep
