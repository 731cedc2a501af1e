# A seed for the fuzzer.
task: pictures
model: net.py:build
data: ~/photos
validation: 0.2
out: "runs/first one"
lr: &rate 3e-4
head_lr: *rate
max_steps: 1_000
exact: yes
log: [csv, jsonl]
column: 'no'
augment:
  flip: off
  crop: {least: 0.5}
