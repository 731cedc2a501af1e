// Python tokenizes the data, adapts the model and generates text: see python/lockstep_jobs/language_model.py.

#include <algorithm>

#include <lockstep/core/log.h>
#include <lockstep/jobs/run_folder.h>
#include <lockstep/jobs/task.h>
#include <lockstep/jobs/tasks/texts/standard_input.h>
#include <lockstep/jobs/tasks/texts/token_files.h>

namespace lockstep::jobs {
namespace {

bool is_lora_key(const std::string& name) {
  return name.starts_with("lora.");
}

class LanguageModel final : public Task {
 public:
  [[nodiscard]] std::vector<Key> keys() const override {
    using enum Key::Kind;
    using enum Key::Changes;
    return {
        {"max_length", Whole, Preparation, "Tokens that a sample is cut to", {}, {}, 2},
        {"lora.r", Whole, Preparation, "The rank of a LoRA. Without any lora key, all weights train", {}, {}, 1, 65536},
        {"lora.alpha", Number, Preparation, "The adapter counts alpha / r times. By default twice r", {}, {}, 1e-6},
        {"lora.dropout", Number, Preparation, "Of the adapter's inputs", {}, {}, 0, 0.99},
        {"lora.targets", Text, Preparation, "The layers to adapt, as in q_proj,v_proj. By default all linear ones"},
        {"merge", Flag, Nothing, "Make the result a whole model, with the adapter merged into it", false},
        {"tokenizer", NameOrPath, Preparation, "A name on the Hub or a folder, in place of the model's own"},
        {"template", NameOrPath, Preparation, "A Jinja file, in place of the tokenizer's chat template, or none"},
        {"max_new_tokens", Whole, Nothing, "The longest answer of predict", 256, {}, 1, 1e6},
    };
  }

  void check(const Job& job) const override {
    const auto is_set_for_lora = [&](const Key& key) { return is_lora_key(key.name) && job.has(key.name); };
    if (job.get<bool>("merge") && std::ranges::none_of(job.keys(), is_set_for_lora))
      job.refuse("merge", "without a lora key all weights train, so the result is a whole model already");
  }

  [[nodiscard]] Json prepare(const Job& job, const std::filesystem::path& folder, const Python& python) const override {
    Json facts = python("prepare", job.values(), folder);
    facts["loss"] = "own";
    facts["baseline"] = facts.at("pretrained");
    // The same job without its lora keys trains all weights, and so must not pass for this one.
    for (const auto& [name, value] : job.values().items()) {
      if (is_lora_key(name)) facts["defaults"].erase(name);
    }
    return facts;
  }

  [[nodiscard]] std::unique_ptr<Samples> open(const Job& /*job*/, const Prepared& prepared,
                                              Split split) const override {
    return open_token_files(prepared.folder / (split == Split::Train ? "train" : "validation"), layout_of(prepared));
  }

  [[nodiscard]] std::unique_ptr<Samples> read(const Job& job, const Prepared& prepared, const NewData& data,
                                              const Python& python) const override {
    tell_notes(python("read", request_for(job, prepared, data.sources), data.scratch));
    return open_token_files(data.scratch, layout_of(prepared));
  }

  [[nodiscard]] std::optional<std::vector<Completion>> generate(const Job& job, const Prepared& prepared,
                                                                const NewData& prompts,
                                                                const Python& python) const override {
    const Json result = python("generate", request_for(job, prepared, with_standard_input(prompts)), prompts.scratch);
    tell_notes(result);
    std::vector<Completion> completions;
    for (const Json& row : result.at("rows")) completions.push_back({row.at("input"), row.at("prediction")});
    return completions;
  }

  [[nodiscard]] bool is_incomplete(const Job& job, const Json& summary) const override {
    return awaits_merge(job) || !summary.contains("answers");
  }

  void complete(const Job& job, const Prepared& prepared, Json& summary, const Python& python) const override {
    if (awaits_merge(job)) merge(job, prepared, python);
    if (summary.contains("answers")) return;
    log::info("Generating a few answers for the report");
    try {
      summary.update(python("compare", request_for(job, prepared), {}));
    } catch (const std::runtime_error& error) {
      log::warning("the report has no answers: ", error.what(), ". The same command again adds them");
    }
  }

 private:
  static bool awaits_merge(const Job& job) {
    return job.get<bool>("merge") && !exists(RunFolder{job.path("out")}.merged_adapter());
  }

  static void merge(const Job& job, const Prepared& prepared, const Python& python) try {
    log::info("Merging the adapter into the model");
    replace_folder(RunFolder{job.path("out")}.model(), [&](const std::filesystem::path& folder) {
      tell_notes(python("merge", request_for(job, prepared), folder));
    });
  } catch (const std::runtime_error& error) {
    throw Error("the run has finished, but its adapter is not merged: ", error.what(),
                ". The same command again only merges it");
  }

  static TokenLayout layout_of(const Prepared& prepared) {
    return {prepared.facts.at("is_packed"), prepared.facts.at("padding_token")};
  }

  static Json request_for(const Job& job, const Prepared& prepared, const std::vector<std::string>& sources = {}) {
    return {{"job", job.values()},
            {"prepared", prepared.folder.string()},
            {"model", RunFolder{job.path("out")}.model().string()},
            {"sources", sources}};
  }

  static void tell_notes(const Json& result) {
    for (const Json& note : result.at("notes")) log::info(printable(note.get<std::string>()));
  }
};

}  // namespace

const Task& language_model() {
  static const LanguageModel task;
  return task;
}

}  // namespace lockstep::jobs
