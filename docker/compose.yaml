# One job in two containers, of two ranks each: docker compose --file docker/compose.yaml up

name: lockstep

x-node: &node
  image: lockstep-cpu
  pull_policy: never
  init: true
  shm_size: 64m
  # Longer than the launcher's --stop-timeout, so that a stopped job is saved.
  stop_grace_period: 70s
  command: [train_images, --resume]

services:
  node0:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    entrypoint: [./run, exec, lockstep, launch, -n, "2", --bind, none, --nnodes, "2", --master-addr, node0, --node-rank, "0"]
    # Rank 0 alone reads and writes checkpoints.
    volumes:
      - runs:/lockstep/runs

  node1:
    <<: *node
    depends_on: [node0]
    entrypoint: [./run, exec, lockstep, launch, -n, "2", --bind, none, --nnodes, "2", --master-addr, node0, --node-rank, "1"]

volumes:
  runs:
