#include <lockstep/torch_internals/zip_reader.h>

#include <caffe2/serialize/inline_container.h>

#include <fstream>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

/// More, and hostile, files are in tests/models/test_exported_files.py.
TEST(TorchInternalsZip, LibTorchsReaderFindsEachRecordAndItsChecksum) {
  const TemporaryFolder folder;
  const std::filesystem::path path = folder / "model.pt2";
  const std::string weights(10'000, 'w');
  {
    caffe2::serialize::PyTorchStreamWriter writer(path);
    writer.writeRecord("data/weights", weights.data(), weights.size());
    writer.writeRecord("packed", weights.data(), weights.size(), /*compress=*/true);
    writer.writeEndOfFile();
  }
  const detail::InputFile file(path);
  const detail::ZipReader zip(file);
  std::string found(zip.size_of("data/weights"), ' ');
  zip.read("data/weights", found.data());
  EXPECT_EQ(found, weights);
  EXPECT_TRUE(throws([&] { zip.read("packed", nullptr); }, {"is compressed"}));

  const auto start = static_cast<std::streamoff>(read_text(path).find(weights));
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(start).put('x');
  EXPECT_TRUE(throws([&] { zip.read("data/weights", nullptr); }, {"does not match its checksum"}));
}

}  // namespace
}  // namespace lockstep::testing
