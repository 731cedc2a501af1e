#include <lockstep/jobs/command/keys.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include <lockstep/core/error.h>
#include <lockstep/jobs/command/values.h>

namespace lockstep::jobs {
namespace {

/// How many letters must be added, removed, changed or swapped with their neighbour.
size_t typing_distance(const std::string& typed, const std::string& name) {
  std::vector table(typed.size() + 1, std::vector<size_t>(name.size() + 1));
  std::iota(table[0].begin(), table[0].end(), 0);
  for (size_t i = 1; i <= typed.size(); ++i) {
    table[i][0] = i;
    for (size_t j = 1; j <= name.size(); ++j) {
      const size_t change = typed[i - 1] == name[j - 1] ? 0 : 1;
      table[i][j] = std::min({table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + change});
      if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1])
        table[i][j] = std::min(table[i][j], table[i - 2][j - 2] + 1);
    }
  }
  return table.back().back();
}

/// Ours, by what transformers, timm, Ultralytics and others call them.
std::string our_name_for(const std::string& name) {
  const std::map<std::string, std::vector<std::string>> others{
      {"model", {"model_name", "model_name_or_path", "base_model", "arch"}},
      {"data", {"dataset", "data_dir", "data_path", "train", "train_file"}},
      {"validation", {"val", "valid", "val_split", "validation_split", "validation_file", "val_set_size"}},
      {"out", {"output", "output_dir", "out_dir", "save_dir", "project"}},
      {"epochs", {"num_epochs", "num_train_epochs", "max_epochs"}},
      {"max_steps", {"steps", "iterations"}},
      {"batch_size", {"batch", "bs", "per_device_train_batch_size"}},
      {"optimizer", {"opt", "optim"}},
      {"lr", {"learning_rate", "lr0"}},
      {"weight_decay", {"wd"}},
      {"schedule", {"sched", "lr_scheduler", "lr_scheduler_type"}},
      {"warmup", {"warmup_steps", "warmup_ratio", "warmup_epochs"}},
      {"clip", {"max_grad_norm", "clip_grad", "grad_clip"}},
      {"precision", {"amp", "bf16", "fp16", "dtype", "mixed_precision"}},
      {"ranks", {"n", "gpus", "devices", "nproc_per_node", "world_size"}},
      {"recompute", {"gradient_checkpointing", "grad_checkpointing"}},
      {"log", {"report_to", "logger"}},
      {"checkpoint_every", {"save_steps"}},
      {"max_length", {"max_seq_length", "sequence_len", "cutoff_len"}},
      {"template", {"chat_template", "chat_template_path"}},
      {"merge", {"lora.merge", "merge_lora"}},
      {"lora.r", {"lora_r", "lora_rank", "lora.rank"}},
      {"lora.alpha", {"lora.lora_alpha"}},
      {"lora.dropout", {"lora.lora_dropout"}},
      {"lora.targets", {"target_modules", "lora_target", "lora_target_modules", "lora.target_modules"}}};
  for (const auto& [ours, theirs] : others) {
    if (std::ranges::count(theirs, name) > 0) return ours;
  }
  return name;
}

std::string advice_on_unknown(std::string name, const std::vector<Key>& keys) {
  const bool is_flag = name.starts_with('-');
  name.erase(0, name.find_first_not_of('-'));
  for (char& letter : name)
    letter = letter == '-' ? '_' : static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (name == "resume") return "The same command again resumes by itself";
  if (name == "gradient_accumulation_steps" || name == "accumulate")
    return "'batch_size' is the whole of a step, and 'micro_batch_size' the most that a rank holds at once";

  std::vector<std::string> within;
  for (const Key& key : keys) {
    if (key.name.starts_with(name + '.')) within.push_back(key.name);
    if (name.starts_with(key.name + '.')) return quote(key.name) + " takes a single value, and has no keys below it";
  }
  if (!within.empty()) return "Below it are " + detail::join(within);

  name = our_name_for(name);
  const Key& nearest = *std::ranges::min_element(
      keys, {}, [&](const Key& key) { return key.name.ends_with('.' + name) ? 1 : typing_distance(name, key.name); });
  for (const auto& [task, own] : keys_by_task()) {
    if (nearest.name != name && std::ranges::count(own, name, &Key::name) > 0) return "It belongs to task=" + task;
  }
  return is_flag ? "Keys have no dashes: write " + nearest.name + "=VALUE" : "The nearest is " + quote(nearest.name);
}

std::string table_of_keys(const std::string& title, const std::vector<Key>& keys) {
  constexpr size_t kColumn = 20;
  std::string table = '\n' + title + '\n';
  for (const Key& key : keys) {
    table += detail::concat("  ", key.name, std::string(kColumn - std::min(key.name.size(), kColumn - 1), ' '),
                            key.help, key.choices.empty() ? "" : " {" + detail::join(key.choices) + '}');
    if (!key.default_value.is_null()) table += " [" + word_for(key.default_value) + ']';
    table += '\n';
  }
  return table;
}

std::vector<Key> make_common_keys() {
  using enum Key::Kind;
  using enum Key::Changes;
  std::vector<std::string> names;
  std::ranges::copy(std::views::keys(keys_by_task()), std::back_inserter(names));
  return {
      {"task", Text, Preparation, "What to learn", {}, names},
      {"model", NameOrPath, Preparation, "A name on the Hugging Face Hub, a folder, a .pt2 file, or file.py:function"},
      {"data", Path, Preparation, "A file or a folder"},
      {"validation", PathOrShare, Preparation, "Other data, or a share of data. By default its own split, or a tenth"},
      {"out", Path, Nothing, "The run's folder. By default the data's name, in runs/"},
      {"seed", Whole, Preparation, "Of the split, new weights, the order and dropout", 0, {}, 0, UINT32_MAX},
      {"epochs", Whole, Training, "Passes over the data", {}, {}, 1, 1e9},
      {"max_steps", Whole, Training, "Steps. With epochs too, the run ends at the first of them", {}, {}, 1},
      {"batch_size", Whole, Training, "Samples in a step, on all ranks together", {}, {}, 1, 1e9},
      {"micro_batch_size", Whole, Nothing, "The most samples that a rank holds at once", {}, {}, 1, 1e9},
      {"optimizer", Text, Training, "The update rule", "adamw", {"adamw", "adam", "sgd", "lion"}},
      {"lr", Number, Training, "The learning rate at its peak. With 0, only a new head trains"},
      {"head_lr", Number, Training, "That of a new head. It follows lr if only that is given"},
      {"weight_decay", Number, Training, "Of all but biases and norms"},
      {"schedule", Text, Training, "How the rate falls", {}, {"cosine", "linear", "constant"}},
      {"warmup", Number, Training, "How long the rate rises: below 1 a share of the run, or else steps"},
      {"clip", Number, Training, "The gradient's largest norm, or 0 for any"},
      {"batch_norm", Text, Training, "Whose statistics batch norms use", {}, {"synchronized", "frozen", "local"}},
      {"precision", Text, Training, "Of the computation. Weights stay in fp32", "fp32", {"fp32", "bf16", "fp16"}},
      {"exact", Whole, Training, "The same bits on any ranks: samples in a piece, or true for 8", 0, {}, 0, 1e9},
      {"ranks", Whole, Nothing, "On this machine, unless a launcher has started them", "auto", {"auto"}, 1, 4096},
      {"device", Text, Nothing, "What to compute on", "auto", {"auto", "cpu", "cuda"}},
      {"shard", Text, Nothing, "What the ranks divide", "optimizer", {"optimizer", "gradients", "parameters"}},
      {"recompute", Flag, Nothing, "Compute activations again in backward, to save memory", false},
      {"log", Text, Nothing, "Trackers, such as tensorboard,wandb", "none"},
      {"checkpoint_every", Whole, Nothing, "Steps between saves, beside those every ten minutes", {}, {}, 1},
      {"timeout", Number, Nothing, "Seconds that a rank waits for the others", 600.0, {}, 1, 1e7}};
}

}  // namespace

const std::vector<Key>& common_keys() {
  static const std::vector<Key> keys = make_common_keys();
  return keys;
}

void refuse_unknown_key(const Setting& setting, const std::vector<Key>& keys) {
  const std::string name = setting.key.substr(0, 100);
  throw Error(setting.place, ": there is no key ", quote(name), ". ", advice_on_unknown(name, keys),
              ". 'lockstep train --help' lists the keys");
}

std::string describe_keys(const std::string& task) {
  std::string text =
      table_of_keys("Keys, with {choices} and [defaults]. The model and the data decide the others:", common_keys());
  for (const auto& [name, keys] : keys_by_task()) {
    if (task.empty() || task == name) text += table_of_keys("With task=" + name + ':', keys);
  }
  return text;
}

}  // namespace lockstep::jobs
