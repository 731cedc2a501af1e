// Python reads the tables and tokenizes them: see python/lockstep_jobs/text_classification.py.

#include <lockstep/core/log.h>
#include <lockstep/jobs/task.h>
#include <lockstep/jobs/tasks/texts/standard_input.h>
#include <lockstep/jobs/tasks/texts/text_file.h>

namespace lockstep::jobs {
namespace {

class TextClassification final : public Task {
 public:
  [[nodiscard]] std::vector<Key> keys() const override {
    using enum Key::Kind;
    constexpr auto kChanges = Key::Changes::Preparation;
    return {
        {"text_column", Text, kChanges, "The column of the texts", "text"},
        {"label_column", Text, kChanges, "The column of their labels", "label"},
        {"unlabelled", Text, kChanges, "Labels that mean that a text has none, beside n/a, NaN and null, as in NA,-1"},
        {"max_length",
         Whole,
         kChanges,
         "Tokens that a text is cut to. By default all that it has, up to 512",
         {},
         {},
         2},
        {"tokenizer", NameOrPath, kChanges, "A name on the Hub or a folder, for a model that has none of its own"},
    };
  }

  [[nodiscard]] Json prepare(const Job& job, const std::filesystem::path& folder, const Python& python) const override {
    return python("prepare", job.values(), folder);
  }

  [[nodiscard]] std::unique_ptr<Samples> open(const Job& /*job*/, const Prepared& prepared,
                                              Split split) const override {
    const char* file = split == Split::Train ? "train.safetensors" : "validation.safetensors";
    return open_text_file(prepared.folder / file, padding_of(prepared));
  }

  [[nodiscard]] std::unique_ptr<Samples> read(const Job& job, const Prepared& prepared, const NewData& data,
                                              const Python& python) const override {
    const Json request{{"job", job.values()},
                       {"classes", prepared.classes()},
                       {"tokenizer", (prepared.folder / "model").string()},
                       {"sources", with_standard_input(data)},
                       {"is_labelled", data.is_labelled}};
    const Json result = python("read", request, data.scratch);
    for (const Json& note : result.at("notes")) log::info(note.get<std::string>());
    return open_text_file(data.scratch / "texts.safetensors", padding_of(prepared));
  }

 private:
  static TextPadding padding_of(const Prepared& prepared) {
    const Json& padding = prepared.facts.at("padding");
    return {padding.at("token"), padding.at("least"), padding.at("most"), padding.at("has_mask")};
  }
};

}  // namespace

const Task& text_classification() {
  static const TextClassification task;
  return task;
}

}  // namespace lockstep::jobs
