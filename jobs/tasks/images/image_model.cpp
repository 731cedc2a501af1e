#include <lockstep/jobs/tasks/images/image_model.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include <lockstep/core/file.h>
#include <lockstep/jobs/tasks/images/preprocessing.h>
#include <lockstep/models/exported_model.h>

namespace lockstep::jobs {
namespace {

/// Such a file says nothing of its preprocessing but the size, so it is shown the whole of each picture.
Json copy_exported_classifier(const Job& job, int64_t classes, const std::filesystem::path& folder) {
  const ExportedModel model(job.path("model"));
  const std::vector<TensorInfo> inputs = model.inputs();
  const std::vector<int64_t>& example = inputs.empty() ? std::vector<int64_t>() : inputs[0].example_sizes;
  if (inputs.size() != 1 || inputs[0].type != at::kFloat || example.size() != 4 || (example[1] != 1 && example[1] != 3))
    job.refuse("model", "it must take one float32 batch of images, [N, 3, H, W] or [N, 1, H, W]. See lockstep inspect");
  if (const std::vector<int64_t> scores = model.outputs().at(0).sizes; scores.size() != 2 || scores[1] != classes) {
    job.refuse("model", "it must give a score for each of the data's " + std::to_string(classes) +
                            " classes, but its output is " + Json(scores).dump() + ". Export it with such a head");
  }

  Preprocessing steps{.channels = example[1], .size = {example[2], example[3]}};
  if (const auto side = job.find<int64_t>("image_size")) {
    const auto fits = [&](int64_t size) { return size == -1 || size == *side; };
    if (!fits(inputs[0].sizes[2]) || !fits(inputs[0].sizes[3]))
      job.refuse("image_size", "the model was exported for " + Json(steps.size).dump() + " alone");
    steps.size = {*side, *side};
  }
  steps.resize = steps.size;
  std::filesystem::copy_file(job.path("model"), folder / "model.pt2");
  Json facts = {{"preprocessing", nlohmann::json(steps)}};
  if (example[2] == example[3]) facts["defaults"]["image_size"] = example[2];
  return facts;
}

/// One number for each channel, from a key that may give one for all.
std::vector<double> channel_values(const Job& job, const std::string& key, int64_t channels, bool is_divisor) {
  auto text = job.get<std::string>(key);
  std::ranges::replace_if(text, [](char it) { return std::string_view(",[]()").find(it) != std::string::npos; }, ' ');
  std::istringstream numbers(text);
  std::vector<double> values(std::istream_iterator<double>(numbers), {});
  if (values.size() == 1) values.assign(channels, double{values[0]});
  if (!numbers.eof() || std::ssize(values) != channels || std::ranges::max(values) > 1 ||
      (is_divisor && std::ranges::min(values) <= 0)) {
    job.refuse(key, "it must be one number, or one for each of the model's " + std::to_string(channels) +
                        " channels with commas between, for pixels from 0 to 1");
  }
  return values;
}

/// For a model of the user's own. The keys count first, then what the model says, and then ImageNet's values.
void settle_normalisation(const Job& job, Json& facts) {
  Json steps = facts.at("preprocessing");
  const int64_t channels = steps.at("channels");
  const auto settle = [&](const std::string& key, const Json& of_colours, double of_grey) {
    if (steps.at(key).empty()) steps[key] = channels == 3 ? of_colours : Json::array({of_grey});
    const std::string list = steps[key].dump();
    facts["defaults"][key] = list.substr(1, list.size() - 2);
    if (job.has(key)) steps[key] = channel_values(job, key, channels, key == "std");
  };
  settle("mean", {0.485, 0.456, 0.406}, 0.449);
  settle("std", {0.229, 0.224, 0.225}, 0.226);
  facts["preprocessing"] = steps;
}

}  // namespace

Json prepare_image_model(const Job& job, const std::vector<std::string>& classes, const std::filesystem::path& folder,
                         const Python& python) {
  Json request = job.values();
  request["classes"] = classes;
  Json facts = job.path("model").extension() == ".pt2" ? copy_exported_classifier(job, std::ssize(classes), folder)
                                                       : python("export_model", request, folder);

  // A library has written its own configuration there.
  if (!std::filesystem::exists(folder / "model")) {
    settle_normalisation(job, facts);
    Json description = facts.at("preprocessing");
    description["classes"] = classes;
    write_file(folder / "model/preprocessing.json", description.dump(2) + '\n');
  }
  return facts;
}

}  // namespace lockstep::jobs
