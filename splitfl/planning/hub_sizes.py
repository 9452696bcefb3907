"""The sizes from which a job is estimated, for a model that transformers builds. They are rough."""

import math

from splitfl.engines import torch as engine
from splitfl.job.schema import Config
from splitfl.job.topology import Party, topology_of
from splitfl.models.auto import TASKS, Recipe
from splitfl.planning.sizes import PartySizes
from splitfl.tasks import hub_slices

# A detector's images have no fixed size. A provider is not told the owner's, and takes DETR's own.
_DETECTED_PIXELS = 800 * 1066


def outline(config: Config) -> tuple[int, int, bool]:
    engine.require("sizing this model needs the torch engine, which")
    from splitfl.engines.torch.splitter.analysis import analyse

    analysis = analyse(Recipe.of(config))
    return analysis.blocks, analysis.positions, bool(analysis.adaptable)


def of_parties(config: Config) -> dict[str, PartySizes]:
    """By module. Rows of text count as `data.seq_length` tokens long."""
    engine.require("sizing this model needs the torch engine, which")
    from splitfl.engines.torch.splitter.analysis import analyse
    from splitfl.engines.torch.splitter.objectives import SAMPLE_LENGTH, SAMPLE_ROWS, SAMPLE_SIDE

    analysis, topology = analyse(Recipe.of(config)), topology_of(config)
    parties = list({party.module: party for party in topology.parties.values()}.values())
    # How much longer a real row is than the sample's.
    growth = {"detection": _DETECTED_PIXELS / SAMPLE_SIDE**2, "image-classification": 1.0}.get(
        str(config.model.task), config.data.seq_length / SAMPLE_LENGTH
    )
    first = next(iter(analysis.cuts.crossing(0).values())).shape or (SAMPLE_ROWS, 1)
    tokens, width = round(growth * math.prod(first[:-1]) / SAMPLE_ROWS), first[-1]
    prefix = f"{analysis.cuts.stack.path}.0."
    kept = 4 * width + 2 * sum(sum(shape) for path, shape in analysis.matrices.items() if path.startswith(prefix))
    is_writer = not TASKS[str(config.model.task)].has_classes

    def sizes(party: Party) -> PartySizes:
        held = hub_slices.parameters(config, analysis, party, part := parts[party])
        weights = sum(math.prod(one.shape) for name, one in held.items() if part.scores or name != analysis.table)
        ports = () if part.scores else analysis.cuts.crossing(part.blocks.stop).values()
        vocabulary = analysis.weights[str(analysis.table)].shape[0] if is_writer and part.scores else 0
        narrow = config.privacy.narrow
        count = analysis.narrowed(config.model.embedding_blocks)[0] if narrow and not part.embeds else tokens
        return PartySizes(
            code=narrow.width if narrow and part.embeds else 0,
            held=held,
            tokens=count,
            width=width,
            sent_width=sum(math.prod(port.shape or ()) for port in ports) * width // math.prod(first),
            layers=len(part.blocks)
            + analysis.blocks * (part.scores and getattr(analysis.config, "is_encoder_decoder", False)),
            kept=kept,
            work=weights,
            logits=3 * config.train.evaluation_size * tokens * vocabulary,
            cache=2 * width,
            engine="torch",
            is_heavy=True,
        )

    parts = hub_slices.parts(config, analysis.blocks, parties)
    return {party.module: sizes(party) for party in parties}
