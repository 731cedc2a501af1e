# Runs the suites named Ranks* as real processes. Each group of suites runs on the routes that can matter to it:
#
#   The collectives   depend on the back end, shared memory, the nodes and the rank count, and so run on each such route.
#   The step          calls those. It depends on whether the rank is alone, on whether gradients meet in shared memory,
#                     over a network or on two levels, and on whether ATen's operators do the update.
#   The loop          is the engine and its handlers, which see only ranks and nodes.
#
# A suite that is in neither list below counts as one of the step, so a new one runs widely until it is placed.

# gtest_filter_of(RESULT NAME...) matches the suites RanksNAME.
function(gtest_filter_of result)
  list(TRANSFORM ARGN REPLACE ".+" "Ranks\\0.*")
  list(JOIN ARGN ":" filter)
  set(${result} "${filter}" PARENT_SCOPE)
endfunction()

gtest_filter_of(collective_suites
  AllReduce Arguments Async Broadcast Collectives Gather Groups Messages Reduce ReduceScatter Scalars Scatter World)
gtest_filter_of(loop_suites
  AnyBatch Checkpoints Control Dataflow DataLoader Defaults Engine FrozenWeights Identity Logger Metrics ProgressBar
  Sampling Schedulers SecondCopy Streams Timeline ValidationStop)

set(everything ${gtest} --gtest_filter=Ranks*)
set(step ${gtest} --gtest_filter=Ranks*-${collective_suites}:${loop_suites})
set(all_but_the_loop ${gtest} --gtest_filter=Ranks*-${loop_suites})
# RanksOverlap sends collectives past others that are queued.
set(collectives ${gtest} --gtest_filter=${collective_suites}:RanksOverlap.*)

set(on_nodes ${CMAKE_CURRENT_SOURCE_DIR}/support/on_nodes.sh)
set(backends gloo)
set(start_gloo ${launch})
set(start_mpi ${mpirun})
if(LOCKSTEP_WITH_MPI)
  list(APPEND backends mpi)
endif()

# over(BACKEND COUNT SUITES...) runs them over the back end alone.
function(over backend count)
  lockstep_test(ranks.${backend}.${count} ${start_${backend}} ${count} ${ARGN} --no-shared-memory
    --expect "${count} ranks, over ${backend}")
endfunction()

function(in_shared_memory backend count)
  lockstep_test(ranks.${backend}.${count}.shared_memory ${start_${backend}} ${count} ${ARGN}
    --expect "${count} ranks, over ${backend} and shared memory")
endfunction()

# on_two_nodes(LETTERS SUITES...) has a rank for each letter, which names its node.
function(on_two_nodes nodes)
  string(LENGTH ${nodes} count)
  lockstep_test(ranks.nodes.${nodes} ${launch} ${count} ${on_nodes} ${nodes} ${ARGN}
    --expect "${count} ranks on 2 nodes, over gloo and shared memory")
endfunction()

# The step's routes: a lone rank, shared memory, a network, and unequal nodes whose ranks are not consecutive.
lockstep_test(ranks.gloo.1 ${launch} 1 ${everything} --expect "1 rank, over gloo")
in_shared_memory(gloo 2 ${everything})
in_shared_memory(gloo 3 ${all_but_the_loop})  # With three terms, the order of a sum shows.
if(LOCKSTEP_WITH_MPI)
  over(mpi 3 ${everything})
  over(gloo 3 ${collectives})
else()
  over(gloo 3 ${everything})
endif()
on_two_nodes(abaab ${everything})

# The route that GPUs take, through ATen's operators, on CPU tensors.
foreach(count 1 3)
  lockstep_test(ranks.aten.${count} ${CMAKE_COMMAND} -E env LOCKSTEP_UPDATE=aten ${launch} ${count} ${step}
    --expect-aten)
endforeach()

# Sharding within a node needs nodes of one size.
foreach(backend IN LISTS backends)
  lockstep_test(ranks.${backend}.equal_nodes ${start_${backend}} 4 ${on_nodes} abab ${gtest} --gtest_filter=RanksShard*
    --expect "4 ranks on 2 nodes, over ${backend} and shared memory")
endforeach()

# Exact mode: in shared memory, over each back end alone, and on two nodes.
set(exact ${gtest} --gtest_filter=Exact.* --exact 3)
set(in_pieces "in exact pieces of 3")
lockstep_test(ranks.exact.shared_memory ${launch} 3 ${exact} --expect "3 ranks, over gloo and shared memory, ${in_pieces}")
foreach(backend IN LISTS backends)
  lockstep_test(ranks.exact.${backend} ${start_${backend}} 2 ${exact} --no-shared-memory
    --expect "2 ranks, over ${backend}, ${in_pieces}")
endforeach()
lockstep_test(ranks.exact.nodes ${launch} 4 ${on_nodes} abab ${exact}
  --expect "4 ranks on 2 nodes, over gloo and shared memory, ${in_pieces}")

# The collectives on the other routes. Two ranks exchange directly, and three nodes and six ranks are no powers of two.
on_two_nodes(aaab ${collectives})
foreach(backend IN LISTS backends)
  over(${backend} 2 ${collectives})
  over(${backend} 6 ${collectives})
  set(on_three_nodes ${start_${backend}} 5 ${on_nodes} abaca ${collectives}
    --expect "5 ranks on 3 nodes, over ${backend} and shared memory")
  lockstep_test(ranks.${backend}.nodes ${on_three_nodes})
  lockstep_test(ranks.${backend}.nodes.rank_ordered ${on_three_nodes} --rank-ordered)
  lockstep_test(ranks.${backend}.3.rank_ordered ${start_${backend}} 3 ${collectives} --no-shared-memory --rank-ordered
    --expect "3 ranks, over ${backend}")
endforeach()
if(LOCKSTEP_WITH_MPI)
  lockstep_test(ranks.mpi.1 ${mpirun} 1 ${collectives} --expect "1 rank, over mpi")
  in_shared_memory(mpi 3 ${collectives})
  lockstep_test(ranks.gloo.under_mpirun ${mpirun} 2 ${collectives} --backend gloo --no-shared-memory
    --expect "2 ranks, over gloo")
endif()

# From this size on, Gloo connects two ranks only when they first talk.
lockstep_test(ranks.gloo.17 ${launch} 17 ${on_nodes} aaaabbbbccccddeee ${gtest}
  --gtest_filter=RanksGather*:RanksGroups*:RanksMessages*:RanksReduceScatter*
  --expect "17 ranks on 5 nodes, over gloo and shared memory")
lockstep_test(ranks.metrics.8 ${launch} 8 ${gtest} --gtest_filter=RanksMetrics*)
