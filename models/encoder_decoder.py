"""Two transformers: one reads the question, and the other writes the answer while it attends to the first."""

from typing import Any, NamedTuple

from torch import Tensor

from models.base import Inputs
from models.loop import Run
from models.looped import Looped, State
from models.transformer import Transformer, TransformerState


class _SideInputs(NamedTuple):
    """The inputs of the encoder or of the decoder. Every position is read."""

    tokens: Tensor
    values: Tensor | None
    positions: None = None

    @property
    def answers(self) -> int:
        return self.tokens.shape[1]


def _side_inputs(inputs: Inputs, positions: slice) -> Inputs:
    return _SideInputs(inputs.tokens[:, positions], None if inputs.values is None else inputs.values[:, positions])


def question(inputs: Inputs) -> Inputs:
    """The encoder's inputs: all positions before the answers."""
    return _side_inputs(inputs, slice(None, -inputs.answers))


def answer_so_far(inputs: Inputs) -> Inputs:
    """The decoder's inputs: the positions at which the answers are read."""
    return _side_inputs(inputs, slice(-inputs.answers, None))


class EncoderDecoder(Looped):
    """An encoder-decoder whose loop is the decoder's. The encoder runs in `begin_run`, with all its unrolls."""

    def __init__(self, encoder: Transformer, decoder: Transformer, looped: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.looped = looped

    def begin(self, inputs: Inputs) -> Any:
        return self.begin_run(inputs, Run(1))

    def begin_run(self, inputs: Inputs, run: Run) -> Any:
        encoded = self.encoder(question(inputs), side_run("encoder", self.looped, run))[0]
        return self.decoder.begin(answer_so_far(inputs), encoded)

    def step(self, state: Any, unroll: int) -> Any:
        return self.decoder.step(state, unroll)

    def read(self, state: Any) -> Tensor:
        return self.decoder.read(state)

    def attention_weights(self, state: Any) -> list[Tensor]:
        return self.decoder.attention_weights(state)


class _EncoderLoopInput(NamedTuple):
    encoding: TransformerState
    answer_so_far: Inputs


class LoopedEncoder(EncoderDecoder):
    """An encoder-decoder whose loop is the encoder's. Each readout runs the whole decoder on the loop's state."""

    def begin_run(self, inputs: Inputs, run: Run) -> State:
        encoding = self.encoder.begin(question(inputs))
        return State(encoding.x, input=_EncoderLoopInput(encoding, answer_so_far(inputs)))

    def step(self, state: State, unroll: int) -> State:
        encoding = self.encoder.step(state.input.encoding._replace(x=state.x), unroll)
        return State(encoding.x, input=state.input._replace(encoding=encoding))

    def read(self, state: State) -> Tensor:
        encoded = self.encoder.read(state.input.encoding._replace(x=state.x))
        return self.decoder.read(self.decoder.step(self.decoder.begin(state.input.answer_so_far, encoded), 0))

    def attention_weights(self, state: State) -> list[Tensor]:
        return self.encoder.attention_weights(state.input.encoding)


def side_run(side: str, looped: str, run: Run) -> Run:
    """The run of one side, "encoder" or "decoder". A side that the setting `looped` leaves out has one unroll."""
    if looped not in (side, "both"):
        return Run(1)
    return run if side == "decoder" else run._replace(readouts=1)
