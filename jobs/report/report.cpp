#include <lockstep/jobs/report/report.h>

#include <yaml-cpp/binary.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>

#include <lockstep/core/version.h>
#include <lockstep/data/image.h>
#include <lockstep/jobs/report/chart.h>
#include <lockstep/jobs/report/numbers.h>
#include <lockstep/jobs/report/style.h>

namespace lockstep::jobs {
namespace {

/// NaN if it is null or missing.
double number_in(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_number() ? found->get<double>() : std::numeric_limits<double>::quiet_NaN();
}

std::string counted(double count, const std::string& noun) {
  return grouped(count) + ' ' + noun + (count == 1 ? "" : "s");
}

/// Has "~" for the home folder at the start of each path, since reports are passed on.
std::string without_home(std::string text) {
  const char* variable = std::getenv("HOME");
  const std::string home = (std::filesystem::path(variable != nullptr ? variable : "") / "").string();
  if (home.size() < 2) return text;
  for (size_t place = text.find(home); place != std::string::npos; place = text.find(home, place + 1))
    if (place == 0 || text[place - 1] == ' ' || text[place - 1] == '\'') text.replace(place, home.size(), "~/");
  return text;
}

/// The last part of an absolute path, or any other name as it is.
std::string short_name(const std::filesystem::path& name) {
  return name.is_absolute() ? (name / "").parent_path().filename() : name;
}

Html page_section(const char* title, const std::string& explanation, const Html& content) {
  return html("<section><h2>{}</h2>\n<p>{}</p>\n{}</section>\n", title, explanation, content);
}

Html bar_cell(double share) {
  if (!std::isfinite(share)) return html(R"(<td class="bar"></td>)");
  return html(R"(<td class="bar"><div style="--share: {}%"></div></td>)", grouped(100 * share));
}

Html number_cell(const std::string& number) {
  return html(R"(<td class="number">{}</td>)", number);
}

struct ClassResult {
  std::string name;
  double samples;
  double correct;
  double predicted;
  std::string confused_with;

  [[nodiscard]] double recall() const { return correct / samples; }
};

/// Those without validation samples come last.
std::vector<ClassResult> classes_worst_first(const Json& summary) {
  std::vector<ClassResult> classes;
  for (const Json& entry : summary.value("per_class", Json::array()))
    classes.push_back({entry.at("name"), number_in(entry, "samples"), number_in(entry, "correct"),
                       number_in(entry, "predicted"), entry.value("confused_with", "")});
  std::ranges::stable_sort(classes, {}, [](const ClassResult& result) {
    return std::pair(result.samples > 0 ? result.recall() : 2, -result.samples);
  });
  return classes;
}

Html score_tile(const char* name, const std::string& value, const std::string& remark) {
  return html("<div><dt>{}</dt><dd><b>{}</b><small>{}</small></dd></div>\n", name, value, remark);
}

Html accuracy_tiles(const Json& summary, const std::vector<ClassResult>& classes) {
  const double accuracy = number_in(summary, "validation_accuracy");
  if (classes.empty())
    return std::isnan(accuracy) ? Html() : score_tile("Validation accuracy", percentage(accuracy), "");
  double samples = 0;
  double largest = 0;
  double recalls = 0;
  double scored = 0;
  for (const ClassResult& result : classes) {
    if (result.samples == 0) continue;
    samples += result.samples;
    largest = std::max(largest, result.samples);
    recalls += result.recall();
    ++scored;
  }
  return html(
      "{}{}",
      score_tile("Validation accuracy", percentage(accuracy), "Largest class: " + percentage(largest / samples)),
      score_tile("Balanced accuracy", percentage(recalls / scored),
                 "Mean recall of " + grouped(scored) + (scored == 1 ? " class" : " classes")));
}

Html headline(const Json& summary, const std::vector<ClassResult>& classes) {
  const double steps = number_in(summary, "steps");
  return html(R"(<dl class="scores">{}{}{}</dl>
<p>These scores are those of the best weights, from step {} of {}, which are in <code>model/</code>.</p>
)",
              accuracy_tiles(summary, classes),
              score_tile("Validation loss", significant(number_in(summary, "validation_loss")),
                         "On " + counted(number_in(summary, "validation_samples"), "sample")),
              score_tile("Training time", time_span(number_in(summary, "train_seconds")),
                         counted(number_in(summary, "epochs"), "epoch") + " over " +
                             counted(number_in(summary, "train_samples"), "sample")),
              grouped(number_in(summary, "best_step")), grouped(steps));
}

Html notes_section(const Json& summary) {
  Html items;
  for (const Json& note : summary.value("notes", Json::array()))
    items += html("<li>{}</li>\n", user_text(without_home(note), 2000));
  return items.markup().empty() ? Html() : html("<section><h2>Notes</h2>\n<ul>{}</ul></section>\n", items);
}

Html curves_section(const Json& summary) {
  const auto line = [&](const char* name, const char* key, double factor = 1) {
    ChartLine result{name, {}};
    for (const Json& point : summary.at("curves").at(name))
      result.points.push_back({number_in(point, "step"), factor * number_in(point, key)});
    return result;
  };
  const double last = number_in(summary, "steps");
  const double best = number_in(summary, "best_step");
  return page_section(
      "Curves", "By step. The dashed line marks the best weights.",
      html(R"(<div class="charts">{}{}{}</div>)",
           draw_chart({"Loss", {line("training", "loss"), line("validation", "loss")}, last, best, "", true}),
           draw_chart({"Accuracy", {line("validation", "accuracy", 100)}, last, best, "%"}),
           draw_chart({"Learning rate", {line("training", "lr")}, last, best})));
}

Html classes_section(const std::vector<ClassResult>& classes) {
  constexpr size_t kMostClasses = 50;
  if (classes.empty()) return {};
  Html rows;
  for (const ClassResult& result : std::span(classes).first(std::min(classes.size(), kMostClasses)))
    rows +=
        html("<tr><td>{}</td>{}{}{}{}<td>{}</td></tr>\n", user_text(result.name), number_cell(grouped(result.samples)),
             number_cell(percentage(result.recall())), bar_cell(result.recall()),
             number_cell(percentage(result.correct / result.predicted)), user_text(result.confused_with));
  const std::string which = classes.size() <= kMostClasses
                                ? "The worst come first."
                                : "The worst " + std::to_string(kMostClasses) + " of " +
                                      grouped(static_cast<double>(classes.size())) + ". All are in summary.json.";
  return page_section("Classes",
                      which +
                          " Recall is how many of a class's validation samples were found, and precision is how often "
                          "its prediction was right.",
                      html(R"(<table><thead><tr><th>Class</th><th class="number">Samples</th>
<th class="number">Recall</th><th class="bar"></th><th class="number">Precision</th>
<th class="label">Confused with</th></tr></thead>{}</table>)",
                           rows));
}

Html mistaken_pictures(const std::vector<Mistake>& mistakes) {
  Html cards;
  for (const Mistake& mistake : mistakes) {
    const std::string png = mistake.exhibit.picture.defined() ? png_bytes(mistake.exhibit.picture) : "";
    cards += html(R"(<figure><img alt="" src="data:image/png;base64,{}"><figcaption>Labelled <b>{}</b>
<div class="wrong">Taken for <b>{}</b> ({})</div><small>{}</small></figcaption></figure>
)",
                  YAML::EncodeBase64(reinterpret_cast<const unsigned char*>(png.data()), png.size()),
                  user_text(mistake.target), user_text(mistake.prediction), percentage(mistake.size),
                  user_text(without_home(mistake.name)));
  }
  return html(R"(<div class="gallery">{}</div>)", cards);
}

Html mistaken_rows(const std::vector<Mistake>& mistakes, bool has_classes) {
  Html rows;
  for (const auto& [name, exhibit, target, prediction, size] : mistakes) {
    const Html sample = exhibit.text.empty() ? html("<td>{}</td>", user_text(name))
                                             : html(R"(<td class="passage">{}<small>{}</small></td>)",
                                                    user_text(name, 600), user_text(without_home(exhibit.text)));
    rows += html("<tr>{}<td>{}</td><td class=\"wrong\">{}</td>{}</tr>\n", sample, user_text(target),
                 user_text(prediction), number_cell(has_classes ? percentage(size) : significant(size)));
  }
  return html(R"(<table><thead><tr><th>Sample</th><th class="label">{}</th><th class="label">Prediction</th>
<th class="number">{}</th></tr></thead>
{}</table>)",
              has_classes ? "Label" : "Target", has_classes ? "Probability" : "Mean absolute error", rows);
}

Html mistakes_section(const Json& summary, const std::vector<Mistake>& mistakes) {
  if (mistakes.empty()) return {};
  const bool has_classes = summary.contains("validation_accuracy");
  const bool has_pictures =
      std::ranges::any_of(mistakes, [](const Mistake& mistake) { return mistake.exhibit.picture.defined(); });
  return page_section("Worst mistakes",
                      has_classes ? "The misjudged validation samples with the highest loss, and the probability of "
                                    "each wrong class. Wrong labels often show up here."
                                  : "The validation samples with the largest errors.",
                      has_pictures ? mistaken_pictures(mistakes) : mistaken_rows(mistakes, has_classes));
}

Html answers_section(const Json& summary) {
  Html rows;
  for (const Json& answer : summary.value("answers", Json::array())) {
    const auto cell = [&](const char* key) { return html("<td>{}</td>", user_text(answer.value(key, ""), 1500)); };
    rows += html("<tr>{}{}{}{}</tr>\n", cell("prompt"), cell("before"), cell("after"), cell("expected"));
  }
  if (rows.markup().empty()) return {};
  return page_section("Answers", "To prompts from the validation data, by always taking the likeliest token.",
                      html(R"(<table class="answers"><thead><tr><th>Prompt</th><th>Before training</th>
<th>After training</th><th>In the data</th></tr></thead>
{}</table>)",
                           rows));
}

std::string parameter_count(const Json& summary) {
  const double all = number_in(summary, "parameters");
  const double trained = number_in(summary, "trained_parameters");
  return counted(all, "parameter") + (trained < all ? ", " + grouped(trained) + " of them trained" : "");
}

Html time_section(const Json& summary) {
  constexpr std::array<std::pair<const char*, const char*>, 6> kPhases{
      {{"preparing", "Preparing the model and the data"},
       {"starting", "Starting"},
       {"loading", "Waiting for batches"},
       {"computing", "Computing the steps"},
       {"validating", "Validating"},
       {"saving", "Saving"}}};
  const Json& seconds = summary.at("seconds");
  double total = 0;
  for (const auto& [key, name] : kPhases) total += std::max(0.0, number_in(seconds, key));
  Html rows;
  for (const auto& [key, name] : kPhases) {
    const double spent = number_in(seconds, key);
    rows += html("<tr><td>{}</td>{}{}{}</tr>\n", name, number_cell(time_span(spent)),
                 number_cell(percentage(spent / total)), bar_cell(spent / total));
  }
  const double rate = number_in(summary, "samples_per_second");
  return page_section("Where the time went",
                      time_span(total) + " in all. Training ran at " +
                          (rate < 100 ? significant(rate, 3) : grouped(rate)) + " samples a second.",
                      html("<table>{}</table>", rows));
}

Html keys_section(const Job& job) {
  Html items;
  for (const Key& key : job.keys()) {
    if (!job.has(key.name)) continue;
    const Json& value = job.at(key.name);
    const std::string text = value.is_string()         ? without_home(value)
                             : value.is_number_float() ? significant(value, 10)
                                                       : value.dump();
    items += html(R"(<div class="{}" title="{}"><dt>{}</dt><dd>{}</dd></div>)", text.size() > 20 ? "long" : "short",
                  key.help, key.name, user_text(text, 1000));
  }
  return page_section("Job", "With every default filled in, as in job.yaml.",
                      html(R"(<dl class="keys">{}</dl>)", items));
}

}  // namespace

std::string report_page(const Job& job, const Json& summary, const std::vector<Mistake>& mistakes) {
  const auto classes = classes_worst_first(summary);
  const std::string model = short_name(job.path("model"));
  const std::string data = short_name(job.path("data"));
  const Html header = html("<header><h1>{} on {}</h1>\n<p>{} · {} · {} on {} in {} · Lockstep {}</p></header>\n",
                           user_text(model), user_text(data), summary.value("task", ""), parameter_count(summary),
                           counted(number_in(summary, "ranks"), "rank"), summary.value("device", ""),
                           summary.value("precision", ""), version());
  return html(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{} on {}</title>
<style>{}</style></head>
<body>{}{}{}{}{}{}{}{}{}</body></html>
)",
              model, data, html(kReportStyle), header, headline(summary, classes), notes_section(summary),
              curves_section(summary), classes_section(classes), mistakes_section(summary, mistakes),
              answers_section(summary), time_section(summary), keys_section(job))
      .markup();
}

}  // namespace lockstep::jobs
