#include <lockstep/handlers/schedulers/schedule.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include <lockstep/core/error.h>

namespace lockstep {
namespace {

using detail::fail;

/// How far a value has gone from its start to its end, when a share of the time has passed.
using Shape = double (*)(double time);

double straight(double time) {
  return time;
}

double half_cosine(double time) {
  return (1 - std::cos(std::numbers::pi * time)) / 2;
}

double triangle(double time) {
  return 1 - std::abs(2 * time - 1);
}

double share(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

double power(double factor, int64_t times) {
  return std::pow(factor, static_cast<double>(times));
}

void check_count(const char* what, int64_t count, int64_t least) {
  if (count < least) fail(what, " must be ", least, " or more, not ", count);
}

void check_factor(const char* what, double factor) {
  if (!(factor >= 0 && std::isfinite(factor))) fail(what, " must be at least 0 and finite, not ", factor);
}

Schedule ramp(Shape shape, double start, double end, int64_t steps) {
  check_count("a schedule's steps", steps, 1);
  return [=](int64_t step) { return step < steps ? std::lerp(start, end, shape(share(step, steps))) : end; };
}

struct Cycle {
  int64_t number;
  int64_t steps;
  int64_t warm_up_steps;
  int64_t position;
};

Cycle find_cycle(const CycleOptions& options, int64_t step) {
  const auto grown = [&](int64_t steps) {
    constexpr double kLongest = 0x1p61;
    return static_cast<int64_t>(std::min(static_cast<double>(steps) * options.steps_factor, kLongest));
  };
  Cycle cycle{0, options.steps, options.warm_up_steps, step};
  while (cycle.position >= cycle.steps + cycle.warm_up_steps) {
    const int64_t length = cycle.steps + cycle.warm_up_steps;
    cycle.steps = std::max<int64_t>(grown(cycle.steps), 1);
    cycle.warm_up_steps = grown(cycle.warm_up_steps);
    // Once a cycle is as long as the next, so are all that follow.
    const int64_t passed = cycle.steps + cycle.warm_up_steps == length ? cycle.position / length : 1;
    cycle.number += passed;
    cycle.position -= passed * length;
  }
  return cycle;
}

Schedule cycles(Shape shape, const CycleOptions& options) {
  check_count("a cycle's steps", options.steps, 2);
  check_count("a cycle's warm_up_steps", options.warm_up_steps, 0);
  check_factor("a cycle's steps_factor", options.steps_factor);
  check_factor("a cycle's start_factor", options.start_factor);
  check_factor("a cycle's end_factor", options.end_factor);
  return [=](int64_t step) {
    const Cycle cycle = find_cycle(options, step);
    const double start = options.start * power(options.start_factor, cycle.number);
    const double end = options.end * power(options.end_factor, cycle.number);
    if (cycle.position < cycle.steps) return std::lerp(start, end, shape(share(cycle.position, cycle.steps)));
    return std::lerp(end, start * options.start_factor, share(cycle.position - cycle.steps, cycle.warm_up_steps));
  };
}

}  // namespace

Schedule::Schedule(double value) : function_([value](int64_t /*step*/) { return value; }) {}

Schedule Schedule::linear(double start, double end, int64_t steps) {
  return ramp(straight, start, end, steps);
}

Schedule Schedule::cosine(double start, double end, int64_t steps) {
  return ramp(half_cosine, start, end, steps);
}

Schedule Schedule::warm_up_cosine(double peak, int64_t warm_up_steps, int64_t total_steps, double end) {
  if (total_steps <= warm_up_steps)
    fail("a warm-up of ", warm_up_steps, " steps leaves none of the ", total_steps, " in all for the cosine");
  return cosine(peak, end, total_steps - warm_up_steps).with_warm_up(warm_up_steps);
}

Schedule Schedule::piecewise_linear(std::vector<std::pair<int64_t, double>> points) {
  constexpr auto kStep = &std::pair<int64_t, double>::first;
  if (points.empty()) fail("a piecewise linear schedule needs a point");
  if (const auto early = std::ranges::is_sorted_until(points, {}, kStep); early != points.end())
    fail("a piecewise linear schedule's steps must rise, but ", early->first, " follows ", (early - 1)->first);
  return [points = std::move(points)](int64_t step) {
    const auto next = std::ranges::upper_bound(points, step, {}, &std::pair<int64_t, double>::first);
    if (next == points.begin()) return next->second;
    const auto& [from, value] = *(next - 1);
    return next == points.end() ? value : std::lerp(value, next->second, share(step - from, next->first - from));
  };
}

Schedule Schedule::exponential(double start, double factor) {
  return step(start, factor, 1);
}

Schedule Schedule::step(double start, double factor, int64_t period) {
  check_factor("a schedule's factor", factor);
  check_count("a step schedule's period", period, 1);
  return [=](int64_t position) { return start * power(factor, position / period); };
}

Schedule Schedule::multi_step(double start, double factor, std::vector<int64_t> milestones) {
  check_factor("a schedule's factor", factor);
  for (const int64_t milestone : milestones) check_count("a milestone", milestone, 0);
  std::ranges::sort(milestones);
  return [start, factor, milestones = std::move(milestones)](int64_t step) {
    return start * power(factor, std::ranges::upper_bound(milestones, step) - milestones.begin());
  };
}

Schedule Schedule::linear_cyclical(const CycleOptions& options) {
  if (options.warm_up_steps != 0)
    fail("a linear cycle goes back to its start by itself, so it takes no warm_up_steps. Use a sawtooth for those");
  return cycles(triangle, options);
}

Schedule Schedule::sawtooth(const CycleOptions& options) {
  return cycles(straight, options);
}

Schedule Schedule::cosine_cyclical(const CycleOptions& options) {
  return cycles(half_cosine, options);
}

Schedule Schedule::one_cycle(const OneCycleOptions& options) {
  // The phases turn where PyTorch's do, which may be between two steps.
  const double top = options.rise * static_cast<double>(options.steps) - 1;
  const double turn = options.three_phase ? 2 * top : top;
  const auto last = static_cast<double>(options.steps - 1);
  if (!(options.rise > 0 && top > 0 && turn < last)) {
    fail("one cycle of ", options.steps, " steps with a rise of ", options.rise,
         " has a phase of no length. The rise is a share of the steps, and must cover more than one");
  }
  const double peak = options.peak;
  const double start = options.start.value_or(peak / 25);
  const double end = options.end.value_or(start / 1e4);
  const double at_turn = options.three_phase ? start : peak;
  const Shape shape = options.linear ? straight : half_cosine;
  return [=](int64_t step) {
    const auto time = static_cast<double>(step);
    if (time <= top) return std::lerp(start, peak, shape(time / top));
    if (time <= turn) return std::lerp(peak, start, shape((time - top) / top));
    return time < last ? std::lerp(at_turn, end, shape((time - turn) / (last - turn))) : end;
  };
}

Schedule Schedule::then_at(int64_t step, Schedule next) const {
  check_count("the step at which a schedule takes over", step, 0);
  return [first = *this, step, next = std::move(next)](int64_t position) {
    return position < step ? first(position) : next(position - step);
  };
}

Schedule Schedule::with_warm_up(int64_t steps, double start) const {
  check_count("a warm-up's steps", steps, 0);
  return steps == 0 ? *this : linear(start, (*this)(0), steps).then_at(steps, *this);
}

double Schedule::operator()(int64_t step) const {
  check_count("a schedule's step", step, 0);
  const double value = function_(step);
  if (!std::isfinite(value)) fail("a schedule's value at step ", step, " is ", value);
  return value;
}

std::vector<double> Schedule::simulate(int64_t steps) const {
  check_count("the steps to simulate", steps, 0);
  std::vector<double> values(steps);
  for (int64_t step = 0; step < steps; ++step) values[step] = (*this)(step);
  return values;
}

}  // namespace lockstep
