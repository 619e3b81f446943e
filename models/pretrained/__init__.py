"""A Hugging Face causal language model as a `Looped`, with no code for any one architecture.

The pretrained model is called the source, and its own layers from `transformers` do the computing. The module `source`
takes the model apart, `network` loops some of its layers, `counts` gives its parameters and FLOPs, and `unrolled` turns
a loop back into a plain model.
"""
