target_sources(lockstep_handlers PRIVATE
  accuracy.cpp average.cpp class_scores.cpp classification.cpp confusion_matrix.cpp derived.cpp frequency.cpp loss.cpp
  metric.cpp metric_base.cpp ranking.cpp regression.cpp totals.cpp)
