#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/engine/data/data_loader.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

/// What a task has made of a job's model and data. Nothing in it depends on where the folder lies.
struct Prepared {
  /// It holds model.pt2, the task's own files, and in model/ all that the result needs beside its weights.
  std::filesystem::path folder;

  /// What `Task::prepare` returned. Beside the task's own entries, these are read if they are there:
  ///
  ///   classes     their names, in the order of their labels
  ///   defaults    values for keys that the job may leave out, with rates for AdamW
  ///   head        the names of the parameters that are new to a pretrained model
  ///   pretrained  whether the others have been trained
  ///   notes       sentences for the start of the run and for its report, such as how many texts are cut
  ///   baseline    whether to validate before the first step too
  ///   result      a `file` in model/, and in `names` the tensors that go there, each with its name in that file
  ///
  /// The command adds the numbers of `parameters` and `trained_parameters`, `has_batch_norm` and `seconds`.
  Json facts;

  [[nodiscard]] std::filesystem::path model_file() const { return folder / "model.pt2"; }
  [[nodiscard]] std::vector<std::string> classes() const { return facts.value("classes", std::vector<std::string>()); }
};

/// Calls that function of the task's module in python/lockstep_jobs, as `function(request, folder)`, and returns its
/// result. It throws an Error with the function's message.
using Python =
    std::function<Json(const std::string& function, const Json& request, const std::filesystem::path& folder)>;

/// How the report shows one sample, beside its name.
struct Exhibit {
  std::string text;
  at::Tensor picture = {};  ///< In uint8, as [channels, height, width], or undefined.
};

/// The samples to train on, to score or to predict.
class Samples {
 public:
  virtual ~Samples() = default;

  [[nodiscard]] virtual int64_t size() const = 0;

  /// `options` has the sizes and the order, and this adds the rest. A collective.
  [[nodiscard]] virtual DataLoader<Batch> loader(const World& world, DataLoaderOptions options) const = 0;

  /// What the user calls it: a file's path, a text, or a row's number.
  [[nodiscard]] virtual std::string name(int64_t index) const = 0;

  [[nodiscard]] virtual Exhibit exhibit(int64_t /*index*/) const { return {}; }
};

enum class Split : uint8_t { Train, Validation };

/// Data that a finished run has not seen.
struct NewData {
  /// As the user typed them.
  std::vector<std::string> sources;

  /// Whether they have targets, and are laid out as a job's `data`. Otherwise the batches' targets are undefined.
  bool is_labelled;

  /// An empty folder, which lasts as long as the samples.
  std::filesystem::path scratch;
};

struct Completion {
  std::string prompt;
  std::string text;
};

/// One kind of job. Its functions that may call Python run in one process for all ranks.
class Task {
 public:
  virtual ~Task() = default;

  /// Beside those of every job.
  [[nodiscard]] virtual std::vector<Key> keys() const = 0;

  /// Throws if the values of those do not go together.
  virtual void check(const Job& /*job*/) const {}

  /// Fills the empty `folder`, and returns its `Prepared::facts`. It throws for any mistake in the model or the data,
  /// and reads only those keys that change the preparation.
  [[nodiscard]] virtual Json prepare(const Job& job, const std::filesystem::path& folder,
                                     const Python& python) const = 0;

  [[nodiscard]] virtual std::unique_ptr<Samples> open(const Job& job, const Prepared& prepared, Split split) const = 0;

  /// Treats new data just as the validation data was treated.
  [[nodiscard]] virtual std::unique_ptr<Samples> read(const Job& job, const Prepared& prepared, const NewData& data,
                                                      const Python& python) const = 0;

  /// What a finished run's model writes for these prompts. Nothing, if it predicts in one forward pass.
  [[nodiscard]] virtual std::optional<std::vector<Completion>> generate(const Job& /*job*/,
                                                                        const Prepared& /*prepared*/,
                                                                        const NewData& /*prompts*/,
                                                                        const Python& /*python*/) const {
    return std::nullopt;
  }

  /// Whether a run that has its model/ and this summary still needs `complete`.
  [[nodiscard]] virtual bool is_incomplete(const Job& /*job*/, const Json& /*summary*/) const { return false; }

  /// Does what training leaves to Python. It may replace model/, and add to the summary.
  virtual void complete(const Job& /*job*/, const Prepared& /*prepared*/, Json& /*summary*/,
                        const Python& /*python*/) const {}
};

const Task& image_classification();
const Task& text_classification();
const Task& language_model();
const Task& supervised();

/// By the name that the key `task` gives, in the order of the manual.
const std::vector<std::pair<std::string, const Task*>>& tasks();
const Task& task_of(const Job& job);

}  // namespace lockstep::jobs
