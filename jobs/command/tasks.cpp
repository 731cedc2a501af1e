#include <algorithm>

#include <lockstep/jobs/command/keys.h>
#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

const std::vector<std::pair<std::string, const Task*>>& tasks() {
  static const std::vector<std::pair<std::string, const Task*>> all{{"image-classification", &image_classification()},
                                                                    {"text-classification", &text_classification()},
                                                                    {"language-model", &language_model()},
                                                                    {"supervised", &supervised()}};
  return all;
}

const Task& task_of(const Job& job) {
  return *std::ranges::find(tasks(), job.get<std::string>("task"), &std::pair<std::string, const Task*>::first)->second;
}

const std::vector<std::pair<std::string, std::vector<Key>>>& keys_by_task() {
  static const auto all = [] {
    std::vector<std::pair<std::string, std::vector<Key>>> keys;
    for (const auto& [name, task] : tasks()) keys.emplace_back(name, task->keys());
    return keys;
  }();
  return all;
}

}  // namespace lockstep::jobs
