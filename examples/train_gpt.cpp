// Trains a small GPT on a text's bytes, or fine-tunes a Hugging Face GPT-2.
//
//   lockstep launch -n 2 train_gpt --text book.txt
//   lockstep launch -n 2 train_gpt --pretrained distilgpt2 --tokens book.tokens

#include <algorithm>
#include <iostream>
#include <sstream>

#include <lockstep/lockstep.h>

#include "gpt/corpus.h"
#include "gpt/hugging_face.h"
#include "run_settings.h"

namespace {

using lockstep::Error;

struct Settings {
  RunSettings run{.out = "runs/train_gpt", .batch_size = 16, .usual_epochs = 1};
  std::filesystem::path text;
  std::filesystem::path tokens;
  std::filesystem::path pretrained;
  std::optional<int64_t> layers, heads, width, context;
  double dropout = 0;
  std::optional<double> lr;
  std::optional<double> layer_factor;
  std::optional<int64_t> warm_up;
  int64_t accumulate = 1;
  double clip = 1;
  bool recompute = false;
  bool in_order = false;
  int64_t sample = 64;

  [[nodiscard]] bool fine_tunes() const { return !pretrained.empty(); }
};

gpt::Shape choose_shape(const Settings& settings) {
  if (settings.fine_tunes() ? settings.tokens.empty() || !settings.text.empty()
                            : settings.text.empty() || !settings.tokens.empty()) {
    throw Error("give either --text FILE, to train from scratch, or --pretrained DIR and --tokens FILE, to fine-tune");
  }
  if (!settings.fine_tunes()) {
    const gpt::Shape usual;
    return {settings.layers.value_or(usual.layers), settings.heads.value_or(usual.heads),
            settings.width.value_or(usual.width), settings.context.value_or(usual.context)};
  }
  if (settings.layers || settings.heads || settings.width) {
    throw Error("--layers, --heads and --width do not go with --pretrained, whose config.json gives the shape");
  }
  if (std::error_code unknown; equivalent(settings.pretrained, settings.run.out, unknown)) {
    throw Error("--out is the folder of --pretrained, whose model would be overwritten. Choose another");
  }
  const gpt::Shape shape = gpt::read_shape(settings.pretrained);
  if (settings.context > shape.context) throw Error("--context is longer than the model's ", shape.context);
  return shape;
}

/// An epoch's last step, and the run's, may have fewer iterations than the others.
int64_t count_steps(const Settings& settings, int64_t epoch_length) {
  const int64_t iterations = settings.run.count_iterations(epoch_length);
  const auto steps_in = [&](int64_t count) { return count == 0 ? 0 : (count - 1) / settings.accumulate + 1; };
  return iterations / epoch_length * steps_in(epoch_length) + steps_in(iterations % epoch_length);
}

lockstep::Scheduler make_scheduler(const Settings& settings, double rate, int64_t steps) {
  const int64_t warm_up = settings.warm_up.value_or(steps / 20);
  if (warm_up >= steps) throw Error("--warm-up must be fewer than the run's ", steps, " optimizer steps");
  return lockstep::Scheduler(
      lockstep::Schedule::warm_up_cosine(rate, warm_up, steps, rate / 10),
      {.discriminative_factor = settings.layer_factor.value_or(settings.fine_tunes() ? 1.25 : 1)});
}

void print_sample(const gpt::Model& model, const at::Tensor& tokens, const Settings& settings) {
  constexpr int64_t kPromptLength = 8;
  const at::Tensor start = tokens.slice(0, 0, kPromptLength).to(at::kLong);
  const std::vector<int64_t> drawn = gpt::sample(
      model, {start.const_data_ptr<int64_t>(), start.const_data_ptr<int64_t>() + start.numel()}, settings.sample);
  const std::string text =
      settings.fine_tunes() ? gpt::decode(drawn, settings.pretrained) : std::string(drawn.begin(), drawn.end());
  std::cout << "A sample:\n";
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) std::cout << "  " << lockstep::printable(line) << '\n';
}

void train(const lockstep::World& world, const Settings& settings) {
  const RunSettings& run = settings.run;
  const gpt::Shape shape = choose_shape(settings);
  const int64_t context = settings.context.value_or(std::min<int64_t>(shape.context, 128));
  const at::Tensor tokens = settings.fine_tunes() ? gpt::read_tokens(settings.tokens, shape.vocabulary)
                                                  : gpt::read_text(settings.text, /*warns=*/world.rank() == 0);
  const gpt::Corpus corpus = gpt::split(tokens, context);
  const lockstep::DataLoader train_set(world, corpus.train,
                                       {.global_batch_size = run.batch_size, .shuffle = !settings.in_order});
  const lockstep::DataLoader validation_set(world, corpus.validation, {.global_batch_size = run.batch_size});

  const lockstep::DataParallel model(
      world, [&] { return std::make_shared<gpt::Model>(shape, settings.dropout, settings.recompute); }, run.parallel());
  if (settings.fine_tunes()) gpt::load_pretrained(model.module(), settings.pretrained);

  const double rate = settings.lr.value_or(settings.fine_tunes() ? 5e-5 : 1e-3);
  lockstep::AdamW optimizer(model,
                            lockstep::layer_groups(model, R"(\.h\.(\d+)\.)", lockstep::AdamWOptions{.lr = rate}));
  auto trainer =
      lockstep::supervised_trainer(model, optimizer, gpt::next_token_loss,
                                   {.accumulation_steps = settings.accumulate,
                                    .max_grad_norm = settings.clip > 0 ? std::optional(settings.clip) : std::nullopt,
                                    .precision = run.precision(),
                                    .keeps_predictions = false});
  trainer.attach(make_scheduler(settings, rate, count_steps(settings, train_set.size())));

  auto evaluator = lockstep::supervised_evaluator(model, {.precision = run.precision()});
  const auto by_token = [](const lockstep::SupervisedOutput& output) {
    if (!output.predictions.defined()) return std::pair(at::Tensor(), at::Tensor());
    return std::pair(output.predictions.flatten(0, 1), output.targets.flatten());
  };
  evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy), by_token);
  evaluator.attach("perplexity", lockstep::Perplexity(), by_token);
  evaluator.attach(lockstep::ProgressBar({.description = "Validation"}));

  lockstep::log::info(settings.fine_tunes() ? "Fine-tuning" : "Training", " on ", tokens.numel(), " tokens, on ",
                      world);
  const lockstep::RunParameters parameters{{"layers", shape.layers},
                                           {"width", shape.width},
                                           {"context", context},
                                           {"batch_size", run.batch_size},
                                           {"accumulate", settings.accumulate},
                                           {"lr", rate}};
  nlohmann::ordered_json summary = train_and_evaluate(run, parameters, trainer, train_set, evaluator, validation_set);

  if (world.rank() != 0) return;
  const double perplexity = evaluator.state().metrics.at("perplexity");
  summary["validation_samples"] = evaluator.state().samples;
  summary["validation_loss"] = static_cast<double>(evaluator.state().metrics.at("loss"));
  summary["validation_perplexity"] = perplexity;
  gpt::save_pretrained(model.module(), run.out, settings.pretrained);
  lockstep::write_file(run.out / "summary.json", summary.dump(2) + '\n');
  lockstep::log::info("Validation perplexity ", perplexity, ". The model and its summary are in ", run.out);
  model->eval();
  if (settings.sample > 0) print_sample(model.module(), tokens, settings);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Trains a GPT from scratch, or fine-tunes a GPT-2, on any number of ranks.");
  flags.add("--text", settings.text, "File to train on from scratch, a token for each byte");
  flags.add("--pretrained", settings.pretrained, "Hugging Face GPT-2 folder, with config.json and model.safetensors");
  flags.add("--tokens", settings.tokens, "File to fine-tune on, from tokenize_text.py");
  flags.add("--layers", settings.layers, "From scratch: 4", 1);
  flags.add("--heads", settings.heads, "From scratch: 4", 1);
  flags.add("--width", settings.width, "From scratch: 128", 1);
  flags.add("--context", settings.context, "Tokens in a sample: 64, or 128 to fine-tune", 1);
  flags.add("--dropout", settings.dropout, "Share of activations that training drops", 0);
  flags.add("--lr", settings.lr, "Peak learning rate: 0.001, or 0.00005 to fine-tune. It decays to a tenth", 0);
  flags.add("--layer-factor", settings.layer_factor,
            "The kth block from the top learns this^k times slower: 1, or 1.25 to fine-tune", 1);
  flags.add("--warm-up", settings.warm_up, "Optimizer steps up to the peak: a twentieth of all", 0);
  flags.add("--accumulate", settings.accumulate, "Iterations in an optimizer step", 1);
  flags.add("--clip", settings.clip, "Largest norm of a step's gradient. 0 does not clip", 0);
  flags.add("--recompute", settings.recompute, "Compute each block's activations again in backward, to save memory");
  flags.add("--in-order", settings.in_order, "Do not shuffle the samples");
  flags.add("--sample", settings.sample, "Tokens to generate at the end", 0);
  settings.run.add_to(flags);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { train(world, settings); });
}
