#!/usr/bin/env bash
# on_nodes.sh LETTERS PROGRAM...: runs PROGRAM as if on the node that this rank's letter names.
export LOCKSTEP_NODE=${1:${RANK:-$OMPI_COMM_WORLD_RANK}:1}
exec "${@:2}"
