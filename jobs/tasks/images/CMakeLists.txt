target_sources(lockstep_job PRIVATE
  ../image_classification.cpp image_model.cpp inspection.cpp layout.cpp picture_classes.cpp picture_samples.cpp
  picture_set.cpp preprocessing.cpp shard_index.cpp)
