# Segments with refill on minimal 6×6 puzzles. For a file of yours too, add --set 'eval.test=[{data: FILE}]'.
budget: {flops: 6e11}
task: {kind: sudoku, size: 6}
model:
  width: 32
  mlp_ratio: 2
  mixer: mlp
  positions: none
  initial_state: zero
  input_injection: true
  unroll_norm: true
  loop: {unrolls: 2}
train: {optimizer: muon, lr: 1e-2, batch_size: 32, schedule: linear, segments: 8, refill: true}
eval: {times: 1}
confirm: {seeds: 4}
