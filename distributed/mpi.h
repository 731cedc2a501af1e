#pragma once

#include <mpi.h>

#include <lockstep/distributed/world.h>

namespace lockstep {

/// The World of the ranks of `communicator`, in its order, inside a program that has started MPI at any thread level.
/// Those ranks all call it, and no other does. The communicator stays the program's, which may free it at once.
///
/// The program keeps its signals and threads, whatever `options.process` says of those. Only exact mode sets the thread
/// count. Generators are seeded only when DataParallel wraps a model, on ranks whose seed a lower rank has too. The job
/// ends when the last copy of the World is destroyed, or else in MPI_Finalize. Below MPI_THREAD_MULTIPLE, each call of
/// MPI is made by the thread that calls Lockstep, so asynchronous collectives are done when they return.
World world_from(MPI_Comm communicator, WorldOptions options = {});

}  // namespace lockstep
