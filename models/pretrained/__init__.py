"""A causal language model of Hugging Face's as a `Looped`. It runs the library's layers, and knows no architecture.

`source` takes the model apart, `network` loops some of its layers, `counts` has its sizes, and `unrolled` turns a loop
back into a plain model.
"""
