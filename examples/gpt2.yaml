question: Does GPT-2 find the path in a path-star graph when it writes it forwards, and when it writes it backwards?
plugin: gpt2.py
budget: {steps: 600}

# python examples/path_star_files.py writes these files. Those of Bachmann and Nagarajan have the same format.
task: {kind: path_star, degree: 2, length: 3, labels: 10}
train: {data: path_star/train.txt, optimizer: muon, lr: 5e-3}
eval: {val_data: path_star/val.txt, test_data: path_star/test.txt, times: 4}
model: {kind: gpt2, width: 48, layers: 3}

arms:
  forwards:
  backwards:
    task: {reverse: true}
confirm: {seeds: 3}
