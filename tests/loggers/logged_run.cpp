// A job that logs known values, and ends as it is told to, for test_trackers.py and test_trackers_delivery.py.

#include <cmath>
#include <csignal>
#include <thread>

#include <ATen/ops/arange.h>

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/run.h>
#include <lockstep/handlers/checkpointer.h>
#include <lockstep/handlers/monitor/monitor.h>
#include <lockstep/trackers/trackers.h>

namespace {

using lockstep::Event;

struct Settings {
  lockstep::LoggerOptions logger{.trackers = "none"};
  double finish_timeout = 30;
  int64_t iterations = 40;
  int64_t milliseconds = 0;
  int64_t kill_at = 0;
  int64_t stop_at = 0;
  int64_t throw_at = 0;
  bool flush_before_kill = false;
  bool resume = false;
  bool odd = false;
  bool no_checkpoints = false;
};

/// Names and values that trackers treat specially.
void log_odd_things(const lockstep::Logger& logger) {
  int value = 0;
  for (const char* name :
       {"acc@1", "acc#1", "../up", "=SUM(A1)", "<b>\"x\",\n|", "größe 損失 🙂", "bad\xff", "_step", "train"})
    logger.log_scalar(name, ++value, 1);
  {
    using lockstep::monitor::Aggregation;
    const lockstep::monitor::ForwardStatistics forward(logger);
    // The steady clock began with the machine, so this window cannot end while the samples are added.
    lockstep::monitor::Stat<double> stat("s", {Aggregation::SUM, Aggregation::COUNT}, std::chrono::years(100), 5);
    for (int sample = 0; sample < 10; ++sample) stat.add(sample);
  }
  int step = 0;
  for (const double special : {1.0, double{NAN}, double{INFINITY}, double{-INFINITY}, 5.0})
    logger.log_scalar("special", special, ++step);
  logger.log_parameters(
      {{"note", "=1+1 <script>\"é\"\n"}, {"seed", int64_t{1} << 60U}, {"long", std::string(70'000, 'x')}});
}

void train(const lockstep::World& world, Settings settings) {
  settings.logger.finish_timeout = lockstep::Seconds(settings.finish_timeout);
  const lockstep::Logger logger(world, settings.logger);
  logger.log_parameters({{"iterations", settings.iterations}, {"rate", 0.5}, {"model", "mlp"}, {"shuffle", true}});

  lockstep::Engine<int, double> trainer(world, [&](auto& engine, int /*batch*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(settings.milliseconds));
    return static_cast<double>(engine.state().iteration) / 8 + 1000 * world.rank();
  });
  logger.attach_to(trainer);
  if (settings.no_checkpoints) {
    logger.start(settings.resume);
  } else {
    trainer.attach(lockstep::Checkpointer(
        {.folder = settings.logger.folder / "checkpoints", .resume = settings.resume, .every_iterations = 10}));
  }
  trainer.on(Event::IterationCompleted, lockstep::log_output(logger, {.tag = "train"}));
  trainer.on(Event::IterationCompleted.every(10), [&] {
    const int64_t iteration = trainer.state().iteration;
    logger.log_scalar("gen/lr/group_0", static_cast<double>(iteration) / 1024, iteration);
    logger.only("tensorboard,wandb,clearml,visdom,polyaxon,jsonl")
        .log_histogram("weights/fc", at::arange(128), iteration);
  });
  if (settings.odd) trainer.on(Event::IterationCompleted.once(1), [&] { log_odd_things(logger); });

  trainer.on(Event::IterationCompleted, [&] {
    const int64_t iteration = trainer.state().iteration;
    if (iteration == settings.throw_at && world.rank() == world.size() - 1)
      throw std::runtime_error("thrown on purpose");
    if (world.rank() != 0) return;
    if (iteration % 100 == 0) lockstep::log::info("iteration ", iteration);
    if (iteration == settings.stop_at) static_cast<void>(std::raise(SIGTERM));
    const std::filesystem::path mark = settings.logger.folder / "killed";
    if (iteration != settings.kill_at || std::filesystem::exists(mark)) return;
    lockstep::write_file(mark, "");
    if (settings.flush_before_kill && !logger.flush()) throw std::runtime_error("the flush failed");
    static_cast<void>(std::raise(SIGKILL));
  });
  trainer.run(std::vector<int>(10), {.max_iterations = settings.iterations});
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags;
  flags.add("--out", settings.logger.folder, "Folder of the run");
  flags.add("--log", settings.logger.trackers, "Trackers");
  flags.add("--project", settings.logger.project, "Project");
  flags.add("--name", settings.logger.run_name, "Name of the run");
  flags.add("--required", settings.logger.required, "Fail if a tracker cannot be reached");
  flags.add("--finish-timeout", settings.finish_timeout, "Seconds to wait at the end");
  flags.add("--iterations", settings.iterations, "Length of the run");
  flags.add("--milliseconds", settings.milliseconds, "Length of a step");
  flags.add("--kill-at", settings.kill_at, "Iteration after which rank 0 dies, the first time");
  flags.add("--flush-before-kill", settings.flush_before_kill, "Deliver everything before dying");
  flags.add("--stop-at", settings.stop_at, "Iteration after which rank 0 gets SIGTERM");
  flags.add("--throw-at", settings.throw_at, "Iteration after which the last rank throws");
  flags.add("--resume", settings.resume, "Go on from the newest checkpoint");
  flags.add("--no-checkpoints", settings.no_checkpoints, "With --resume, log the same run again from its start");
  flags.add("--odd", settings.odd, "Log awkward names and values too");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { train(world, settings); });
}
