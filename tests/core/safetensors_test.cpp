#include <lockstep/formats/safetensors.h>

#include <array>
#include <bit>
#include <random>

#include <ATen/ops/zeros.h>

#include <lockstep/core/file.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/state_dict.h>
#include <lockstep/formats/weights.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

std::string with_length(const std::string& header, uint64_t length) {
  const auto bytes = std::bit_cast<std::array<char, 8>>(length);
  return std::string(bytes.begin(), bytes.end()) + header;
}

std::string file_of(const std::string& header, size_t data_bytes) {
  return with_length(header, header.size()) + std::string(data_bytes, '\1');
}

Safetensors random_contents(std::mt19937_64& random) {
  constexpr std::array kTypes{at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kLong,
                              at::kInt,    at::kShort, at::kChar, at::kBool};
  const std::array<std::string, 5> names{"w", "a.b", "\"quoted\"\\", "\n", "größe/../∑"};
  Safetensors contents;
  for (uint64_t i = random() % 5; i > 0; --i) {
    std::vector<int64_t> shape(random() % 4);
    for (int64_t& length : shape) length = static_cast<int64_t>(random() % 4);
    const at::Tensor tensor = seeded(shape, random()).mul(100).to(kTypes[random() % kTypes.size()]);
    contents.tensors[names[random() % names.size()]] =
        shape.size() > 1 && random() % 2 == 0 ? tensor.transpose(0, 1) : tensor;
  }
  if (random() % 2 == 0) contents.metadata[names[random() % names.size()]] = names[random() % names.size()];
  return contents;
}

std::string damaged(std::string bytes, std::mt19937_64& random) {
  const size_t place = random() % bytes.size();
  const std::string characters = "0123456789-[]{},:\"e.";
  const uint64_t kind = random() % 4;
  if (kind == 0) bytes.resize(place);
  if (kind == 1) bytes[place] = static_cast<char>(bytes[place] ^ (1U << random() % 8));
  if (kind == 2) bytes[place] = characters[random() % characters.size()];
  if (kind == 3) bytes.insert(place, random() % 30 + 1, characters[random() % characters.size()]);
  return bytes;
}

TEST(Safetensors, RandomContentsComeBackExactly) {
  std::mt19937_64 random(1);
  const TemporaryFolder folder;
  for (int round = 0; round < 60; ++round) {
    const Safetensors saved = random_contents(random);
    save_safetensors(folder / "new/file.safetensors", saved);
    const Safetensors loaded = load_safetensors(folder / "new/file.safetensors");
    EXPECT_EQ(loaded.metadata, saved.metadata);
    ASSERT_EQ(loaded.tensors.size(), saved.tensors.size());
    for (const auto& [name, tensor] : saved.tensors) EXPECT_TRUE(close(loaded.tensors.at(name), tensor));
  }
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "new"), {}), 1);
}

TEST(Safetensors, RandomDamageIsRefusedOrStaysWithinTheFile) {
  std::mt19937_64 random(2);
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    const std::string bytes = damaged(detail::EncodedSafetensors(random_contents(random)).bytes(), random);
    try {
      size_t total = 0;
      for (const auto& [name, tensor] : detail::decode_safetensors(bytes).tensors) total += tensor.nbytes();
      EXPECT_LT(total, bytes.size());
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 3000);
}

TEST(Safetensors, FilesThatLieAreRefusedWithTheReason) {
  const auto entry = [](const std::string& shape, const std::string& offsets, const std::string& type = "F32") {
    return R"({"dtype":")" + type + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
  };
  const auto one = [&](const auto&... fields) { return R"({"w":)" + entry(fields...) + "}"; };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "only 0 bytes"},
      {with_length("{}", UINT64_MAX), "past the limit"},
      {with_length("{}", 3), "cut short"},
      {"PK\3\4 and more", "torch.save"},
      {"version https://git-lfs", "Git LFS"},
      {file_of("[]", 0), "not a JSON object"},
      {file_of("{", 0), "malformed"},
      {file_of(std::string(100000, '['), 0), "nests deeper"},
      {file_of(one("[1099511627776]", "[0,4398046511104]"), 4), "cut short"},
      {file_of(one("[4611686018427387904,4]", "[0,0]"), 0), "impossibly large"},
      {file_of(one("[0,4611686018427387904,4611686018427387904]", "[0,0]"), 0), "impossibly large"},
      {file_of(one("[-1]", "[0,4]"), 4), "no valid shape"},
      {file_of(one("[2]", "[0,4]"), 4), "takes 8 bytes"},
      {file_of(one("[1]", "[4,8]"), 8), "starts at 4"},
      {file_of(one("[1]", "[0,4]"), 5), "5 follow"},
      {file_of(one("[1]", "[0,4]", "F31"), 4), "'F31'"},
      {file_of(R"({"a":)" + entry("[1]", "[0,4]") + R"(,"b":)" + entry("[1]", "[0,4]") + "}", 4), "starts at 0"},
      {file_of(R"({"a":)" + entry("[1]", "[0,4]") + R"(,"a":)" + entry("[1]", "[0,4]") + "}", 4), "twice"},
      {file_of(R"({"__metadata__":{"a":1}})", 0), "metadata"},
  };
  const TemporaryFolder folder;
  for (const auto& [bytes, reason] : cases) {
    write_file(folder / "bad.safetensors", bytes);
    EXPECT_TRUE(throws([&] { load_safetensors(folder / "bad.safetensors"); }, {"bad.safetensors", reason}));
  }
  EXPECT_TRUE(throws([&] { load_safetensors(folder / "absent"); }, {"absent", "No such file"}));
  EXPECT_TRUE(throws([&] { load_safetensors(folder.path()); }, {"not a regular file"}));
}

TEST(Safetensors, AFailedSaveLeavesTheOldFile) {
  const TemporaryFolder folder;
  write_file(folder / "file", "old");
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "file", {.tensors = {{"w", at::zeros({2}).to_sparse()}}}); },
                     {"'w'", "dense"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "file", {.tensors = {{"\xff", at::zeros({2})}}}); }, {"UTF-8"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "file/inside", {}); }, {"cannot create the folder"}));
  EXPECT_EQ(read_text(folder / "file"), "old");
}

const detail::Manifest kManifest{.written_by = "0.1.0",
                                 .iteration = 14,
                                 .epoch = 2,
                                 .world_size = 3,
                                 .score = 0.1 + 0.2,
                                 .parts = {{"model", {.files = {{123, 4000000000}}}},
                                           {"optimizer", {detail::PartKind::Sharded, {{1, 2}, {3, 4}, {5, 6}}}},
                                           {"Accuracy.top-1", {.files = {{0, 0}}}}}};

TEST(Manifest, RandomDamageIsRefusedOrChangesNothing) {
  const std::string text = detail::encode_manifest(kManifest);
  EXPECT_EQ(detail::decode_manifest(text), kManifest);
  std::mt19937_64 random(3);
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    try {
      EXPECT_EQ(detail::decode_manifest(damaged(text, random)), kManifest);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 4500);
}

TEST(Manifest, RefusesNewerFormatsStrayPathsAndHugeFiles) {
  detail::Manifest newer = kManifest;
  newer.format = detail::kCheckpointFormat + 1;
  newer.written_by = "9.0.0";
  EXPECT_THROW(detail::decode_manifest(detail::encode_manifest(newer)), detail::NewerFormatError);
  EXPECT_TRUE(throws([&] { detail::decode_manifest(detail::encode_manifest(newer)); },
                     {detail::concat("format ", newer.format), "9.0.0"}));
  EXPECT_TRUE(
      throws([] { detail::decode_manifest(detail::encode_manifest({.parts = {{"../outside", {.files = {{}}}}}})); },
             {"'../outside'"}));

  const TemporaryFolder folder;
  write_file(folder / "manifest.json", std::string(detail::kMaxManifestBytes + 1, ' '));
  EXPECT_TRUE(throws([&] { detail::read_manifest(folder.path()); }, {"past the limit"}));
}

TEST(StateDict, KeepsNumbersExactlyAndNamesWhatIsWrong) {
  StateDict inner;
  inner.set("count", INT64_MAX);
  inner.set("rate", 0.1);
  inner.set("best", -std::numeric_limits<double>::infinity());
  inner.set("note", "a \"text\"\n");
  StateDict outer;
  outer.set("part", inner);
  outer.set("parted", true);

  const auto loaded = StateDict(detail::decode_safetensors(detail::EncodedSafetensors(outer.contents()).bytes()))
                          .get<StateDict>("part");
  EXPECT_EQ(loaded.contents().tensors.size(), 3U);
  EXPECT_EQ(loaded.get<int64_t>("count"), INT64_MAX);
  EXPECT_EQ(loaded.get<double>("rate"), 0.1);
  EXPECT_EQ(loaded.get<double>("best"), -std::numeric_limits<double>::infinity());
  EXPECT_EQ(loaded.get<std::string>("note"), "a \"text\"\n");
  EXPECT_TRUE(throws([&] { std::ignore = loaded.get<int>("rate"); }, {"'rate' is float64[], but should be int64[]"}));
  EXPECT_TRUE(throws([&] { std::ignore = loaded.get<int>("other"); }, {"'other' is missing"}));
}

TEST(Safetensors, ReadsEveryEightBitFloat) {
  for (const auto& [code, type] : {std::pair("F8_E8M0", at::kFloat8_e8m0fnu),
                                   {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                   {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz}}) {
    const std::string header = detail::concat(R"({"w":{"dtype":")", code, R"(","shape":[2],"data_offsets":[0,2]}})");
    EXPECT_EQ(detail::decode_safetensors(file_of(header, 2)).tensors.at("w").scalar_type(), type);
  }
}

}  // namespace
}  // namespace lockstep::testing
