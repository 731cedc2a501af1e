// For the tests in tests/data. It reads shards under an engine, or answers requests: a line of JSON each, to which it
// replies with another, and then any tensor's bytes.

#include <fstream>
#include <iostream>

#include <ATen/ops/scalar_tensor.h>
#include <nlohmann/json.hpp>

#include <lockstep/core/tensor_text.h>
#include <lockstep/formats/json.h>
#include <lockstep/lockstep.h>

namespace {

using namespace lockstep;
using nlohmann::json;

Interval interval_of(const json& pair) {
  return {pair.at(0), pair.at(1)};
}

Transform transform_of(const json& it) {
  const std::string name = it.at(0);
  const auto size = [&] { return ImageSize(it.at(1), it.at(2)); };
  if (name == "resize") return Resize{it.at(1), it.at(2)};
  if (name == "resize_to") return ResizeTo{size(), it.at(3)};
  if (name == "center_crop") return CenterCrop{size()};
  if (name == "random_crop") return RandomCrop{size(), it.at(3)};
  if (name == "random_resized_crop") return RandomResizedCrop{size()};
  if (name == "horizontal_flip") return RandomHorizontalFlip{it.at(1)};
  if (name == "vertical_flip") return RandomVerticalFlip{it.at(1)};
  if (name == "erase") return RandomErasing{.probability = 1, .fill = it.at(1)};
  if (name == "jitter")
    return ColorJitter{interval_of(it.at(1)), interval_of(it.at(2)), interval_of(it.at(3)), interval_of(it.at(4))};
  if (name == "skip") return [](Image&, SampleRandom&) { throw SkipSample("unwanted"); };
  if (name == "normalize")
    return [](Image& image, SampleRandom&) { image = Image(Normalize()(image.pixels().unsqueeze(0))[0]); };
  return [it](Image& image, SampleRandom&) { image.crop({it.at(1), it.at(2), it.at(3), it.at(4)}); };
}

at::Tensor image_for(const json& request) {
  const std::map<std::string, at::ScalarType> types{
      {"uint8", at::kByte}, {"uint16", at::kUInt16}, {"float32", at::kFloat}};
  const ImageOptions options{.channels = request.value("channels", 3),
                             .type = types.at(request.value("type", "uint8")),
                             .background = request.value<uint8_t>("background", 255),
                             .upright = request.value("upright", true),
                             .max_pixels = request.value("max_pixels", ImageOptions().max_pixels),
                             .decode_scaled = request.value("decode_scaled", false),
                             .mask = request.value("mask", false)};
  const std::string file = request.at("image");
  if (!request.contains("transforms")) return read_image(file, options);
  std::vector<Transform> transforms;
  for (const json& each : request.at("transforms")) transforms.push_back(transform_of(each));
  SampleRandom random(request.value("seed", 0));
  return apply_transforms(transforms, Image::open(file, options), random);
}

json listing_for(const World& world, const json& request) {
  const ImageFolder folder(
      world, request.at("folder").get<std::string>(),
      {.skip_damaged = request.value("skip_damaged", false), .classes = request.value("classes", json::array())});
  json reply{{"classes", folder.classes()}, {"size", folder.size()}};
  for (int64_t index = 0; index < std::min<int64_t>(folder.size(), 10'000); ++index)
    reply["samples"].push_back({folder.file(index).string(), folder.labels()[index]});
  if (request.contains("then_remove")) std::filesystem::remove_all(request.at("then_remove").get<std::string>());
  if (request.contains("transform")) {
    const DataLoader loader(world, folder.with_transforms({transform_of(request.at("transform"))}),
                            {.global_batch_size = 1});
    static_cast<void>(loader.pass(0).begin());
  }
  return reply;
}

void answer(const World& world, const json& request) {
  json reply = json::object();
  at::Tensor tensor;
  try {
    if (request.contains("image")) tensor = image_for(request);
    if (request.contains("png")) write_png(request.at("png").get<std::string>(), tensor);
    if (request.contains("npy")) tensor = map_npy(request.at("npy").get<std::string>());
    if (request.contains("row")) tensor = tensor[request.at("row").get<int64_t>()];
    if (request.contains("labels")) tensor = read_mask(request.at("labels").get<std::string>());
    if (request.contains("folder")) reply = listing_for(world, request);
    SampleRandom random(0);
    for (int64_t left = request.value("crops", 0); left > 0; --left) {
      const auto [top, start, height, width] =
          RandomResizedCrop{1}.choose(request.at("height"), request.at("width"), random);
      reply["crops"].push_back({top, start, height, width});
    }
  } catch (const Error& error) {
    reply = {{"error", error.what()}};
  }
  if (tensor.defined()) {
    tensor = tensor.contiguous();
    reply.update({{"shape", tensor.sizes().vec()}, {"type", lockstep::detail::type_name(tensor.scalar_type())}});
  }
  std::cout << lockstep::detail::json_text(reply) << '\n';
  if (tensor.defined())
    std::cout.write(static_cast<const char*>(tensor.const_data_ptr()), static_cast<int64_t>(tensor.nbytes()));
  std::cout.flush();
}

struct Settings {
  std::string shards;
  std::filesystem::path out;
  std::optional<int64_t> max_iterations;
  int64_t epochs = 1;
  int64_t batch_size = 8;
  int64_t workers = 0;
  int64_t block = 7;
  bool shuffle = false;
  bool images = false;
};

/// Appends a line for each sample to this rank's file: the epoch, the iteration, the label, and a number of its stream.
void read_shards(const World& world, const Settings& settings) {
  const TarImages pictures{.transforms = {RandomCrop{2}}, .skip_damaged = true};
  const auto decode = [&](const TarSample& sample, SampleRandom& random) {
    if (settings.images) return pictures(sample, random);
    return ImageSample{at::scalar_tensor(random.below(1'000'000), at::kLong).view({1, 1, 1}), sample.integer("cls")};
  };
  ShardLoader loader(world,
                     {.files = expand_shards(settings.shards),
                      .shuffle_block = settings.block,
                      .open_shards = 2,
                      .max_sample_bytes = 1 << 20},
                     decode,
                     {.global_batch_size = settings.batch_size,
                      .shuffle = settings.shuffle,
                      .workers = static_cast<int>(settings.workers)});
  prepare_folder(settings.out);
  std::ofstream seen(settings.out / ("rank" + std::to_string(world.rank())), std::ios::app);
  Engine<Batch> engine(world, [&](Engine<Batch>& running, const Batch& batch) {
    if (!batch.inputs.defined() || batch.inputs.dim() != 4) throw Error("an empty batch needs its shape too");
    for (int64_t row = 0; row < batch.sample_count(); ++row) {
      seen << running.state().epoch << ' ' << running.state().iteration << ' ' << batch.targets[row].item<int64_t>()
           << ' ' << batch.inputs[row].sum().item<int64_t>() << '\n';
    }
  });
  engine.attach(Checkpointer({.folder = settings.out / "checkpoints", .resume = true}));
  engine.run(loader, {.max_epochs = settings.epochs, .max_iterations = settings.max_iterations});
  log::info("Skipped ", world.all_reduce(loader.skipped()));
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  Flags flags;
  flags.add("--shards", settings.shards, "A pattern");
  flags.add("--out", settings.out, "Folder for the lines and the checkpoints");
  flags.add("--max-iters", settings.max_iterations, "Stop, and save");
  flags.add("--epochs", settings.epochs, "Passes");
  flags.add("--batch-size", settings.batch_size, "Over all ranks");
  flags.add("--workers", settings.workers, "Of each rank");
  flags.add("--shuffle", settings.shuffle, "Shards and samples");
  flags.add("--images", settings.images, "Decode them, and skip the damaged");
  return run(argc, argv, flags, [&](const World& world) {
    if (!settings.shards.empty()) return read_shards(world, settings);
    for (std::string line; std::getline(std::cin, line);) answer(world, json::parse(line));
  });
}
