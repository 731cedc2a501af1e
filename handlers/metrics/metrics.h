#pragma once

#include <lockstep/handlers/metrics/accuracy.h>
#include <lockstep/handlers/metrics/average.h>
#include <lockstep/handlers/metrics/class_scores.h>
#include <lockstep/handlers/metrics/confusion_matrix.h>
#include <lockstep/handlers/metrics/derived.h>
#include <lockstep/handlers/metrics/frequency.h>
#include <lockstep/handlers/metrics/loss.h>
#include <lockstep/handlers/metrics/ranking.h>
#include <lockstep/handlers/metrics/regression.h>
