# A small stack on nanoGPT's split of tiny Shakespeare: the first 1,003,854 bytes to train on, and the rest to score.
# Add --set train.data=FIRST --set eval.val_data=REST --set eval.test_data=REST.
budget: {flops: 2.6e11}
task: {kind: text, context: 64}
model: {depth: 2, width: 48, mlp_ratio: 2, heads: 2, positions: rotary}
train: {optimizer: muon, lr: 1.5e-2, batch_size: 16, schedule: linear}
eval: {times: 1}
confirm: {seeds: 4, metric: test/loss}
