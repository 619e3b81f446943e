question: Does a trained, frozen encoder speed a fresh decoder up, and is that because the decoder is the bottleneck?
notes:
  - After Gomezjurado, arXiv 2604.13082v1, where the encoder transplant reaches 70% 2.75 times as fast as training from scratch.
  - The laptop size has longer numbers than the source, and one layer a side. For a clear plateau, run --scale plateau.
  - sister learns another rule, and is there as a donor.
budget: {steps: 1800}

task: {kind: collatz, base: 8, largest: 1e12}
model:
  kind: encoder_decoder
  width: 32
  mlp_width: 64
  heads: 2
  encoder: {depth: 1}
  decoder: {depth: 1}
train: {lr: 6e-3, clip: 5}
eval:
  examples: 512
  times: 24
  threshold: {metric: test/accuracy, value: 0.7}
  probes: [scratch]

arms:
  scratch: {}
  encoder_transplant:
    stages: [{borrow: {encoder: {arm: scratch}}, freeze: [encoder]}]
  decoder_transplant:
    stages: [{borrow: {decoder: {arm: scratch}}, freeze: [decoder]}]
  decoder_rewind:
    stages: [{borrow: {encoder: {arm: scratch}, decoder: {arm: scratch, at: 0.125}}, freeze: [encoder]}]
  # The part that is trained starts from the weights that the donor's started from, which can fake a gain.
  encoder_transplant_shared_start:
    train: {shared_start: true}
    stages: [{borrow: {encoder: {arm: scratch}}, freeze: [encoder]}]
  decoder_transplant_shared_start:
    train: {shared_start: true}
    stages: [{borrow: {decoder: {arm: scratch}}, freeze: [decoder]}]
  # It is drawn afresh a second time, which shows how much is the luck of one draw.
  encoder_transplant_reset:
    stages: [{borrow: {encoder: {arm: scratch}}, reset: [decoder], freeze: [encoder]}]
  decoder_transplant_reset:
    stages: [{borrow: {decoder: {arm: scratch}}, reset: [encoder], freeze: [decoder]}]
  # The controls. If freezing as such helps, then so does an encoder that knows less.
  early_donor:
    stages: [{borrow: {encoder: {arm: scratch, at: 0.125}}, freeze: [encoder]}]
  untrained_encoder:
    stages: [{freeze: [encoder]}]
  sister:
    task: {rule: thirds}
  sister_donor:
    stages: [{borrow: {encoder: {arm: sister}}, freeze: [encoder]}]
  large_decoder:
    model: {decoder: {depth: 2, mlp_width: 128}}
  padded:
    task: {padded: true}
  least_first:
    task: {order: least_first}

asha: false  # it would stop a trial for sitting on the plateau
confirm: {seeds: 10, metric: test/steps_to_threshold, baseline: scratch}

scales:
  smoke:
    budget: {steps: 4}
    task: {largest: 1000}
    eval: {examples: 32, times: 1}
    confirm: {seeds: 1}
  plateau:  # an encoding in which collatz_bases sits on a plateau and then leaves it
    notes:
      - After Gomezjurado, arXiv 2604.13082v1, where the encoder transplant reaches 70% 2.75 times as fast as training from scratch.
      - This scale is in base 2 with the least significant digit first, where the source has base 8 and the other order.
    budget: {steps: 1500}
    task: {base: 2, order: least_first, largest: 10_000}
    model: {encoder: {depth: 2}, decoder: {depth: 2}}
    train: {lr: 5e-3}
    eval: {times: 30, examples: 256}
    arms: {sister: null, sister_donor: null, large_decoder: null, padded: null, least_first: null}
    confirm:
      pairs:
        - [encoder_transplant, scratch]
        - [encoder_transplant_reset, scratch]
        - [decoder_transplant, scratch]
        - [decoder_transplant_reset, scratch]
        - [decoder_rewind, scratch]
        - [early_donor, scratch]
        - [untrained_encoder, scratch]
        - [encoder_transplant_shared_start, encoder_transplant]
        - [decoder_transplant_shared_start, decoder_transplant]
  paper:
    checkpoints: {keep: last}
    budget: {steps: 200_000}
    task: {largest: 10_000, test_tenths: 5}
    model: {width: 256, mlp_width: 1024, heads: 8, encoder: {depth: 6}, decoder: {depth: 6}}
    train: {lr: 1e-4, batch_size: 1000, warmup: 0.02}
    eval: {examples: 5000, times: 100}
    arms:
      decoder_rewind:
        stages: [{borrow: {encoder: {arm: scratch}, decoder: {arm: scratch, at: 0.01}}, freeze: [encoder]}]
      early_donor:
        stages: [{borrow: {encoder: {arm: scratch, at: 0.01}}, freeze: [encoder]}]
      large_decoder:
        model: {decoder: {depth: 12, mlp_width: 2048}}
