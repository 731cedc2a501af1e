// The task image-classification. Its parts are in images/.

#include <algorithm>

#include <lockstep/core/log.h>
#include <lockstep/jobs/task.h>
#include <lockstep/jobs/tasks/images/image_model.h>
#include <lockstep/jobs/tasks/images/inspection.h>
#include <lockstep/jobs/tasks/images/layout.h>
#include <lockstep/jobs/tasks/images/picture_classes.h>
#include <lockstep/jobs/tasks/images/picture_samples.h>

namespace lockstep::jobs {
namespace {

class ImageClassification final : public Task {
 public:
  [[nodiscard]] std::vector<Key> keys() const override {
    using enum Key::Kind;
    using enum Key::Changes;
    return {
        {"image_size", Whole, Preparation, "Side of the model's input in pixels. By default its own", {}, {}, 1, 8192},
        {"mean", Text, Preparation, "For a model of your own: each channel's, as 0.5,0.5,0.5. By default ImageNet's"},
        {"std", Text, Preparation, "The same for the standard deviation"},
        {"skip_damaged", Flag, Preparation, "Leave out the pictures that cannot be read", false},
        {"augment.crop", Number, Training, "Least area of a random crop. 1 turns it off", 0.7, {}, 0.01, 1},
        {"augment.flip", Flag, Training, "Mirror half of the pictures, where left and right do not matter", false},
        {"augment.color", Number, Training, "Most change of brightness, contrast and saturation", 0.0, {}, 0, 1}};
  }

  [[nodiscard]] Json prepare(const Job& job, const std::filesystem::path& folder, const Python& python) const override {
    constexpr double kUsualShare = 0.1;
    PictureNotes notes;
    auto [train, validation, has_own_split] =
        find_training_pictures(job.path("data"), !job.has("validation"), folder, notes);
    if (names_validation_data(job)) {
      validation = find_validation_pictures(job.path("validation"), folder, notes);
      refuse_validation_as_class(job, train, *validation);
    }
    inspect(validation ? std::vector{&train, &*validation} : std::vector{&train}, job, notes);
    settle_classes(train, python, notes);

    Json defaults = {{"batch_size", kBatchSize}};
    if (!has_own_split) defaults["validation"] = kUsualShare;
    if (validation) {
      adopt_classes(*validation, train.classes, python);
    } else {
      const double share = job.find<double>("validation").value_or(kUsualShare);
      validation = hold_out(train, share, job.get<uint64_t>("seed"));
      notes.push_back("A share of " + Json(share).dump() + " of each class is kept for validation.");
    }
    defaults["epochs"] = epochs_for(std::ssize(train.pictures));
    note_classes(train, *validation, notes);
    note_copies(train, *validation, notes);
    save_pictures(train.pictures, list_in(folder, Split::Train));
    save_pictures(validation->pictures, list_in(folder, Split::Validation));

    Json facts = prepare_image_model(job, train.classes, folder, python);
    facts["classes"] = train.classes;
    facts["defaults"].update(defaults);
    for (const Json& note : facts["notes"]) notes.push_back(note);
    facts["notes"] = notes;
    return facts;
  }

  [[nodiscard]] std::unique_ptr<Samples> open(const Job& job, const Prepared& prepared, Split split) const override {
    const char* key = split == Split::Validation && names_validation_data(job) ? "validation" : "data";
    PictureSet set{root_of_pictures(job.path(key)), prepared.folder, prepared.classes(),
                   load_pictures(list_in(prepared.folder, split))};
    return split == Split::Train ? training_samples(std::move(set), preprocessing_of(prepared), job)
                                 : plain_samples(std::move(set), preprocessing_of(prepared));
  }

  [[nodiscard]] std::unique_ptr<Samples> read(const Job& job, const Prepared& prepared, const NewData& data,
                                              const Python& python) const override {
    if (data.is_labelled && data.sources.size() != 1)
      throw Error("name one folder that holds the classes' folders, or one pattern of tars in quotes");
    PictureNotes notes;
    PictureSet set = data.is_labelled ? find_validation_pictures(data.sources[0], data.scratch, notes)
                                      : find_unlabelled_pictures(data.sources);
    if (data.is_labelled) adopt_classes(set, prepared.classes(), python);
    inspect({&set}, job, notes);
    for (const std::string& note : notes) log::info(note);
    return plain_samples(std::move(set), preprocessing_of(prepared));
  }

 private:
  static constexpr int64_t kBatchSize = 32;

  /// A new head and the batch norms' statistics take some hundred steps, however small the folder.
  static int64_t epochs_for(int64_t pictures) {
    constexpr int64_t kEnoughSteps = 300;
    return std::clamp<int64_t>(kEnoughSteps * kBatchSize / pictures, 5, 50);
  }

  static bool names_validation_data(const Job& job) {
    return job.has("validation") && job.at("validation").is_string();
  }

  static std::filesystem::path list_in(const std::filesystem::path& folder, Split split) {
    return folder / (split == Split::Train ? "train.pictures" : "validation.pictures");
  }

  static Preprocessing preprocessing_of(const Prepared& prepared) {
    return nlohmann::json(prepared.facts.at("preprocessing"));
  }

  static void refuse_validation_as_class(const Job& job, const PictureSet& train, const PictureSet& validation) {
    const std::string inside = validation.root.lexically_relative(train.root).string() + '/';
    const auto is_inside = [&](const Picture& it) { return it.holder.empty() && it.name.starts_with(inside); };
    // To score all of the training data is a way to check a set-up.
    if (std::ranges::any_of(train.pictures, is_inside) && !std::ranges::all_of(train.pictures, is_inside))
      job.refuse("validation", "it lies among the pictures to train on. Move it out of the folder that data names");
  }

  static void inspect(const std::vector<PictureSet*>& sets, const Job& job, PictureNotes& notes) {
    constexpr size_t kMostNamed = 30;
    std::vector<std::string> faults;
    for (PictureSet* set : sets) std::ranges::move(remove_damaged_pictures(*set), std::back_inserter(faults));
    if (faults.empty()) return;
    const std::string count = number_of_pictures(std::ssize(faults));
    const bool leaves_some = std::ranges::none_of(sets, [](const PictureSet* set) { return set->pictures.empty(); });
    if (leaves_some && job.get<bool>("skip_damaged")) return note_any(notes, "Skipped " + count, faults);
    throw Error(count, " cannot be read. Convert or remove such files",
                leaves_some ? ", or leave them out with skip_damaged=true" : "", ":\n  ",
                first_few_of(faults, kMostNamed, "\n  "));
  }
};

}  // namespace

const Task& image_classification() {
  static const ImageClassification task;
  return task;
}

}  // namespace lockstep::jobs
